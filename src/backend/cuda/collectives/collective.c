/* The collective operator, on NCCL. See mr_collective_op. */
#include "backend/collective.h"

#include "backend/cuda/collectives/arguments.h"
#include "backend/cuda/collectives/communicators.h"
#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"

_Static_assert(MR_GATHER_MAX_RANKS == MR_MAX_RANKS, "the kernel takes every rank's start");

/* The floats of each rank that a sum in rank order gathers at a time. 8 MiB keep the links busy,
 * and the scratch is that times the ranks, however long a prefill chunk is. */
enum { SUM_CHUNK = 2 << 20 };

typedef struct collective {
    mr_prepared base;
    mr_collective_op op; /* without `starts` */
    size_t max_rows;
    size_t row_bytes; /* that a rank gives; in an all-gather, the widest rank */
    /* NULL if the operator is left out. It gets at least one row. */
    mr_status (*queue)(mr_gpu *gpu, const struct collective *self, const mr_operands *operands,
                       size_t n_rows, mr_error *err);
    mr_kernel *kernel;
    size_t vector_bytes;
    mr_gather_arguments gather;
} collective;

static mr_status all_reduce(mr_gpu *gpu, const collective *self, const mr_operands *operands,
                            size_t n_rows, mr_error *err)
{
    return mr_nccl_all_reduce(gpu, operands->dst, n_rows * self->row_bytes / sizeof(float), err);
}

static mr_status sum_in_rank_order(mr_gpu *gpu, const collective *self, const mr_operands *operands,
                                   size_t n_rows, mr_error *err)
{
    float *terms = gpu->scratch[MR_SCRATCH_SUMS].memory;
    size_t count = n_rows * self->row_bytes / sizeof(float);
    for (size_t first = 0; first < count; first += SUM_CHUNK) {
        mr_sum_ranks_arguments a = {terms, (float *)operands->dst + first,
                                    MR_MIN(count - first, (size_t)SUM_CHUNK)};
        mr_grid grid = {MR_DIVIDE_UP(a.count, 32 * MR_COLLECTIVE_WARPS), 1, 1};
        MR_TRY(mr_nccl_all_gather(gpu, terms, a.sum, a.count * sizeof(float), err));
        MR_TRY(mr_launch(gpu, self->kernel, grid, &a, err));
    }
    return MR_OK;
}

static mr_status all_gather(mr_gpu *gpu, const collective *self, const mr_operands *operands,
                            size_t n_rows, mr_error *err)
{
    mr_gather_arguments a = self->gather;
    size_t widest = self->row_bytes / self->vector_bytes;
    a.parts = operands->src[0], a.output = operands->dst;
    if (mr_stage_ranks(gpu) > 1) {
        void *parts = gpu->scratch[MR_SCRATCH_SUMS].memory;
        MR_TRY(mr_nccl_all_gather(gpu, parts, operands->src[0], n_rows * self->row_bytes, err));
        a.parts = parts, a.part_stride = n_rows * widest;
    }
    mr_grid grid = {n_rows, MR_DIVIDE_UP(widest, MR_GATHER_BLOCK), self->op.n_ranks};
    return mr_launch(gpu, self->kernel, grid, &a, err);
}

static mr_status send_rows(mr_gpu *gpu, const collective *self, const mr_operands *operands,
                           size_t n_rows, mr_error *err)
{
    return mr_nccl_send(gpu, operands->src[0], n_rows * self->row_bytes, err);
}

static mr_status receive_rows(mr_gpu *gpu, const collective *self, const mr_operands *operands,
                              size_t n_rows, mr_error *err)
{
    return mr_nccl_receive(gpu, operands->dst, n_rows * self->row_bytes, err);
}

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const collective *self = (const collective *)prepared;
    size_t n_rows = mr_collective_rows(&self->op, batch);
    if (n_rows > self->max_rows)
        return mr_fail(err, MR_ERR_ARGUMENT, "an operator that was prepared for %zu rows got %zu",
                       self->max_rows, n_rows);
    return self->queue && n_rows ? self->queue(gpu, self, operands, n_rows, err) : MR_OK;
}

static mr_status prepare_all_reduce(collective *self, mr_gpu *gpu, mr_error *err)
{
    int32_t n_ranks = mr_stage_ranks(gpu);
    if (n_ranks > 1) self->queue = all_reduce;
    if (!mr_sums_in_rank_order(gpu)) return MR_OK;

    self->queue = sum_in_rank_order;
    size_t chunk = MR_MIN(self->max_rows * self->row_bytes, SUM_CHUNK * sizeof(float));
    mr_scratch_want(gpu, MR_SCRATCH_SUMS, n_ranks * chunk);
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "RANKS=%d ", n_ranks);
    return mr_kernel_request(&self->kernel, gpu, "sum_ranks", &defines, MR_COLLECTIVE_WARPS, 0,
                             err);
}

static mr_status prepare_all_gather(collective *self, mr_gpu *gpu, const mr_op *op, mr_error *err)
{
    const mr_collective_op *gather = &op->collective;
    size_t element = mr_float_size(op->dst.type), vector = 16, widest = 0;
    for (int32_t rank = 0; rank < gather->n_ranks; rank++) {
        size_t size = mr_gathered_width(gather, rank) * element;
        widest = MR_MAX(widest, size);
        while (size % vector) vector /= 2;
    }
    for (int32_t rank = 0; rank <= gather->n_ranks; rank++)
        self->gather.starts[rank] = (int)(gather->starts[rank] * element / vector);
    self->queue = all_gather, self->row_bytes = widest, self->vector_bytes = vector;

    bool alone = mr_stage_ranks(gpu) == 1;
    if (!alone) mr_scratch_want(gpu, MR_SCRATCH_SUMS, gather->n_ranks * self->max_rows * widest);
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "RANKS=%d VECTOR_BYTES=%zu ONLY_WIDTH=%zu ", gather->n_ranks, vector,
                     alone ? op->src[0].width * element / vector : 0);
    return mr_kernel_request(&self->kernel, gpu, "gather_columns", &defines, MR_COLLECTIVE_WARPS, 0,
                             err);
}

mr_status mr_gpu_prepare_collective(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                    const mr_limits *limits, mr_error *err)
{
    MR_TRY(mr_check_collective(op, gpu->communicators ? &gpu->communicators->links : NULL, err));
    collective *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    mr_collective kind = op->collective.kind;
    const mr_view *view = kind == MR_SEND ? &op->src[0] : &op->dst;
    *self = (collective){.base.run = run,
                         .op = op->collective,
                         .max_rows = mr_collective_max_rows(&op->collective, limits),
                         .row_bytes = view->width * mr_float_size(view->type)};
    self->op.starts = NULL;
    *out = &self->base;

    if (kind == MR_ALL_REDUCE) return prepare_all_reduce(self, gpu, err);
    if (kind == MR_ALL_GATHER) return prepare_all_gather(self, gpu, op, err);
    if (gpu->communicators) self->queue = kind == MR_SEND ? send_rows : receive_rows;
    return MR_OK;
}
