#include "checkpoint/source.h"

void *mr_source_alloc(mr_source *source, size_t count, size_t size)
{
    void *memory = mr_arena_alloc(source->context.arena, count, size);
    if (!memory) (void)mr_fail_memory(source->err);
    return memory;
}

/* Replaces the first run of whole components that is spelt so. */
static mr_name respell(mr_name name, const mr_spelling *spelling)
{
    size_t length = strlen(spelling->usual);
    for (const char *at = name.text; (at = strstr(at, spelling->usual)); at++)
        if ((at == name.text || at[-1] == '.') && (!at[length] || at[length] == '.'))
            return mr_make_name("%.*s%s%s", (int)(at - name.text), name.text, spelling->stored,
                                at + length);
    return name;
}

mr_name mr_respell(const mr_source *source, mr_name name)
{
    for (const mr_spelling *next = source->spellings; next && next->usual; next++)
        name = respell(name, next);
    return name;
}

static void count_matrix(mr_source *source, const mr_weight *weight)
{
    source->parameters += (uint64_t)weight->rows * weight->columns;
    source->bytes += mr_weight_bytes(weight);
}

mr_status mr_source_finish_matrix(mr_weight *weight, mr_source *source, mr_weight_role role)
{
    if (role == MR_ROLE_LAYER)
        MR_TRY(mr_weight_quantize(weight, source->quantize, &source->context, source->err));
    count_matrix(source, weight);
    return MR_OK;
}

mr_status mr_source_keep(mr_weight *out, mr_source *source, const mr_weight *whole,
                         mr_interval rows, mr_interval columns)
{
    MR_TRY(mr_weight_cut(out, whole, rows, columns, &source->context, source->err));
    count_matrix(source, out);
    return MR_OK;
}

mr_status mr_source_matrix(mr_weight *out, mr_source *source, const mr_matrix_request *request)
{
    MR_TRY(source->type->matrix(out, source, request));
    return mr_source_finish_matrix(out, source, request->role);
}

mr_status mr_source_vector(float *out, mr_source *source, const mr_vector_request *request)
{
    mr_float_type type;
    MR_TRY(source->type->vector(out, &type, source, request));
    size_t count = (size_t)request->rows * request->columns;
    source->parameters += count;
    source->bytes += count * mr_float_size(type);
    return MR_OK;
}

mr_status mr_source_new_vector(float **out, mr_source *source, const mr_vector_request *request)
{
    *out = mr_source_alloc(source, (size_t)request->rows * request->columns, sizeof **out);
    return *out ? mr_source_vector(*out, source, request) : MR_ERR_MEMORY;
}

mr_status mr_source_token_list(const int32_t **out, mr_source *source,
                               const mr_token_list_request *request)
{
    int32_t *ids = mr_source_alloc(source, request->count, sizeof *ids);
    bool *listed = mr_source_alloc(source, request->vocabulary, sizeof *listed);
    if (!ids || !listed) return MR_ERR_MEMORY;
    MR_TRY(source->type->token_list(ids, source, request));
    for (int32_t i = 0; i < request->count; i++) {
        if (listed[ids[i]])
            return mr_fail(source->err, MR_ERR_FORMAT, "%s names token %d twice",
                           request->name.text, ids[i]);
        listed[ids[i]] = true;
    }
    source->bytes += request->count * sizeof *ids;
    *out = ids;
    return MR_OK;
}

mr_status mr_source_integers(int64_t *values, mr_source *source, mr_name name, int32_t count,
                             int64_t most)
{
    size_t length;
    if (!source->type->take_tensors) return MR_OK;
    mr_tensor_table found = source->type->take_tensors(&length, source, name);
    const mr_tensor *tensor = found.tensors;
    if (!found.count || tensor->name[length]) return MR_OK;
    if (!mr_tensor_is(tensor, "I64") || tensor->rank != 1 || tensor->shape[0] != count) {
        char shape[128];
        mr_tensor_shape_text(shape, tensor);
        return mr_fail(source->err, MR_ERR_FORMAT,
                       "%s is %s of shape %s, but config.json calls for I64 of shape [%d]; check "
                       "that the two belong together",
                       tensor->name, tensor->dtype, shape, count);
    }
    MR_TRY(mr_span_read(values, tensor->bytes, NULL, source->err));
    for (int32_t i = 0; i < count; i++)
        if (values[i] < 0 || values[i] > most)
            return mr_fail(source->err, MR_ERR_FORMAT,
                           "%s[%d] is %lld, but should be from 0 to %lld", tensor->name, i,
                           (long long)values[i], (long long)most);
    return MR_OK;
}
