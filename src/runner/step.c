#include "runner/step.h"

#include "base/error.h"
#include "base/memory.h"

/* ---- Layout ---------------------------------------------------------------------------------- */

/* Offsets of a batch's arrays in the block, in words. */
typedef struct layout {
    size_t tokens, positions, sequences, first_token, logit_rows, old_states, new_states;
    size_t first_page[MR_MAX_CACHE_GROUPS];
    size_t pages;
} layout;

/* Each array starts on 16 bytes. */
static size_t place(size_t *end, size_t n_words)
{
    size_t start = *end;
    *end += MR_ROUND_UP(n_words, 4);
    return start;
}

static layout lay_out(const mr_batch *counts, const mr_program *program)
{
    layout at = {0};
    size_t end = 0;
    at.tokens = place(&end, counts->n_tokens);
    at.positions = place(&end, counts->n_tokens);
    at.sequences = place(&end, counts->n_tokens);
    at.first_token = place(&end, (size_t)counts->n_sequences + 1);
    at.logit_rows = place(&end, counts->n_logit_rows);
    at.old_states = place(&end, program->state_bytes ? counts->n_sequences : 0);
    at.new_states = place(&end, program->state_bytes ? counts->n_sequences : 0);
    for (int32_t g = 0; g < program->n_groups; g++)
        at.first_page[g] = place(&end, counts->n_sequences);
    at.pages = end;
    return at;
}

mr_batch mr_step_batch(const mr_step *step, const mr_batch *counts, const int32_t *block)
{
    layout at = lay_out(counts, step->program);
    mr_batch batch = *counts;
    batch.tokens = block + at.tokens;
    batch.positions = block + at.positions;
    batch.sequences = block + at.sequences;
    batch.first_token = block + at.first_token;
    batch.logit_rows = block + at.logit_rows;
    batch.old_states = block + at.old_states;
    batch.new_states = block + at.new_states;
    for (int32_t g = 0; g < step->program->n_groups; g++)
        batch.first_page[g] = block + at.first_page[g];
    batch.pages = block + at.pages;
    return batch;
}

size_t mr_step_bytes(const mr_program *program, const mr_limits *limits)
{
    mr_batch largest = {.n_tokens = limits->tokens,
                        .n_sequences = mr_limits_with_drafts(*limits).sequences,
                        .n_logit_rows = limits->logit_rows};
    size_t table = MR_DIVIDE_UP((size_t)limits->context, program->block_size);
    size_t n_pages = table * largest.n_sequences * program->n_groups;
    return (lay_out(&largest, program).pages + n_pages) * sizeof(int32_t);
}

int32_t mr_batch_bucket(const mr_limits *limits, int32_t n_sequences)
{
    int32_t size = 1;
    while (size < n_sequences) size += size < 8 ? size : size < 32 ? 8 : size < 64 ? 16 : 32;
    int32_t largest = MR_MIN(limits->sequences, MR_MIN(limits->tokens, limits->logit_rows));
    return MR_MIN(size, largest);
}

/* Entries for a hash set that stays at most half full. */
static size_t set_size(int32_t n_members)
{
    size_t size = 2;
    while (size < 2 * (size_t)n_members) size *= 2;
    return size;
}

mr_status mr_step_init(mr_step *step, const mr_program *program, const mr_limits *limits, bool pads,
                       mr_error *err)
{
    *step = (mr_step){.program = program, .limits = *limits, .pads = pads};
    step->block = mr_alloc(mr_step_bytes(program, limits), 1);
    step->written = mr_alloc(set_size(limits->tokens), sizeof *step->written);
    return step->block && step->written ? MR_OK : mr_fail_memory(err);
}

void mr_step_release(mr_step *step)
{
    mr_free(step->block);
    mr_free(step->written);
}

/* ---- Checks ---------------------------------------------------------------------------------- */

static mr_status check_sequence(const mr_step *step, const mr_step_sequence *sequence,
                                mr_error *err)
{
    int32_t n = sequence->n_tokens, vocabulary = step->program->vocabulary;
    if (n < 1 || sequence->start < 0 || sequence->n_logits < 0 || sequence->n_logits > n)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "a sequence cannot add %d tokens at position %d with %d rows of logits", n,
                       sequence->start, sequence->n_logits);
    if (n > step->limits.context - sequence->start)
        return mr_fail(err, MR_ERR_TOO_LONG, "%d tokens at position %d exceed the context of %d", n,
                       sequence->start, step->limits.context);
    if (!sequence->tokens) {
        if (n == 1 && sequence->slot >= 0 && sequence->slot < step->limits.sequences) return MR_OK;
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "cannot take %d tokens from slot %d: there are %d slots of one token", n,
                       sequence->slot, step->limits.sequences);
    }
    for (int32_t i = 0; i < n; i++)
        if (sequence->tokens[i] < 0 || sequence->tokens[i] >= vocabulary)
            return mr_fail(err, MR_ERR_ARGUMENT, "token id %d is outside the vocabulary of %d",
                           sequence->tokens[i], vocabulary);
    return MR_OK;
}

