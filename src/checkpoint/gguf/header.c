#include "checkpoint/gguf/header.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "checkpoint/gguf/types.h"

enum { MAX_HEADER_MIB = 128, MAX_KEYS = 1 << 16, MAX_TENSORS = 1 << 16, MAX_NAME = 127 };

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, N_TYPES };

/* The least that an element takes. */
static const uint8_t SIZES[N_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

double mr_gguf_number_at(const mr_gguf_value *value, size_t index)
{
    union {
        uint64_t u64;
        int64_t i64;
        int32_t i32;
        int16_t i16;
        int8_t i8;
        double f64;
        float f32;
    } as = {0};
    memcpy(&as, value->data + index * SIZES[value->type], SIZES[value->type]);
    switch (value->type) {
    case I8: return as.i8;
    case I16: return as.i16;
    case I32: return as.i32;
    case I64: return (double)as.i64;
    case F32: return as.f32;
    case F64: return as.f64;
    default: return (double)as.u64;
    }
}

mr_gguf_string mr_gguf_next_string(const uint8_t **cursor)
{
    uint64_t length;
    memcpy(&length, *cursor, sizeof length);
    mr_gguf_string string = {(const char *)*cursor + sizeof length, length};
    *cursor += sizeof length + length;
    return string;
}

/* ---- Reading fields -------------------------------------------------------------------------- */

/* Nothing gives the header's size, so it is read in growing pieces as it is parsed. */
typedef struct reader {
    mr_gguf_header *header;
    mr_span file;
    const char *path;
    mr_error *err;
    size_t at, loaded, capacity;
} reader;

#define damaged(r, format, ...)                                                                    \
    mr_fail((r)->err, MR_ERR_FORMAT, "%s is damaged: " format, (r)->path, __VA_ARGS__)

/* Steps over `count` items of `size` bytes, which are then in header->bytes. */
static mr_status skip(reader *r, uint64_t count, size_t size)
{
    if (count > (r->file.size - r->at) / size)
        return mr_fail(r->err, MR_ERR_FORMAT,
                       "%s is truncated or damaged: its header runs past its end, from byte %zu; "
                       "download it again",
                       r->path, r->at);
    r->at += count * size;
    if (r->at <= r->loaded) return MR_OK;
    if (r->at > (size_t)MAX_HEADER_MIB << 20)
        return mr_fail(r->err, MR_ERR_FORMAT, "the header of %s is over the limit of %d MiB",
                       r->path, MAX_HEADER_MIB);

    size_t end = MR_MIN(MR_MAX(r->at + (64 << 10), 2 * r->loaded), r->file.size);
    if (!mr_reserve(&r->header->bytes, &r->capacity, end)) return mr_fail_memory(r->err);
    mr_span piece = mr_span_part(r->file, r->loaded, end - r->loaded);
    MR_TRY(mr_span_read(r->header->bytes + r->loaded, piece, NULL, r->err));
    r->loaded = end;
    return MR_OK;
}

static mr_status take(void *to, reader *r, size_t size)
{
    MR_TRY(skip(r, 1, size));
    memcpy(to, r->header->bytes + r->at - size, size);
    return MR_OK;
}

static mr_status skip_string(uint64_t *length, reader *r)
{
    MR_TRY(take(length, r, sizeof *length));
    return skip(r, *length, 1);
}

/* Names go into messages, and so may hold no control character. */
static mr_status take_name(const char **out, reader *r, size_t longest)
{
    uint64_t length;
    MR_TRY(skip_string(&length, r));
    const uint8_t *name = r->header->bytes + r->at - length;
    bool usable = length > 0 && length <= longest;
    for (size_t i = 0; usable && i < length; i++) usable = name[i] >= ' ' && name[i] <= '~';
    if (!usable)
        return damaged(r, "the name at byte %zu is empty, too long or not ASCII",
                       r->at - (size_t)length);
    *out = mr_arena_copy(&r->header->names, name, length);
    return *out ? MR_OK : mr_fail_memory(r->err);
}

/* ---- Keys ------------------------------------------------------------------------------------ */

static mr_gguf_kind kind_of(uint32_t type)
{
    if (type == F32 || type == F64) return MR_GGUF_REAL;
    return type == BOOL ? MR_GGUF_BOOL : type == STRING ? MR_GGUF_STRING : MR_GGUF_INTEGER;
}

static mr_status read_value(mr_gguf_value *value, size_t *start, reader *r)
{
    uint64_t count = 1, length;
    MR_TRY(take_name(&value->key, r, UINT16_MAX));
    MR_TRY(take(&value->type, r, sizeof value->type));
    value->is_array = value->type == ARRAY;
    if (value->is_array) {
        MR_TRY(take(&value->type, r, sizeof value->type));
        MR_TRY(take(&count, r, sizeof count));
    }
    if (value->type >= N_TYPES || value->type == ARRAY)
        return damaged(r, "%.200s has a value of type %" PRIu32, value->key, value->type);
    value->kind = kind_of(value->type), value->count = count;
    *start = r->at;
    MR_TRY(skip(r, count, SIZES[value->type]));
    if (value->type != STRING) return MR_OK;
    r->at = *start;
    while (count--) MR_TRY(skip_string(&length, r));
    return MR_OK;
}

static int compare_keys(const void *left, const void *right)
{
    return strcmp(((const mr_gguf_value *)left)->key, ((const mr_gguf_value *)right)->key);
}

static mr_status index_values(reader *r, const size_t *starts)
{
    mr_gguf_value *values = r->header->values;
    for (size_t i = 0; i < r->header->n_values; i++) values[i].data = r->header->bytes + starts[i];
    qsort(values, r->header->n_values, sizeof *values, compare_keys);
    for (size_t i = 1; i < r->header->n_values; i++)
        if (compare_keys(&values[i - 1], &values[i]) == 0)
            return damaged(r, "it has the key %.200s twice", values[i].key);
    return MR_OK;
}

const mr_gguf_value *mr_gguf_header_find(const mr_gguf_header *header, const char *key)
{
    return bsearch(&(mr_gguf_value){.key = key}, header->values, header->n_values,
                   sizeof *header->values, compare_keys);
}

/* ---- Tensors --------------------------------------------------------------------------------- */

static mr_status refuse_type(reader *r, const char *tensor, uint32_t id)
{
    const mr_gguf_type *type = mr_gguf_type_of(id);
    mr_name name = type ? mr_make_name("%s", type->name) : mr_make_name("%" PRIu32, id);
    return mr_fail(r->err, MR_ERR_UNSUPPORTED,
                   "%s stores %s in the GGUF type %s, which Millrace does not run; choose another "
                   "of the model's files, such as Q4_K_M",
                   r->path, tensor, name.text);
}

/* Leaves the offset from the start of the data in tensor->bytes. */
static mr_status read_tensor(mr_tensor *tensor, reader *r)
{
    uint32_t rank, id;
    uint64_t count = 1, extent, row = 1;
    MR_TRY(take_name(&tensor->name, r, MAX_NAME));
    MR_TRY(take(&rank, r, sizeof rank));
    if (rank > 4) return damaged(r, "%s has %" PRIu32 " dimensions", tensor->name, rank);
    tensor->rank = (int)rank;
    for (uint32_t i = 0; i < rank; i++) {
        MR_TRY(take(&extent, r, sizeof extent));
        if (extent == 0 || extent > INT32_MAX || extent > ((uint64_t)1 << 56) / count)
            return damaged(r, "%s has a dimension of %" PRIu64, tensor->name, extent);
        tensor->shape[rank - 1 - i] = (int64_t)extent;
        count *= extent;
        if (i == 0) row = extent;
    }
    MR_TRY(take(&id, r, sizeof id));
    MR_TRY(take(&tensor->bytes.offset, r, sizeof tensor->bytes.offset));

    const mr_gguf_type *type = mr_gguf_type_of(id);
    if (!type || !type->block_values) return refuse_type(r, tensor->name, id);
    if (row % type->block_values)
        return damaged(r, "%s has rows of %" PRIu64 ", but %s comes in blocks of %d", tensor->name,
                       row, type->name, type->block_values);
    tensor->dtype = type->name;
    tensor->bytes.size = count / type->block_values * type->block_bytes;
    return MR_OK;
}

static mr_status read_alignment(size_t *alignment, reader *r)
{
    const mr_gguf_value *value = mr_gguf_header_find(r->header, "general.alignment");
    *alignment = 32;
    if (!value) return MR_OK;
    *alignment = value->type == U32 && !value->is_array ? (size_t)mr_gguf_number_at(value, 0) : 0;
    if (*alignment && !(*alignment & (*alignment - 1))) return MR_OK;
    return damaged(r, "%s is not a power of two", value->key);
}

static int compare_offsets(const void *left, const void *right)
{
    uint64_t a = ((const mr_tensor *)left)->bytes.offset;
    uint64_t b = ((const mr_tensor *)right)->bytes.offset;
    return (a > b) - (a < b);
}

static mr_status place_tensors(reader *r)
{
    size_t alignment, end = 0;
    MR_TRY(read_alignment(&alignment, r));
    size_t data = MR_MIN(MR_DIVIDE_UP(r->at, alignment) * alignment, r->file.size);
    size_t room = r->file.size - data;
    mr_tensor *tensors = r->header->tensors;
    qsort(tensors, r->header->n_tensors, sizeof *tensors, compare_offsets);
    for (mr_tensor *tensor = tensors; tensor < tensors + r->header->n_tensors; tensor++) {
        size_t offset = tensor->bytes.offset, size = tensor->bytes.size;
        if (offset > room || size > room - offset)
            return mr_fail(r->err, MR_ERR_FORMAT,
                           "%s is truncated: it ends at byte %zu, before %s does; download it "
                           "again",
                           r->path, r->file.size, tensor->name);
        if (offset < end) return damaged(r, "%s overlaps %s", tensor->name, tensor[-1].name);
        /* A gap would mean that we take a type for another size than its writer did. */
        if (offset != MR_DIVIDE_UP(end, alignment) * alignment)
            return damaged(r, "%s does not start where the tensor before it ends", tensor->name);
        end = offset + size;
        tensor->bytes = mr_span_part(r->file, data + offset, size);
    }
    return MR_OK;
}

/* ---- The whole ------------------------------------------------------------------------------- */

static mr_status check_signature(reader *r)
{
    char magic[4] = {0};
    uint32_t version;
    if (r->file.size >= sizeof magic) MR_TRY(take(magic, r, sizeof magic));
    if (mr_same_bytes(magic, "vers", sizeof magic))
        return mr_fail(r->err, MR_ERR_FORMAT, "%s is a Git LFS pointer; run git lfs pull", r->path);
    if (!mr_same_bytes(magic, "GGUF", sizeof magic))
        return mr_fail(r->err, MR_ERR_FORMAT,
                       "%s is not a GGUF file; give one, or the folder that holds config.json",
                       r->path);
    MR_TRY(take(&version, r, sizeof version));
    if (version == 2 || version == 3) return MR_OK;
    if (version && !(version & 0xffff))
        return mr_fail(r->err, MR_ERR_UNSUPPORTED, "%s is big-endian; use the little-endian file",
                       r->path);
    return mr_fail(r->err, MR_ERR_UNSUPPORTED,
                   "%s is of GGUF version %" PRIu32 ", and Millrace reads 2 and 3", r->path,
                   version);
}

mr_status mr_gguf_header_read(mr_gguf_header *header, mr_span file, const char *path, mr_error *err)
{
    enum { LEAST_ENTRY = 14 }; /* bytes of a key with its value, or of a tensor's description */
    *header = (mr_gguf_header){0};
    reader r = {.header = header, .file = file, .path = path, .err = err};
    uint64_t n_tensors, n_values;
    MR_TRY(check_signature(&r));
    MR_TRY(take(&n_tensors, &r, sizeof n_tensors));
    MR_TRY(take(&n_values, &r, sizeof n_values));
    if (n_tensors > MAX_TENSORS || n_values > MAX_KEYS ||
        (n_tensors + n_values) * LEAST_ENTRY > file.size)
        return mr_fail(err, MR_ERR_FORMAT,
                       "%s is truncated or damaged: it claims %" PRIu64 " tensors and %" PRIu64
                       " keys in %zu bytes",
                       path, n_tensors, n_values, file.size);

    header->values = mr_alloc(n_values + 1, sizeof *header->values);
    header->tensors = mr_alloc(n_tensors + 1, sizeof *header->tensors);
    size_t *starts = mr_arena_alloc(&header->names, n_values + 1, sizeof *starts);
    if (!header->values || !header->tensors || !starts) return mr_fail_memory(err);
    for (size_t i = 0; i < n_values; i++) MR_TRY(read_value(&header->values[i], &starts[i], &r));
    for (size_t i = 0; i < n_tensors; i++) MR_TRY(read_tensor(&header->tensors[i], &r));
    header->n_values = n_values, header->n_tensors = n_tensors;
    MR_TRY(index_values(&r, starts));
    return place_tensors(&r);
}

void mr_gguf_header_release(mr_gguf_header *header)
{
    mr_free(header->values);
    mr_free(header->tensors);
    mr_free(header->bytes);
    mr_arena_release(&header->names);
    *header = (mr_gguf_header){0};
}
