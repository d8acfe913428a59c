/* A caller's sequences and page tables, checked on the host so that no kernel can stray. */
#include <stdlib.h>

#include "ops/ops.h"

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

/* What a step amounts to. */
typedef struct extent {
    mr_batch counts;
    int32_t longest;
    size_t n_entries; /* of all page tables */
} extent;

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

static mr_status measure(extent *out, const mr_plan *plan, const mr_plan_sequence *sequences,
                         int32_t n_sequences, mr_error *err)
{
    if (!sequences || n_sequences < 1)
        return mr_fail(err, MR_ERR_ARGUMENT, "a step needs at least one sequence");
    *out = (extent){.counts = {.n_sequences = n_sequences}};
    mr_batch *counts = &out->counts;
    for (int32_t s = 0; s < n_sequences; s++) {
        const mr_plan_sequence *sequence = &sequences[s];
        if (check_sequence(plan, sequence, err) != MR_OK) {
            mr_error_prefix(err, "sequence %d", s);
            return MR_ERR_ARGUMENT;
        }
        out->n_entries += pages_in_use(plan, sequence);
        if (sequence->n_tokens > INT32_MAX - counts->n_tokens || out->n_entries > INT32_MAX)
            return mr_fail(err, MR_ERR_ARGUMENT, "the step has 2^31 tokens or pages, or more");
        counts->n_tokens += sequence->n_tokens;
        counts->n_single += sequence->n_tokens == 1 && counts->n_single == s;
        counts->longest_run = MR_MAX(counts->longest_run, sequence->n_tokens);
        out->longest = MR_MAX(out->longest, sequence->start + sequence->n_tokens);
    }
    return MR_OK;
}

/* Where a batch's arrays lie in one block, in words. Each starts on 16 bytes. */
typedef struct layout {
    size_t positions, sequences, first_token, first_page, pages, end;
} layout;

static layout lay_out(const extent *step)
{
    size_t per_token = MR_ROUND_UP((size_t)step->counts.n_tokens, 4);
    size_t per_sequence = MR_ROUND_UP((size_t)step->counts.n_sequences + 1, 4);
    layout at = {.sequences = per_token, .first_token = 2 * per_token};
    at.first_page = at.first_token + per_sequence;
    at.pages = at.first_page + per_sequence;
    at.end = at.pages + step->n_entries;
    return at;
}

/* Also lists each token's cache slot. */
static void pack(int32_t *block, int64_t *slots, const layout *at, const mr_plan *plan,
                 const mr_plan_sequence *sequences, int32_t n_sequences)
{
    int32_t token = 0, entry = 0, size = plan->block_size;
    for (int32_t s = 0; s < n_sequences; s++) {
        const mr_plan_sequence *sequence = &sequences[s];
        for (int32_t p = sequence->start; p < sequence->start + sequence->n_tokens; p++, token++) {
            block[at->positions + token] = p;
            block[at->sequences + token] = s;
            slots[token] = (int64_t)sequence->pages[p / size] * size + p % size;
        }
        block[at->first_token + s + 1] = token;
        block[at->first_page + s] = entry;
        for (int32_t i = 0; i < pages_in_use(plan, sequence); i++)
            block[at->pages + entry++] = sequence->pages[i];
    }
}

static int compare_slots(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

static int64_t find_conflict(int64_t *slots, int32_t n_tokens)
{
    qsort(slots, n_tokens, sizeof *slots, compare_slots);
    for (int32_t i = 1; i < n_tokens; i++)
        if (slots[i] == slots[i - 1]) return slots[i];
    return -1;
}

static mr_status send(mr_plan *plan, const int32_t *block, size_t n_words, mr_error *err)
{
    if (n_words > plan->capacity) {
        void *memory;
        MR_TRY(mr_context_allocate(&memory, plan->context, 2 * n_words * sizeof *block, err));
        mr_context_release(plan->context, plan->memory);
        plan->memory = memory;
        plan->capacity = 2 * n_words;
    }
    plan->batch = (mr_batch){0};
    return mr_context_copy_in(plan->context, plan->memory, block, n_words * sizeof *block, err);
}

mr_status mr_plan_set(mr_plan *plan, const mr_plan_sequence *sequences, int32_t n_sequences,
                      mr_error *err)
{
    extent step;
    MR_TRY(mr_context_check(plan->context, err));
    MR_TRY(measure(&step, plan, sequences, n_sequences, err));
    layout at = lay_out(&step);
    int32_t *block = mr_alloc(at.end, sizeof *block);
    int64_t *slots = mr_alloc(step.counts.n_tokens, sizeof *slots);
    mr_status status = block && slots ? MR_OK : mr_fail_memory(err);
    if (status != MR_OK) goto done;

    pack(block, slots, &at, plan, sequences, n_sequences);
    status = send(plan, block, at.end, err);
    if (status != MR_OK) goto done;
    plan->longest = step.longest;
    plan->conflict = find_conflict(slots, step.counts.n_tokens);
    plan->batch = step.counts;
    plan->batch.positions = plan->memory + at.positions;
    plan->batch.sequences = plan->memory + at.sequences;
    plan->batch.first_token = plan->memory + at.first_token;
    plan->batch.first_page[0] = plan->memory + at.first_page;
    plan->batch.pages = plan->memory + at.pages;
done:
    mr_free(slots);
    mr_free(block);
    return status;
}
