/* The source of weights in a GGUF file. It finds each tensor under GGUF's name, checks its shape,
 * undoes the converter's changes, and notes which tensors the model has used. Norms are stored with
 * any 1 already added, which is how a source gives them. */
#include <math.h>
#include <stdlib.h>

#include "base/names.h"
#include "checkpoint/gguf/weights.h"
#include "checkpoint/source.h"
#include "checkpoint/sources/gguf_names.h"
#include "checkpoint/sources/grouped.h"

typedef struct tensor_use {
    int64_t values; /* that have been read of it as fused or stacked parts */
    bool whole;     /* it has been read whole, or may go unread */
} tensor_use;

/* The sizes are the file's own: they describe how it was written, whatever the config has become.
 */
typedef struct gguf_state {
    const char *path;
    mr_gguf_naming naming;
    int32_t n_blocks, head_size;
    int32_t n_key_heads, n_value_heads, value_size; /* of DeltaNet */
    bool tiles_value_heads;
    tensor_use uses[]; /* for each tensor */
} gguf_state;

static tensor_use *use_of(const mr_source *source, const mr_tensor *tensor)
{
    return &((gguf_state *)source->state)->uses[tensor - source->context.tensors->tensors];
}

static bool has_module(mr_source *source, mr_name module, bool skip)
{
    mr_tensor_table found =
        mr_tensors_under(source->context.tensors, mr_make_name("%s.", module.text).text);
    for (size_t i = 0; skip && i < found.count; i++)
        use_of(source, &found.tensors[i])->whole = true;
    return found.count > 0;
}

static bool has(mr_source *source, mr_name prefix, bool skip)
{
    const gguf_state *state = source->state;
    mr_gguf_location location;
    bool found = false;
    for (size_t cursor = 0; mr_gguf_next_under(&location, &cursor, &state->naming, prefix.text);) {
        found |= has_module(source, location.name, skip);
        if (*location.fused.text) found |= has_module(source, location.fused, skip);
    }
    return found;
}

/* ---- Finding --------------------------------------------------------------------------------- */

/* The rows of a stored tensor that the model has asked for. A flat vector has a value in each. */
typedef struct piece {
    int32_t rows, columns;
    bool is_flat;

    const mr_tensor *tensor;
    int64_t first_row;
    mr_gguf_change change;
} piece;

static bool is_grouped(mr_gguf_change change)
{
    return change >= MR_GGUF_GROUPED_QKV;
}

static mr_status refuse_shape(const mr_source *source, const mr_tensor *tensor, const char *wanted)
{
    char shape[128];
    mr_tensor_shape_text(shape, tensor);
    return mr_fail(source->err, MR_ERR_FORMAT,
                   "%s: %s has the shape %s, but the file's keys call for %s",
                   ((const gguf_state *)source->state)->path, tensor->name, shape, wanted);
}

static mr_status find_rows(piece *p, const mr_source *source, const mr_gguf_location *location,
                           bool is_fused)
{
    const mr_tensor *tensor = p->tensor;
    bool is_stack = location->expert >= 0 && tensor->rank == (p->is_flat ? 2 : 3);
    int64_t n_experts = is_stack ? tensor->shape[0] : 1, expert = MR_MAX(location->expert, 0);
    int64_t rows = mr_tensor_count(tensor) / MR_MAX(n_experts, 1) / p->columns;
    int64_t first =
        is_fused && location->from_end ? rows - (int64_t)location->from_end * p->rows : 0;
    p->first_row = expert * rows + first;
    if ((p->is_flat || (tensor->rank && tensor->shape[tensor->rank - 1] == p->columns)) &&
        expert < n_experts && (is_fused ? first >= 0 && first + p->rows <= rows : rows == p->rows))
        return MR_OK;

    mr_name shape =
        p->is_flat ? mr_make_name("[%d]", p->rows) : mr_make_name("[%d, %d]", p->rows, p->columns);
    mr_name whose =
        location->expert < 0 ? (mr_name){""} : mr_make_name(" for expert %d", location->expert);
    return refuse_shape(
        source, tensor,
        mr_make_name("%s%s%s", is_fused ? "a part of " : "", shape.text, whose.text).text);
}

