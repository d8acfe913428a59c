#include "checkpoint/gguf.h"

#include <fnmatch.h>
#include <math.h>

#include "base/error.h"
#include "checkpoint/gguf/parts.h"

typedef struct part {
    mr_file file;
    mr_gguf_header header;
} part;

struct mr_gguf {
    mr_tensor *tensors;
    mr_tensor_table table;
    int32_t n_parts;
    part parts[]; /* the first has the model's keys */
};

/* ---- Keys ------------------------------------------------------------------------------------ */

const char *mr_gguf_path(const mr_gguf *gguf)
{
    return gguf->parts->file.path;
}

const mr_gguf_value *mr_gguf_values(const mr_gguf *gguf, size_t *count)
{
    *count = gguf->parts->header.n_values;
    return gguf->parts->header.values;
}

const mr_gguf_value *mr_gguf_find(const mr_gguf *gguf, const char *key)
{
    return mr_gguf_header_find(&gguf->parts->header, key);
}

static mr_status find_typed(const mr_gguf_value **out, const part *in, const char *key,
                            mr_gguf_kind kind, bool is_array, mr_error *err)
{
    static const char *const KINDS[][2] = {
        [MR_GGUF_INTEGER] = {"an integer", "an array of integers"},
        [MR_GGUF_REAL] = {"a number", "an array of numbers"},
        [MR_GGUF_BOOL] = {"a boolean", "an array of booleans"},
        [MR_GGUF_STRING] = {"a string", "an array of strings"},
    };
    const mr_gguf_value *value = *out = mr_gguf_header_find(&in->header, key);
    if (!value) return MR_OK;
    bool suits = value->kind == kind || (kind == MR_GGUF_REAL && value->kind == MR_GGUF_INTEGER);
    if (suits && value->is_array == is_array) return MR_OK;
    return mr_fail(err, MR_ERR_FORMAT, "%s: %s is %s, but must be %s", in->file.path, key,
                   KINDS[value->kind][value->is_array], KINDS[kind][is_array]);
}

static mr_status read_integer(int64_t *out, const part *in, const char *key, mr_error *err)
{
    const mr_gguf_value *value;
    MR_TRY(find_typed(&value, in, key, MR_GGUF_INTEGER, false, err));
    if (!value) return MR_OK;
    double number = mr_gguf_number_at(value, 0);
    if (fabs(number) >= 0x1p53)
        return mr_fail(err, MR_ERR_FORMAT, "%s: %s is %g, which is too large", in->file.path, key,
                       number);
    *out = (int64_t)number;
    return MR_OK;
}

mr_status mr_gguf_integer(int64_t *out, const mr_gguf *gguf, const char *key, mr_error *err)
{
    return read_integer(out, gguf->parts, key, err);
}

mr_status mr_gguf_real(double *out, const mr_gguf *gguf, const char *key, mr_error *err)
{
    const mr_gguf_value *value;
    MR_TRY(find_typed(&value, gguf->parts, key, MR_GGUF_REAL, false, err));
    if (!value) return MR_OK;
    *out = mr_gguf_number_at(value, 0);
    if (isfinite(*out)) return MR_OK;
    return mr_fail(err, MR_ERR_FORMAT, "%s: %s is not finite", mr_gguf_path(gguf), key);
}

mr_status mr_gguf_bool(bool *out, const mr_gguf *gguf, const char *key, mr_error *err)
{
    const mr_gguf_value *value;
    MR_TRY(find_typed(&value, gguf->parts, key, MR_GGUF_BOOL, false, err));
    if (value) *out = *value->data;
    return MR_OK;
}

mr_status mr_gguf_text(mr_gguf_string *out, const mr_gguf *gguf, const char *key, mr_error *err)
{
    const mr_gguf_value *value;
    MR_TRY(find_typed(&value, gguf->parts, key, MR_GGUF_STRING, false, err));
    if (value) *out = mr_gguf_next_string(&(const uint8_t *){value->data});
    return MR_OK;
}

mr_status mr_gguf_array(const mr_gguf_value **out, const mr_gguf *gguf, const char *key,
                        mr_gguf_kind kind, mr_error *err)
{
    const mr_gguf_value *value;
    MR_TRY(find_typed(&value, gguf->parts, key, kind, true, err));
    if (value) *out = value;
    return MR_OK;
}

