#include "step.h"

static void assign_pages(trial *t, step *st, const step_spec *spec, int32_t block_size,
                         int32_t window)
{
    const int32_t *first_page = st->batch.first_page[st->group];
    int32_t *pages = random_order(t, st->n_entries + 2);
    st->n_pages = st->n_entries + 3;
    for (int32_t i = 0; i < st->n_entries; i++) pages[i]++;
    for (int32_t s = 0; window && s < st->batch.n_sequences; s++)
        for (int32_t i = 0; i < (spec->runs[s].start - window + 1) / block_size; i++)
            pages[first_page[s] + i] = 0;
    st->batch.pages = pages;
}

step make_step(trial *t, const step_spec *spec, int32_t block_size, int32_t window, int32_t group)
{
    step st = {.group = group};
    mr_batch *batch = &st.batch;
    int32_t *first_token = host_array(t, MAX_RUNS + 1, sizeof(int32_t));
    int32_t *first_page = host_array(t, MAX_RUNS, sizeof(int32_t));
    for (const run *r = spec->runs; r < spec->runs + MAX_RUNS && r->n_tokens; r++) {
        first_page[batch->n_sequences] = st.n_entries;
        st.n_entries += MR_DIVIDE_UP(r->start + r->n_tokens, block_size);
        batch->n_tokens += r->n_tokens;
        batch->n_single += r->n_tokens == 1 && batch->n_single == batch->n_sequences;
        if (batch->n_single <= batch->n_sequences) batch->prefill_context += r->start + r->n_tokens;
        batch->longest_run = MR_MAX(batch->longest_run, r->n_tokens);
        first_token[++batch->n_sequences] = batch->n_tokens;
    }

    int32_t *positions = host_array(t, batch->n_tokens, sizeof(int32_t));
    int32_t *sequences = host_array(t, batch->n_tokens, sizeof(int32_t));
    for (int32_t s = 0; s < batch->n_sequences; s++)
        for (int32_t i = 0; i < spec->runs[s].n_tokens; i++) {
            positions[first_token[s] + i] = spec->runs[s].start + i;
            sequences[first_token[s] + i] = s;
        }
    batch->tokens = host_array(t, batch->n_tokens, sizeof(int32_t));
    batch->positions = positions;
    batch->sequences = sequences;
    batch->first_token = first_token;
    batch->first_page[group] = first_page;
    assign_pages(t, &st, spec, block_size, window);
    return st;
}

step make_plain_step(trial *t, int32_t n_tokens)
{
    step_spec spec = {.runs = {{0, n_tokens}}};
    for (int32_t i = 0; n_tokens <= 16 && i < n_tokens; i++) spec.runs[i] = (run){0, 1};
    return make_step(t, &spec, 16, 0, 0);
}

static const int32_t *put_integers(side *s, const int32_t *values, int32_t count)
{
    return put(s, values, count * sizeof *values);
}

mr_batch put_batch(side *s, const step *st, int32_t page_shift)
{
    const mr_batch *host = &st->batch;
    int32_t *pages = host_array(s->trial, st->n_entries, sizeof *pages);
    for (int32_t i = 0; i < st->n_entries; i++) pages[i] = host->pages[i] + page_shift;

    mr_batch batch = *host;
    batch.tokens = put_integers(s, host->tokens, host->n_tokens);
    batch.positions = put_integers(s, host->positions, host->n_tokens);
    batch.sequences = put_integers(s, host->sequences, host->n_tokens);
    batch.first_token = put_integers(s, host->first_token, host->n_sequences + 1);
    batch.logit_rows = put_integers(s, host->logit_rows, host->n_logit_rows);
    batch.first_page[st->group] = put_integers(s, host->first_page[st->group], host->n_sequences);
    batch.pages = put_integers(s, pages, st->n_entries);
    batch.slots = put_integers(s, host->slots, host->slots ? MAX_RUNS : 0);
    return batch;
}