/* Finds a piece that must be there, and notes that it is used. */
static mr_status take(piece *p, mr_source *source, mr_name name)
{
    const gguf_state *state = source->state;
    mr_gguf_location location;
    if (!mr_gguf_locate(&location, &state->naming, name.text))
        return mr_fail(source->err, MR_ERR_UNSUPPORTED, "%s: a %s GGUF file has no place for %s",
                       state->path, state->naming.architecture, name.text);
    p->change = location.change;
    p->tensor = mr_tensor_find(source->context.tensors, location.name.text);
    bool is_fused = !p->tensor && *location.fused.text;
    if (!is_fused && is_grouped(p->change)) p->change = MR_GGUF_UNCHANGED;
    if (is_fused) p->tensor = mr_tensor_find(source->context.tensors, location.fused.text);
    if (!p->tensor)
        return mr_fail(source->err, MR_ERR_FORMAT, "%s lacks %s, which its keys call for",
                       state->path, location.name.text);

    MR_TRY(find_rows(p, source, &location, is_fused));
    tensor_use *use = use_of(source, p->tensor);
    use->values += (int64_t)p->rows * p->columns;
    use->whole |= !is_fused && location.expert < 0;
    return MR_OK;
}

/* ---- The converter's orders ------------------------------------------------------------------ */

static void order_rope_pairs(int32_t *order, int32_t count, int32_t size)
{
    for (int32_t row = 0; row < count; row++) {
        int32_t i = row % size;
        order[row] = row - i + (i < size / 2 ? 2 * i : 2 * (i - size / 2) + 1);
    }
}

/* The value heads are the last of `count` rows, and have `size` each. */
static void order_value_heads(int32_t *order, int32_t count, int32_t size, const gguf_state *state)
{
    int32_t first = count - state->n_value_heads * size;
    int32_t group = state->n_value_heads / state->n_key_heads;
    for (int32_t row = 0; row < first; row++) order[row] = row;
    for (int32_t head = 0; head < state->n_value_heads; head++) {
        int32_t stored = head % group * state->n_key_heads + head / group;
        for (int32_t i = 0; i < size; i++)
            order[first + head * size + i] = first + stored * size + i;
    }
}

/* Picks one part's rows from a tensor that has all the parts of one key head after another. */
static mr_status pick_grouped_rows(int32_t **out, const mr_source *source, const piece *p)
{
    int32_t n_groups = source->delta_heads.n_key_heads;
    const mr_grouped_layout layout = mr_grouped_layout_of(
        &source->delta_heads, (mr_grouped_matrix)(p->change - MR_GGUF_GROUPED_QKV));
    if (mr_tensor_count(p->tensor) / p->columns != (int64_t)n_groups * layout.group)
        return refuse_shape(source, p->tensor, "other heads");
    int32_t *next = *out = mr_alloc(p->rows, sizeof **out);
    if (!next) return mr_fail_memory(source->err);
    for (const mr_interval *part = layout.parts; part < layout.parts + MR_COUNT(layout.parts);
         part++)
        for (int32_t group = 0; group < n_groups; group++)
            for (int32_t row = 0; row < part->count; row++)
                *next++ = group * layout.group + part->first + row;
    return MR_OK;
}

/* Gives the stored place of each row, or of each head's columns, for mr_free(); or NULL if they
 * have not moved. */
static mr_status make_order(int32_t **out, const mr_source *source, const piece *p)
{
    const gguf_state *state = source->state;
    int64_t n_heads = state->n_value_heads, values = n_heads * state->value_size;
    bool pairs = p->change == MR_GGUF_ROPE_PAIRS, columns = p->change == MR_GGUF_TILED_COLUMNS;
    *out = NULL;
    if (is_grouped(p->change)) return pick_grouped_rows(out, source, p);
    if (p->change == MR_GGUF_UNCHANGED || (!pairs && !state->tiles_value_heads)) return MR_OK;

    int32_t size = pairs                             ? state->head_size
                   : p->change == MR_GGUF_TILED_ROWS ? state->value_size
                                                     : 1;
    bool fits = pairs ? size > 0 && size % 2 == 0 && p->rows % size == 0
                      : values && state->n_key_heads && n_heads % state->n_key_heads == 0 &&
                            (columns ? p->columns == values : p->rows >= n_heads * size);
    if (!fits) return refuse_shape(source, p->tensor, "other heads");
    int32_t count = columns ? state->n_value_heads : p->rows;
    if (!(*out = mr_alloc(count, sizeof **out))) return mr_fail_memory(source->err);
    if (pairs)
        order_rope_pairs(*out, count, size);
    else
        order_value_heads(*out, count, size, state);
    return MR_OK;
}

/* ---- Reading --------------------------------------------------------------------------------- */

