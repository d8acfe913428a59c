/* Millrace's own operators, for those who build a model themselves.
 *
 *   mr_context   a device, with helpers to allocate, copy and time
 *   mr_matrix    a weight, made from the raw tensors of a checkpoint in any dialect
 *   mr_plan      the sequences of a step and their page tables, checked and on the device
 *   mr_operator  described and prepared once, then run on the caller's memory without allocating
 *
 * The conventions of millrace.h hold. Work is queued and runs in order, so a fault may be reported
 * by a later call. One thread at a time uses a context and all that was made from it. A context
 * outlives those things, and a matrix outlives its operators. Options are copied, arrays too. */
#ifndef MILLRACE_OPS_H
#define MILLRACE_OPS_H

#include "millrace.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Activations may be f32 only on the CPU. E4M3 is only for KV caches. */
typedef enum mr_dtype { MR_DTYPE_BF16, MR_DTYPE_F16, MR_DTYPE_F32, MR_DTYPE_E4M3 } mr_dtype;

/* ---- Contexts -------------------------------------------------------------------------------- */

typedef struct mr_context mr_context;

/* These mean what they do in mr_engine_options. */
typedef struct mr_context_options {
    size_t size;
    const char *device;
    const char *cache_dir;
    int32_t threads, cuda_arch;
    mr_attention_form attention;
    int32_t attention_partition, attention_threshold;
    mr_tuning tuning;
} mr_context_options;

MR_API mr_status mr_context_create(mr_context **out, const mr_context_options *options,
                                   mr_error *err);
MR_API void mr_context_free(mr_context *context);

MR_API const char *mr_context_device(const mr_context *context); /* such as "NVIDIA H200" */
MR_API bool mr_context_is_gpu(const mr_context *context);

/* Queues later work on the caller's cudaStream_t, or with NULL on the context's own again. */
MR_API mr_status mr_context_use_stream(mr_context *context, void *stream, mr_error *err);

/* Device memory, which may hold anything. Memory from cudaMalloc() serves as well. */
MR_API mr_status mr_context_allocate(void **out, mr_context *context, size_t size, mr_error *err);
MR_API void mr_context_release(mr_context *context, void *memory);

/* A copy to the device is queued, yet `from` may be reused at once. A copy from it waits. */
MR_API mr_status mr_context_copy_in(mr_context *context, void *to, const void *from, size_t size,
                                    mr_error *err);
MR_API mr_status mr_context_copy_out(mr_context *context, void *to, const void *from, size_t size,
                                     mr_error *err);

/* Queues a fill of device memory with `count` values in (-1, 1). */
MR_API mr_status mr_context_fill_random(mr_context *context, void *to, mr_dtype dtype, size_t count,
                                        uint64_t seed, mr_error *err);

typedef struct mr_file_range {
    const char *path;
    uint64_t offset, length;
    void *to; /* device memory */
} mr_file_range;

/* Copies ranges of files to the device, many at a time, and waits. A bad range copies nothing. */
MR_API mr_status mr_context_upload(mr_context *context, const mr_file_range *ranges,
                                   size_t n_ranges, mr_error *err);

/* Waits until every operator is prepared and all queued work is done. */
MR_API mr_status mr_context_wait(mr_context *context, mr_error *err);

/* Gives the median of `repeats` timings of `work`, which may only run operators. On a GPU the work
 * is captured in a CUDA graph and its replays are timed, which excludes launch overhead on the
 * host. */
MR_API mr_status mr_context_time(double *seconds, mr_context *context,
                                 mr_status (*work)(void *user, mr_error *err), void *user,
                                 int32_t repeats, mr_error *err);

/* ---- Matrices -------------------------------------------------------------------------------- */

typedef struct mr_matrix mr_matrix;

/* A tensor as safetensors holds it. */
typedef struct mr_raw_tensor {
    const char *name;  /* in full: "model.layers.0.mlp.up_proj.weight_scale" */
    const char *dtype; /* "BF16", "F8_E4M3", "I32", ... */
    int32_t rank;
    int64_t shape[4];
    uint64_t length;  /* in bytes */
    const void *data; /* host memory, or NULL to take the bytes from a file: */
    const char *path; /* read as operators are made, which fails if it has changed */
    uint64_t offset;
} mr_raw_tensor;

