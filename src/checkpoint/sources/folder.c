/* The source of weights in a Hugging Face folder. It finds each tensor under the checkpoint's own
 * prefix, checks it against the config, and notes which tensors the model has used. */
#include "base/names.h"
#include "checkpoint/sources/grouped.h"
#include "checkpoint/sources/stacks.h"

typedef struct folder {
    const char *prefix, *head,
        *mtp;          /* what the checkpoint has for "model.", "lm_head" and "mtp." */
    float norm_offset; /* what is added to a norm's stored weights */
    bool used[];       /* for each tensor */
} folder;

static mr_name stored_name(const mr_source *source, mr_name name)
{
    const folder *state = source->state;
    name = mr_respell(source, name);
    const mr_spelling prefixes[] = {
        {"model.", state->prefix}, {"lm_head", state->head}, {"mtp.", state->mtp}};
    for (const mr_spelling *prefix = prefixes; prefix < prefixes + MR_COUNT(prefixes); prefix++) {
        size_t length = strlen(prefix->usual);
        if (prefix->stored && strncmp(name.text, prefix->usual, length) == 0)
            return mr_make_name("%s%s", prefix->stored, name.text + length);
    }
    return name;
}

static bool *used_flag(const mr_source *source, const mr_tensor *tensor)
{
    return &((folder *)source->state)->used[tensor - source->context.tensors->tensors];
}

static bool has(mr_source *source, mr_name prefix, bool skip)
{
    mr_name stored = stored_name(source, prefix);
    mr_tensor_table found = mr_tensors_under(source->context.tensors, stored.text);
    for (size_t i = 0; skip && i < found.count; i++) *used_flag(source, &found.tensors[i]) = true;
    return found.count > 0;
}

static mr_tensor_table take_tensors(size_t *length, mr_source *source, mr_name prefix)
{
    mr_name stored = stored_name(source, prefix);
    *length = strlen(stored.text);
    has(source, prefix, true);
    return mr_tensors_under(source->context.tensors, stored.text);
}

/* ---- Reading --------------------------------------------------------------------------------- */

/* Finds a tensor that must be there, and notes that it is used. */
static mr_status take(const mr_tensor **out, mr_source *source, mr_name name)
{
    mr_name stored = stored_name(source, name);
    *out = mr_tensor_find(source->context.tensors, stored.text);
    if (!*out)
        return mr_fail(source->err, MR_ERR_FORMAT,
                       "the checkpoint lacks %s, which config.json calls for; check that the two "
                       "belong together",
                       stored.text);
    *used_flag(source, *out) = true;
    return MR_OK;
}

/* Shows the dialect a tensor that has no ".weight" as if it had. */
static mr_status read_bare_matrix(mr_weight *out, mr_source *source,
                                  const mr_matrix_request *request)
{
    const mr_tensor *bare;
    MR_TRY(take(&bare, source, request->module));
    mr_name name = mr_make_name("%s.weight", bare->name);
    mr_tensor renamed = *bare;
    renamed.name = name.text;
    mr_load_context context = source->context;
    context.tensors = &(mr_tensor_table){&renamed, 1};
    return mr_weight_load(out, &context, bare->name, request->role, request->rows, request->columns,
                          source->err);
}

/* The dialect refuses any other tensor of the module that it does not understand. */
static mr_status read_matrix(mr_weight *out, mr_source *source, const mr_matrix_request *request)
{
    if (request->bare) return read_bare_matrix(out, source, request);
    mr_name module = stored_name(source, request->module);
    mr_load_context context = source->context;
    mr_tensor_table own = mr_tensors_under(context.tensors, module.text);
    if (request->like) context.tensors = &own;
    mr_tensor_table parts = mr_tensors_under(&own, mr_make_name("%s.", module.text).text);
    for (const mr_tensor *part = parts.tensors; part < parts.tensors + parts.count; part++)
        *used_flag(source, part) |= !mr_ends_with(part->name, ".bias");
    if (mr_is_grouped(module)) return mr_read_grouped(out, source, request, module);
    return mr_weight_load(out, &context, module.text, request->role, request->rows,
                          request->columns, source->err);
}

/* A convolution's taps come with a further dimension of 1, before or after them. The rows, too, may
 * have two dimensions. */
