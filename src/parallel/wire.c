#include "parallel/wire.h"

#include "base/error.h"

/* Each array of a message is padded to this. */
enum { ALIGNMENT = 8 };

static void put(mr_buffer *out, const void *items, size_t count, size_t size)
{
    static const char PADDING[ALIGNMENT];
    if (count == 0) return;
    mr_buffer_append(out, items, count * size);
    mr_buffer_append(out, PADDING, MR_ROUND_UP(count * size, ALIGNMENT) - count * size);
}

typedef struct reader {
    const char *next;
    size_t left;
    bool failed;
} reader;

/* Gives NULL for no items, and if they are not there. */
static const void *take(reader *in, int64_t count, size_t size)
{
    in->failed |= count < 0 || MR_ROUND_UP((size_t)count * size, ALIGNMENT) > in->left;
    if (in->failed || count == 0) return NULL;
    const char *items = in->next;
    size_t bytes = MR_ROUND_UP((size_t)count * size, ALIGNMENT);
    in->next += bytes, in->left -= bytes;
    return items;
}

static bool check(reader *in, int32_t value, int32_t least, int32_t most)
{
    in->failed |= value < least || value > most;
    return !in->failed;
}

static mr_status finish(const reader *in, const char *what, mr_error *err)
{
    if (!in->failed && in->left == 0) return MR_OK;
    return mr_fail(err, MR_ERR_FORMAT, "the message with %s is malformed", what);
}