static mr_status count(mr_batch *counts, const mr_step *step, const mr_step_sequence *sequences,
                       int32_t n_sequences, mr_error *err)
{
    const mr_limits *limits = &step->limits;
    if (n_sequences < 1 || n_sequences > limits->sequences)
        return mr_fail(err, MR_ERR_ARGUMENT, "a step takes 1 to %d sequences, not %d",
                       limits->sequences, n_sequences);
    *counts = (mr_batch){.n_sequences = n_sequences};
    for (int32_t s = 0; s < n_sequences; s++) {
        const mr_step_sequence *sequence = &sequences[s];
        MR_TRY(check_sequence(step, sequence, err));
        if (sequence->n_tokens > limits->tokens - counts->n_tokens)
            return mr_fail(err, MR_ERR_ARGUMENT, "a step takes at most %d tokens", limits->tokens);
        if (sequence->n_logits > limits->logit_rows - counts->n_logit_rows)
            return mr_fail(err, MR_ERR_ARGUMENT, "a step gives at most %d rows of logits",
                           limits->logit_rows);
        if (sequence->n_tokens == 1 && counts->n_single++ != s)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "sequences of one token must come first in a step");
        counts->n_tokens += sequence->n_tokens;
        counts->n_logit_rows += sequence->n_logits;
        counts->longest_run = MR_MAX(counts->longest_run, sequence->n_tokens);
    }
    return MR_OK;
}

/* The entry that holds a member, which is not zero, or else the empty one where it belongs. */
static uint64_t *find_entry(uint64_t *set, size_t size, uint64_t member)
{
    size_t at = mr_mix(member) & (size - 1);
    while (set[at] && set[at] != member) at = (at + 1) & (size - 1);
    return &set[at];
}

/* Adds a member, unless the set has it already. */
static bool add_new(uint64_t *set, size_t size, uint64_t member)
{
    uint64_t *entry = find_entry(set, size, member);
    bool is_new = *entry == 0;
    *entry = member;
    return is_new;
}

/* Two tokens that wrote one slot would race, and quietly spoil both their sequences. */
static mr_status check_writes(const mr_step *step, const mr_batch *batch, int32_t n_tokens,
                              int32_t group, mr_error *err)
{
    size_t size = set_size(n_tokens);
    memset(step->written, 0, size * sizeof *step->written);
    int32_t block_size = step->program->block_size;
    for (int32_t t = 0; t < n_tokens; t++) {
        int32_t position = batch->positions[t], row = position % block_size;
        int32_t page = mr_batch_page(batch, group, batch->sequences[t], position / block_size);
        if (!add_new(step->written, size, (uint64_t)page * block_size + row))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "slot %d of page %d in cache group %d would be written twice", row, page,
                           group);
    }
    return MR_OK;
}

static mr_status check_state(int32_t state, int32_t n_usable, mr_error *err)
{
    if (state > MR_SPARE_STATE && state < n_usable) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "a sequence uses state %d, but there are states 1 to %d",
                   state, n_usable - 1);
}

static mr_status check_states(const mr_step *step, const mr_step_sequence *sequences,
                              int32_t n_sequences, int32_t n_usable, mr_error *err)
{
    size_t size = set_size(n_sequences);
    memset(step->written, 0, size * sizeof *step->written);
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++) {
        MR_TRY(check_state(s->new_state, n_usable, err));
        if (!add_new(step->written, size, s->new_state))
            return mr_fail(err, MR_ERR_ARGUMENT, "state %d would be written twice", s->new_state);
    }
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++) {
        if (s->start == 0 || s->old_state == s->new_state) continue;
        MR_TRY(check_state(s->old_state, n_usable, err));
        if (*find_entry(step->written, size, s->old_state))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "state %d would be written while another sequence reads it",
                           s->old_state);
    }
    return MR_OK;
}

/* ---- Packing --------------------------------------------------------------------------------- */

static const mr_step_sequence *sequence_or_padding(const mr_step_sequence *sequences,
                                                   int32_t n_sequences, int32_t index)
{
    static const int32_t TOKEN = 0;
    static const mr_step_sequence PADDING = {
        .tokens = &TOKEN, .n_tokens = 1, .n_logits = 1, .new_state = MR_SPARE_STATE};
    return index < n_sequences ? &sequences[index] : &PADDING;
}

static void pack_tokens(int32_t *block, const layout *at, const mr_step_sequence *sequences,
                        int32_t n_sequences, int32_t n_padded)
{
    int32_t t = 0, row = 0;
    for (int32_t s = 0; s < n_padded; s++) {
        const mr_step_sequence *sequence = sequence_or_padding(sequences, n_sequences, s);
        block[at->first_token + s] = t;
        for (int32_t i = 0; i < sequence->n_tokens; i++, t++) {
            block[at->tokens + t] = sequence->tokens ? sequence->tokens[i] : -1 - sequence->slot;
            block[at->positions + t] = sequence->start + i;
            block[at->sequences + t] = s;
            if (i >= sequence->n_tokens - sequence->n_logits) block[at->logit_rows + row++] = t;
        }
    }
    block[at->first_token + n_padded] = t;
}