static mr_status read_matrix(mr_weight *out, mr_source *source, const mr_matrix_request *request)
{
    piece p = {.rows = request->rows, .columns = request->columns};
    int32_t *order;
    MR_TRY(take(&p, source, mr_make_name("%s.weight", request->module.text)));
    MR_TRY(make_order(&order, source, &p));
    mr_gguf_selection selection = {p.first_row, p.rows,
                                   .run = ((const gguf_state *)source->state)->value_size};
    *(p.change == MR_GGUF_TILED_COLUMNS ? &selection.column_order : &selection.row_order) = order;
    mr_status status =
        mr_gguf_read_matrix(out, p.tensor, &selection, &source->context, source->err);
    mr_free(order);
    return status;
}

static mr_status restore_decays(float *values, const mr_source *source, const piece *p)
{
    for (int32_t i = 0; i < p->rows; i++) {
        if (!(values[i] <= 0))
            return mr_fail(source->err, MR_ERR_FORMAT, "%s: %s holds %g, but must be negative",
                           ((const gguf_state *)source->state)->path, p->tensor->name, values[i]);
        values[i] = logf(-values[i]);
    }
    return MR_OK;
}

static mr_status read_vector(float *out, mr_float_type *type, mr_source *source,
                             const mr_vector_request *request)
{
    piece p = {.rows = request->rows, .columns = request->columns};
    if (request->rows == 1) p = (piece){request->columns, 1, .is_flat = true};
    MR_TRY(take(&p, source, request->name));
    if (!mr_tensor_is_plain(p.tensor))
        return mr_fail(source->err, MR_ERR_UNSUPPORTED,
                       "%s: %s is %s, but must be 16- or 32-bit floats",
                       ((const gguf_state *)source->state)->path, p.tensor->name, p.tensor->dtype);
    *type = mr_tensor_type(p.tensor);

    const void *stored;
    int32_t *order;
    size_t pitch = p.columns * mr_float_size(*type);
    mr_span rows = mr_span_part(p.tensor->bytes, p.first_row * pitch, p.rows * pitch);
    MR_TRY(mr_load_view(&stored, &source->context, rows, source->err));
    MR_TRY(make_order(&order, source, &p));
    if (!order) mr_widen(out, stored, *type, (size_t)p.rows * p.columns);
    for (size_t row = 0; order && row < (size_t)p.rows; row++)
        mr_widen(out + row * p.columns, (const char *)stored + order[row] * pitch, *type,
                 p.columns);
    mr_free(order);
    bool holds_decays = p.change == MR_GGUF_DECAYS || p.change == MR_GGUF_TILED_DECAYS;
    return holds_decays ? restore_decays(out, source, &p) : MR_OK;
}

static mr_status read_kv_scales(float *out, mr_source *source, mr_name module, int32_t n_kv_heads)
{
    const gguf_state *state = source->state;
    for (const char *which = "kv"; *which; which++) {
        mr_vector_request request = {mr_make_name("%s.%c_scale", module.text, *which),
                                     MR_VECTOR_SCALE, 1, 1};
        mr_gguf_location location;
        mr_float_type type;
        float scale = 1;
        if (mr_gguf_locate(&location, &state->naming, request.name.text) &&
            mr_tensor_find(source->context.tensors, location.name.text))
            MR_TRY(read_vector(&scale, &type, source, &request));
        if (!(scale > 0 && isfinite(scale)))
            return mr_fail(source->err, MR_ERR_FORMAT, "%s: %s is %g, but must be above zero",
                           state->path, location.name.text, scale);
        for (int32_t head = 0; head < n_kv_heads; head++) *out++ = scale;
    }
    return MR_OK;
}

static mr_status refuse_token_list(int32_t *out, mr_source *source,
                                   const mr_token_list_request *request)
{
    (void)out;
    return mr_fail(source->err, MR_ERR_UNSUPPORTED, "%s: a GGUF file has no place for %s",
                   ((const gguf_state *)source->state)->path, request->name.text);
}

/* ---- Leftovers ------------------------------------------------------------------------------- */

/* RoPE's factors have gone into the config, as have the norms that Muse Glimmer's converter makes
 * up. Only an FP8 KV cache has a use for scales. */
static bool is_parameter(const gguf_state *state, const char *name)
{
    if (strcmp(state->naming.architecture, "muse-glimmer") == 0 &&
        (mr_ends_with(name, ".attn_q_norm.weight") || mr_ends_with(name, ".attn_k_norm.weight")))
        return false;
    return strcmp(name, "rope_freqs.weight") != 0 &&
           strcmp(name, "rope_factors_long.weight") != 0 &&
           strcmp(name, "rope_factors_short.weight") != 0 && !mr_ends_with(name, ".k_scale") &&
           !mr_ends_with(name, ".v_scale");
}

