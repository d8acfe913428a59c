/* From a caller's raw tensors to a weight, by the loader that reads whole checkpoints. */
#include <inttypes.h>

#include "base/buffer.h"
#include "checkpoint/dialect.h"
#include "checkpoint/safetensors.h"
#include "ops/ops.h"

/* ---- Tensors --------------------------------------------------------------------------------- */

/* The dialects rely on a tensor's bytes matching its shape. */
static mr_status read_shape(mr_tensor *tensor, const mr_raw_tensor *raw, mr_error *err)
{
    uint64_t bits = raw->dtype ? mr_safetensors_dtype_bits(raw->dtype) : 0;
    if (!bits)
        return mr_fail(err, MR_ERR_ARGUMENT, "tensor %s has the unknown dtype %s", raw->name,
                       raw->dtype ? raw->dtype : "NULL");
    if ((size_t)raw->rank > MR_COUNT(raw->shape))
        return mr_fail(err, MR_ERR_ARGUMENT, "tensor %s has rank %d; the most is %zu", raw->name,
                       raw->rank, MR_COUNT(raw->shape));
    bool absurd = false;
    tensor->rank = raw->rank;
    for (int i = 0; i < raw->rank; i++) {
        tensor->shape[i] = raw->shape[i];
        absurd |= raw->shape[i] < 0 || __builtin_mul_overflow(bits, raw->shape[i], &bits);
    }
    if (!absurd && bits % 8 == 0 && bits / 8 == raw->length) return MR_OK;
    char shape[128];
    mr_tensor_shape_text(shape, tensor);
    return mr_fail(err, MR_ERR_ARGUMENT, "tensor %s is %s %s, which is not %" PRIu64 " bytes",
                   raw->name, raw->dtype, shape, raw->length);
}

static mr_status take_tensor(mr_tensor *tensor, mr_matrix *matrix, const mr_raw_tensor *raw,
                             mr_error *err)
{
    MR_TRY(read_shape(tensor, raw, err));
    tensor->name = raw->name;
    tensor->dtype = raw->dtype;
    if (!raw->data == !raw->path)
        return mr_fail(err, MR_ERR_ARGUMENT, "tensor %s needs either data or a path", raw->name);
    if (raw->data) {
        tensor->bytes.data = mr_arena_copy(&matrix->arena, raw->data, raw->length);
        tensor->bytes.size = raw->length;
        return tensor->bytes.data ? MR_OK : mr_fail_memory(err);
    }
    mr_status status =
        mr_context_hold_range(&tensor->bytes, &matrix->files[matrix->n_files++], matrix->context,
                              raw->path, raw->offset, raw->length, err);
    if (status != MR_OK) mr_error_prefix(err, "tensor %s", raw->name);
    return status;
}

static mr_status take_tensors(mr_tensor_table *table, mr_matrix *matrix,
                              const mr_matrix_options *options, mr_error *err)
{
    mr_tensor *tensors = mr_arena_alloc(&matrix->arena, options->n_tensors, sizeof *tensors);
    matrix->files = mr_arena_alloc(&matrix->arena, options->n_tensors, sizeof *matrix->files);
    if (!tensors || !matrix->files) return mr_fail_memory(err);

    size_t count = 0, prefix = strlen(options->module);
    for (size_t i = 0; i < options->n_tensors; i++) {
        const mr_raw_tensor *raw = &options->tensors[i];
        if (!raw->name) return mr_fail(err, MR_ERR_ARGUMENT, "tensor %zu has no name", i);
        if (strncmp(raw->name, options->module, prefix) == 0 && raw->name[prefix] == '.')
            MR_TRY(take_tensor(&tensors[count++], matrix, raw, err));
    }
    mr_tensors_sort(tensors, count);
    for (size_t i = 1; i < count; i++)
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return mr_fail(err, MR_ERR_ARGUMENT, "tensor %s is given twice", tensors[i].name);
    *table = (mr_tensor_table){tensors, count};
    return MR_OK;
}