/* ---- Parts ----------------------------------------------------------------------------------- */

static mr_status open_part(mr_gguf *gguf, int32_t index, const char *path, mr_error *err)
{
    part *own = &gguf->parts[index];
    if (gguf->n_parts > 1 && !mr_is_file(path))
        return mr_fail(err, MR_ERR_IO, "the part %s is missing; download it", path);
    MR_TRY(mr_file_open(&own->file, path, err));
    mr_span whole = {.size = own->file.size, .file = &own->file};
    MR_TRY(mr_gguf_header_read(&own->header, whole, path, err));

    int64_t number = 0, count = 1;
    MR_TRY(read_integer(&number, own, "split.no", err));
    MR_TRY(read_integer(&count, own, "split.count", err));
    count = MR_MAX(count, 1); /* llama-gguf-split leaves 0 in a file that it has merged */
    if (number == index && count == gguf->n_parts) return MR_OK;
    return mr_fail(err, MR_ERR_FORMAT,
                   "%s is part %lld of %lld, so its name must end in -%05lld-of-%05lld.gguf", path,
                   (long long)number + 1, (long long)count, (long long)number + 1,
                   (long long)count);
}

static mr_status open_parts(mr_gguf *gguf, const char *path, mr_error *err)
{
    if (gguf->n_parts == 1) return open_part(gguf, 0, path, err);
    for (int32_t i = 0; i < gguf->n_parts; i++) {
        char *own = mr_gguf_part_path(path, i + 1);
        mr_status status = own ? open_part(gguf, i, own, err) : mr_fail_memory(err);
        mr_free(own);
        MR_TRY(status);
    }
    return MR_OK;
}

static mr_status make_table(mr_gguf *gguf, mr_error *err)
{
    size_t count = 0;
    for (int32_t i = 0; i < gguf->n_parts; i++) count += gguf->parts[i].header.n_tensors;
    int64_t promised = (int64_t)count;
    MR_TRY(mr_gguf_integer(&promised, gguf, "split.tensors.count", err));
    if (promised != (int64_t)count)
        return mr_fail(err, MR_ERR_FORMAT,
                       "%s and its other parts hold %zu tensors, but should hold %lld; download "
                       "them again",
                       mr_gguf_path(gguf), count, (long long)promised);

    mr_tensor *tensors = gguf->tensors = mr_alloc(count + 1, sizeof *tensors), *next = tensors;
    if (!tensors) return mr_fail_memory(err);
    for (const part *own = gguf->parts; own < gguf->parts + gguf->n_parts; own++)
        for (size_t i = 0; i < own->header.n_tensors; i++) *next++ = own->header.tensors[i];
    mr_tensors_sort(tensors, count);
    for (size_t i = 1; i < count; i++)
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return mr_fail(err, MR_ERR_FORMAT, "%s is damaged: it holds %s twice",
                           mr_gguf_path(gguf), tensors[i].name);
    gguf->table = (mr_tensor_table){tensors, count};
    return MR_OK;
}

mr_status mr_gguf_open(mr_gguf **out, const char *path, mr_error *err)
{
    int32_t number, n_parts;
    *out = NULL;
    if (fnmatch("*.gguf.part[0-9]*of[0-9]*", path, 0) == 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "%s is a piece of a GGUF file; join the pieces in order with cat", path);
    if (!mr_gguf_is_part(&number, &n_parts, path)) n_parts = 1;
    mr_gguf *gguf = mr_alloc(1, sizeof *gguf + n_parts * sizeof *gguf->parts);
    if (!gguf) return mr_fail_memory(err);
    gguf->n_parts = n_parts;

    mr_status status = open_parts(gguf, path, err);
    if (status == MR_OK) status = make_table(gguf, err);
    if (status == MR_OK)
        *out = gguf;
    else
        mr_gguf_free(gguf);
    return status;
}

void mr_gguf_free(mr_gguf *gguf)
{
    if (!gguf) return;
    for (int32_t i = 0; i < gguf->n_parts; i++) {
        mr_gguf_header_release(&gguf->parts[i].header);
        mr_file_close(&gguf->parts[i].file);
    }
    mr_free(gguf->tensors);
    mr_free(gguf);
}

const mr_tensor_table *mr_gguf_tensors(const mr_gguf *gguf)
{
    return &gguf->table;
}
