#include "runner/step.h"

/* ---- The header ------------------------------------------------------------------------------ */

mr_step mr_empty_step(const mr_program *program)
{
    int32_t upkeep = 1 << MR_PASS_DRAFT_CONTEXT | 1 << MR_PASS_DRAFT_STORE;
    return (mr_step){program->n_groups, program->state_bytes > 0, program->max_drafts > 0,
                     .key.passes = 1 << MR_PASS_BODY | (program->drafter.name ? upkeep : 0)};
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

mr_step mr_round_step(const mr_program *program, int32_t n_sequences, int32_t n_drafts,
                      int32_t n_slots)
{
    mr_step step = mr_empty_step(program);
    const mr_step_sequence run = {.n_tokens = 1 + n_drafts, .n_logits = 1 + n_drafts};
    while (step.n_sequences < n_sequences) mr_step_count(&step, &run);
    step.key.passes &= ~(1 << MR_PASS_DRAFT_STORE); /* which must wait for sampling */
    step.key.n_drafts = n_drafts;
    step.first_draft_slot = n_slots;
    if (program->drafter.name) {
        step.n_draft_passes = program->drafter.block_tokens ? 1 : n_drafts;
        step.draft_run = MR_MAX(program->drafter.block_tokens, 1);
    }
    return step;
}

static int32_t run_length(const mr_step *step, const mr_step_sequence *sequence)
{
    return sequence->n_tokens + step->key.n_drafts;
}

int32_t mr_step_reach(const mr_step *step, const mr_step_sequence *sequence)
{
    return sequence->unsettled + MR_MAX(run_length(step, sequence), step->draft_run);
}

/* ---- Layout ---------------------------------------------------------------------------------- */

/* Offsets, in words, of the arrays that each batch has for itself. Those of the draft passes that
 * differ from pass to pass follow each other, `draft_stride` apart. */
typedef struct batch_layout {
    size_t tokens, positions, sequences, first_token, logit_rows;
} batch_layout;

typedef struct layout {
    batch_layout main, draft;
    size_t draft_stride;
    size_t starts, params, accepted; /* of mr_round */
    /* All positions lie together, and the first n_movable of them may be unsettled. Each of those
     * has an entry in `unsettled`: its sequence's slot, or -1. */
    size_t n_movable, unsettled;
    size_t old_states, new_states, first_page[MR_MAX_CACHE_GROUPS], pages;
} layout;

/* Each array starts on 16 bytes. */
static size_t place(size_t *end, size_t n_words)
{
    size_t start = *end;
    *end += MR_ROUND_UP(n_words, 4);
    return start;
}

static int32_t draft_logit_rows(const mr_step *step)
{
    return step->n_draft_passes ? step->n_sequences * step->key.n_drafts / step->n_draft_passes : 0;
}

static layout lay_out(const mr_step *step)
{
    size_t in_round = step->key.n_drafts ? step->n_sequences : 0, end = 0;
    layout at = {.draft_stride = MR_ROUND_UP(in_round * step->draft_run, 4)};
    place(&end, sizeof *step / sizeof(int32_t));
    at.main.tokens = place(&end, step->n_tokens);
    at.draft.tokens = place(&end, step->n_draft_passes * at.draft_stride);
    at.main.positions = place(&end, step->n_tokens);
    at.draft.positions = place(&end, step->n_draft_passes * at.draft_stride);
    at.starts = place(&end, in_round);
    at.n_movable = in_round           ? end - at.main.positions
                   : step->has_rounds ? (size_t)step->n_single
                                      : 0;
    at.unsettled = place(&end, at.n_movable);
    at.main.sequences = place(&end, step->n_tokens);
    at.draft.sequences = place(&end, at.draft_stride);
    at.main.first_token = place(&end, (size_t)step->n_sequences + 1);
    at.draft.first_token = place(&end, in_round ? in_round + 1 : 0);
    at.main.logit_rows = place(&end, step->n_logit_rows);
    at.draft.logit_rows = place(&end, draft_logit_rows(step));
    at.params = place(&end, in_round * sizeof(mr_draft_params) / sizeof(int32_t));
    at.accepted = place(&end, in_round);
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

static void point_to(mr_batch *batch, const int32_t *words, batch_layout at)
{
    batch->tokens = words + at.tokens;
    batch->positions = words + at.positions;
    batch->sequences = words + at.sequences;
    batch->first_token = words + at.first_token;
    batch->logit_rows = words + at.logit_rows;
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
                      .prefill_context = step->prefill_context,
                      .old_states = words + at.old_states,
                      .new_states = words + at.new_states,
                      .pages = words + at.pages};
    point_to(&batch, words, at.main);
    for (int32_t g = 0; g < step->n_groups; g++) batch.first_page[g] = words + at.first_page[g];
    if (step->key.n_drafts)
        batch.round = (mr_round){.n_tokens = step->longest_run,
                                 .starts = words + at.starts,
                                 .params = (const mr_draft_params *)(words + at.params),
                                 .accepted = (int32_t *)words + at.accepted};
    return batch;
}

static batch_layout draft_layout(const layout *at, int32_t pass)
{
    batch_layout own = at->draft;
    own.tokens += pass * at->draft_stride, own.positions += pass * at->draft_stride;
    return own;
}

mr_batch mr_step_draft_batch(const mr_step *step, const void *block, int32_t pass)
{
    layout at = lay_out(step);
    mr_batch batch = mr_step_batch(step, block);
    point_to(&batch, block, draft_layout(&at, pass));
    batch.n_tokens = step->n_sequences * step->draft_run;
    batch.n_logit_rows = draft_logit_rows(step);
    batch.n_single = step->draft_run == 1 ? step->n_sequences : 0;
    batch.longest_run = step->draft_run;
    batch.round.first_draft = pass;
    if (pass > 0) batch.old_states = batch.new_states;
    return batch;
}

mr_step_positions mr_step_unsettled(const mr_step *step, void *block)
{
    layout at = lay_out(step);
    int32_t *words = block;
    return (mr_step_positions){words + at.main.positions, words + at.unsettled,
                               (int32_t)at.n_movable};
}

/* ---- Packing --------------------------------------------------------------------------------- */

/* A step that is being packed, and the sequence whose turn it is. */
typedef struct packing {
    mr_step *step;
    int32_t *words;
    layout at;
    const mr_program *program;
    const mr_step_sequence *sequence;
    int32_t index;
    bool is_padding;
} packing;

void mr_step_page_range(int32_t *first, int32_t *end, const mr_step *step,
                        const mr_program *program, int32_t group, const mr_step_sequence *sequence)
{
    *first = mr_window_start(sequence->start, program->groups[group].window) / program->block_size;
    *end = (sequence->start + mr_step_reach(step, sequence) - 1) / program->block_size + 1;
}

/* Appends the part of a page table that the step uses. */
static void pack_table(const packing *p, int32_t group)
{
    int32_t first, end, *table = p->words + p->at.pages + p->step->n_pages;
    mr_step_page_range(&first, &end, p->step, p->program, group, p->sequence);
    if (p->is_padding)
        for (int32_t i = 0; i < end - first; i++) table[i] = MR_SPARE_PAGE;
    else
        memcpy(table, p->sequence->pages[group] + first, (end - first) * sizeof *table);
    p->step->n_pages += end - first;
    p->words[p->at.first_page[group] + p->index] = p->step->n_pages - end;
}

/* Token i of the sequence's run, as mr_batch.tokens has it. */
static int32_t token_at(const packing *p, int32_t i)
{
    const mr_step_sequence *sequence = p->sequence;
    if (i < sequence->n_tokens) return sequence->tokens ? sequence->tokens[i] : -1 - sequence->slot;
    if (sequence->params)
        return -1 - (p->step->first_draft_slot + p->index * MR_MAX_DRAFTS + i - 1);
    return i <= sequence->n_drafts ? sequence->drafts[i - 1] : 0;
}

static void pack_position(const packing *p, size_t word, int32_t offset)
{
    p->words[word] = p->sequence->start + offset;
    if (p->sequence->unsettled)
        p->words[p->at.unsettled + word - p->at.main.positions] = p->sequence->slot;
}

static void pack_token(const packing *p, batch_layout at, int32_t t, int32_t token, int32_t offset)
{
    p->words[at.tokens + t] = token;
    p->words[at.sequences + t] = p->index;
    p->words[at.first_token + p->index + 1] = t + 1;
    pack_position(p, at.positions + t, offset);
}

/* The sequence's part of a round's own arrays, and of the batches that mr_program_drafter
 * describes.
 */
static void pack_round(const packing *p)
{
    const mr_program_drafter *drafter = &p->program->drafter;
    int32_t s = p->index, run = p->step->draft_run,
            n_rows = draft_logit_rows(p->step) / p->step->n_sequences;
    pack_position(p, p->at.starts + s, 0);
    p->words[p->at.accepted + s] = 0;
    const mr_draft_params *params =
        p->sequence->params ? p->sequence->params : &(mr_draft_params){.top_p = 1};
    memcpy((char *)(p->words + p->at.params) + s * sizeof *params, params, sizeof *params);

    p->words[p->at.draft.first_token] = 0;
    for (int32_t pass = 0; pass < p->step->n_draft_passes; pass++)
        for (int32_t i = 0; i < run; i++)
            pack_token(p, draft_layout(&p->at, pass), s * run + i,
                       i == 0 ? token_at(p, pass) : drafter->mask_token,
                       drafter->holds_position ? 0 : pass + i);
    for (int32_t i = 0; i < n_rows; i++)
        p->words[p->at.draft.logit_rows + s * n_rows + i] = s * run + (run > 1) + i;
}

void mr_step_pack(mr_step *step, const mr_program *program, const mr_step_sequence *sequences,
                  int32_t n_sequences)
{
    packing p = {step, (int32_t *)step, lay_out(step), .program = program};
    mr_step_sequence padding = PADDING;
    padding.start = step->key.n_drafts > 0; /* a drafter has nothing to attend to at position 0 */
    step->n_pages = step->prefill_context = p.words[p.at.main.first_token] = 0;
    for (size_t i = 0; i < p.at.n_movable; i++) p.words[p.at.unsettled + i] = -1;

    for (int32_t t = 0, row = 0; p.index < step->n_sequences; p.index++) {
        p.is_padding = p.index >= n_sequences;
        const mr_step_sequence *sequence = p.sequence =
            p.is_padding ? &padding : &sequences[p.index];
        for (int32_t i = 0; i < run_length(step, sequence); i++, t++) {
            pack_token(&p, p.at.main, t, token_at(&p, i), i);
            if (i >= sequence->n_tokens - sequence->n_logits)
                p.words[p.at.main.logit_rows + row++] = t;
        }
        if (step->key.n_drafts) pack_round(&p);
        if (p.index >= step->n_single)
            step->prefill_context += MR_MIN(sequence->start + mr_step_reach(step, sequence),
                                            INT32_MAX - step->prefill_context);
        for (int32_t g = 0; g < step->n_groups; g++) pack_table(&p, g);
        if (!step->has_states) continue;
        p.words[p.at.old_states + p.index] =
            sequence->start > 0 ? sequence->old_state : MR_SPARE_STATE;
        p.words[p.at.new_states + p.index] = sequence->new_state;
    }
}