static mr_status load_bias(mr_matrix *matrix, const mr_load_context *context, const char *module,
                           mr_error *err)
{
    char *name = mr_format("%s.bias", module);
    if (!name) return mr_fail_memory(err);
    const mr_tensor *tensor = context->tensors ? mr_tensor_find(context->tensors, name) : NULL;
    mr_free(name);
    if (!tensor) return MR_OK;

    int32_t rows = matrix->weight.rows;
    if (!mr_tensor_is_plain(tensor) || tensor->rank != 1 || tensor->shape[0] != rows) {
        char shape[128];
        mr_tensor_shape_text(shape, tensor);
        return mr_fail(err, MR_ERR_FORMAT, "tensor %s is %s %s; expected F32, BF16 or F16 [%d]",
                       tensor->name, tensor->dtype, shape, rows);
    }
    float *bias = mr_arena_alloc(&matrix->arena, rows, sizeof *bias);
    if (!bias) return mr_fail_memory(err);
    const void *stored;
    MR_TRY(mr_load_view(&stored, context, tensor->bytes, err));
    mr_widen(bias, stored, mr_tensor_type(tensor), rows);
    matrix->bias = bias;
    return MR_OK;
}

/* ---- Matrices -------------------------------------------------------------------------------- */

/* A config.json that holds nothing but the caller's settings. */
static mr_status make_config(json_t **config, const char *text, mr_error *err)
{
    const char *key = "quantization_config";
    json_t *settings = NULL;
    if (text) MR_TRY(mr_json_parse(&settings, text, strlen(text), key, 0, err));
    if (settings && !json_is_object(settings)) {
        json_decref(settings);
        return mr_fail(err, MR_ERR_ARGUMENT, "%s must be a JSON object", key);
    }
    *config = json_pack("{s:o*}", key, settings);
    return *config ? MR_OK : mr_fail_memory(err);
}

static mr_status load(mr_matrix *matrix, const mr_dialect *dialect, mr_buffer *scratch,
                      const mr_matrix_options *options, mr_error *err)
{
    mr_tensor_table table = {0};
    mr_load_context context = {.dialect = dialect,
                               .tensors = options->random ? NULL : &table,
                               .plain_type = MR_BF16,
                               .arena = &matrix->arena,
                               .scratch = scratch};
    if (!options->random) MR_TRY(take_tensors(&table, matrix, options, err));
    MR_TRY(mr_weight_load(&matrix->weight, &context, options->module, MR_ROLE_LAYER, options->rows,
                          options->columns, err));
    MR_TRY(mr_weight_quantize(&matrix->weight, options->quantize, &context, err));
    mr_weight_format_name(matrix->format, &matrix->weight);
    return load_bias(matrix, &context, options->module, err);
}

static mr_status check_options(mr_matrix_options *options, mr_error *err)
{
    if (!options->module || !*options->module)
        return mr_fail(err, MR_ERR_ARGUMENT, "a matrix needs the name of its module");
    if (options->random == (options->tensors && options->n_tensors))
        return mr_fail(err, MR_ERR_ARGUMENT, "%s needs either tensors or to be random",
                       options->module);
    if ((unsigned)options->quantize > MR_QUANTIZE_NF4)
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no quantisation %d", options->quantize);
    MR_TRY(mr_read_count(&options->rows, options->rows, 0, "rows", err));
    return mr_read_count(&options->columns, options->columns, 0, "columns", err);
}

mr_status mr_matrix_create(mr_matrix **out, mr_context *context, const mr_matrix_options *options,
                           mr_error *err)
{
    *out = NULL;
    mr_matrix_options ours;
    json_t *config;
    MR_TRY(mr_read_options(&ours, sizeof ours, options, err));
    MR_TRY(check_options(&ours, err));
    MR_TRY(make_config(&config, ours.quantization_config, err));

    mr_dialect *dialect = NULL;
    mr_matrix *matrix = mr_alloc(1, sizeof *matrix);
    if (matrix) matrix->context = context;
    mr_status status = matrix ? mr_dialect_open(&dialect, config, NULL, err) : mr_fail_memory(err);
    mr_buffer scratch = {0};
    if (status == MR_OK) status = load(matrix, dialect, &scratch, &ours, err);
    mr_buffer_release(&scratch);
    if (status == MR_OK)
        *out = matrix;
    else
        mr_matrix_free(matrix);
    mr_dialect_free(dialect);
    json_decref(config);
    return status;
}

void mr_matrix_free(mr_matrix *matrix)
{
    if (!matrix) return;
    for (size_t i = 0; i < matrix->n_files; i++)
        mr_context_drop_file(matrix->context, matrix->files[i]);
    mr_arena_release(&matrix->arena);
    mr_free(matrix);
}

mr_status mr_matrix_read_info(mr_matrix_info *info, const mr_matrix *matrix, mr_error *err)
{
    mr_matrix_info ours = {.format = matrix->format,
                           .bytes = mr_weight_bytes(&matrix->weight),
                           .quantizer = mr_scheme_quantizer(matrix->weight.input.scheme)};
    return mr_write_sized(info, &ours, sizeof ours, err);
}
