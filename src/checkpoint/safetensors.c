#include "checkpoint/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"

#define LENGTH_BYTES 8
#define MAX_HEADER_BYTES 100000000 /* the format's own limit */

static const struct dtype {
    const char *name;
    int bits;
} DTYPES[] = {
    {"BF16", 16},   {"F16", 16},    {"F32", 32},    {"F64", 64},        {"C64", 64},
    {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
    {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4},      {"BOOL", 8},        {"U8", 8},
    {"I8", 8},      {"U16", 16},    {"I16", 16},    {"U32", 32},        {"I32", 32},
    {"U64", 64},    {"I64", 64},
};

static const struct dtype *find_dtype(const char *name)
{
    for (size_t i = 0; i < MR_COUNT(DTYPES); i++)
        if (strcmp(name, DTYPES[i].name) == 0) return &DTYPES[i];
    return NULL;
}

int mr_safetensors_dtype_bits(const char *name)
{
    const struct dtype *dtype = find_dtype(name);
    return dtype ? dtype->bits : 0;
}

static mr_status fail_truncated(mr_span file, uint64_t needed, mr_error *err)
{
    return mr_fail(err, MR_ERR_FORMAT, "the file is truncated: it has %zu bytes and needs %" PRIu64,
                   file.size, needed);
}

/* What people end up with under this name, other than the weights. */
static mr_status refuse_impostor(mr_span file, const char *path, mr_error *err)
{
    static const struct {
        const char *opening, *verdict;
    } IMPOSTORS[] = {
        {"version https://git-lfs", "a Git LFS pointer, not the weights; run `git lfs pull`"},
        {"<!DOCTYPE", "a web page, not the weights; download it again"},
        {"<!doctype", "a web page, not the weights; download it again"},
        {"GGUF", "a GGUF file; give its own path as the model"},
        {"PK\3\4", "a PyTorch archive; use the model's safetensors release"},
    };
    char opening[32] = "";
    mr_span start = mr_span_part(file, 0, MR_MIN(file.size, sizeof opening));
    MR_TRY(mr_span_read(opening, start, NULL, err));
    for (size_t i = 0; i < MR_COUNT(IMPOSTORS); i++) {
        if (mr_same_bytes(opening, IMPOSTORS[i].opening, strlen(IMPOSTORS[i].opening)))
            return mr_fail(err, MR_ERR_FORMAT, "%s is %s", path, IMPOSTORS[i].verdict);
    }
    return MR_OK;
}

static mr_status read_header(json_t **header, uint64_t *data_start, mr_span file, mr_error *err)
{
    uint64_t length;
    if (file.size < LENGTH_BYTES) return fail_truncated(file, LENGTH_BYTES, err);
    MR_TRY(mr_span_read(&length, mr_span_part(file, 0, LENGTH_BYTES), NULL, err));
    if (length > MAX_HEADER_BYTES)
        return mr_fail(err, MR_ERR_FORMAT, "it does not begin with a safetensors header");
    *data_start = LENGTH_BYTES + length;
    if (file.size < *data_start) return fail_truncated(file, *data_start, err);

    const void *text;
    mr_buffer scratch = {0};
    mr_status status =
        mr_span_view(&text, mr_span_part(file, LENGTH_BYTES, length), &scratch, NULL, err);
    if (status == MR_OK)
        status = mr_json_parse(header, text, length, "its header", JSON_REJECT_DUPLICATES, err);
    mr_buffer_release(&scratch);
    MR_TRY(status);
    if (!json_is_object(*header)) return mr_fail(err, MR_ERR_FORMAT, "its header is not an object");
    json_object_del(*header, "__metadata__");
    return MR_OK;
}

/* Sets the shape and gives the tensor's size in bits, or fails if either is absurd. */
static bool read_shape(mr_tensor *tensor, uint64_t *bits, const json_t *shape, int element_bits)
{
    if (!json_is_array(shape) || json_array_size(shape) > MR_MAX_RANK) return false;
    tensor->rank = (int)json_array_size(shape);
    *bits = element_bits;
    for (int i = 0; i < tensor->rank; i++) {
        const json_t *extent = json_array_get(shape, i);
        tensor->shape[i] = json_integer_value(extent);
        if (!json_is_integer(extent) || tensor->shape[i] < 0) return false;
        if (__builtin_mul_overflow(*bits, (uint64_t)tensor->shape[i], bits)) return false;
    }
    return true;
}

/* Leaves the span's offset relative to the start of the data. */
static mr_status read_entry(mr_tensor *tensor, json_t *entry, mr_error *err)
{
    const char *dtype_name = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    const json_t *first = json_array_get(offsets, 0), *second = json_array_get(offsets, 1);
    json_int_t begin = json_integer_value(first), end = json_integer_value(second);
    if (!dtype_name || !shape || json_array_size(offsets) != 2 || !json_is_integer(first) ||
        !json_is_integer(second))
        return mr_fail(err, MR_ERR_FORMAT, "%s needs a dtype, a shape and two data_offsets",
                       tensor->name);
    const struct dtype *dtype = find_dtype(dtype_name);
    if (!dtype)
        return mr_fail(err, MR_ERR_FORMAT, "%s has the unknown dtype %s", tensor->name, dtype_name);
    tensor->dtype = dtype->name;

    uint64_t bits;
    if (!read_shape(tensor, &bits, shape, dtype->bits))
        return mr_fail(err, MR_ERR_FORMAT, "%s has an impossible shape", tensor->name);
    if (begin < 0 || end < begin || bits % 8 != 0 || bits / 8 != (uint64_t)(end - begin)) {
        char text[128];
        mr_tensor_shape_text(text, tensor);
        return mr_fail(err, MR_ERR_FORMAT,
                       "%s is %s of shape %s, which does not fill its bytes %lld to %lld",
                       tensor->name, dtype->name, text, begin, end);
    }
    tensor->bytes = (mr_span){.offset = begin, .size = end - begin};
    return MR_OK;
}

static int compare_places(const void *left, const void *right)
{
    const mr_span *a = &((const mr_tensor *)left)->bytes, *b = &((const mr_tensor *)right)->bytes;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size); /* an empty tensor comes first */
}

