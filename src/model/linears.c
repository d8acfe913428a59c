/* Loads a linear's matrices and biases, keeps this rank's share of them, and emits the operator
 * with any collectives that the cut calls for. */
#include "checkpoint/slice.h"
#include "model/builder.h"

/* ---- The rows that a rank keeps -------------------------------------------------------------- */

static int32_t count_parts(const mr_linear_spec *spec)
{
    int32_t n = 0;
    while (n < MR_MAX_PARTS && spec->parts[n].module) n++;
    return n;
}

/* Range `index` of a matrix's kept rows; it is empty after the last. */
static mr_interval kept_rows(const mr_matrix_spec *part, size_t index)
{
    if (index == 0 && !part->kept[0].count) return (mr_interval){0, part->rows};
    return index < MR_COUNT(part->kept) ? part->kept[index] : (mr_interval){0};
}

int32_t mr_linear_rows(const mr_linear_spec *spec)
{
    int32_t rows = 0;
    for (const mr_matrix_spec *part = spec->parts; part < spec->parts + count_parts(spec); part++)
        for (size_t i = 0; kept_rows(part, i).count; i++) rows += kept_rows(part, i).count;
    return rows;
}

/* ---- Loading --------------------------------------------------------------------------------- */

/* The checkpoint's matrices, uncut; but a fused gate and up are two. */
typedef struct matrices {
    mr_weight *weights;
    int32_t count;
    bool are_cut; /* they come from mr_whole_source() */
} matrices;

/* Spares the source from repacking or quantising what other ranks keep of a matrix. */
static void narrow_reading(mr_source *source, const mr_builder *b, const mr_linear_spec *spec,
                           int32_t index)
{
    const mr_interval *kept = spec->parts[MR_MIN(index, count_parts(spec) - 1)].kept, all = {0};
    if (source == b->source) return;
    source->context.kept_rows = kept[1].count ? all : kept[0];
    source->context.kept_columns = spec->inputs ? mr_part(spec->inputs, b->rank) : all;
}

static mr_status load_matrices(matrices *out, mr_builder *b, const mr_linear_spec *spec,
                               int32_t columns)
{
    bool cuts = b->n_ranks > 1 && (spec->inputs || spec->parts[0].kept[0].count);
    mr_source *source = cuts ? mr_whole_source(b) : b->source;
    *out = (matrices){mr_source_alloc(source, MR_MAX_PARTS, sizeof(mr_weight)), count_parts(spec),
                      cuts};
    mr_weight *weights = out->weights;
    if (!weights) return MR_ERR_MEMORY;
    for (int32_t i = 0; i < out->count; i++) {
        mr_matrix_request request = {mr_make_name("%s%s", b->path.text, spec->parts[i].module),
                                     spec->role, spec->parts[i].rows, .columns = columns};
        narrow_reading(source, b, spec, i);
        MR_TRY(source->type->matrix(&weights[i], source, &request));
    }
    if (spec->epilogue == MR_EPILOGUE_GLU && out->count == 1) {
        mr_weight whole = weights[0];
        MR_TRY(mr_weight_split(weights, &weights[out->count++], &whole, false, &source->context,
                               source->err));
    }
    for (int32_t i = 0; i < out->count; i++) {
        narrow_reading(source, b, spec, i);
        MR_TRY(mr_source_finish_matrix(&weights[i], source, spec->role));
    }
    return MR_OK;
}

static mr_status keep_part(mr_linear_op *linear, mr_builder *b, const mr_weight *whole,
                           mr_interval rows, mr_interval columns)
{
    mr_weight *part = mr_source_alloc(b->source, 1, sizeof *part);
    linear->parts[linear->n_parts++] = part;
    return part ? mr_source_keep(part, b->source, whole, rows, columns) : MR_ERR_MEMORY;
}

static mr_status keep_parts(mr_linear_op *linear, mr_builder *b, const mr_linear_spec *spec,
                            matrices whole, mr_interval columns)
{
    for (int32_t m = 0; m < whole.count; m++) {
        const mr_weight *weight = &whole.weights[m];
        linear->quantize_input |= mr_builder_quantizes(b, &weight->input);
        if (!whole.are_cut)
            linear->parts[linear->n_parts++] = weight;
        else if (spec->epilogue == MR_EPILOGUE_GLU) /* gate and up are cut alike */
            MR_TRY(keep_part(linear, b, weight, spec->parts[0].kept[0], columns));
        else
            for (size_t i = 0; kept_rows(&spec->parts[m], i).count; i++)
                MR_TRY(keep_part(linear, b, weight, kept_rows(&spec->parts[m], i), columns));
    }
    return MR_OK;
}

