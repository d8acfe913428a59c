#include "backend/cuda/weights/matrix.h"

#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/upload.h"

enum { MAX_GROUP = 128 };

/* A scale group stores its scale, then any zero point, then any offset. Three fields are padded to
 * four, so that the size is a power of two. */
static int32_t group_fields(const mr_matrix_format *format)
{
    return format->zeros && format->offsets ? 4 : 1 + format->zeros + format->offsets;
}

int32_t mr_scale_group_bytes(const mr_matrix_format *format)
{
    return group_fields(format) * (int32_t)mr_float_size(format->scale_type);
}

mr_matrix_format mr_matrix_format_of(const mr_weight *weight, mr_float_type activation_type)
{
    mr_code plain = activation_type == MR_F16 ? MR_CODE_F16 : MR_CODE_BF16;
    mr_matrix_format format = {
        .columns = weight->columns,
        .code = mr_code_bits(weight->code) >= 16 ? plain : weight->code,
        .activation_type = activation_type,
        .scale_rows = 1,
        .zero = weight->zeros ? 0 : weight->zero,
        .zeros = weight->zeros != NULL,
        .offsets = mr_span_exists(weight->offsets),
        .permuted = weight->permutation != NULL,
    };
    format.pitch =
        (int32_t)MR_DIVIDE_UP((int64_t)weight->columns * mr_code_bits(format.code), 128) * 16;
    if (weight->code == MR_CODE_TABLE4) memcpy(format.table, weight->table, sizeof format.table);
    if (!weight->group_rows) return format;

    /* The device's scale groups are powers of two up to MAX_GROUP. Take the widest that lies within
     * one of the checkpoint's groups; those that are wider repeat their scale. */
    int32_t edge = weight->group_columns < weight->columns ? weight->group_columns : MAX_GROUP;
    format.group = MR_MIN(edge & -edge, MAX_GROUP);
    if (format.code == MR_CODE_E4M3 && group_fields(&format) == 1 &&
        (weight->group_rows | weight->rows) % MR_BLOCK_SCALE_ROWS == 0)
        format.scale_rows = MR_BLOCK_SCALE_ROWS;
    /* The fields have the type of the checkpoint's scales. They are f32 if there are no scales, if
     * rows share them, or if a one-byte type would also have to hold zero points or offsets. */
    bool holds_all = mr_span_exists(weight->scales) && format.scale_rows == 1 &&
                     (mr_float_size(weight->scale_type) > 1 || group_fields(&format) == 1);
    format.scale_type = holds_all ? weight->scale_type : MR_F32;
    format.scale_pitch = MR_ROUND_UP(
        MR_DIVIDE_UP(mr_padded_columns(&format), format.group) * mr_scale_group_bytes(&format), 16);
    return format;
}

static size_t scale_bytes(const mr_matrix_format *format, size_t rows)
{
    return rows / format->scale_rows * format->scale_pitch;
}

size_t mr_cuda_weight_bytes(const mr_weight *weight)
{
    mr_matrix_format format = mr_matrix_format_of(weight, MR_BF16); /* f16 is no larger */
    size_t row = format.pitch + (weight->row_factors ? sizeof(float) : 0);
    return weight->rows * row + scale_bytes(&format, weight->rows) +
           (weight->permutation ? weight->columns * sizeof(int32_t) : 0);
}

bool mr_weights_agree(const mr_weight *a, const mr_weight *b, mr_float_type activation_type)
{
    mr_matrix_format first = mr_matrix_format_of(a, activation_type),
                     second = mr_matrix_format_of(b, activation_type);
    return mr_same_bytes(&first, &second, sizeof first) &&
           (!a->permutation ||
            mr_same_bytes(a->permutation, b->permutation, a->columns * sizeof(int32_t)));
}

/* ---- Upload ---------------------------------------------------------------------------------- */