static bool is_for_mtp(const gguf_state *state, const char *name)
{
    long block = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, NULL, 10) : -1;
    return block >= state->naming.mtp_layer && block < state->n_blocks;
}

static mr_status finish(mr_source *source)
{
    const gguf_state *state = source->state;
    const mr_tensor_table *table = source->context.tensors;
    for (const mr_tensor *tensor = table->tensors; tensor < table->tensors + table->count;
         tensor++) {
        const tensor_use *use = use_of(source, tensor);
        if (use->whole || !is_parameter(state, tensor->name) ||
            is_for_mtp(state, tensor->name) != (source->part == MR_PART_MTP))
            continue;
        if (!use->values)
            return mr_fail(source->err, MR_ERR_FORMAT,
                           "%s holds %s, which has no place in the %d-layer %s model of its keys",
                           state->path, tensor->name, source->n_layers, state->naming.architecture);
        if (use->values != mr_tensor_count(tensor))
            return refuse_shape(source, tensor,
                                mr_make_name("%lld values in all", (long long)use->values).text);
    }
    return MR_OK;
}

/* ---- Opening --------------------------------------------------------------------------------- */

bool mr_has_gguf_mtp(const mr_tensor_table *tensors)
{
    mr_tensor_table blocks = mr_tensors_under(tensors, "blk.");
    for (size_t i = 0; i < blocks.count; i++)
        if (mr_ends_with(blocks.tensors[i].name, ".nextn.eh_proj.weight")) return true;
    return false;
}

/* The first layer's, or 0. The config was made from the same keys, and has refused bad ones. */
static int32_t size_of(const mr_gguf *gguf, const gguf_state *state, const char *key)
{
    const mr_gguf_value *value =
        mr_gguf_find(gguf, mr_make_name("%s.%s", state->naming.architecture, key).text);
    if (!value || !value->count || value->kind == MR_GGUF_STRING) return 0;
    double size = mr_gguf_number_at(value, 0);
    return size >= 0 && size <= INT32_MAX ? (int32_t)size : 0;
}

static void read_sizes(gguf_state *state, const mr_gguf *gguf)
{
    state->n_blocks = size_of(gguf, state, "block_count");
    state->naming.mtp_layer = state->n_blocks - size_of(gguf, state, "nextn_predict_layers");
    int32_t n_heads = size_of(gguf, state, "attention.head_count");
    state->head_size = size_of(gguf, state, "attention.key_length");
    if (!state->head_size && n_heads)
        state->head_size = size_of(gguf, state, "embedding_length") / n_heads;
    state->n_key_heads = size_of(gguf, state, "ssm.group_count");
    state->n_value_heads = size_of(gguf, state, "ssm.time_step_rank");
    state->tiles_value_heads = strncmp(state->naming.architecture, "qwen35", 6) == 0 &&
                               state->n_value_heads != state->n_key_heads;
    if (state->n_value_heads)
        state->value_size = size_of(gguf, state, "ssm.inner_size") / state->n_value_heads;
}

mr_status mr_source_open_gguf(mr_source *source, const mr_gguf *gguf)
{
    static const mr_source_type TYPE = {read_matrix,       read_vector, read_kv_scales,
                                        refuse_token_list, has,         .finish = finish};
    const mr_tensor_table *tensors = source->context.tensors;
    gguf_state *state = source->state =
        mr_source_alloc(source, 1, sizeof *state + tensors->count * sizeof *state->uses);
    if (!state) return MR_ERR_MEMORY;
    mr_gguf_string name = {"", 0};
    MR_TRY(mr_gguf_text(&name, gguf, "general.architecture", source->err));
    memcpy(state->naming.architecture, name.data,
           MR_MIN(name.length, sizeof state->naming.architecture - 1));
    state->path = mr_gguf_path(gguf);
    read_sizes(state, gguf);
    /* An F16 file says nothing of the range that its model needs: llama.cpp keeps activations in
     * f32. */
    source->overflows_f16 = strncmp(state->naming.architecture, "gemma", 5) == 0;

    mr_tensor_table blocks = mr_tensors_under(tensors, "blk.");
    for (size_t i = 0; i < blocks.count; i++)
        source->is_quantized |= !mr_tensor_is_plain(&blocks.tensors[i]);
    source->type = &TYPE;
    return MR_OK;
}
