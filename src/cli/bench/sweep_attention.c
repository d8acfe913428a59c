/* Times decode attention over shuffled KV pages, direct and split-KV, from short to long
 * contexts. */
#include "cli/bench/sweep.h"

enum { N_HEADS = 16, N_KV_HEADS = 8, HEAD_SIZE = 256, BLOCK_SIZE = 16, LONGEST = 32768 };
enum { HEADS_BYTES = N_HEADS * HEAD_SIZE * sizeof(uint16_t) };

static const int32_t lengths[] = {128, 256, 512, 576, 1024, 2048, 4096, 8192, 16384, LONGEST};

static const struct {
    const char *key;
    mr_attention_form form;
    int32_t partition;
} forms[] = {
    {"direct_us", MR_ATTENTION_DIRECT, 0},     {"auto_us", MR_ATTENTION_AUTO, 0},
    {"split_64_us", MR_ATTENTION_SPLIT, 64},   {"split_128_us", MR_ATTENTION_SPLIT, 128},
    {"split_192_us", MR_ATTENTION_SPLIT, 192}, {"split_256_us", MR_ATTENTION_SPLIT, 256},
    {"split_384_us", MR_ATTENTION_SPLIT, 384}, {"split_512_us", MR_ATTENTION_SPLIT, 512},
};

static const mr_attention_options layer = {.size = sizeof layer,
                                           .n_heads = N_HEADS,
                                           .n_kv_heads = N_KV_HEADS,
                                           .head_size = HEAD_SIZE,
                                           .block_size = BLOCK_SIZE,
                                           .max_context = LONGEST};

/* The attention form is an option of the context, so each form has its own. All read the same
 * memory. */
typedef struct contender {
    mr_context *context;
    mr_operator *attention;
    mr_plan *plan;
} contender;

typedef struct attention_sweep {
    cli_sweep *sweep;
    contender contenders[MR_COUNT(forms)];
    void *queries, *output, *pool;
    const contender *current;
    size_t copy_bytes; /* of one sequence's pages, which are one slice of the pool */
} attention_sweep;

static size_t kv_bytes(int32_t length)
{
    return MR_DIVIDE_UP(length, BLOCK_SIZE) * mr_cache_page_bytes(&layer);
}

static mr_status set_up(attention_sweep *s, mr_error *err)
{
    for (size_t i = 0; i < MR_COUNT(forms); i++) {
        contender *c = &s->contenders[i];
        mr_context_options options = s->sweep->options;
        options.attention = forms[i].form;
        options.attention_partition = forms[i].partition;
        MR_TRY(mr_context_create(&c->context, &options, err));
        MR_TRY(mr_attention_prepare(&c->attention, c->context, &layer, err));
        MR_TRY(mr_plan_create(&c->plan, c->context, LONGEST / BLOCK_SIZE, BLOCK_SIZE, err));
    }
    size_t pool_bytes = 0;
    for (size_t i = 0; i < MR_COUNT(lengths) && lengths[i] <= s->sweep->max_tokens; i++) {
        size_t bytes = kv_bytes(lengths[i]);
        pool_bytes = MR_MAX(pool_bytes, bytes * cli_sweep_copies(s->sweep, bytes));
    }
    MR_TRY(cli_sweep_random(&s->pool, s->sweep, pool_bytes, err));
    MR_TRY(cli_sweep_random(&s->queries, s->sweep, HEADS_BYTES, err));
    MR_TRY(cli_sweep_random(&s->output, s->sweep, HEADS_BYTES, err));
    return mr_context_wait(s->sweep->context, err);
}

static mr_status attend(void *user, int32_t copy, mr_error *err)
{
    const attention_sweep *s = user;
    mr_operator_arguments arguments = {.size = sizeof arguments,
                                       .plan = s->current->plan,
                                       .input = s->queries,
                                       .output = s->output,
                                       .cache = (char *)s->pool + copy * s->copy_bytes};
    return mr_operator_run(s->current->attention, &arguments, err);
}

static mr_status measure(json_t *row, attention_sweep *s, int32_t length, mr_error *err)
{
    int32_t pages[LONGEST / BLOCK_SIZE] = {0}, n_pages = MR_DIVIDE_UP(length, BLOCK_SIZE);
    for (int32_t i = 0; i < n_pages; i++) {
        uint64_t other = mr_mix(i) % (i + 1);
        pages[i] = pages[other];
        pages[other] = i;
    }
    mr_plan_sequence sequence = {length - 1, 1, pages, n_pages};
    s->copy_bytes = kv_bytes(length);

    double us = 0, auto_us = 0;
    for (size_t i = 0; i < MR_COUNT(forms); i++) {
        s->current = &s->contenders[i];
        MR_TRY(mr_plan_set(s->current->plan, &sequence, 1, err));
        MR_TRY(cli_sweep_time(&us, s->sweep, s->current->context,
                              cli_sweep_copies(s->sweep, s->copy_bytes), attend, s, err));
        if (json_object_set_new(row, forms[i].key, json_real(us))) return mr_fail_memory(err);
        if (forms[i].form == MR_ATTENTION_AUTO) auto_us = us;
    }
    json_t *rate = json_real((double)s->copy_bytes / auto_us / 1e3);
    return json_object_set_new(row, "auto_gb_s", rate) ? mr_fail_memory(err) : MR_OK;
}

static mr_status run_lengths(attention_sweep *s, mr_error *err)
{
    MR_TRY(set_up(s, err));
    for (size_t i = 0; i < MR_COUNT(lengths) && lengths[i] <= s->sweep->max_tokens; i++) {
        json_t *row = json_pack("{s:i}", "tokens", lengths[i]);
        MR_TRY(cli_sweep_add(s->sweep, row, err));
        MR_TRY(measure(row, s, lengths[i], err));
    }
    return MR_OK;
}

mr_status cli_sweep_attention(cli_sweep *sweep, mr_error *err)
{
    attention_sweep s = {.sweep = sweep};
    mr_status status = run_lengths(&s, err);
    for (size_t i = 0; i < MR_COUNT(forms); i++) {
        mr_plan_free(s.contenders[i].plan);
        mr_operator_free(s.contenders[i].attention);
        mr_context_free(s.contenders[i].context);
    }
    mr_context_release(sweep->context, s.pool);
    mr_context_release(sweep->context, s.queries);
    mr_context_release(sweep->context, s.output);
    return status;
}