typedef struct mr_matrix_options {
    size_t size;
    const char *module;              /* "model.layers.0.mlp.up_proj" */
    int32_t rows, columns;           /* outputs, inputs */
    const char *quantization_config; /* that object of config.json, as JSON; NULL for none */
    const mr_raw_tensor *tensors;    /* the module's, with its bias; others are ignored */
    size_t n_tensors;
    bool random;          /* instead of tensors: random values, bf16 or as the config implies */
    mr_quantize quantize; /* applied to a 16- or 32-bit weight */
} mr_matrix_options;

/* A missing, surplus or misshapen tensor, or an unknown scheme, is an error that names it. */
MR_API mr_status mr_matrix_create(mr_matrix **out, mr_context *context,
                                  const mr_matrix_options *options, mr_error *err);
MR_API void mr_matrix_free(mr_matrix *matrix);

/* How activations are quantised. A value x is stored as x / s in the narrow type. Below, m is the
 * largest magnitude in its scale group. */
typedef enum mr_quantizer {
    MR_QUANTIZER_NONE,
    MR_QUANTIZER_FP8_STATIC, /* E4M3; s is given, and not stored */
    MR_QUANTIZER_FP8_TOKEN,  /* E4M3; s = m / 448 as f32 [tokens] */
    MR_QUANTIZER_FP8_GROUP,  /* E4M3; s = m / 448 as f32 [tokens][ceil(columns / 128)] */
    /* E2M1, two to a byte with even columns in low nibbles; s = e4m3(m / 6 / g) * g for each 16
     * columns, where g is given. The E4M3 parts are stored in cuBLASLt's tiles of 128 x 4. */
    MR_QUANTIZER_NVFP4,
} mr_quantizer;

typedef struct mr_matrix_info {
    size_t size;
    const char *format; /* "bf16", "uint4-g128-zeros", ...; lives as long as the matrix */
    /* The checkpoint's activation quantiser, if mr_quantizer can express it. */
    mr_quantizer quantizer;
    uint64_t bytes; /* of the weights and their scales */
} mr_matrix_info;

/* Fills `info`, whose size the caller sets. */
MR_API mr_status mr_matrix_read_info(mr_matrix_info *info, const mr_matrix *matrix, mr_error *err);

/* ---- Plans ----------------------------------------------------------------------------------- */

typedef struct mr_plan mr_plan;

/* One sequence of a ragged batch. Its tokens are consecutive rows of an operator's input. */
typedef struct mr_plan_sequence {
    int32_t start, n_tokens; /* the first one's position, and their number */
    const int32_t *pages;    /* position p is in page pages[p / block_size] */
    int32_t n_pages;
} mr_plan_sequence;

/* For caches of `n_pages` pages with `block_size` tokens in each; 0 means 16. */
MR_API mr_status mr_plan_create(mr_plan **out, mr_context *context, int32_t n_pages,
                                int32_t block_size, mr_error *err);
MR_API void mr_plan_free(mr_plan *plan);

/* Validates a step's batch and queues its copy to the device, for every layer to use. Decode
 * sequences, with one token, run fastest if they come first. A refused step leaves the previous one
 * in place. */
MR_API mr_status mr_plan_set(mr_plan *plan, const mr_plan_sequence *sequences, int32_t n_sequences,
                             mr_error *err);

/* ---- Operators ------------------------------------------------------------------------------- */

/* Preparing only starts the uploads and kernel compilations, so prepare every operator before
 * running any. If one of those fails, so do all later calls on the context. Accumulation is in
 * f32. */
typedef struct mr_operator mr_operator;

/* RMSNorm: y = x / sqrt(mean(x * x) + epsilon) * weight */
typedef struct mr_rms_norm {
    const float *weight; /* in host memory; NULL for no norm */
    float epsilon;
} mr_rms_norm;

/* The activation of a gated linear unit (GLU): SwiGLU or GeGLU. */
typedef enum mr_gating { MR_GATING_NONE, MR_GATING_SILU, MR_GATING_GELU_TANH } mr_gating;

/* A linear layer (GEMM): output = W norm(input) + bias. W is the parts concatenated by rows, as for
 * a fused QKV or gate and up projection. */
typedef struct mr_linear_options {
    size_t size;
    const mr_matrix *parts[3]; /* up to the first NULL */
    int32_t max_tokens;        /* default 1 */
    mr_dtype dtype;            /* of the input and the output, unless: */
    bool f32_input, f32_output;
    mr_gating gating;  /* GLU: activation(parts[0]'s output) * parts[1]'s output */
    bool accumulate;   /* adds to the output, which is f32 */
    bool prequantized; /* the input comes from mr_rows_prepare(), with parts[0] as its consumer */
    mr_activations activations;
    mr_rms_norm norm;
} mr_linear_options;