/* Converts `count` rows for upload, if they need padding or another float type. */
static mr_status write_elements(void *out, const mr_transfer *transfer, size_t first, size_t count,
                                mr_buffer scratch[2], mr_error *err)
{
    const mr_weight *weight = transfer->source;
    const mr_matrix_format *format = transfer->layout;
    mr_float_type stored = weight->code == MR_CODE_F32   ? MR_F32
                           : weight->code == MR_CODE_F16 ? MR_F16
                                                         : MR_BF16;
    const void *rows;
    size_t row_bytes = mr_weight_row_bytes(weight);
    mr_span part = mr_span_part(weight->elements, first * row_bytes, count * row_bytes);
    MR_TRY(mr_span_view(&rows, part, scratch, NULL, err));
    memset(out, 0, count * format->pitch);
    for (size_t row = 0; row < count; row++) {
        const char *from = (const char *)rows + row * row_bytes;
        char *to = (char *)out + row * format->pitch;
        if (weight->code == format->code) memcpy(to, from, row_bytes);
        float values[256];
        for (size_t at = 0; weight->code != format->code && at < (size_t)weight->columns;
             at += MR_COUNT(values)) {
            size_t n = MR_MIN(MR_COUNT(values), weight->columns - at);
            mr_widen(values, from + at * mr_float_size(stored), stored, n);
            mr_narrow(to + 2 * at, format->activation_type, values, n);
        }
    }
    return MR_OK;
}

/* Writes a scale or an offset of `grid` into a scale group's field, and returns the next field.
 * Without a grid the value is 1. */
static char *put_field(char *to, mr_float_type type, const mr_weight *weight, const void *grid,
                       size_t index)
{
    size_t stored = mr_float_size(weight->scale_type);
    float value = 1;
    if (grid && type == weight->scale_type)
        return (char *)memcpy(to, (const char *)grid + index * stored, stored) + stored;
    if (grid) mr_widen(&value, (const char *)grid + index * stored, weight->scale_type, 1);
    return (char *)memcpy(to, &value, sizeof value) + sizeof value;
}

/* Converts `count` rows of scales for upload. */
static mr_status write_scales(void *out, const mr_transfer *transfer, size_t first, size_t count,
                              mr_buffer scratch[2], mr_error *err)
{
    const mr_weight *weight = transfer->source;
    const mr_matrix_format *format = transfer->layout;
    size_t across = mr_weight_grid_columns(weight), group_bytes = mr_scale_group_bytes(format);
    /* The rows of the checkpoint's scale grid that cover these, each of which serves `repeats`. */
    size_t repeats = MR_MAX(1, weight->group_rows / format->scale_rows);
    size_t top = first / repeats, end = (first + count - 1) / repeats + 1;
    size_t row_bytes = across * mr_float_size(weight->scale_type);
    size_t skipped = top * row_bytes, size = (end - top) * row_bytes;
    const void *scales, *offsets;
    MR_TRY(
        mr_span_view(&scales, mr_span_part(weight->scales, skipped, size), &scratch[0], NULL, err));
    MR_TRY(mr_span_view(&offsets, mr_span_part(weight->offsets, skipped, size), &scratch[1], NULL,
                        err));

    bool as_stored = scales && group_fields(format) == 1 &&
                     format->group == weight->group_columns &&
                     format->scale_type == weight->scale_type;
    memset(out, 0, count * format->scale_pitch);
    for (size_t row = 0; row < count; row++) {
        size_t start = ((first + row) / repeats - top) * across;
        char *group = (char *)out + row * format->scale_pitch;
        if (as_stored)
            memcpy(group, (const char *)scales + start * group_bytes, across * group_bytes);
        for (int32_t column = 0; !as_stored && column < weight->columns; column += format->group) {
            size_t index = start + column / weight->group_columns;
            char *field = put_field(group, format->scale_type, weight, scales, index);
            if (format->zeros) {
                float zero = weight->zeros[top * across + index];
                mr_narrow(field, format->scale_type, &zero, 1);
                field += mr_float_size(format->scale_type);
            }
            if (format->offsets) put_field(field, format->scale_type, weight, offsets, index);
            group += group_bytes;
        }
    }
    return MR_OK;
}