static void pack_states(int32_t *block, const layout *at, const mr_step_sequence *sequences,
                        int32_t n_sequences, int32_t n_padded)
{
    for (int32_t s = 0; s < n_padded; s++) {
        const mr_step_sequence *sequence = sequence_or_padding(sequences, n_sequences, s);
        block[at->old_states + s] = sequence->start > 0 ? sequence->old_state : MR_SPARE_STATE;
        block[at->new_states + s] = sequence->new_state;
    }
}

/* Appends the part of a sequence's page table that the step reads or writes. */
static mr_status pack_table(int32_t *first_page, int32_t *pages, int32_t *n_pages,
                            const mr_program *program, const mr_step_sequence *sequence,
                            int32_t group, int32_t n_usable, mr_error *err)
{
    const int32_t *table = sequence->pages[group];
    if (!table)
        return mr_fail(err, MR_ERR_ARGUMENT, "a sequence has no pages in cache group %d", group);
    int32_t first =
        mr_window_start(sequence->start, program->groups[group].window) / program->block_size;
    int32_t end = (sequence->start + sequence->n_tokens - 1) / program->block_size + 1;
    for (int32_t i = first; i < end; i++)
        if (table[i] <= MR_SPARE_PAGE || table[i] >= n_usable)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "a sequence uses page %d of cache group %d, which has pages 1 to %d",
                           table[i], group, n_usable - 1);
    memcpy(pages + *n_pages, table + first, (end - first) * sizeof *table);
    *first_page = *n_pages - first;
    *n_pages += end - first;
    return MR_OK;
}

/* Whether a step can run as a decode step with a sequence for each token, as when it checks drafts.
 * That replays a recording, and splits long contexts as prefill does not. */
static bool can_chain(const mr_step *step, const mr_batch *asked)
{
    return step->pads && !step->program->state_bytes && asked->n_tokens <= MR_MAX_VERIFIED_TOKENS &&
           asked->n_logit_rows == asked->n_tokens && asked->longest_run > 1;
}

static int32_t chain(mr_step_sequence links[MR_MAX_VERIFIED_TOKENS],
                     const mr_step_sequence *sequences, int32_t n_sequences)
{
    int32_t n = 0;
    for (const mr_step_sequence *s = sequences; s < sequences + n_sequences; s++)
        for (int32_t i = 0; i < s->n_tokens; i++, n++) {
            links[n] = *s;
            links[n].tokens = s->tokens ? s->tokens + i : NULL;
            links[n].start += i;
            links[n].n_tokens = links[n].n_logits = 1;
        }
    return n;
}

mr_status mr_step_pack(mr_step *step, const mr_step_sequence *sequences, int32_t n_sequences,
                       const mr_cache_memory *pools, mr_error *err)
{
    step->n_words = step->n_logits = 0;
    mr_batch asked;
    MR_TRY(count(&asked, step, sequences, n_sequences, err));
    mr_step_sequence links[MR_MAX_VERIFIED_TOKENS];
    mr_limits limits = step->limits;
    bool verifies_drafts = can_chain(step, &asked);
    if (verifies_drafts) {
        n_sequences = chain(links, sequences, n_sequences);
        sequences = links;
        limits.sequences = MR_MAX_VERIFIED_TOKENS;
    }
    bool decodes = asked.n_tokens == n_sequences && asked.n_logit_rows == n_sequences;
    step->bucket = step->pads && decodes ? mr_batch_bucket(&limits, n_sequences) : 0;
    step->counts = step->bucket ? mr_decode_counts(step->bucket) : asked;
    step->counts.verifies_drafts = verifies_drafts;

    layout at = lay_out(&step->counts, step->program);
    mr_batch batch = mr_step_batch(step, &step->counts, step->block);
    pack_tokens(step->block, &at, sequences, n_sequences, batch.n_sequences);
    if (step->program->state_bytes) {
        MR_TRY(check_states(step, sequences, n_sequences, pools[MR_STATE_POOL].n_usable, err));
        pack_states(step->block, &at, sequences, n_sequences, batch.n_sequences);
    }
    int32_t *pages = step->block + at.pages, n_pages = 0;
    for (int32_t g = 0; g < step->program->n_groups; g++) {
        int32_t *first_page = step->block + at.first_page[g];
        for (int32_t s = 0; s < n_sequences; s++)
            MR_TRY(pack_table(&first_page[s], pages, &n_pages, step->program, &sequences[s], g,
                              pools[g].n_usable, err));
        for (int32_t s = n_sequences; s < batch.n_sequences; s++) {
            first_page[s] = n_pages;
            pages[n_pages++] = MR_SPARE_PAGE;
        }
        MR_TRY(check_writes(step, &batch, asked.n_tokens, g, err));
    }
    step->n_words = at.pages + n_pages;
    step->n_logits = asked.n_logit_rows;
    return MR_OK;
}
