/* The input is a GGUF file, or a JSON object from which one is made: its "keys"; its "tensors",
 * each a list of a type's id and the dimensions; and "damage", a list of [position, byte]. The file
 * is opened as a model, which is described and tokenises a text, and its tensors are repacked. */
#include "checkpoint/gguf/types.h"
#include "checkpoint/gguf/weights.h"
#include "fuzz.h"
#include "model/handle.h"

enum { MOST_BYTES = 1 << 16, ALIGNMENT = 32 };
enum { U32 = 4, F32 = 6, BOOL = 7, STRING = 8, ARRAY = 9, I64 = 11 };

#define append(file, type, value) mr_buffer_append(file, &(type){value}, sizeof(type))

static void append_string(mr_buffer *file, const char *text, size_t length)
{
    append(file, uint64_t, length);
    mr_buffer_append(file, text, length);
}

static uint32_t type_of(const json_t *value)
{
    if (json_is_array(value)) return ARRAY;
    if (json_is_string(value)) return STRING;
    if (json_is_real(value)) return F32;
    if (!json_is_integer(value)) return BOOL;
    return (uint64_t)json_integer_value(value) <= UINT32_MAX ? U32 : I64;
}

static void append_value(mr_buffer *file, const json_t *value, uint32_t type)
{
    if (type == U32) append(file, uint32_t, json_integer_value(value));
    if (type == I64) append(file, int64_t, json_integer_value(value));
    if (type == F32) append(file, float, (float)json_number_value(value));
    if (type == BOOL) append(file, bool, json_is_true(value));
    if (type == STRING) append_string(file, json_string_value(value), json_string_length(value));
    if (type != ARRAY) return;
    type = type_of(json_array_get(value, 0));
    append(file, uint32_t, type);
    append(file, uint64_t, json_array_size(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        append_value(file, json_array_get(value, i), type);
}

/* Returns the end of the tensor's data. */
static size_t append_tensor(mr_buffer *file, const json_t *tensor, size_t offset)
{
    uint32_t id = json_integer_value(json_array_get(tensor, 0));
    const mr_gguf_type *type = mr_gguf_type_of(id);
    uint64_t count = 1;
    append(file, uint32_t, json_array_size(tensor) - 1);
    for (size_t i = 1; i < json_array_size(tensor); i++) {
        append(file, int64_t, json_integer_value(json_array_get(tensor, i)));
        count *= (uint64_t)json_integer_value(json_array_get(tensor, i));
    }
    append(file, uint32_t, id);
    append(file, uint64_t, offset);
    if (type && type->block_values) offset += count / type->block_values * type->block_bytes;
    return MR_ROUND_UP(MR_MIN(offset, (size_t)MOST_BYTES), ALIGNMENT);
}

static void make_file(mr_buffer *file, const json_t *input)
{
    json_t *keys = json_object_get(input, "keys"), *tensors = json_object_get(input, "tensors");
    mr_buffer_append(file, "GGUF\3\0\0\0", 8);
    append(file, uint64_t, json_object_size(tensors));
    append(file, uint64_t, json_object_size(keys));
    for (void *at = json_object_iter(keys); at; at = json_object_iter_next(keys, at)) {
        const json_t *value = json_object_iter_value(at);
        append_string(file, json_object_iter_key(at), strlen(json_object_iter_key(at)));
        append(file, uint32_t, type_of(value));
        append_value(file, value, type_of(value));
    }
    size_t end = 0;
    for (void *at = json_object_iter(tensors); at; at = json_object_iter_next(tensors, at)) {
        append_string(file, json_object_iter_key(at), strlen(json_object_iter_key(at)));
        end = append_tensor(file, json_object_iter_value(at), end);
    }
    const json_t *damage = json_object_get(input, "damage");
    for (size_t i = 0; i < json_array_size(damage); i++) {
        const json_t *pair = json_array_get(damage, i);
        size_t position = (size_t)json_integer_value(json_array_get(pair, 0)) % file->length;
        file->data[position] = (char)json_integer_value(json_array_get(pair, 1));
    }
    static char data[MOST_BYTES + ALIGNMENT];
    end += MR_ROUND_UP(file->length, ALIGNMENT) - file->length;
    mr_buffer_append(file, memset(data, '<', end), end);
}

static void repack(const mr_tensor *tensor)
{
    static float row[4 * MOST_BYTES];
    mr_arena arena = {0};
    mr_weight weight;
    mr_error err;
    int64_t columns = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    mr_gguf_selection last = {mr_tensor_count(tensor) / columns - 1, 1, (int32_t[]){0}};
    mr_load_context context = {.arena = &arena};
    if (succeeded(mr_gguf_read_matrix(&weight, tensor, &last, &context, &err), &err) &&
        succeeded(mr_weight_make_resident(&weight, &arena, NULL, &err), &err))
        mr_weight_read_row(row, &weight, 0);
    mr_arena_release(&arena);
}

static void use(mr_model *model)
{
    const mr_tensor_table *table = mr_gguf_tensors(model->gguf);
    for (size_t i = 0; i < table->count; i++) repack(&table->tensors[i]);

    static const char TEXT[] = "ab b\xC3\xA9 12<s>\n";
    char *report;
    int32_t *ids;
    size_t count;
    mr_error err;
    mr_engine_options options = {sizeof options, .tuning = MR_TUNING_OFF,
                                 .speculate = MR_SPECULATE_AUTO};
    succeeded(mr_model_describe(&report, model, &options, &err), &err);
    mr_free(report);
    succeeded(mr_model_encode(&ids, &count, model, TEXT, sizeof TEXT - 1, true, &err), &err);
    mr_free(ids);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_t *input = parse_object(data, size);
    mr_buffer made = {0};
    if (input) make_file(&made, input);
    const char *path = input ? write_scratch_file("model.gguf", made.data, made.length)
                             : write_scratch_file("model.gguf", data, size);
    mr_buffer_release(&made);
    json_decref(input);

    mr_model *model;
    mr_error err;
    mr_model_options opening = {sizeof opening, .without_weights = true};
    if (succeeded(mr_model_open(&model, path, &opening, &err), &err)) use(model);
    mr_model_free(model);
    return 0;
}
