#include "runner/packer.h"

#include "base/error.h"

/* The most sequences that a round has room for. */
static int32_t round_capacity(const mr_program *program, const mr_limits *limits, int32_t n_drafts)
{
    int32_t each = MR_MAX(1 + n_drafts, program->drafter.block_tokens);
    return MR_MIN(MR_MIN(limits->logit_rows, MR_MAX_ROUND_TOKENS) / each, limits->sequences);
}

size_t mr_largest_step_bytes(const mr_program *program, const mr_limits *limits)
{
    mr_step step = mr_empty_step(program);
    step.n_tokens = limits->tokens, step.n_logit_rows = limits->logit_rows;
    step.n_sequences = step.n_single = limits->sequences;
    size_t bytes = mr_step_bytes(&step);
    for (int32_t n = 1; n <= program->max_drafts; n++) {
        mr_step round = mr_round_step(program, round_capacity(program, limits, n), n, 0);
        bytes = MR_MAX(bytes, mr_step_bytes(&round));
    }
    size_t table = MR_DIVIDE_UP((size_t)limits->context, program->block_size);
    return bytes + table * step.n_sequences * step.n_groups * sizeof(int32_t);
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

static mr_status check_ids(const mr_packer *packer, const int32_t *ids, int32_t count,
                           mr_error *err)
{
    int32_t vocabulary = packer->program->vocabulary;
    for (int32_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= vocabulary)
            return mr_fail(err, MR_ERR_ARGUMENT, "token id %d is outside the vocabulary of %d",
                           ids[i], vocabulary);
    return MR_OK;
}

static mr_status check_sequence(const mr_packer *packer, const mr_step_sequence *sequence,
                                mr_error *err)
{
    int32_t n = sequence->n_tokens;
    if (n < 1 || sequence->start < 0 || sequence->n_logits < 0 || sequence->n_logits > n)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "a sequence cannot add %d tokens at position %d with %d rows of logits", n,
                       sequence->start, sequence->n_logits);
    if (sequence->unsettled < 0 ||
        sequence->unsettled > (sequence->tokens ? 0 : packer->program->max_drafts))
        return mr_fail(err, MR_ERR_ARGUMENT, "a sequence cannot follow %d unsettled drafts",
                       sequence->unsettled);
    if (sequence->tokens) return check_ids(packer, sequence->tokens, n, err);
    if (n == 1 && sequence->slot >= 0 && sequence->slot < packer->limits.sequences) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "cannot take %d tokens from slot %d: there are %d slots of one token", n,
                   sequence->slot, packer->limits.sequences);
}

static mr_status check_pages(const mr_step *step, const mr_program *program,
                             const mr_step_sequence *sequence, int32_t group, int32_t n_usable,
                             mr_error *err)
{
    const int32_t *table = sequence->pages[group];
    if (!table)
        return mr_fail(err, MR_ERR_ARGUMENT, "a sequence has no pages in cache group %d", group);
    int32_t first, end;
    mr_step_page_range(&first, &end, step, program, group, sequence);
    for (int32_t i = first; i < end; i++)
        if (table[i] <= MR_SPARE_PAGE || table[i] >= n_usable)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "a sequence uses page %d of cache group %d, which has pages 1 to %d",
                           table[i], group, n_usable - 1);
    return MR_OK;
}

/* Checks the positions that a sequence may write. */
static mr_status check_reach(const mr_packer *packer, const mr_step *step,
                             const mr_step_sequence *sequence, const mr_cache_memory *pools,
                             mr_error *err)
{
    int32_t reach = mr_step_reach(step, sequence);
    if (reach > packer->limits.context - sequence->start)
        return mr_fail(err, MR_ERR_TOO_LONG, "%d tokens at position %d exceed the context of %d",
                       reach, sequence->start, packer->limits.context);
    for (int32_t g = 0; g < step->n_groups; g++)
        MR_TRY(check_pages(step, packer->program, sequence, g, pools[g].n_usable, err));
    return MR_OK;
}

static mr_status count(mr_step *step, const mr_packer *packer, const mr_step_sequence *sequences,
                       int32_t n_sequences, mr_error *err)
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
        mr_step_count(step, s);
    }
    return MR_OK;
}

static mr_status check_round(const mr_packer *packer, const mr_step_sequence *sequences,
                             int32_t n_sequences, int32_t n_drafts, mr_error *err)
{
    const mr_program *program = packer->program;
    if (n_drafts < 0 || n_drafts > program->max_drafts ||
        n_sequences > round_capacity(program, &packer->limits, n_drafts))
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no round of %d sequences with %d drafts",
                       n_sequences, n_drafts);
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++) {
        if (s->n_tokens != 1 || s->n_logits != 1 || s->start == 0 || s->n_drafts > n_drafts ||
            (s->params && !program->drafter.name))
            return mr_fail(err, MR_ERR_ARGUMENT, "sequence %d cannot take part in a round",
                           (int)(s - sequences));
        MR_TRY(check_ids(packer, s->drafts, s->n_drafts, err));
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

/* The header of the step that runs, given that of the sequences alone. */
static mr_step choose_header(const mr_packer *packer, const mr_step *asked, int32_t n_drafts)
{
    const mr_limits *limits = &packer->limits;
    int32_t n = asked->n_sequences;
    bool pads = packer->pads && asked->n_tokens == n && asked->n_logit_rows == n;
    int32_t bucket = pads ? mr_batch_bucket(limits, n) : 0;
    if (n_drafts == 0) return pads ? mr_decode_step(packer->program, bucket) : *asked;
    bucket = MR_MIN(bucket, round_capacity(packer->program, limits, n_drafts));
    mr_step round = mr_round_step(packer->program, MR_MAX(n, bucket), n_drafts, limits->sequences);
    round.key.bucket = bucket;
    return round;
}

mr_status mr_packer_pack(mr_packer *packer, const mr_step_sequence *sequences, int32_t n_sequences,
                         int32_t n_drafts, const mr_cache_memory *pools, mr_error *err)
{
    const mr_program *program = packer->program;
    packer->n_logits = 0;
    mr_step asked, *step = packer->step;
    MR_TRY(count(&asked, packer, sequences, n_sequences, err));
    if (n_drafts) MR_TRY(check_round(packer, sequences, n_sequences, n_drafts, err));
    *step = choose_header(packer, &asked, n_drafts);
    packer->unsettled = packer->drafts = false;
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++) {
        MR_TRY(check_reach(packer, step, s, pools, err));
        packer->unsettled |= s->unsettled > 0;
        packer->drafts |= n_drafts && s->params;
    }
    if (asked.has_states)
        MR_TRY(check_states(&packer->written, sequences, n_sequences, pools[MR_STATE_POOL].n_usable,
                            err));
    mr_step_pack(step, program, sequences, n_sequences);

    int32_t n_tokens = asked.n_tokens + n_sequences * n_drafts;
    for (int32_t g = 0, size = program->block_size; g < step->n_groups; g++) {
        int64_t slot = mr_step_find_conflict(step, n_tokens, g, size, &packer->written);
        if (slot >= 0)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "slot %d of page %d in cache group %d would be written twice",
                           (int)(slot % size), (int)(slot / size), g);
    }
    packer->n_logits = asked.n_logit_rows + n_sequences * n_drafts;
    return MR_OK;
}
