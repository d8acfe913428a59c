/* N-gram embeddings: a look-up by the hashes of the last few tokens, one GEMM for the keys and the
 * value, and their gate into the residual streams.
 *
 * Ranks divide the hash heads, so that together they hold the table once. They gather its rows, and
 * each runs the rest whole. */
#include <inttypes.h>

#include "model/blocks/blocks.h"

#define EMBEDDING "ple.ple_embedding."

/* ---- The hash -------------------------------------------------------------------------------- */

/* Every head of one table, as the checkpoint stores them. */
typedef struct hash_heads {
    int32_t count;
    int64_t *sizes, *offsets;
    int64_t table_rows;
} hash_heads;

static uint32_t next_prime(uint32_t after)
{
    if (after < 2) return 2;
    for (uint32_t n = (after + 1) | 1;; n += 2) {
        uint32_t divisor = 3;
        while (divisor * divisor <= n && n % divisor != 0) divisor += 2;
        if (divisor * divisor > n) return n;
    }
}

/* The heads of all the model's tables have the successive primes from base_rows on as sizes. */
static void derive_heads(hash_heads *heads, const mr_ngram_shape *shape)
{
    uint32_t prime = shape->base_rows - 1;
    int64_t rows = 0;
    for (int32_t i = 0; i < shape->number * heads->count; i++) prime = next_prime(prime);
    for (int32_t h = 0; h < heads->count; h++) {
        heads->offsets[h] = rows;
        rows += heads->sizes[h] = prime = next_prime(prime);
    }
    heads->table_rows = MR_ROUND_UP(rows, shape->row_unit);
}

static mr_status load_heads(hash_heads *heads, mr_builder *b, const mr_ngram_shape *shape)
{
    heads->count = mr_ngram_heads(shape);
    heads->sizes = mr_source_alloc(b->source, 2 * (size_t)heads->count, sizeof *heads->sizes);
    if (!heads->sizes) return MR_ERR_MEMORY;
    heads->offsets = heads->sizes + heads->count;
    derive_heads(heads, shape);
    mr_name sizes = mr_make_name("%s" EMBEDDING "ngram_heads_vocab_sizes", b->path.text),
            offsets = mr_make_name("%s" EMBEDDING "ngram_heads_offsets", b->path.text);
    MR_TRY(mr_source_integers(heads->sizes, b->source, sizes, heads->count, heads->table_rows));
    MR_TRY(mr_source_integers(heads->offsets, b->source, offsets, heads->count, heads->table_rows));
    for (int32_t h = 0; h < heads->count; h++)
        if (!heads->sizes[h] || heads->offsets[h] + heads->sizes[h] > heads->table_rows)
            return mr_fail(b->source->err, MR_ERR_FORMAT,
                           "%s[%d] is %" PRId64 ", which from row %" PRId64 " on is no part of a "
                           "table of %" PRId64 " rows",
                           sizes.text, h, heads->sizes[h], heads->offsets[h], heads->table_rows);
    return MR_OK;
}

/* They are odd, from SplitMix64, and small enough that no product with a token overflows. */
static mr_status load_multipliers(mr_ngram_embed_op *op, mr_builder *b, const mr_ngram_shape *shape)
{
    int64_t most = INT64_MAX / b->architecture->vocabulary, multipliers[MR_MAX_NGRAM];
    uint64_t seed = shape->seed + UINT64_C(10007) * shape->number;
    for (int32_t i = 0; i < op->ngram_size; i++) {
        seed += UINT64_C(0x9E3779B97F4A7C15);
        multipliers[i] = 2 * (int64_t)(mr_mix(seed) % (uint64_t)(most / 2)) + 1;
    }
    MR_TRY(mr_source_integers(multipliers, b->source,
                              mr_make_name("%s" EMBEDDING "layer_multipliers", b->path.text),
                              op->ngram_size, most));
    for (int32_t i = 0; i < op->ngram_size; i++) op->multipliers[i] = multipliers[i];
    return MR_OK;
}

/* ---- The operators --------------------------------------------------------------------------- */