static mr_status upload_part(mr_gpu *gpu, const mr_gpu_matrix *matrix, const mr_weight *part,
                             size_t first_row, mr_error *err)
{
    const mr_matrix_format *format = &matrix->format;
    bool as_stored =
        part->code == format->code && mr_weight_row_bytes(part) == (size_t)format->pitch;
    char *to = (char *)matrix->arrays.elements + first_row * format->pitch;
    mr_transfer elements = {to, part->rows, format->pitch, NULL, part->elements, part, format};
    if (!as_stored) elements.write_rows = write_elements;
    if (mr_span_exists(part->elements)) MR_TRY(mr_upload_start(gpu, &elements, err));
    if (!format->group) return MR_OK;
    to = (char *)matrix->arrays.scales + scale_bytes(format, first_row);
    mr_transfer scales = {
        to, part->rows / format->scale_rows, format->scale_pitch, write_scales, {0}, part, format};
    return mr_upload_start(gpu, &scales, err);
}

static mr_status upload_row_factors(mr_gpu *gpu, mr_gpu_matrix *matrix, mr_error *err)
{
    float *factors = mr_alloc(matrix->n_rows, sizeof *factors), *next = factors;
    if (!factors) return mr_fail_memory(err);
    for (int32_t i = 0; i < matrix->n_parts; i++)
        for (int32_t row = 0; row < matrix->parts[i]->rows; row++)
            *next++ = matrix->parts[i]->row_factors ? matrix->parts[i]->row_factors[row] : 1;
    mr_status status = mr_gpu_constant(&matrix->arrays.row_factors, gpu, factors,
                                       matrix->n_rows * sizeof *factors, err);
    mr_free(factors);
    return status;
}

static mr_status upload(mr_gpu *gpu, mr_gpu_matrix *matrix, mr_error *err)
{
    const mr_matrix_format *format = &matrix->format;
    /* TMA reads whole groups of 8 rows. */
    size_t rows = matrix->n_rows,
           element_bytes = MR_ROUND_UP(MR_ROUND_UP(rows, 8) * format->pitch, 256);
    void *memory;
    MR_TRY(mr_gpu_allocate(&memory, &gpu->device, element_bytes + scale_bytes(format, rows), err));
    matrix->arrays.elements = memory;
    matrix->arrays.scales = matrix->arrays.elements + element_bytes;
    for (int32_t i = 0, row = 0; i < matrix->n_parts; row += matrix->parts[i++]->rows)
        MR_TRY(upload_part(gpu, matrix, matrix->parts[i], row, err));
    if (format->row_factors) MR_TRY(upload_row_factors(gpu, matrix, err));
    return mr_gpu_constant(&matrix->permutation, gpu, matrix->parts[0]->permutation,
                           format->columns * sizeof(int32_t), err);
}

mr_status mr_matrix_acquire(mr_gpu_matrix **out, mr_gpu *gpu, const mr_weight *const *parts,
                            int32_t n_parts, int32_t n_experts, mr_float_type activation_type,
                            mr_error *err)
{
    for (*out = gpu->matrices; *out; *out = (*out)->next) {
        if ((*out)->n_parts != n_parts || (*out)->format.activation_type != activation_type ||
            !mr_same_bytes((*out)->parts, parts, n_parts * sizeof *parts))
            continue;
        (*out)->n_users++;
        return MR_OK;
    }
    mr_gpu_matrix *matrix = *out = mr_alloc(1, sizeof *matrix + n_parts * sizeof *parts);
    if (!matrix) return mr_fail_memory(err);
    *matrix = (mr_gpu_matrix){gpu->matrices, .n_parts = n_parts, .n_users = 1,
                              .format = mr_matrix_format_of(parts[0], activation_type)};
    gpu->matrices = matrix;
    /* cuBLASLt's scaled FP8 GEMM always needs a factor for each row. */
    matrix->format.row_factors =
        !matrix->format.group && (parts[0]->code == MR_CODE_E4M3 || parts[0]->code == MR_CODE_E5M2);
    for (int32_t i = 0; i < n_parts; i++) {
        matrix->parts[i] = parts[i];
        matrix->n_rows += parts[i]->rows;
        matrix->format.row_factors |= parts[i]->row_factors != NULL;
    }
    matrix->format.rows = (int32_t)(matrix->n_rows / n_experts);
    return upload(gpu, matrix, err);
}

void mr_matrix_release(mr_gpu *gpu, mr_gpu_matrix *matrix)
{
    if (!matrix || --matrix->n_users) return;
    mr_gpu_release(&gpu->device, (void *)matrix->arrays.elements);
    mr_gpu_release(&gpu->device, (void *)matrix->arrays.row_factors);
    mr_gpu_release(&gpu->device, (void *)matrix->permutation);
    MR_UNLINK(&gpu->matrices, matrix);
    mr_free(matrix);
}

