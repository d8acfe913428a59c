/* The input is a safetensors file, or a JSON object from which one is made. Then a tensor without
 * "data_offsets" is laid out after the last and filled with its "fill", and the module "m" is read
 * as a matrix in the dialect that "__metadata__" describes. */
#include <math.h>

#include "base/numbers.h"
#include "checkpoint/dialect.h"
#include "checkpoint/safetensors.h"
#include "fuzz.h"

enum { MOST_BYTES = 1 << 16, MOST_EXTENT = 256 };

static void lay_out(mr_buffer *data, json_t *tensor)
{
    const char *dtype = json_string_value(json_object_get(tensor, "dtype"));
    const json_t *shape = json_object_get(tensor, "shape"), *fill = json_object_get(tensor, "fill");
    if (!dtype || json_object_get(tensor, "data_offsets")) return;
    double size = mr_safetensors_dtype_bits(dtype) / 8.0;
    for (size_t i = 0; i < json_array_size(shape); i++)
        size *= json_number_value(json_array_get(shape, i));

    static char bytes[MOST_BYTES];
    size_t begin = data->length, period = json_string_length(fill);
    size_t count = size > 0 ? (size_t)fmin(ceil(size), (double)(MOST_BYTES - begin)) : 0;
    size_t filled = period ? MR_MIN(period, count) : 1;
    memcpy(bytes, period ? json_string_value(fill) : "<", filled);
    for (; filled < count; filled *= 2) /* an instrumented loop over bytes would be slow */
        memcpy(bytes + filled, bytes, MR_MIN(filled, count - filled));
    mr_buffer_append(data, bytes, count);
    json_object_set_new(tensor, "data_offsets", json_pack("[I, I]", begin, data->length));
}

static void make_file(mr_buffer *file, json_t *header)
{
    mr_buffer data = {0};
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at))
        lay_out(&data, json_object_iter_value(at));
    char *text = json_dumps(header, JSON_COMPACT);
    mr_buffer_append(file, &(uint64_t){strlen(text)}, sizeof(uint64_t));
    mr_buffer_append_string(file, text);
    mr_buffer_append(file, data.data, data.length);
    mr_buffer_release(&data);
    mr_free(text);
}

static int32_t extent(const json_t *metadata, const char *key)
{
    return 1 + (int32_t)(((uint64_t)json_integer_value(json_object_get(metadata, key)) - 1) %
                         MOST_EXTENT);
}

static void read_matrix(const mr_tensor_table *tensors, const json_t *metadata, mr_arena *arena)
{
    mr_dialect *dialect;
    mr_error err;
    if (!succeeded(mr_dialect_open(&dialect, metadata, NULL, &err), &err)) return;
    mr_load_context source = {dialect, tensors, .arena = arena};
    mr_weight weight;
    float row[MOST_EXTENT];
    mr_status status = mr_weight_load(&weight, &source, "m", MR_ROLE_LAYER,
                                      extent(metadata, "rows"), extent(metadata, "columns"), &err);
    if (succeeded(status, &err)) {
        mr_weight_read_row(row, &weight, 0);
        mr_weight_read_row(row, &weight, weight.rows - 1);
    }
    mr_dialect_free(dialect);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const mr_tensor *)a)->name, ((const mr_tensor *)b)->name);
}

/* Each tensor moves to memory of its own, where the sanitizer sees a read beyond its end. */
static void read_tensors(mr_tensor_table table, const json_t *metadata, mr_arena *arena)
{
    mr_tensor *tensors = (mr_tensor *)table.tensors;
    qsort(tensors, table.count, sizeof *tensors, compare_names);
    for (mr_tensor *at = tensors; at < tensors + table.count; at++)
        at->bytes.data = memcpy(mr_alloc(at->bytes.size, 1), at->bytes.data, at->bytes.size);
    read_matrix(&table, metadata, arena);
    for (mr_tensor *at = tensors; at < tensors + table.count; at++) mr_free((void *)at->bytes.data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_t *header = parse_object(data, size);
    mr_buffer made = {0};
    if (header) make_file(&made, header);
    mr_span file = header ? (mr_span){made.data, made.length} : (mr_span){data, size};

    mr_arena arena = {0};
    mr_tensor_table table;
    mr_error err;
    if (succeeded(mr_safetensors_read(&table, file, "input", &arena, &err), &err))
        read_tensors(table, json_object_get(header, "__metadata__"), &arena);
    mr_arena_release(&arena);
    mr_buffer_release(&made);
    json_decref(header);
    return 0;
}
