#include "text/jinja/jinja.h"

#include "base/error.h"
#include "text/jinja/evaluate.h"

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
    jinja_run run = {.line = 1, .err = err};
    compilation job = {.source = {source, length}};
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
    const json_t *variables;
    py_text output;
} rendering;

static void render(jinja_run *run, void *context)
{
    rendering *job = context;
    jinja_scope *scope = mr_jinja_new_scope(run, NULL);
    scope->variables = *mr_py_from_json(run, job->variables).dict;
    job->output = mr_jinja_capture(run, scope, job->statements).text;
}

mr_status mr_jinja_render(mr_buffer *out, const mr_jinja *jinja, const json_t *variables,
                          mr_error *err)
{
    jinja_run run = {.line = 1, .err = err};
    rendering job = {.statements = jinja->statements, .variables = variables};
    mr_status status = mr_jinja_guard(&run, render, &job);
    if (status == MR_OK) mr_buffer_append(out, job.output.data, job.output.length);
    mr_arena_release(&run.arena);
    return status == MR_OK && out->failed ? mr_fail_memory(err) : status;
}
