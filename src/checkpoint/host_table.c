#include "checkpoint/host_table.h"

#include <inttypes.h>
#include <math.h>

/* ---- Finding --------------------------------------------------------------------------------- */

/* The tensors of a table's module. */
typedef struct stored_table {
    mr_source *source;
    const mr_host_table_request *request;
    mr_tensor_table tensors;
    size_t prefix; /* the length of the module's stored name, with its dot */
    bool *taken;
} stored_table;

static const mr_tensor *take(const stored_table *stored, const char *suffix)
{
    mr_name name =
        mr_make_name("%.*s%s", (int)stored->prefix, stored->tensors.tensors->name, suffix);
    const mr_tensor *tensor = mr_tensor_find(&stored->tensors, name.text);
    if (tensor) stored->taken[tensor - stored->tensors.tensors] = true;
    return tensor;
}

static mr_status check_shard(const mr_host_table *table, const stored_table *stored,
                             const mr_tensor *shard, int64_t rows_left)
{
    if (!mr_tensor_is_plain(shard) && !mr_tensor_is(shard, "F8_E4M3"))
        return mr_fail(stored->source->err, MR_ERR_UNSUPPORTED,
                       "%s is %s, but such a table must be F32, BF16, F16 or F8_E4M3; use a "
                       "release that has it so",
                       shard->name, shard->dtype);
    if (shard->rank == 2 && shard->shape[0] <= rows_left && shard->shape[1] == table->columns &&
        mr_tensor_type(shard) == table->type)
        return MR_OK;
    char shape[128];
    mr_tensor_shape_text(shape, shard);
    return mr_fail(stored->source->err, MR_ERR_FORMAT,
                   "%s is %s of shape %s, but config.json calls for a table of one type, with "
                   "%" PRId64 " more rows of %d; check that the two belong together",
                   shard->name, shard->dtype, shape, rows_left, table->columns);
}

static mr_status find_pieces(mr_host_table *table, const stored_table *stored)
{
    const mr_host_table_request *request = stored->request;
    mr_span *pieces = mr_source_alloc(stored->source, stored->tensors.count, sizeof *pieces);
    if (!pieces) return MR_ERR_MEMORY;
    table->pieces = pieces;
    const mr_tensor *whole = take(stored, "weight");
    int64_t start = 0;
    for (int32_t i = 0; !whole || i == 0; i++) {
        mr_name suffix = mr_make_name("shard_%d.weight", i);
        const mr_tensor *shard = whole ? whole : take(stored, suffix.text);
        if (!shard) break;
        if (i == 0 && !mr_tensor_float_type(&table->type, shard)) table->type = MR_F32;
        MR_TRY(check_shard(table, stored, shard, request->rows - start));
        int64_t first = MR_MAX(start, request->first_kept);
        int64_t end = MR_MIN(start + shard->shape[0], request->first_kept + request->n_kept);
        size_t row = mr_host_table_row_bytes(table);
        if (first < end)
            pieces[table->n_pieces++] =
                mr_span_part(shard->bytes, (first - start) * row, (end - first) * row);
        start += shard->shape[0];
    }
    if (start == request->rows) return MR_OK;
    return mr_fail(stored->source->err, MR_ERR_FORMAT,
                   "the checkpoint has only the first %" PRId64 " of the %" PRId64 " rows of %s, "
                   "which config.json calls for; check that the two belong together",
                   start, request->rows, request->module.text);
}

static mr_status read_scale(mr_host_table *table, const stored_table *stored)
{
    mr_source *source = stored->source;
    const mr_tensor *scale = take(stored, "weight_scale");
    if (mr_tensor_is_plain(scale) && mr_tensor_count(scale) == 1) {
        const void *bytes;
        MR_TRY(mr_load_view(&bytes, &source->context, scale->bytes, source->err));
        table->scale = mr_float_at(bytes, mr_tensor_type(scale), 0);
        if (isfinite(table->scale) && table->scale > 0) return MR_OK;
    }
    return mr_fail(source->err, MR_ERR_FORMAT,
                   "%s is in FP8, and so needs a weight_scale that is one positive number",
                   stored->request->module.text);
}

static mr_status read_stored(mr_host_table *table, mr_source *source,
                             const mr_host_table_request *request)
{
    stored_table stored = {.source = source, .request = request};
    mr_name prefix = mr_make_name("%s.", request->module.text);
    if (source->type->take_tensors)
        stored.tensors = source->type->take_tensors(&stored.prefix, source, prefix);
    if (!stored.tensors.count)
        return mr_fail(source->err, MR_ERR_FORMAT,
                       "the checkpoint lacks %s, which config.json calls for; check that the two "
                       "belong together",
                       request->module.text);
    stored.taken = mr_source_alloc(source, stored.tensors.count, sizeof *stored.taken);
    if (!stored.taken) return MR_ERR_MEMORY;
    MR_TRY(find_pieces(table, &stored));
    if (table->type == MR_E4M3) MR_TRY(read_scale(table, &stored));
    for (size_t i = 0; i < stored.tensors.count; i++)
        if (!stored.taken[i])
            return mr_fail(source->err, MR_ERR_UNSUPPORTED,
                           "the checkpoint holds %s, but such a table may have only its rows and, "
                           "in FP8, one weight_scale; use a release that has it so",
                           stored.tensors.tensors[i].name);
    return MR_OK;
}

mr_status mr_source_host_table(mr_host_table *out, mr_source *source,
                               const mr_host_table_request *request)
{
    /* A random table is as the releases have theirs, and only those in FP8 quantise it. */
    bool fp8 = strcmp(mr_dialect_name(source->context.dialect), "fp8") == 0;
    *out = (mr_host_table){request->n_kept, request->columns,
                           fp8 ? MR_E4M3 : source->context.plain_type, .scale = 1};
    source->parameters += (uint64_t)out->rows * out->columns;
    return source->context.tensors ? read_stored(out, source, request) : MR_OK;
}

/* ---- Reading --------------------------------------------------------------------------------- */

static void fill_random(char *held, const mr_host_table *table, size_t first, size_t end)
{
    for (size_t i = first; i < end; i++) {
        float value = (float)(int16_t)mr_mix(i) * 0x1p-15f;
        mr_narrow(held + i * mr_float_size(table->type), table->type, &value, 1);
    }
}

mr_status mr_host_table_read(void *held, const mr_host_table *table, int64_t first, int64_t count,
                             mr_pool *pool, mr_error *err)
{
    if (!table->pieces)
        fill_random(held, table, first * table->columns, (first + count) * table->columns);
    size_t row = mr_host_table_row_bytes(table), start = 0;
    for (int32_t i = 0; table->pieces && i < table->n_pieces; start += table->pieces[i++].size) {
        size_t from = MR_MAX(start, first * row);
        size_t end = MR_MIN(start + table->pieces[i].size, (first + count) * row);
        if (from < end)
            MR_TRY(mr_span_read((char *)held + from,
                                mr_span_part(table->pieces[i], from - start, end - from), pool,
                                err));
    }
    return MR_OK;
}