static mr_status load_biases(mr_linear_op *linear, mr_builder *b, const mr_linear_spec *spec)
{
    float *next = mr_source_alloc(b->source, mr_linear_rows(spec), sizeof *next), *whole;
    if (!next) return MR_ERR_MEMORY;
    linear->bias = next;
    mr_vector_role role = spec->role == MR_ROLE_ROUTER ? MR_VECTOR_ROUTER_BIAS : MR_VECTOR_BIAS;
    for (const mr_matrix_spec *part = spec->parts; part < spec->parts + count_parts(spec); part++) {
        mr_name name = mr_make_name("%s.bias", part->module);
        if (part >= spec->parts + count_parts(spec) - spec->n_unbiased)
            whole = mr_source_alloc(b->source, part->rows, sizeof *whole);
        else
            MR_TRY(mr_load_vector(&whole, b, name.text, role, 1, part->rows));
        if (!whole) return MR_ERR_MEMORY;
        for (size_t i = 0; kept_rows(part, i).count; i++)
            next = mr_copy_range(next, whole, kept_rows(part, i));
    }
    return MR_OK;
}

/* ---- Emitting -------------------------------------------------------------------------------- */

static mr_status emit(mr_builder *b, const mr_linear_spec *spec, matrices whole,
                      mr_interval columns, mr_view src, mr_view dst)
{
    mr_linear_op *linear = &mr_emit(b, MR_OP_LINEAR, spec->name, src, dst)->linear;
    /* Ranks that disagreed by a bit could choose different experts. A drafter's may, since only
     * rank 0's drafts count. */
    *linear = (mr_linear_op){.norm = spec->norm,
                             .repeatable = b->n_ranks > 1 && !whole.are_cut && !b->target,
                             .epilogue = spec->epilogue,
                             .glu = spec->glu};
    MR_TRY(keep_parts(linear, b, spec, whole, columns));
    return spec->biased ? load_biases(linear, b, spec) : MR_OK;
}

/* Each rank multiplies its own inputs, and the products are summed. */
static mr_status emit_row_parallel(mr_builder *b, const mr_linear_spec *spec, matrices whole,
                                   mr_view src, mr_view dst)
{
    MR_TRY(emit(b, spec, whole, mr_part(spec->inputs, b->rank), src, dst));
    mr_linear_op *linear = &mr_last_op(b)->linear;
    linear->epilogue = mr_partial_epilogue(b, spec->epilogue);
    if (b->rank > 0) linear->bias = NULL;
    mr_emit_all_reduce(b, b->n_ranks, dst);
    return MR_OK;
}

/* GPTQ's act-order spreads each scale group over all ranks' inputs. So such a matrix is cut by
 * outputs instead, between two all-gathers. */
static mr_status emit_gathered(mr_builder *b, const mr_linear_spec *spec, matrices whole,
                               mr_view src, mr_view dst)
{
    mr_partition outputs = mr_partition_width(b, dst.width);
    mr_linear_spec own = *spec;
    own.parts[0].kept[0] = mr_part(&outputs, b->rank);
    own.epilogue = MR_EPILOGUE_STORE;
    bool adds = spec->epilogue == MR_EPILOGUE_ADD;
    mr_view input = mr_declare(b, "whole_input", mr_partition_size(spec->inputs), src.type);
    mr_view part = mr_declare(b, "output_part", mr_linear_rows(&own), MR_F32);
    mr_view output = adds ? mr_declare(b, "whole_output", dst.width, MR_F32) : dst;

    MR_TRY(mr_emit_all_gather(b, spec->inputs, src, input, MR_TOKEN_ROWS));
    MR_TRY(emit(b, &own, whole, (mr_interval){0, input.width}, input, part));
    MR_TRY(mr_emit_all_gather(b, &outputs, part, output, MR_TOKEN_ROWS));
    if (adds) mr_emit(b, MR_OP_MERGE, "add", output, dst)->merge = (mr_merge_op){.scale = 1};
    return MR_OK;
}

mr_status mr_emit_linear(mr_builder *b, const mr_linear_spec *spec, mr_view src, mr_view dst)
{
    matrices whole;
    int32_t columns = spec->inputs ? mr_partition_size(spec->inputs) : src.width;
    MR_TRY(load_matrices(&whole, b, spec, columns));
    if (!spec->inputs || !whole.are_cut)
        return emit(b, spec, whole, (mr_interval){0, columns}, src, dst);
    return (whole.weights->permutation ? emit_gathered : emit_row_parallel)(b, spec, whole, src,
                                                                            dst);
}