static bool has_shape(const mr_tensor *tensor, int64_t rows, int64_t columns)
{
    const int64_t *shape = tensor->shape;
    if (tensor->rank <= 1) return rows == 1 && (tensor->rank ? shape[0] : 1) == columns;
    if (tensor->rank == 2) return shape[0] == rows && shape[1] == columns;
    if (tensor->rank == 3 && shape[0] * shape[1] == rows && shape[2] == columns) return true;
    return tensor->rank == 3 && shape[0] == rows && MR_MIN(shape[1], shape[2]) == 1 &&
           MR_MAX(shape[1], shape[2]) == columns;
}

static bool holds_ids(const mr_tensor *tensor)
{
    return mr_tensor_is(tensor, "I64") || mr_tensor_is(tensor, "I32");
}

static mr_status check_vector(const mr_tensor *tensor, int32_t rows, int32_t columns, bool ids,
                              mr_error *err)
{
    if (has_shape(tensor, rows, columns) && (ids ? holds_ids : mr_tensor_is_plain)(tensor))
        return MR_OK;

    char shape[128];
    mr_tensor_shape_text(shape, tensor);
    mr_name wanted = rows > 1 ? mr_make_name("%d, %d", rows, columns) : mr_make_name("%d", columns);
    return mr_fail(err, MR_ERR_FORMAT,
                   "%s is %s of shape %s, but config.json calls for %s of shape [%s]; check that "
                   "the two belong together",
                   tensor->name, tensor->dtype, shape,
                   ids ? "32- or 64-bit integers" : "16- or 32-bit floats", wanted.text);
}

static mr_status read_vector(float *out, mr_float_type *type, mr_source *source,
                             const mr_vector_request *request)
{
    const mr_tensor *tensor;
    MR_TRY(take(&tensor, source, request->name));
    MR_TRY(check_vector(tensor, request->rows, request->columns, false, source->err));
    *type = mr_tensor_type(tensor);
    const void *stored;
    MR_TRY(mr_load_view(&stored, &source->context, tensor->bytes, source->err));
    mr_widen(out, stored, *type, (size_t)request->rows * request->columns);
    bool is_norm = request->role == MR_VECTOR_NORM || request->role == MR_VECTOR_FINAL_NORM;
    for (int32_t i = 0; is_norm && i < request->columns; i++)
        out[i] += ((const folder *)source->state)->norm_offset;
    return MR_OK;
}

static mr_status read_kv_scales(float *out, mr_source *source, mr_name module, int32_t n_kv_heads)
{
    mr_name stored = stored_name(source, module);
    return mr_kv_scales_load(out, out + n_kv_heads, n_kv_heads, &source->context, stored.text,
                             source->err);
}

static int64_t integer_at(const char *stored, size_t size, size_t index)
{
    int64_t wide;
    int32_t narrow;
    memcpy(size == sizeof wide ? (void *)&wide : &narrow, stored + index * size, size);
    return size == sizeof wide ? wide : narrow;
}

static mr_status read_token_list(int32_t *out, mr_source *source,
                                 const mr_token_list_request *request)
{
    const mr_tensor *tensor;
    MR_TRY(take(&tensor, source, request->name));
    MR_TRY(check_vector(tensor, 1, request->count, true, source->err));
    const void *stored;
    MR_TRY(mr_load_view(&stored, &source->context, tensor->bytes, source->err));
    for (int32_t i = 0; i < request->count; i++) {
        int64_t value = integer_at(stored, tensor->bytes.size / request->count, i);
        int32_t base = request->offsets ? i : 0;
        if (value < -base || value >= request->vocabulary - base)
            return mr_fail(source->err, MR_ERR_FORMAT,
                           "%s[%d] is %lld, which names a token outside the vocabulary of %d",
                           tensor->name, i, (long long)value, request->vocabulary);
        out[i] = base + (int32_t)value;
    }
    return MR_OK;
}

static mr_status read_expert_stacks(bool *found, mr_source *source, mr_experts *experts)
{
    return mr_read_expert_stacks(found, source, experts, stored_name);
}

/* ---- Leftovers ------------------------------------------------------------------------------- */

/* Older quantisers give every matrix a bias, of zeros where the model has none. */
static mr_status check_zero_bias(bool *is_zero, const mr_source *source, const mr_tensor *tensor)
{
    mr_float_type type;
    *is_zero = mr_ends_with(tensor->name, ".bias") && mr_tensor_float_type(&type, tensor);
    if (!*is_zero) return MR_OK;
    const void *stored;
    MR_TRY(mr_load_view(&stored, &source->context, tensor->bytes, source->err));
    for (size_t i = 0; i < tensor->bytes.size / mr_float_size(type); i++)
        *is_zero &= mr_float_at(stored, type, i) == 0;
    return MR_OK;
}

