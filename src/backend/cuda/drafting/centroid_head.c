/* The LM head that reads only the best clusters of its vocabulary, in two kernels: one chooses the
 * clusters, and one computes their logits. See mr_centroid_head_op. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/weights/matrix.h"

enum { MAX_COLUMNS = 8192 }; /* x, in f32, has to fit in static shared memory */

typedef struct centroid_head {
    mr_prepared base;
    mr_gpu_matrix *head;
    mr_kernel *top_k, *logits;
    unsigned top_k_blocks, logits_blocks; /* for a row */
    mr_centroid_arguments constants;
} centroid_head;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const centroid_head *self = (const centroid_head *)prepared;
    mr_centroid_arguments a = self->constants;
    a.head = self->head->arrays, a.permutation = self->head->permutation;
    a.x = operands->src[0], a.scores = operands->src[1], a.logits = operands->dst;
    a.chosen = gpu->scratch[MR_SCRATCH_ROUTING].memory;
    MR_TRY(mr_launch(gpu, self->top_k, (mr_grid){self->top_k_blocks, batch->n_tokens, 1}, &a, err));
    return mr_launch(gpu, self->logits, (mr_grid){self->logits_blocks, batch->n_tokens, 1}, &a,
                     err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    const centroid_head *self = (const centroid_head *)prepared;
    mr_matrix_release(gpu, self->head);
    mr_gpu_release(&gpu->device, (void *)self->constants.tokens);
    mr_gpu_release(&gpu->device, (void *)self->constants.norm.weight);
}

mr_status mr_gpu_check_centroid_head(const mr_op *op, mr_error *err)
{
    if (op->src[0].width <= MAX_COLUMNS) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "on the GPU, a head with centroids has at most %d inputs, not %d", MAX_COLUMNS,
                   op->src[0].width);
}

mr_status mr_gpu_prepare_centroid_head(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                       const mr_limits *limits, mr_error *err)
{
    const mr_centroid_head_op *spec = &op->centroid_head;
    int32_t n_clusters = op->src[1].width, cluster_size = op->dst.width / n_clusters;
    centroid_head *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (centroid_head){
        {run, release},
        .top_k_blocks = MR_DIVIDE_UP(n_clusters, MR_CENTROID_BLOCK),
        .logits_blocks = MR_DIVIDE_UP(spec->top_k * cluster_size, MR_HEAD_ROW_BLOCK),
        .constants.norm.epsilon = spec->norm.epsilon,
    };
    *out = &self->base;
    MR_TRY(mr_matrix_acquire(&self->head, gpu, &spec->head, 1, 1, op->activation_type, err));
    MR_TRY(mr_gpu_constant(&self->constants.tokens, gpu, spec->tokens,
                           op->dst.width * sizeof *spec->tokens, err));
    MR_TRY(mr_gpu_constant(&self->constants.norm.weight, gpu, spec->norm.weight,
                           op->src[0].width * sizeof(float), err));
    mr_scratch_want(gpu, MR_SCRATCH_ROUTING, sizeof(int) * limits->tokens * spec->top_k);

    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "CLUSTERS=%d CLUSTER_SIZE=%d TOP_K=%d ", n_clusters, cluster_size,
                     spec->top_k);
    MR_TRY(
        mr_kernel_request(&self->top_k, gpu, "centroid_top_k", &defines, MR_LOGITS_WARPS, 0, err));
    defines = (mr_buffer){0};
    mr_matrix_define(&defines, &self->head->format);
    mr_buffer_printf(&defines, "CLUSTER_SIZE=%d TOP_K=%d ", cluster_size, spec->top_k);
    return mr_kernel_request(&self->logits, gpu, "centroid_logits", &defines, MR_LOGITS_WARPS, 0,
                             err);
}