mr_status mr_wire_read(void *out, size_t size, const mr_buffer *message, mr_error *err)
{
    if (message->length != size)
        return mr_fail(err, MR_ERR_FORMAT, "a message has %zu bytes, where %zu were expected",
                       message->length, size);
    if (size) memcpy(out, message->data, size);
    return MR_OK;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

typedef struct step_header {
    int32_t n_sequences, n_drafts;
} step_header;

/* Followed by any tokens, drafts and mr_draft_params, and by the page tables. */
typedef struct sequence_header {
    int32_t n_tokens, start, n_logits, slot, old_state, new_state, unsettled, n_drafts;
    int32_t has_tokens, has_params;
} sequence_header;

/* The entries of each of the sequence's page tables that the packer may read. */
static int64_t table_length(const mr_program *program, const mr_step_sequence *s, int32_t n_drafts)
{
    mr_step step = n_drafts ? mr_round_step(program, 0, n_drafts, 0) : mr_empty_step(program);
    return MR_DIVIDE_UP((int64_t)s->start + mr_step_reach(&step, s), program->block_size);
}

void mr_wire_write_step(mr_buffer *out, const mr_program *program, mr_wire_step step)
{
    put(out, &(step_header){step.n_sequences, step.n_drafts}, 1, sizeof(step_header));
    for (const mr_step_sequence *s = step.sequences; s < step.sequences + step.n_sequences; s++) {
        sequence_header header = {s->n_tokens,
                                  s->start,
                                  s->n_logits,
                                  s->slot,
                                  s->old_state,
                                  s->new_state,
                                  s->unsettled,
                                  s->n_drafts,
                                  .has_tokens = s->tokens != NULL,
                                  .has_params = s->params != NULL};
        put(out, &header, 1, sizeof header);
        put(out, s->tokens, s->tokens ? s->n_tokens : 0, sizeof *s->tokens);
        put(out, s->drafts, s->n_drafts, sizeof *s->drafts);
        put(out, s->params, header.has_params, sizeof *s->params);
        for (int32_t g = 0; g < program->n_groups; g++)
            put(out, s->pages[g], table_length(program, s, step.n_drafts), sizeof(int32_t));
    }
}

static void read_sequence(mr_step_sequence *s, reader *in, const mr_program *program,
                          const mr_limits *limits, int32_t n_drafts)
{
    const sequence_header *header = take(in, 1, sizeof *header);
    if (!header || !check(in, header->n_tokens, 1, limits->tokens) ||
        !check(in, header->start, 0, limits->context) ||
        !check(in, header->unsettled, 0, MR_MAX_DRAFTS))
        return;
    *s = (mr_step_sequence){.n_tokens = header->n_tokens,
                            .start = header->start,
                            .n_logits = header->n_logits,
                            .slot = header->slot,
                            .old_state = header->old_state,
                            .new_state = header->new_state,
                            .unsettled = header->unsettled,
                            .n_drafts = header->n_drafts};
    s->tokens = take(in, header->has_tokens ? s->n_tokens : 0, sizeof *s->tokens);
    s->drafts = take(in, s->n_drafts, sizeof *s->drafts);
    s->params = take(in, header->has_params != 0, sizeof *s->params);
    for (int32_t g = 0; g < program->n_groups; g++)
        s->pages[g] = take(in, table_length(program, s, n_drafts), sizeof(int32_t));
}

mr_status mr_wire_read_step(mr_wire_step *out, mr_step_sequence *sequences,
                            const mr_buffer *message, const mr_program *program,
                            const mr_limits *limits, mr_error *err)
{
    reader in = {message->data, .left = message->length};
    const step_header *header = take(&in, 1, sizeof *header);
    *out = (mr_wire_step){.sequences = sequences};
    if (header && check(&in, header->n_sequences, 1, limits->sequences) &&
        check(&in, header->n_drafts, 0, program->max_drafts))
        *out = (mr_wire_step){sequences, header->n_sequences, header->n_drafts};
    for (int32_t i = 0; i < out->n_sequences; i++)
        read_sequence(&sequences[i], &in, program, limits, out->n_drafts);
    return finish(&in, "a step", err);
}

/* ---- Samples --------------------------------------------------------------------------------- */

/* Followed by any adjustments, revisions and mask. */
typedef struct sample_header {
    uint64_t noise;
    int32_t row, slot, forced, draft, top_k, logprobs, n_top, n_adjustments, n_revisions;
    int32_t same_adjustments; /* as the sample before, like the rows of a round */
    int32_t has_mask;
    float temperature, top_p, min_p;
} sample_header;

void mr_wire_write_samples(mr_buffer *out, const mr_sample *samples, int32_t n_samples,
                           int32_t vocabulary)
{
    put(out, &n_samples, 1, sizeof n_samples);
    for (const mr_sample *s = samples; s < samples + n_samples; s++) {
        bool same = s > samples && s->adjustments == s[-1].adjustments &&
                    s->n_adjustments == s[-1].n_adjustments;
        sample_header header = {s->noise,         s->row,         s->slot,     s->forced,
                                s->draft,         s->top_k,       s->logprobs, s->n_top,
                                s->n_adjustments, s->n_revisions, same,        s->mask != NULL,
                                s->temperature,   s->top_p,       s->min_p};
        put(out, &header, 1, sizeof header);
        put(out, s->adjustments, same ? 0 : s->n_adjustments, sizeof *s->adjustments);
        put(out, s->revisions, s->n_revisions, sizeof *s->revisions);
        put(out, s->mask, s->mask ? MR_DIVIDE_UP(vocabulary, 32) : 0, sizeof *s->mask);
    }
}

static void read_sample(mr_sample *s, const mr_sample *before, reader *in, int32_t vocabulary)
{
    const sample_header *header = take(in, 1, sizeof *header);
    if (!header || !check(in, header->n_adjustments, 0, vocabulary) ||
        !check(in, header->top_k, 0, INT32_MAX))
        return;
    *s = (mr_sample){.row = header->row,
                     .slot = header->slot,
                     .forced = header->forced,
                     .temperature = header->temperature,
                     .top_k = header->top_k,
                     .top_p = header->top_p,
                     .min_p = header->min_p,
                     .logprobs = header->logprobs != 0,
                     .n_top = header->n_top,
                     .n_adjustments = header->n_adjustments,
                     .draft = header->draft,
                     .n_revisions = header->n_revisions,
                     .noise = header->noise};
    if (header->same_adjustments && before)
        s->adjustments = before->adjustments, s->n_adjustments = before->n_adjustments;
    else
        s->adjustments = take(in, s->n_adjustments, sizeof *s->adjustments);
    s->revisions = take(in, s->n_revisions, sizeof *s->revisions);
    s->mask = take(in, header->has_mask ? MR_DIVIDE_UP(vocabulary, 32) : 0, sizeof *s->mask);
}

mr_status mr_wire_read_samples(int32_t *n_samples, mr_sample *samples, const mr_buffer *message,
                               int32_t vocabulary, const mr_limits *limits, mr_error *err)
{
    reader in = {message->data, .left = message->length};
    const int32_t *count = take(&in, 1, sizeof *count);
    *n_samples = count && check(&in, *count, 0, limits->logit_rows) ? *count : 0;
    for (int32_t i = 0; i < *n_samples; i++)
        read_sample(&samples[i], i ? &samples[i - 1] : NULL, &in, vocabulary);
    return finish(&in, "samples", err);
}
