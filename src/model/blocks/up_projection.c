#include "model/blocks/up_projection.h"

/* A stored matrix, of which each head has `head_rows` rows. They go to the head's rows from
 * `first_row` on in the up-projection, or if `transposed` to its columns. */
typedef struct stored_part {
    const char *module;
    int32_t head_rows, columns, first_row;
    bool transposed;
    mr_weight weight;
} stored_part;

static mr_status read_part(stored_part *part, const mr_builder *b, mr_source *source,
                           int32_t n_heads)
{
    mr_matrix_request request = {mr_make_name("%s%s", b->path.text, part->module), MR_ROLE_LAYER,
                                 n_heads * part->head_rows, .columns = part->columns};
    MR_TRY(source->type->matrix(&part->weight, source, &request));
    if (b->options->activations == MR_ACTIVATIONS_CHECKPOINT &&
        part->weight.input.scheme != MR_INPUT_16BIT)
        return mr_fail(source->err, MR_ERR_UNSUPPORTED,
                       "the checkpoint quantises the input of %s, which latent attention never "
                       "does; use --activations auto",
                       request.module.text);
    return MR_OK;
}

/* ---- Dequantising and joining ---------------------------------------------------------------- */

typedef struct join_job {
    const stored_part *part;
    const mr_weight *own; /* the part's rows for this rank's heads, resident */
    float *rows;          /* [heads][part->columns] */
    const mr_weight *joined;
    int32_t joined_head_rows;
} join_job;

static void join_head(void *context, size_t head, int worker)
{
    (void)worker;
    const join_job *job = context;
    const stored_part *part = job->part;
    mr_float_type type = mr_codes[job->joined->code].float_type;
    size_t size = mr_float_size(type), pitch = mr_weight_row_bytes(job->joined);
    char *to = (char *)job->joined->elements.data +
               (head * job->joined_head_rows + part->first_row) * pitch;
    float *row = job->rows + head * part->columns;
    for (int32_t r = 0; r < part->head_rows; r++) {
        mr_weight_read_row(row, job->own, (int32_t)head * part->head_rows + r);
        if (!part->transposed) mr_narrow(to + r * pitch, type, row, part->columns);
        for (int32_t c = 0; part->transposed && c < part->columns; c++)
            mr_narrow(to + c * pitch + r * size, type, &row[c], 1);
    }
}

/* Its working memory comes from `scratch`. */
static mr_status join_part(const mr_weight *joined, mr_source *scratch, const stored_part *part,
                           mr_interval heads)
{
    const mr_load_context *context = &scratch->context;
    mr_weight own;
    MR_TRY(mr_weight_cut(&own, &part->weight, mr_elements_of(heads, part->head_rows, 0),
                         (mr_interval){0, part->columns}, context, scratch->err));
    MR_TRY(mr_weight_make_resident(&own, context->arena, context->pool, scratch->err));
    join_job job = {part, &own,
                    mr_source_alloc(scratch, (size_t)heads.count * part->columns, sizeof(float)),
                    joined, joined->rows / heads.count};
    if (!job.rows) return MR_ERR_MEMORY;
    mr_pool_run(context->pool, heads.count, join_head, &job);
    return MR_OK;
}

/* `joined` has its size. Random parts make a random matrix, which has no elements either. */
static mr_status join(mr_weight *joined, mr_builder *b, mr_source *scratch,
                      const stored_part *parts, int32_t n_parts, mr_interval heads)
{
    static const mr_code CODES[] = {
        [MR_F32] = MR_CODE_F32, [MR_BF16] = MR_CODE_BF16, [MR_F16] = MR_CODE_F16};
    mr_source *source = b->source;
    const char *name = parts->weight.name;
    joined->code = CODES[b->program->activation_type];
    joined->name = mr_arena_copy(source->context.arena, name, strlen(name));
    if (!joined->name) return mr_fail_memory(source->err);
    size_t size = mr_weight_bytes(joined);
    source->parameters += (uint64_t)joined->rows * joined->columns, source->bytes += size;
    if (source->context.sizes_only || !mr_span_exists(parts->weight.elements)) return MR_OK;

    joined->elements = (mr_span){.data = mr_source_alloc(source, size, 1), .size = size};
    if (!joined->elements.data) return MR_ERR_MEMORY;
    for (int32_t i = 0; i < n_parts; i++) MR_TRY(join_part(joined, scratch, &parts[i], heads));
    return MR_OK;
}

/* ---- Loading --------------------------------------------------------------------------------- */

static bool is_plain(const mr_weight *weight)
{
    return !mr_code_is_quantized(weight->code) && !weight->group_rows && !weight->row_factors &&
           !weight->permutation;
}

mr_status mr_load_up_projection(const mr_weight **out, mr_builder *b,
                                const mr_attention_shape *shape, mr_interval heads)
{
    int32_t rank = shape->latent.kv_rank, plain_size = shape->head_size - shape->rope.width;
    int32_t head_rows = plain_size + shape->latent.value_size;
    mr_interval rows = mr_elements_of(heads, head_rows, 0);
    mr_weight *weight = mr_source_alloc(b->source, 1, sizeof *weight);
    if (!weight) return MR_ERR_MEMORY;
    *out = weight;
    *weight = (mr_weight){.rows = rows.count, .columns = rank};

    mr_source *source = mr_whole_source(b);
    if (source->type->has(source, mr_make_name("%sself_attn.k_b_proj", b->path.text), false)) {
        stored_part parts[] = {
            {"self_attn.k_b_proj", rank, plain_size, .transposed = true},
            {"self_attn.v_b_proj", shape->latent.value_size, rank, .first_row = plain_size}};
        for (size_t i = 0; i < MR_COUNT(parts); i++)
            MR_TRY(read_part(&parts[i], b, source, shape->n_heads));
        return join(weight, b, source, parts, MR_COUNT(parts), heads);
    }
    stored_part whole = {"self_attn.kv_b_proj", head_rows, .columns = rank};
    MR_TRY(read_part(&whole, b, source, shape->n_heads));
    if (!is_plain(&whole.weight)) return join(weight, b, source, &whole, 1, heads);
    return mr_source_keep(weight, b->source, &whole.weight, rows, (mr_interval){0, rank});
}
