#include "runner/packer.h"

#include "base/error.h"

size_t mr_largest_step_bytes(const mr_program *program, const mr_limits *limits)
{
    mr_step step = mr_empty_step(program);
    step.n_tokens = limits->tokens, step.n_logit_rows = limits->logit_rows;
    step.n_sequences = mr_limits_with_drafts(*limits).sequences;
    size_t table = MR_DIVIDE_UP((size_t)limits->context, program->block_size);
    return mr_step_bytes(&step) + table * step.n_sequences * step.n_groups * sizeof(int32_t);
}

int32_t mr_batch_bucket(const mr_limits *limits, int32_t n_sequences)
{
    int32_t size = 1;
    while (size < n_sequences) size += size < 8 ? size : size < 32 ? 8 : size < 64 ? 16 : 32;
    int32_t largest = MR_MIN(limits->sequences, MR_MIN(limits->tokens, limits->logit_rows));
    return MR_MIN(size, largest);
}

mr_status mr_packer_init(mr_packer *packer, const mr_program *program, const mr_limits *limits,
                         bool pads, mr_error *err)
{
    *packer = (mr_packer){.program = program, .limits = *limits, .pads = pads};
    packer->step = mr_alloc(mr_largest_step_bytes(program, limits), 1);
    packer->written.entries = mr_alloc(mr_write_set_size(limits->tokens), sizeof(uint64_t));
    return packer->step && packer->written.entries ? MR_OK : mr_fail_memory(err);
}

void mr_packer_release(mr_packer *packer)
{
    mr_free(packer->step);
    mr_free(packer->written.entries);
}

/* ---- Checks ---------------------------------------------------------------------------------- */

static mr_status check_sequence(const mr_packer *packer, const mr_step_sequence *sequence,
                                mr_error *err)
{
    int32_t n = sequence->n_tokens, vocabulary = packer->program->vocabulary;
    if (n < 1 || sequence->start < 0 || sequence->n_logits < 0 || sequence->n_logits > n)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "a sequence cannot add %d tokens at position %d with %d rows of logits", n,
                       sequence->start, sequence->n_logits);
    if (n > packer->limits.context - sequence->start)
        return mr_fail(err, MR_ERR_TOO_LONG, "%d tokens at position %d exceed the context of %d", n,
                       sequence->start, packer->limits.context);
    if (!sequence->tokens) {
        if (n == 1 && sequence->slot >= 0 && sequence->slot < packer->limits.sequences)
            return MR_OK;
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "cannot take %d tokens from slot %d: there are %d slots of one token", n,
                       sequence->slot, packer->limits.sequences);
    }
    for (int32_t i = 0; i < n; i++)
        if (sequence->tokens[i] < 0 || sequence->tokens[i] >= vocabulary)
            return mr_fail(err, MR_ERR_ARGUMENT, "token id %d is outside the vocabulary of %d",
                           sequence->tokens[i], vocabulary);
    return MR_OK;
}

static mr_status check_pages(const mr_program *program, const mr_step_sequence *sequence,
                             int32_t group, int32_t n_usable, mr_error *err)
{
    const int32_t *table = sequence->pages[group];
    if (!table)
        return mr_fail(err, MR_ERR_ARGUMENT, "a sequence has no pages in cache group %d", group);
    int32_t first, end;
    mr_step_page_range(&first, &end, program, group, sequence);
    for (int32_t i = first; i < end; i++)
        if (table[i] <= MR_SPARE_PAGE || table[i] >= n_usable)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "a sequence uses page %d of cache group %d, which has pages 1 to %d",
                           table[i], group, n_usable - 1);
    return MR_OK;
}

static mr_status count(mr_step *step, const mr_packer *packer, const mr_step_sequence *sequences,
                       int32_t n_sequences, const mr_cache_memory *pools, mr_error *err)
{
    const mr_limits *limits = &packer->limits;
    if (n_sequences < 1 || n_sequences > limits->sequences)
        return mr_fail(err, MR_ERR_ARGUMENT, "a step takes 1 to %d sequences, not %d",
                       limits->sequences, n_sequences);
    *step = mr_empty_step(packer->program);
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++) {
        MR_TRY(check_sequence(packer, s, err));
        if (s->n_tokens > limits->tokens - step->n_tokens)
            return mr_fail(err, MR_ERR_ARGUMENT, "a step takes at most %d tokens", limits->tokens);
        if (s->n_logits > limits->logit_rows - step->n_logit_rows)
            return mr_fail(err, MR_ERR_ARGUMENT, "a step gives at most %d rows of logits",
                           limits->logit_rows);
        if (s->n_tokens == 1 && step->n_single != step->n_sequences)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "sequences of one token must come first in a step");
        for (int32_t g = 0; g < step->n_groups; g++)
            MR_TRY(check_pages(packer->program, s, g, pools[g].n_usable, err));
        mr_step_count(step, s);
    }
    return MR_OK;
}

