/* Runs a program's passes operator by operator, or captures them in a CUDA graph. */
#include "runner/state.h"

static mr_batch with_slots(mr_batch batch, const mr_runner *runner)
{
    batch.slots = runner->slots;
    batch.round.drafts = (int32_t *)runner->slots + runner->limits.sequences;
    batch.round.slot_accepted = runner->slot_accepted;
    return batch;
}

mr_batch mr_runner_batch(const mr_runner *runner, const mr_step *step)
{
    return with_slots(mr_step_batch(step, runner->step), runner);
}

/* An operator as a member of one pass, since passes may overlap. */
typedef struct cursor {
    int32_t pass, op;
} cursor;

/* Moves to the next selected operator, if there is one. A cursor starts at {0, -1}. */
static bool advance(cursor *at, const mr_program *program, mr_selection selection)
{
    for (; at->pass < MR_N_PASSES; at->pass++, at->op = -1) {
        const mr_pass *pass = &program->passes[at->pass];
        if (!(selection.passes >> at->pass & 1)) continue;
        for (at->op = MR_MAX(at->op + 1, pass->first); at->op < pass->end; at->op++)
            if (!selection.name || strcmp(program->ops[at->op].name, selection.name) == 0)
                return true;
    }
    return false;
}

static bool skips_prefetch(const mr_op *op)
{
    return op->kind == MR_OP_LINEAR && op->linear.skips_prefetch;
}

/* The linear whose weights an operator may prefetch into L2; it may be in the next pass. */
static const mr_prepared *prefetch_target(const mr_runner *runner, cursor at,
                                          mr_selection selection)
{
    const mr_op *ops = runner->program->ops;
    if (skips_prefetch(&ops[at.op])) return NULL;
    while (advance(&at, runner->program, selection))
        if (ops[at.op].kind == MR_OP_LINEAR && !skips_prefetch(&ops[at.op]))
            return runner->prepared[at.op];
    return NULL;
}

static void *address_of(const mr_runner *runner, const mr_view *view)
{
    if (!view->width) return NULL;
    return (char *)runner->values[view->value] + view->column * mr_float_size(view->type);
}

static mr_status run_op(mr_runner *runner, const mr_batch *batch, int32_t index,
                        const mr_prepared *next_linear, mr_error *err)
{
    const mr_op *op = &runner->program->ops[index];
    const mr_cache_layout *cache = mr_op_cache(op);
    mr_operands operands = {.dst = address_of(runner, &op->dst),
                            .cache = cache ? runner->cache[cache->pool].region.base : NULL,
                            .next_linear = next_linear};
    for (int32_t i = 0; i < MR_MAX_SRC; i++) operands.src[i] = address_of(runner, &op->src[i]);
    return runner->backend->run(runner->device, runner->prepared[index], &operands, batch, err);
}

mr_status mr_runner_run_op(mr_runner *runner, const mr_step *step, int32_t index, mr_error *err)
{
    mr_batch batch = mr_runner_batch(runner, step);
    return run_op(runner, &batch, index, NULL, err);
}

static mr_status run_on(mr_runner *runner, mr_batch batch, mr_selection selection, mr_error *err)
{
    for (cursor at = {0, -1}; advance(&at, runner->program, selection);)
        MR_TRY(run_op(runner, &batch, at.op, prefetch_target(runner, at, selection), err));
    return MR_OK;
}

mr_status mr_runner_run(mr_runner *runner, const mr_step *step, mr_selection selection,
                        mr_error *err)
{
    if (selection.passes != MR_DRAFT_PASSES)
        return run_on(runner, mr_runner_batch(runner, step), selection, err);
    for (int32_t pass = 0; pass < step->n_draft_passes; pass++) {
        mr_batch batch = with_slots(mr_step_draft_batch(step, runner->step, pass), runner);
        MR_TRY(run_on(runner, batch, selection, err));
        selection.passes = 1 << MR_PASS_DRAFT;
    }
    return MR_OK;
}

mr_status mr_runner_capture(mr_graph **out, mr_runner *runner, const mr_step *step,
                            mr_selection selection, mr_error *err)
{
    *out = NULL;
    MR_TRY(runner->backend->begin_capture(runner->device, err));
    mr_status status = mr_runner_run(runner, step, selection, err);
    if (status == MR_OK) return runner->backend->end_capture(out, runner->device, err);

    mr_graph *partial = NULL;
    mr_error consequence;
    if (runner->backend->end_capture(&partial, runner->device, &consequence) == MR_OK)
        runner->backend->free_graph(runner->device, partial);
    return status;
}