/* Gives the operator its own heads, and the rows that they span. */
static mr_status load_table(mr_ngram_embed_op *op, mr_builder *b, const mr_ngram_shape *shape,
                            mr_interval own)
{
    hash_heads all;
    MR_TRY(load_heads(&all, b, shape));
    int64_t first = own.first ? all.table_rows : 0;
    int64_t end = own.first + own.count < all.count ? 0 : all.table_rows;
    for (int32_t h = own.first; h < own.first + own.count; h++) {
        first = MR_MIN(first, all.offsets[h]);
        end = MR_MAX(end, all.offsets[h] + all.sizes[h]);
    }
    mr_ngram_head *heads = mr_source_alloc(b->source, own.count, sizeof *heads);
    if (!heads) return MR_ERR_MEMORY;
    for (int32_t h = own.first; h < own.first + own.count; h++)
        heads[h - own.first] =
            (mr_ngram_head){all.offsets[h] - first, all.sizes[h], 2 + h / shape->heads_per_ngram};
    op->heads = heads, op->n_heads = own.count;
    const mr_host_table_request request = {
        mr_make_name("%s" EMBEDDING "ngram_embedding", b->path.text), all.table_rows,
        shape->width / all.count, first, end - first};
    return mr_source_host_table(&op->table, b->source, &request);
}

static mr_status emit_embedding(mr_builder *b, const mr_ngram_shape *shape, mr_view embedded)
{
    int32_t n_heads = mr_ngram_heads(shape);
    mr_partition heads = mr_partition_evenly(n_heads, 1, b->n_ranks);
    mr_partition columns = mr_partition_times(heads, shape->width / n_heads);
    mr_view part = b->n_ranks == 1
                       ? embedded
                       : mr_declare(b, "mixed", mr_part(&columns, b->rank).count, embedded.type);
    mr_ngram_embed_op *op =
        &mr_emit(b, MR_OP_NGRAM_EMBED, "ngram_embed", (mr_view){0}, part)->ngram_embed;
    *op = (mr_ngram_embed_op){shape->ngram_size, .end_token = shape->end_token,
                              .round_tokens = mr_round_tokens(b)};
    op->cache = mr_place_in_state(b, mr_state_bytes(mr_ngram_embed_recurrence(op)));
    MR_TRY(load_multipliers(op, b, shape));
    MR_TRY(load_table(op, b, shape, mr_part(&heads, b->rank)));
    return b->n_ranks > 1 ? mr_emit_all_gather(b, &columns, part, embedded, MR_TOKEN_ROWS) : MR_OK;
}

static mr_status emit_gate(mr_builder *b, const mr_ngram_shape *shape, mr_view projected)
{
    const mr_architecture *model = b->architecture;
    int32_t all = model->n_streams * model->width;
    mr_ngram_gate_op *op =
        &mr_emit(b, MR_OP_NGRAM_GATE, "ngram_gate", projected, mr_streams(b))->ngram_gate;
    *op = (mr_ngram_gate_op){model->n_streams, model->width, shape->taps, shape->ngram_size,
                             .round_tokens = mr_round_tokens(b)};
    op->cache = mr_place_in_state(b, mr_state_bytes(mr_ngram_gate_recurrence(op)));
    float *taps;
    MR_TRY(mr_load_vector(&taps, b, "ple.conv1d.weight", MR_VECTOR_BIAS, all, op->taps));
    op->convolution = taps;
    MR_TRY(mr_load_norm(&op->key_norm, b, "ple.norm_key", all));
    MR_TRY(mr_load_norm(&op->query_norm, b, "ple.norm_query", all));
    return mr_load_norm(&op->convolution_norm, b, "ple.norm_conv", all);
}

mr_status mr_block_ngrams(mr_builder *b, const mr_ngram_shape *shape, mr_view output)
{
    const mr_architecture *model = b->architecture;
    const mr_linear_spec spec = {
        "ngram_kv", .parts = {{"ple.key_proj", .rows = model->n_streams * model->width},
                              {"ple.value_proj", .rows = model->width}}};
    mr_view embedded = mr_declare(b, "branch_input", shape->width, b->program->activation_type);
    mr_view projected = mr_declare(b, "projected", mr_linear_rows(&spec), embedded.type);
    mr_block_inject(b, output);
    MR_TRY(emit_embedding(b, shape, embedded));
    MR_TRY(mr_emit_linear(b, &spec, embedded, projected));
    return emit_gate(b, shape, projected);
}