static mr_status check_state(int32_t state, int32_t n_usable, mr_error *err)
{
    if (state > MR_SPARE_STATE && state < n_usable) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "a sequence uses state %d, but there are states 1 to %d",
                   state, n_usable - 1);
}

static mr_status check_states(mr_write_set *written, const mr_step_sequence *sequences,
                              int32_t n_sequences, int32_t n_usable, mr_error *err)
{
    mr_write_set_clear(written, n_sequences);
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++) {
        MR_TRY(check_state(s->new_state, n_usable, err));
        if (mr_write_set_has(written, s->new_state, true))
            return mr_fail(err, MR_ERR_ARGUMENT, "state %d would be written twice", s->new_state);
    }
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++) {
        if (s->start == 0 || s->old_state == s->new_state) continue;
        MR_TRY(check_state(s->old_state, n_usable, err));
        if (mr_write_set_has(written, s->old_state, false))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "state %d would be written while another sequence reads it",
                           s->old_state);
    }
    return MR_OK;
}

/* ---- Packing --------------------------------------------------------------------------------- */

/* Whether a step can run as a draft verification batch: a decode step with a sequence for each
 * token. That replays a CUDA graph, and has split-KV for long contexts, which prefill lacks. */
static bool can_verify_as_decode(const mr_packer *packer, const mr_step *step)
{
    return false && packer->pads && !step->has_states && step->n_tokens <= MR_MAX_VERIFIED_TOKENS &&
           step->n_logit_rows == step->n_tokens && step->longest_run > 1;
}

static int32_t split_into_tokens(mr_step_sequence singles[MR_MAX_VERIFIED_TOKENS],
                                 const mr_step_sequence *sequences, int32_t n_sequences)
{
    int32_t n = 0;
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++)
        for (int32_t i = 0; i < s->n_tokens; i++, n++) {
            singles[n] = *s;
            singles[n].tokens = s->tokens ? s->tokens + i : NULL;
            singles[n].start += i;
            singles[n].n_tokens = singles[n].n_logits = 1;
        }
    return n;
}

mr_status mr_packer_pack(mr_packer *packer, const mr_step_sequence *sequences, int32_t n_sequences,
                         const mr_cache_memory *pools, mr_error *err)
{
    const mr_program *program = packer->program;
    packer->n_logits = 0;
    mr_step asked, *step = packer->step;
    MR_TRY(count(&asked, packer, sequences, n_sequences, pools, err));
    if (asked.has_states)
        MR_TRY(check_states(&packer->written, sequences, n_sequences, pools[MR_STATE_POOL].n_usable,
                            err));

    mr_step_sequence singles[MR_MAX_VERIFIED_TOKENS];
    mr_limits limits = packer->limits;
    bool verifies_drafts = can_verify_as_decode(packer, &asked);
    if (verifies_drafts) {
        n_sequences = split_into_tokens(singles, sequences, n_sequences);
        sequences = singles;
        limits.sequences = MR_MAX_VERIFIED_TOKENS;
    }
    bool pads = packer->pads && asked.n_tokens == n_sequences && asked.n_logit_rows == n_sequences;
    *step = pads ? mr_decode_step(program, mr_batch_bucket(&limits, n_sequences)) : asked;
    step->key.verifies_drafts = verifies_drafts;
    mr_step_pack(step, program, sequences, n_sequences);

    for (int32_t g = 0, size = program->block_size; g < step->n_groups; g++) {
        int64_t slot = mr_step_find_conflict(step, asked.n_tokens, g, size, &packer->written);
        if (slot >= 0)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "slot %d of page %d in cache group %d would be written twice",
                           (int)(slot % size), (int)(slot / size), g);
    }
    packer->n_logits = asked.n_logit_rows;
    return MR_OK;
}