/* Buffers, such as stored RoPE frequencies and cache scales, have other endings than a layer's
 * parameters. A drafter has parameters of any name. */
static bool is_parameter(const mr_source *source, const char *name)
{
    if (source->part == MR_PART_WHOLE)
        return !mr_ends_with(name, "inv_freq") && !mr_ends_with(name, "_scale");
    return mr_ends_with(name, ".weight") || mr_ends_with(name, ".bias");
}

/* A parameter that we would drop means that the config describes some other model. */
static mr_status refuse_leftovers(const mr_source *source, mr_name prefix)
{
    mr_tensor_table ours = mr_tensors_under(source->context.tensors, prefix.text);
    for (size_t i = 0; i < ours.count; i++) {
        const mr_tensor *tensor = &ours.tensors[i];
        if (!is_parameter(source, tensor->name) || *used_flag(source, tensor)) continue;
        bool harmless;
        MR_TRY(check_zero_bias(&harmless, source, tensor));
        if (!harmless)
            return mr_fail(source->err, MR_ERR_FORMAT,
                           "the checkpoint holds %s, which has no place in the %d-layer %s model "
                           "of config.json; check that the two belong together",
                           tensor->name, source->n_layers, source->family);
    }
    return MR_OK;
}

static mr_status finish(mr_source *source)
{
    if (source->part == MR_PART_WHOLE) return refuse_leftovers(source, (mr_name){""});
    if (source->part == MR_PART_MTP)
        return refuse_leftovers(source, stored_name(source, mr_make_name("mtp.")));
    MR_TRY(refuse_leftovers(source, stored_name(source, mr_make_name("lm_head."))));
    return refuse_leftovers(source, stored_name(source, mr_make_name("model.layers.")));
}

/* ---- Opening --------------------------------------------------------------------------------- */

static const char *find_prefix(const mr_tensor_table *tensors)
{
    /* The last two are those of models that were saved without their head's class. */
    static const char *const PREFIXES[] = {"model.language_model.",
                                           "language_model.model.",
                                           "model.",
                                           "backbone.",
                                           "language_model.",
                                           ""};
    for (size_t i = 0; i < MR_COUNT(PREFIXES); i++) {
        mr_name layers = mr_make_name("%slayers.", PREFIXES[i]);
        if (mr_tensors_under(tensors, layers.text).count) return PREFIXES[i];
    }
    return "model.";
}

const char *mr_mtp_prefix(const mr_tensor_table *tensors)
{
    static const char *const PREFIXES[] = {"mtp.", "model.mtp.", "language_model.mtp.",
                                           "model.language_model.mtp."};
    for (size_t i = 0; i < MR_COUNT(PREFIXES); i++)
        if (mr_tensors_under(tensors, PREFIXES[i]).count) return PREFIXES[i];
    return NULL;
}

/* MLX's converter moves a convolution's taps from the last axis to the middle one, and in the same
 * step adds the 1 to the norms. */
static bool has_folded_norms(const mr_tensor_table *tensors, const char *prefix)
{
    mr_tensor_table layers = mr_tensors_under(tensors, mr_make_name("%slayers.", prefix).text);
    for (size_t i = 0; i < layers.count; i++) {
        const mr_tensor *taps = &layers.tensors[i];
        if (mr_ends_with(taps->name, ".linear_attn.conv1d.weight"))
            return taps->rank == 3 && taps->shape[2] == 1;
    }
    return false;
}

mr_status mr_source_open_folder(mr_source *source)
{
    static const mr_source_type TYPE = {read_matrix,     read_vector, read_kv_scales,
                                        read_token_list, has,         read_expert_stacks,
                                        finish,          take_tensors};
    const mr_tensor_table *tensors = source->context.tensors;
    folder *state = source->state = mr_source_alloc(source, 1, sizeof *state + tensors->count);
    if (!state) return MR_ERR_MEMORY;
    const char *inner_head = "language_model.lm_head";
    state->prefix = find_prefix(tensors);
    state->mtp = mr_mtp_prefix(tensors);
    state->head = mr_tensors_under(tensors, inner_head).count ? inner_head : "lm_head";
    state->norm_offset = source->offset_norms && !has_folded_norms(tensors, state->prefix) ? 1 : 0;
    source->type = &TYPE;
    return MR_OK;
}
