#include "runner/step.h"

/* ---- The header ------------------------------------------------------------------------------ */

mr_step mr_empty_step(const mr_program *program)
{
    return (mr_step){program->n_groups, program->state_bytes > 0, .key.passes = 1 << MR_PASS_BODY};
}

void mr_step_count(mr_step *step, const mr_step_sequence *sequence)
{
    step->n_single += sequence->n_tokens == 1 && step->n_single == step->n_sequences;
    step->n_sequences++;
    step->n_tokens += sequence->n_tokens;
    step->n_logit_rows += sequence->n_logits;
    step->longest_run = MR_MAX(step->longest_run, sequence->n_tokens);
    if (sequence->n_logits) step->key.passes |= 1 << MR_PASS_HEAD;
}

static const mr_step_sequence PADDING = {
    .tokens = (const int32_t[]){0}, .n_tokens = 1, .n_logits = 1, .new_state = MR_SPARE_STATE};

mr_step mr_decode_step(const mr_program *program, int32_t bucket)
{
    mr_step step = mr_empty_step(program);
    while (step.n_sequences < bucket) mr_step_count(&step, &PADDING);
    step.key.bucket = bucket;
    return step;
}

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

static layout lay_out(const mr_step *step)
{
    layout at = {0};
    size_t end = 0;
    place(&end, sizeof *step / sizeof(int32_t));
    at.tokens = place(&end, step->n_tokens);
    at.positions = place(&end, step->n_tokens);
    at.sequences = place(&end, step->n_tokens);
    at.first_token = place(&end, (size_t)step->n_sequences + 1);
    at.logit_rows = place(&end, step->n_logit_rows);
    at.old_states = place(&end, step->has_states ? step->n_sequences : 0);
    at.new_states = place(&end, step->has_states ? step->n_sequences : 0);
    for (int32_t g = 0; g < step->n_groups; g++) at.first_page[g] = place(&end, step->n_sequences);
    at.pages = end;
    return at;
}

size_t mr_step_bytes(const mr_step *step)
{
    return (lay_out(step).pages + step->n_pages) * sizeof(int32_t);
}

mr_batch mr_step_batch(const mr_step *step, const void *block)
{
    layout at = lay_out(step);
    const int32_t *words = block;
    mr_batch batch = {.n_tokens = step->n_tokens,
                      .n_sequences = step->n_sequences,
                      .n_logit_rows = step->n_logit_rows,
                      .n_single = step->n_single,
                      .longest_run = step->longest_run,
                      .tokens = words + at.tokens,
                      .positions = words + at.positions,
                      .sequences = words + at.sequences,
                      .first_token = words + at.first_token,
                      .logit_rows = words + at.logit_rows,
                      .old_states = words + at.old_states,
                      .new_states = words + at.new_states,
                      .pages = words + at.pages};
    for (int32_t g = 0; g < step->n_groups; g++) batch.first_page[g] = words + at.first_page[g];
    return batch;
}

/* ---- Packing --------------------------------------------------------------------------------- */

void mr_step_page_range(int32_t *first, int32_t *end, const mr_program *program, int32_t group,
                        const mr_step_sequence *sequence)
{
    *first = mr_window_start(sequence->start, program->groups[group].window) / program->block_size;
    *end = (sequence->start + sequence->n_tokens - 1) / program->block_size + 1;
}

/* Appends the part of a page table that the step uses, and gives its mr_batch.first_page. */
static int32_t pack_table(mr_step *step, int32_t *pages, const mr_program *program, int32_t group,
                          const mr_step_sequence *sequence)
{
    int32_t first, end;
    mr_step_page_range(&first, &end, program, group, sequence);
    const int32_t *table =
        sequence == &PADDING ? &(int32_t){MR_SPARE_PAGE} : sequence->pages[group];
    memcpy(pages + step->n_pages, table + first, (end - first) * sizeof *table);
    step->n_pages += end - first;
    return step->n_pages - end;
}

void mr_step_pack(mr_step *step, const mr_program *program, const mr_step_sequence *sequences,
                  int32_t n_sequences)
{
    layout at = lay_out(step);
    int32_t *words = (int32_t *)step, t = 0, row = 0;
    step->n_pages = 0;
    for (int32_t s = 0; s < step->n_sequences; s++) {
        const mr_step_sequence *sequence = s < n_sequences ? &sequences[s] : &PADDING;
        words[at.first_token + s] = t;
        for (int32_t i = 0; i < sequence->n_tokens; i++, t++) {
            words[at.tokens + t] = sequence->tokens ? sequence->tokens[i] : -1 - sequence->slot;
            words[at.positions + t] = sequence->start + i;
            words[at.sequences + t] = s;
            if (i >= sequence->n_tokens - sequence->n_logits) words[at.logit_rows + row++] = t;
        }
        for (int32_t g = 0; g < step->n_groups; g++)
            words[at.first_page[g] + s] = pack_table(step, words + at.pages, program, g, sequence);
        if (!step->has_states) continue;
        words[at.old_states + s] = sequence->start > 0 ? sequence->old_state : MR_SPARE_STATE;
        words[at.new_states + s] = sequence->new_state;
    }
    words[at.first_token + step->n_sequences] = t;
}

/* ---- Conflicting writes ---------------------------------------------------------------------- */

/* A power of two, so that the set stays at most half full. */
size_t mr_write_set_size(int32_t n_members)
{
    size_t size = 2;
    while (size < 2 * (size_t)n_members) size *= 2;
    return size;
}

void mr_write_set_clear(mr_write_set *set, int32_t n_members)
{
    set->size = mr_write_set_size(n_members);
    memset(set->entries, 0, set->size * sizeof *set->entries);
}

/* Open addressing. An entry holds its member plus one, so that zero means empty. */
bool mr_write_set_has(mr_write_set *set, uint64_t member, bool add)
{
    size_t at = mr_mix(member) & (set->size - 1);
    for (; set->entries[at]; at = (at + 1) & (set->size - 1))
        if (set->entries[at] == member + 1) return true;
    if (add) set->entries[at] = member + 1;
    return false;
}

int64_t mr_step_find_conflict(const mr_step *step, int32_t n_tokens, int32_t group,
                              int32_t block_size, mr_write_set *set)
{
    mr_batch batch = mr_step_batch(step, step);
    mr_write_set_clear(set, n_tokens);
    for (int32_t t = 0; t < n_tokens; t++) {
        int32_t position = batch.positions[t];
        int64_t page = mr_batch_page(&batch, group, batch.sequences[t], position / block_size);
        int64_t slot = page * block_size + position % block_size;
        if (mr_write_set_has(set, slot, true)) return slot;
    }
    return -1;
}
