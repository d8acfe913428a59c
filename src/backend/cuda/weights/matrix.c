#include "backend/cuda/weights/matrix.h"

#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/weights/repack.h"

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

static mr_status upload_part(mr_gpu *gpu, const mr_gpu_matrix *matrix, const mr_weight *part,
                             size_t first_row, mr_error *err)
{
    const mr_matrix_format *format = &matrix->format;
    bool as_stored = part->code == format->code && !mr_matrix_has_planes(format) &&
                     mr_weight_row_bytes(part) == (size_t)format->pitch;
    mr_transfer elements = {(char *)matrix->arrays.elements + first_row * format->pitch,
                            part->rows,
                            format->pitch,
                            as_stored ? NULL : mr_repack_elements,
                            part->elements,
                            part,
                            .layout = format};
    mr_transfer scales = {(char *)matrix->arrays.scales + scale_bytes(format, first_row),
                          part->rows / format->scale_rows,
                          format->scale_pitch,
                          mr_repack_scales,
                          .source = part,
                          .layout = format};
    if (part->deferred) {
        elements.write_rows = mr_repack_deferred;
        elements.second_to = scales.to, elements.second_row_bytes = scales.row_bytes;
    }
    if (mr_span_exists(part->elements)) MR_TRY(mr_upload_start(gpu, &elements, err));
    return format->group && !part->deferred ? mr_upload_start(gpu, &scales, err) : MR_OK;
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