/* Checks that the tensors cover the data with no gap or overlap, and points them into the file. */
static mr_status place_tensors(mr_tensor *tensors, size_t count, mr_span file, uint64_t data_start,
                               mr_error *err)
{
    qsort(tensors, count, sizeof *tensors, compare_places);
    uint64_t end = data_start;
    for (size_t i = 0; i < count; i++) {
        mr_span *bytes = &tensors[i].bytes;
        bytes->offset += data_start;
        if (bytes->offset != end)
            return mr_fail(err, MR_ERR_FORMAT, "%s %s the data before it", tensors[i].name,
                           bytes->offset < end ? "overlaps" : "leaves a gap after");
        end += bytes->size;
    }
    if (end > file.size) return fail_truncated(file, end, err);
    if (end < file.size)
        return mr_fail(err, MR_ERR_FORMAT, "%" PRIu64 " stray bytes follow the last tensor",
                       file.size - end);

    for (size_t i = 0; i < count; i++)
        tensors[i].bytes = mr_span_part(file, tensors[i].bytes.offset, tensors[i].bytes.size);
    return MR_OK;
}

static mr_status read_tensors(mr_tensor_table *table, json_t *header, mr_span file,
                              uint64_t data_start, mr_arena *arena, mr_error *err)
{
    mr_tensor *tensors = mr_arena_alloc(arena, json_object_size(header), sizeof *tensors);
    if (!tensors) return mr_fail_memory(err);
    size_t count = 0;
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        const char *name = json_object_iter_key(at);
        mr_tensor *tensor = &tensors[count++];
        tensor->name = mr_arena_copy(arena, name, strlen(name));
        if (!tensor->name) return mr_fail_memory(err);
        MR_TRY(read_entry(tensor, json_object_iter_value(at), err));
    }
    MR_TRY(place_tensors(tensors, count, file, data_start, err));
    *table = (mr_tensor_table){tensors, count};
    return MR_OK;
}

mr_status mr_safetensors_read(mr_tensor_table *table, mr_span file, const char *path,
                              mr_arena *arena, mr_error *err)
{
    *table = (mr_tensor_table){0};
    MR_TRY(refuse_impostor(file, path, err));

    json_t *header = NULL;
    uint64_t data_start = 0;
    mr_status status = read_header(&header, &data_start, file, err);
    if (status == MR_OK) status = read_tensors(table, header, file, data_start, arena, err);
    json_decref(header);
    if (status == MR_ERR_FORMAT && err)
        mr_error_set(err, status, "%s is damaged: %s; download it again", path, err->message);
    return status;
}
