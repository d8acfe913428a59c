/* A caller's sequences and page tables, checked on the host so that no kernel can stray. */
#include "ops/ops.h"
#include "runner/write_set.h"

mr_status mr_plan_create(mr_plan **out, mr_context *context, int32_t n_pages, int32_t block_size,
                         mr_error *err)
{
    *out = NULL;
    if (n_pages < 1) return mr_fail(err, MR_ERR_ARGUMENT, "a cache cannot have %d pages", n_pages);
    MR_TRY(mr_read_count(&block_size, block_size, MR_DEFAULT_BLOCK_SIZE, "block_size", err));
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    **out = (mr_plan){.context = context, .n_pages = n_pages, .block_size = block_size};
    return MR_OK;
}

void mr_plan_free(mr_plan *plan)
{
    if (plan) mr_context_release(plan->context, plan->memory);
    mr_free(plan);
}

static int32_t pages_in_use(const mr_plan *plan, const mr_plan_sequence *sequence)
{
    return (sequence->start + sequence->n_tokens - 1) / plan->block_size + 1;
}

static mr_status check_sequence(const mr_plan *plan, const mr_plan_sequence *sequence,
                                mr_error *err)
{
    if (sequence->start < 0 || sequence->n_tokens < 1 ||
        sequence->n_tokens > INT32_MAX - sequence->start)
        return mr_fail(err, MR_ERR_ARGUMENT, "it cannot have %d tokens at position %d",
                       sequence->n_tokens, sequence->start);
    int32_t needed = pages_in_use(plan, sequence), given = sequence->pages ? sequence->n_pages : 0;
    if (given < needed)
        return mr_fail(err, MR_ERR_ARGUMENT, "its %d tokens need %d pages, but its table has %d",
                       sequence->start + sequence->n_tokens, needed, given);
    for (int32_t i = 0; i < needed; i++)
        if (sequence->pages[i] < 0 || sequence->pages[i] >= plan->n_pages)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "entry %d of its table is page %d, but the cache has %d pages", i,
                           sequence->pages[i], plan->n_pages);
    return MR_OK;
}

/* Checks the sequences, counts them into `step`, and translates them for the packer. */
static mr_status measure(mr_step *step, mr_step_sequence *out, int32_t *longest,
                         const mr_plan *plan, const mr_plan_sequence *sequences,
                         int32_t n_sequences, mr_error *err)
{
    for (int32_t s = 0; s < n_sequences; s++) {
        const mr_plan_sequence *sequence = &sequences[s];
        if (check_sequence(plan, sequence, err) != MR_OK) {
            mr_error_prefix(err, "sequence %d", s);
            return MR_ERR_ARGUMENT;
        }
        if (sequence->n_tokens > INT32_MAX - step->n_tokens ||
            pages_in_use(plan, sequence) > INT32_MAX - step->n_pages)
            return mr_fail(err, MR_ERR_ARGUMENT, "the step has 2^31 tokens or pages, or more");
        out[s] = (mr_step_sequence){
            .n_tokens = sequence->n_tokens, .start = sequence->start, .pages = {sequence->pages}};
        mr_step_count(step, &out[s]);
        step->n_pages += pages_in_use(plan, sequence);
        *longest = MR_MAX(*longest, sequence->start + sequence->n_tokens);
    }
    return MR_OK;
}

static mr_status send(mr_plan *plan, const mr_step *step, mr_error *err)
{
    size_t size = mr_step_bytes(step);
    if (size > plan->capacity) {
        void *memory;
        MR_TRY(mr_context_allocate(&memory, plan->context, 2 * size, err));
        mr_context_release(plan->context, plan->memory);
        plan->memory = memory;
        plan->capacity = 2 * size;
    }
    plan->batch = (mr_batch){0};
    MR_TRY(mr_context_copy_in(plan->context, plan->memory, step, size, err));
    plan->batch = mr_step_batch(step, plan->memory);
    return MR_OK;
}

mr_status mr_plan_set(mr_plan *plan, const mr_plan_sequence *sequences, int32_t n_sequences,
                      mr_error *err)
{
    MR_TRY(mr_context_check(plan->context, err));
    if (!sequences || n_sequences < 1)
        return mr_fail(err, MR_ERR_ARGUMENT, "a step needs at least one sequence");
    const mr_program cache = {.block_size = plan->block_size, .n_groups = 1};
    mr_step header = mr_empty_step(&cache), *step = NULL;
    mr_write_set written = {0};
    int32_t longest = 0;
    mr_step_sequence *ours = mr_alloc(n_sequences, sizeof *ours);
    if (!ours) return mr_fail_memory(err);
    mr_status status = measure(&header, ours, &longest, plan, sequences, n_sequences, err);
    if (status != MR_OK) goto done;

    step = mr_alloc(mr_step_bytes(&header), 1);
    written.entries = mr_alloc(mr_write_set_size(header.n_tokens), sizeof *written.entries);
    status = step && written.entries ? MR_OK : mr_fail_memory(err);
    if (status != MR_OK) goto done;
    *step = header;
    mr_step_pack(step, &cache, ours, n_sequences);
    status = send(plan, step, err);
    if (status != MR_OK) goto done;
    plan->longest = longest;
    plan->conflict = mr_step_find_conflict(step, step->n_tokens, 0, plan->block_size, &written);
done:
    mr_free(written.entries);
    mr_free(step);
    mr_free(ours);
    return status;
}
