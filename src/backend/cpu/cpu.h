/* The CPU back end: the default without a GPU, and the reference for every GPU kernel. It computes
 * in f32, and a token's result has the same bits whatever the batch and the number of threads. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/threads.h"

#define MR_CPU_ALIGNMENT 64 /* a cache line, and the widest vector */

/* Working memory, in floats. Operators run one at a time, so they all use the same. */
typedef struct mr_cpu_scratch_size {
    size_t shared, per_worker;
} mr_cpu_scratch_size;

typedef struct mr_cpu {
    mr_device device;
    const mr_cpu_kernels *kernels;
    mr_pool *pool;
    float *scratch; /* the shared part, then each worker's */
    mr_cpu_scratch_size scratch_size;
    struct mr_cpu_weight *weights; /* a list of those in use */
    size_t allocated, borrowed;    /* bytes: of blocks, and of stored weights */
    double timer_start;
    mr_links links; /* all zero until it is connected */
} mr_cpu;

static inline mr_cpu *mr_as_cpu(mr_device *device)
{
    return (mr_cpu *)device;
}

static inline float *mr_cpu_worker_scratch(const mr_cpu *cpu, int worker)
{
    return cpu->scratch + cpu->scratch_size.shared + worker * cpu->scratch_size.per_worker;
}

/* ---- memory.c: entries of mr_backend, and the scratch ---------------------------------------- */

mr_status mr_cpu_allocate(void **out, mr_device *device, size_t size, mr_error *err);
void mr_cpu_release(mr_device *device, void *memory);
mr_status mr_cpu_reserve_region(mr_region *region, mr_device *device, size_t size, mr_error *err);
mr_status mr_cpu_grow_region(mr_region *region, mr_device *device, size_t size, mr_error *err);
void mr_cpu_release_region(mr_region *region, mr_device *device);
mr_status mr_cpu_memory_use(size_t *available, size_t *held, mr_device *device, mr_error *err);
mr_status mr_cpu_need_scratch(mr_cpu *cpu, mr_cpu_scratch_size size, mr_error *err);

/* ---- weights.c ------------------------------------------------------------------------------- */

/* Replaces an array of weights of one shape with descriptions that have elements even if they are
 * random. Operators with the same array share one, until each has dropped it. */
mr_status mr_cpu_hold_weights(const mr_weight **weights, int32_t count, mr_cpu *cpu, mr_error *err);
void mr_cpu_drop_weights(mr_cpu *cpu, const mr_weight *held);

/* Only the first of an array is ready from the start. The others, if random, are filled in at their
 * first use, so that experts which no token chooses cost neither time nor pages. */
const mr_weight *mr_cpu_use_weight(mr_cpu *cpu, const mr_weight *held, int32_t index);

/* Values in (-bound, bound), which depend only on the seed. */
void mr_cpu_fill_random(mr_cpu *cpu, void *to, mr_float_type type, size_t count, float bound,
                        uint64_t seed);

/* ---- Operators ------------------------------------------------------------------------------- */

/* One kind of operator, which has a file of its own. */
typedef struct mr_cpu_operator {
    mr_cpu_scratch_size (*scratch)(const mr_op *op, const mr_limits *limits);
    void (*run)(mr_cpu *cpu, const mr_op *op, const mr_operands *operands, const mr_batch *batch);
} mr_cpu_operator;

extern const mr_cpu_operator mr_cpu_embed_operator, mr_cpu_linear_operator,
    mr_cpu_attention_operator, mr_cpu_rows_operator, mr_cpu_merge_operator, mr_cpu_moe_operator,
    mr_cpu_delta_operator, mr_cpu_latent_attention_operator, mr_cpu_mamba_operator,
    mr_cpu_short_convolution_operator, mr_cpu_hyper_connection_operator, mr_cpu_indexer_operator,
    mr_cpu_ngram_embed_operator, mr_cpu_ngram_gate_operator, mr_cpu_scatter_operator,
    mr_cpu_centroid_head_operator, mr_cpu_concat_operator, mr_cpu_shift_operator,
    mr_cpu_sample_operator, mr_cpu_convolution_operator, mr_cpu_selector_operator;

/* The scratch of any linear operator in which so many parts quantise or permute their inputs. */
mr_cpu_scratch_size mr_cpu_gemm_scratch(size_t n_tokens, size_t width, size_t n_own_copies);

/* Dequantises a token whose codes and scales an mr_rows_op wrote. */
void mr_cpu_read_quantized_row(float *x, const mr_operands *operands, size_t token, int32_t width,
                               const mr_input_format *format);

/* ---- collective.c: the one operator that can fail, and entries of mr_backend ----------------- */

mr_status mr_cpu_prepare_collective(mr_cpu *cpu, const mr_op *op, mr_error *err);
mr_status mr_cpu_run_collective(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                                const mr_batch *batch, mr_error *err);
mr_status mr_cpu_connect(mr_device *device, const mr_links *links, mr_error *err);
mr_status mr_cpu_broadcast(mr_device *device, void *memory, size_t size, mr_error *err);

/* ---- sampler.c: sampling one row, and entries of mr_backend ---------------------------------- */

/* A token, or a failure as in mr_sample_result. It takes a worker's part of the scratch. */
int32_t mr_cpu_sample_token(const float *logits, int32_t count, const mr_sample *request,
                            float *scratch);
mr_cpu_scratch_size mr_cpu_sampling_scratch(int32_t vocabulary);

mr_status mr_cpu_prepare_sampler(mr_sampler **out, mr_device *device, int32_t vocabulary,
                                 int32_t max_samples, mr_error *err);
mr_status mr_cpu_sample(mr_device *device, mr_sampler *sampler, const float *logits, int32_t *slots,
                        const mr_sample *samples, int32_t n_samples, const mr_round *round,
                        mr_error *err);
mr_status mr_cpu_collect(mr_sample_result *results, mr_device *device, mr_sampler *sampler,
                         mr_error *err);
void mr_cpu_free_sampler(mr_device *device, mr_sampler *sampler);
mr_status mr_cpu_post_drafts(mr_device *device, mr_sampler *sampler, const int32_t *drafts,
                             int32_t count, mr_error *err);
mr_status mr_cpu_collect_drafts(int32_t *drafts, mr_device *device, mr_sampler *sampler,
                                mr_error *err);
mr_status mr_cpu_advance_positions(mr_device *device, mr_sampler *sampler, int32_t *positions,
                                   const int32_t *slots, int32_t count,
                                   const int32_t *slot_accepted, mr_error *err);
