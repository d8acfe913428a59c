/* The kernels that take the heads of a recurrence through a step, for the gated delta rule and for
 * Mamba-2. Sequences with one new token run the recurrent form, delta_decode. The others run the
 * chunked form: a parallel half, which is each rule's own, and then delta_scan. Rounds of
 * speculation run delta_recurrent, and under --deterministic all sequences do. A run is the new
 * tokens that one sequence has in a step. */
#pragma once

#include "backend/cuda/recurrent/state.h"

/* The sizes of delta_chunk.cuh's types, which asserts their sums. */
enum {
    MR_CHUNK_VECTOR_BYTES = MR_DELTA_CHUNK * 4, /* a float for each token */
    MR_CHUNK_SLICE_BYTES = MR_DELTA_CHUNK * 16 * 2,
    MR_CHUNK_LOWER_BYTES = MR_DELTA_CHUNK * (MR_DELTA_CHUNK + 16),
};
#define MR_CHUNK_KEYS_BYTES(key_size) (MR_DELTA_CHUNK * ((key_size) + 8) * 2)

#define MR_CHUNK_WARPS 4 /* of the parallel half */

/* 16 columns of a taller S would not fit a warp's registers, and a log has MR_LOG_BASES bases. */
#define MR_GPU_MAX_HEAD_SIZE 128
#define MR_GPU_MAX_TAPS 4

static inline bool mr_is_key_size(int32_t size)
{
    return size >= 16 && size <= MR_GPU_MAX_HEAD_SIZE && (size & (size - 1)) == 0;
}

/* What differs between the rules. */
typedef struct mr_rule {
    mr_buffer (*defines)(const mr_op *op); /* those of delta.cuh */
    int32_t resident_blocks;               /* as defined there */
    int32_t own_floats;                    /* in the union of delta_recurrent's Shared */
    int32_t factor_bytes;                  /* sizeof(ChunkFactors) */
    size_t chunk_bytes;                    /* sizeof(Chunk) */
    int32_t chunk_stride;                  /* CHUNK_STRIDE */
    int32_t chunk_blocks;                  /* that the parallel half has for each chunk */
} mr_rule;

typedef struct mr_gpu_heads {
    mr_gpu_recurrence state;
    mr_rule rule;
    mr_kernel *decode, *recurrent, *history, *scan;
    mr_kernel *parallel_half; /* the rule requests it, if there is a `scan` */
    int32_t scan_warps;
} mr_gpu_heads;

/* The rule's defines, and CHUNK_BYTES. */
mr_buffer mr_chunk_defines(const mr_gpu_heads *self, const mr_op *op);

mr_status mr_request_heads(mr_gpu_heads *self, mr_gpu *gpu, const mr_op *op,
                           const mr_limits *limits, mr_error *err);

/* Whether the step's sequences from batch->n_single on take the chunked form. */
static inline bool mr_runs_chunks(const mr_gpu_heads *self, const mr_batch *batch)
{
    return self->scan && !batch->round.n_tokens && batch->n_single < batch->n_sequences;
}

mr_status mr_run_heads(mr_gpu *gpu, const mr_gpu_heads *self, mr_delta_arguments a,
                       const mr_batch *batch, mr_error *err);
