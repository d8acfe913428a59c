#include "text/constraint/fallback.h"

#include <stdlib.h>

#include "text/constraint/ambiguity.h"
#include "text/constraint/calls.h"
#include "text/constraint/reply.h"

/* Trying tools one by one may take twice the work that one grammar is allowed, and each tool an
 * eighth of it. Work is in steps, with nodes and alternatives at their share of the limits. */
enum {
    STEPS_PER_NODE = MR_GRAMMAR_MAX_STEPS / MR_GRAMMAR_MAX_NODES,
    STEPS_PER_ALTERNATIVE = 256,
    TRIAL_STEPS = MR_GRAMMAR_MAX_STEPS / 8,
    ALL_TRIALS_STEPS = 2 * MR_GRAMMAR_MAX_STEPS,
};

typedef struct trial {
    void *tool; /* its iterator in demands->tools */
    size_t work;
} trial;

/* Compiles the whole reply, or with `alone` just that tool's arguments. */
static mr_status compile(mr_grammar *out, trial *alone, const mr_demands *demands, mr_error *err)
{
    mr_schema_compiler compiler;
    mr_grammar_release(out);
    mr_grammar_init(out);
    mr_schema_compiler_init(&compiler, out);
    if (alone) {
        out->max_steps = TRIAL_STEPS;
        out->max_nodes = TRIAL_STEPS / STEPS_PER_NODE;
    }
    int32_t start =
        alone ? mr_calls_write_arguments(&compiler, demands, json_object_iter_key(alone->tool))
              : mr_reply_write(&compiler, demands);
    mr_status status = mr_grammar_finish(out, start, err);
    if (alone)
        alone->work = out->steps + STEPS_PER_NODE * out->count +
                      (size_t)STEPS_PER_ALTERNATIVE * compiler.alternatives;
    mr_schema_compiler_release(&compiler);
    return status == MR_OK ? mr_ambiguity_check(out, err) : status;
}

static void give_up(mr_demands *demands, const trial *t)
{
    json_object_iter_set_new(demands->tools, t->tool, json_true());
}

static int by_work(const void *left, const void *right)
{
    const trial *a = left, *b = right;
    if (a->work != b->work) return a->work < b->work ? -1 : 1;
    return strcmp(json_object_iter_key(a->tool), json_object_iter_key(b->tool));
}

static bool can_retry(mr_status status)
{
    return status != MR_OK && status != MR_ERR_MEMORY;
}

/* Gives up the tools that fail alone. If the rest still fail together, it gives up the largest,
 * until half of their work is left, then a quarter, and in the end none. */
static mr_status retry(mr_grammar *out, mr_demands *demands, trial *trials, size_t count,
                       mr_error *err)
{
    size_t spent = 0, work = 0, n_kept = 0;
    for (size_t i = 0; i < count; i++) {
        mr_status status =
            spent < ALL_TRIALS_STEPS ? compile(out, &trials[i], demands, NULL) : MR_ERR_UNSUPPORTED;
        if (status == MR_ERR_MEMORY) return mr_fail_memory(err);
        spent += trials[i].work;
        if (status == MR_OK) {
            work += trials[i].work;
            trials[n_kept++] = trials[i];
        } else {
            give_up(demands, &trials[i]);
        }
    }
    qsort(trials, n_kept, sizeof *trials, by_work);
    const size_t limits[] = {work, work / 2, work / 4, 0};
    mr_status status = MR_ERR_UNSUPPORTED;
    for (size_t i = n_kept == count; i < MR_COUNT(limits) && can_retry(status); i++) {
        for (; n_kept && work > limits[i]; work -= trials[n_kept].work)
            give_up(demands, &trials[--n_kept]);
        status = compile(out, NULL, demands, err);
        if (!n_kept) break;
    }
    return status;
}

/* Makes the message begin with the field at fault. A limit on the whole grammar is the fault of the
 * tools, unless the content passes it alone. */
static void blame(mr_error *failure, mr_grammar *scratch, const mr_demands *demands)
{
    mr_slice message = mr_slice_of(failure->message);
    if (mr_slice_starts(message, mr_slice_of("tools[")) ||
        mr_slice_starts(message, mr_slice_of("\"tool_choice\"")))
        return;
    mr_demands content = {.content = demands->content};
    bool is_content =
        !json_object_size(demands->tools) || (content.content.source && !demands->must_call &&
                                              can_retry(compile(scratch, NULL, &content, NULL)));
    const char *field = is_content ? demands->content.field : "tools";
    if (field) mr_error_prefix(failure, "%s", field);
}

mr_status mr_demands_compile(mr_grammar *out, mr_demands *demands, mr_error *err)
{
    mr_error failure; /* apart, so that `err` is untouched if a retry succeeds */
    *out = (mr_grammar){0};
    mr_status status = compile(out, NULL, demands, &failure);
    if (can_retry(status)) {
        trial *trials = mr_alloc(json_object_size(demands->tools) + 1, sizeof *trials);
        if (!trials) return mr_fail_memory(err);
        size_t count = 0;
        for (void *tool = json_object_iter(demands->tools); tool;
             tool = json_object_iter_next(demands->tools, tool))
            if (!json_object_get(demands->strict, json_object_iter_key(tool)) &&
                !json_is_true(json_object_iter_value(tool)))
                trials[count++].tool = tool;
        if (count) status = retry(out, demands, trials, count, &failure);
        mr_free(trials);
    }
    if (can_retry(status)) blame(&failure, out, demands);
    return status == MR_OK ? MR_OK : mr_fail_again(err, &failure);
}