MR_API mr_status mr_linear_prepare(mr_operator **out, mr_context *context,
                                   const mr_linear_options *options, mr_error *err);

/* A row-wise operator: the input itself, its RMSNorm, or the GLU activation(input) * up. The result
 * is rounded to `dtype`, and then quantised if asked. Because of that rounding, one fused operator
 * writes the same bytes as two separate ones. */
typedef struct mr_rows_options {
    size_t size;
    int32_t columns;
    int32_t input_stride; /* elements from one row to the next; default `columns` */
    int32_t max_tokens;   /* default 1 */
    mr_dtype dtype;
    bool f32_input;
    mr_rms_norm norm;
    mr_gating gating;
    mr_quantizer quantizer;
    float scale;               /* the static s, or NVFP4's g; default 1 */
    const mr_matrix *consumer; /* or instead, quantise as this matrix's checkpoint says */
} mr_rows_options;

MR_API mr_status mr_rows_prepare(mr_operator **out, mr_context *context,
                                 const mr_rows_options *options, mr_error *err);

/* The bytes of the scales of `n_tokens` rows. A run writes all of them, with zeros as padding. */
MR_API size_t mr_quantizer_scale_bytes(mr_quantizer quantizer, int32_t n_tokens, int32_t columns);

/* A layer's KV cache is an array of pages, each laid out as
 * [keys, values][n_kv_heads][block_size][head_size]. */
typedef struct mr_attention_options {
    size_t size;
    int32_t n_heads, n_kv_heads; /* GQA: consecutive query heads share a KV head */
    int32_t head_size;
    int32_t block_size;                /* default 16 */
    int32_t max_tokens, max_sequences; /* in a step; by default 1, and max_tokens */
    int32_t max_context;               /* in a sequence; default 32,768 */
    int32_t input_stride;              /* elements from one row to the next; default packed */
    mr_dtype dtype;
    mr_kv_dtype kv_dtype;
    bool fused; /* input rows are [queries, keys, values], and attention writes the cache */
    const float *key_scales, *value_scales; /* FP8: stored = value / scale[KV head]; default 1 */
    float scale;                            /* on the scores; default 1 / sqrt(head_size) */
    int32_t window; /* sliding window: p sees p - window + 1 to p; default none */
    /* QK-norm and RoPE. Each head of the queries and new keys goes through RMSNorm. Then its pair
     * (j, j + rope_width / 2) is rotated by position * rope_frequencies[j]: the rotate-half
     * layout. */
    mr_rms_norm query_norm, key_norm;
    int32_t rope_width;
    float rope_gain; /* on the cosine and the sine; default 1 */
    const float *rope_frequencies;
} mr_attention_options;

/* The size of one page; 0 if the options describe no cache. */
MR_API size_t mr_cache_page_bytes(const mr_attention_options *options);

/* Writes each token's keys and values to its slot in the KV cache. */
MR_API mr_status mr_cache_write_prepare(mr_operator **out, mr_context *context,
                                        const mr_attention_options *options, mr_error *err);

/* Causal paged attention from each token's queries over the KV cache, which includes that token. */
MR_API mr_status mr_attention_prepare(mr_operator **out, mr_context *context,
                                      const mr_attention_options *options, mr_error *err);

/* Arrays are row-major, in device memory and aligned to 16 bytes. */
typedef struct mr_operator_arguments {
    size_t size;
    int32_t n_tokens;          /* linear and rows */
    const mr_plan *plan;       /* cache write and attention */
    const void *input;         /* all but the cache write */
    void *output;              /* likewise */
    const void *input_scales;  /* prequantized linear */
    void *output_scales;       /* quantised rows */
    const void *up;            /* gated rows; laid out like the input */
    const void *keys, *values; /* cache write */
    void *cache;               /* page 0 */
} mr_operator_arguments;

/* Checks the arguments and queues the work. */
MR_API mr_status mr_operator_run(mr_operator *op, const mr_operator_arguments *arguments,
                                 mr_error *err);
MR_API void mr_operator_free(mr_operator *op);

#ifdef __cplusplus
}
#endif
#endif