static mr_status fill_part(mr_gpu *gpu, const mr_gpu_matrix *matrix, const mr_weight *part,
                           size_t first_row, mr_error *err)
{
    const mr_matrix_format *format = &matrix->format;
    void *to = (char *)matrix->arrays.elements + first_row * format->pitch;
    size_t bytes = (size_t)part->rows * format->pitch;
    uint64_t seed = mr_hash(0, part->name, strlen(part->name));
    if (mr_code_bits(format->code) == 16)
        return mr_gpu_fill(gpu, to, format->activation_type, bytes / 2,
                           sqrtf(3.0f / (float)part->columns), seed, err);
    int type = format->code == MR_CODE_E4M3   ? MR_E4M3
               : format->code == MR_CODE_E5M2 ? MR_E5M2
                                              : MR_RANDOM_BYTES;
    return mr_gpu_fill(gpu, to, type, bytes, 1, seed, err);
}

mr_status mr_matrices_fill(mr_gpu *gpu, mr_error *err)
{
    for (mr_gpu_matrix *matrix = gpu->matrices; matrix && !matrix->filled; matrix = matrix->next) {
        matrix->filled = true;
        for (int32_t i = 0, row = 0; i < matrix->n_parts; row += matrix->parts[i++]->rows)
            if (!mr_span_exists(matrix->parts[i]->elements))
                MR_TRY(fill_part(gpu, matrix, matrix->parts[i], row, err));
    }
    return MR_OK;
}

/* ---- For the kernels ------------------------------------------------------------------------- */

/* Defines a lookup table, such as NF4's, in two forms: TABLE as f32 bits, and TABLE_PLANES as the
 * low bytes and then the high bytes of its 16-bit values, for pairs_from_table() in codes.cuh. */
static void define_table(mr_buffer *defines, const mr_matrix_format *format)
{
    uint16_t entries[16];
    uint32_t planes[8] = {0};
    mr_narrow(entries, format->activation_type, format->table, 16);
    mr_buffer_append_string(defines, "TABLE=");
    for (int i = 0; i < 16; i++) {
        planes[i / 4] |= (uint32_t)(entries[i] & 0xFF) << i % 4 * 8;
        planes[4 + i / 4] |= (uint32_t)(entries[i] >> 8) << i % 4 * 8;
        /* Printed as bits, since %a would use the decimal point of the caller's locale. */
        mr_buffer_printf(defines, "%#x,", mr_f32_bits(format->table[i]));
    }
    mr_buffer_append_string(defines, " TABLE_PLANES=");
    for (int i = 0; i < 8; i++) mr_buffer_printf(defines, "%#x,", planes[i]);
    mr_buffer_append_byte(defines, ' ');
}

void mr_matrix_define(mr_buffer *defines, const mr_matrix_format *format)
{
    static const char *const CODES[] = {
        [MR_CODE_BF16] = "PLAIN",     [MR_CODE_F16] = "PLAIN", [MR_CODE_E4M3] = "CODE_E4M3",
        [MR_CODE_E5M2] = "CODE_E5M2", [MR_CODE_INT8] = "INT8", [MR_CODE_UINT8] = "UINT8",
        [MR_CODE_UINT4] = "UINT4",    [MR_CODE_E2M1] = "E2M1", [MR_CODE_TABLE4] = "TABLE4",
    };
    mr_buffer_printf(defines, "ACTIVATION=%s ROWS=%d COLUMNS=%d CODE=%s PITCH=%d ROW_FACTORS=%d ",
                     mr_type_define(format->activation_type), format->rows, format->columns,
                     CODES[format->code], format->pitch, format->row_factors);
    mr_buffer_printf(defines, "GROUP=%d SCALE_TYPE=%s SCALE_PITCH=%d ZEROS=%d OFFSETS=%d ZERO=%d ",
                     format->group, mr_type_define(format->scale_type), format->scale_pitch,
                     format->zeros, format->offsets, format->zero);
    mr_buffer_printf(defines, "SCALE_ROWS=%d BITS=%d ", format->scale_rows,
                     mr_code_bits(format->code));
    define_table(defines, format);
}
