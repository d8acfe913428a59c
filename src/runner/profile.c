/* Times a step's operators by name. Those of one name run in a row, one from each layer, so each
 * finds its weights or its cache as cold as in a real step. Collectives are left out. */
#include "runner/state.h"

#define TIMED_SECONDS 0.05 /* for each name */
#define MOST_REPEATS 200

/* ---- What a step reads ----------------------------------------------------------------------- */

static int32_t last_position(const mr_batch *batch, int32_t sequence)
{
    return batch->positions[batch->first_token[sequence + 1] - 1];
}

static int32_t first_seen(const mr_batch *batch, int32_t sequence, int32_t window)
{
    return mr_window_start(batch->positions[batch->first_token[sequence]], window);
}

static size_t bytes_read(const mr_runner *runner, const mr_op *op, const mr_batch *batch)
{
    mr_step_shape shape = {batch->n_tokens, batch->n_sequences, .on_gpu = runner->device->is_gpu};
    const mr_cache_layout *cache = mr_op_cache(op);
    for (int32_t s = 0; cache && cache->pool != MR_STATE_POOL && s < batch->n_sequences; s++)
        shape.n_attended += last_position(batch, s) + 1 -
                            first_seen(batch, s, runner->program->groups[cache->pool].window);
    mr_cost cost = mr_op_cost(op, &shape);
    return cost.matrices + cost.gathered;
}

/* ---- Random data, since a device can be quicker on zeros and slower on NaN ------------------- */

static mr_status fill_pages(mr_runner *runner, const mr_batch *batch, int32_t group, mr_error *err)
{
    const mr_program *program = runner->program;
    const mr_cache_memory *cache = &runner->cache[group];
    mr_float_type type = program->cache_type;
    for (int32_t s = 0; s < batch->n_sequences; s++) {
        int32_t i = first_seen(batch, s, program->groups[group].window) / program->block_size;
        for (; i <= last_position(batch, s) / program->block_size; i++) {
            int32_t page = mr_batch_page(batch, group, s, i);
            MR_TRY(runner->backend->fill_random(
                runner->device, cache->region.base + page * cache->page_bytes, type,
                cache->page_bytes / mr_float_size(type), page, err));
        }
    }
    return MR_OK;
}

static mr_status fill_states(mr_runner *runner, const mr_batch *batch, mr_error *err)
{
    const mr_cache_memory *states = &runner->cache[MR_STATE_POOL];
    for (int32_t s = 0; states->page_bytes && s < batch->n_sequences; s++)
        MR_TRY(runner->backend->fill_random(
            runner->device, states->region.base + batch->old_states[s] * states->page_bytes, MR_F32,
            states->page_bytes / sizeof(float), s, err));
    return MR_OK;
}

static mr_status fill_view(mr_runner *runner, const mr_view *view, mr_error *err)
{
    const mr_step *step = runner->packer.step;
    bool logits = runner->program->values[view->value].rows == MR_LOGIT_ROWS;
    size_t count = (size_t)(logits ? step->n_logit_rows : step->n_tokens) * view->width;
    return runner->backend->fill_random(runner->device, runner->values[view->value], view->type,
                                        count, view->value, err);
}

/* The destination too, since an operator may add to it. */
static mr_status fill_operands(mr_runner *runner, const mr_op *op, mr_error *err)
{
    for (int i = 0; i < MR_MAX_SRC && op->src[i].width; i++)
        MR_TRY(fill_view(runner, &op->src[i], err));
    return fill_view(runner, &op->dst, err);
}

/* ---- Timing ---------------------------------------------------------------------------------- */

/* A drafter's operators are left out. */
static mr_selection named(const mr_runner *runner, const char *name)
{
    int32_t passes = runner->packer.step->key.passes & (1 << MR_PASS_BODY | 1 << MR_PASS_HEAD);
    return (mr_selection){passes, name};
}

static int32_t count_timed_ops(const mr_runner *runner)
{
    bool has_head = runner->packer.step->n_logit_rows > 0;
    return runner->program->passes[has_head ? MR_PASS_HEAD : MR_PASS_BODY].end;
}

static mr_status time_repeats(double *seconds_each, mr_runner *runner, const char *name,
                              mr_graph *graph, int repeats, mr_error *err)
{
    MR_TRY(runner->backend->start_timer(runner->device, err));
    for (int i = 0; i < repeats; i++)
        MR_TRY(graph ? runner->backend->replay(runner->device, graph, err)
                     : mr_runner_run(runner, runner->packer.step, named(runner, name), err));
    MR_TRY(runner->backend->stop_timer(seconds_each, runner->device, err));
    *seconds_each /= repeats;
    return MR_OK;
}

static mr_status time_name(double *seconds, mr_runner *runner, const char *name, mr_error *err)
{
    mr_graph *graph = NULL;
    if (runner->packer.step->key.bucket)
        MR_TRY(mr_runner_capture(&graph, runner, runner->packer.step, named(runner, name), err));
    /* The first run warms up, and says how many fit the time. */
    mr_status status = time_repeats(seconds, runner, name, graph, 1, err);
    if (status == MR_OK) {
        int repeats = (int)fmin(1 + TIMED_SECONDS / *seconds, MOST_REPEATS);
        status = time_repeats(seconds, runner, name, graph, repeats, err);
    }
    if (graph) runner->backend->free_graph(runner->device, graph);
    return status;
}

static bool is_first_of_name(const mr_program *program, const mr_op *op)
{
    const mr_op *first = program->ops;
    while (strcmp(first->name, op->name) != 0) first++;
    return first == op;
}

static mr_status add_row(json_t *rows, mr_runner *runner, const mr_op *first, const mr_batch *batch,
                         mr_error *err)
{
    int count = 0;
    size_t bytes = 0;
    for (const mr_op *op = first; op < runner->program->ops + count_timed_ops(runner); op++) {
        if (strcmp(op->name, first->name) != 0) continue;
        MR_TRY(fill_operands(runner, op, err));
        bytes += bytes_read(runner, op, batch);
        count++;
    }
    double seconds;
    MR_TRY(time_name(&seconds, runner, first->name, err));
    json_t *row = json_pack("{ss si sf sI}", "operator", first->name, "count", count, "seconds",
                            seconds, "bytes", (json_int_t)bytes);
    return json_array_append_new(rows, row) == 0 ? MR_OK : mr_fail_memory(err);
}

static mr_status add_rows(json_t *rows, mr_runner *runner, mr_error *err)
{
    const mr_program *program = runner->program;
    mr_batch batch = mr_step_batch(runner->packer.step, runner->packer.step);
    for (int32_t g = 0; g < program->n_groups; g++) MR_TRY(fill_pages(runner, &batch, g, err));
    MR_TRY(fill_states(runner, &batch, err));
    for (int32_t op = 0; op < count_timed_ops(runner); op++)
        if (program->ops[op].kind != MR_OP_COLLECTIVE &&
            is_first_of_name(program, &program->ops[op]))
            MR_TRY(add_row(rows, runner, &program->ops[op], &batch, err));
    return MR_OK;
}

mr_status mr_runner_profile(json_t **out, mr_runner *runner, const mr_step_sequence *sequences,
                            int32_t n_sequences, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_runner_send(runner, sequences, n_sequences, err));
    json_t *rows = json_array();
    mr_status status = rows ? add_rows(rows, runner, err) : mr_fail_memory(err);
    if (status == MR_OK)
        *out = rows;
    else
        json_decref(rows);
    return status;
}
