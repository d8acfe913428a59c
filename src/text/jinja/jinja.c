#include "text/jinja/jinja.h"

#include "base/error.h"
#include "text/jinja/ast.h"

struct mr_jinja {
    mr_arena arena;
    const jinja_node *statements;
};

typedef struct compilation {
    py_text source;
    const jinja_node *statements;
} compilation;

static void compile(jinja_run *run, void *context)
{
    compilation *job = context;
    job->statements = mr_jinja_parse(run, job->source);
}

mr_status mr_jinja_compile(mr_jinja **out, const char *source, size_t length, mr_error *err)
{
    *out = NULL;
    if (length > (size_t)MR_JINJA_MAX_SOURCE_MIB << 20)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "line 1: it is longer than the limit of %d MiB",
                       MR_JINJA_MAX_SOURCE_MIB);
    jinja_run run = {.line = 1, .err = err};
    compilation job = {.source = {.data = source, .length = length}};
    mr_status status = mr_jinja_guard(&run, compile, &job);
    if (status == MR_OK) {
        *out = mr_alloc(1, sizeof **out);
        if (!*out) status = mr_fail_memory(err);
    }
    if (*out)
        **out = (mr_jinja){run.arena, job.statements};
    else
        mr_arena_release(&run.arena);
    return status;
}

void mr_jinja_free(mr_jinja *jinja)
{
    if (!jinja) return;
    mr_arena_release(&jinja->arena);
    mr_free(jinja);
}

typedef struct rendering {
    const jinja_node *statements;
    const json_t *variables, *trusted;
    py_writer output;
} rendering;

static void render(jinja_run *run, void *context)
{
    rendering *job = context;
    py_value variables = mr_py_from_json(run, job->variables, job->trusted);
    mr_jinja_interpret(&job->output, job->statements, *variables.dict);
}

mr_status mr_jinja_render(mr_marked_text *out, const mr_jinja *jinja, const json_t *variables,
                          const json_t *trusted, size_t *steps, mr_error *err)
{
    enum { BYTES_PER_STEP = 16 }; /* allocating and filling these takes about one step's time */
    jinja_run run = {.line = 1, .steps = *steps, .err = err};
    rendering job = {jinja->statements, variables, trusted, .output = {.run = &run}};
    mr_status status = mr_jinja_guard(&run, render, &job);
    if (status == MR_OK && !mr_py_export_marked(out, &job.output)) {
        mr_marked_text_release(out);
        status = mr_fail_memory(err);
    }
    *steps = run.steps + run.bytes / BYTES_PER_STEP;
    mr_arena_release(&run.arena);
    return status;
}
