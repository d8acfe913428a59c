/* A back end is a device's table of functions. One thread uses a device at a time, though not
 * always the same thread. Work is queued and runs in order; a fault may be reported by a later
 * call. */
#pragma once

#include "backend/sampling.h"
#include "base/json.h"
#include "program/program.h"

typedef struct mr_device_config {
    const char *name;      /* "auto", "cpu", "cuda" or "cuda:N"; NULL is "auto" */
    const char *cache_dir; /* NULL for the default */
    int32_t threads, cuda_arch;
    mr_attention_form attention;
    int32_t attention_partition, attention_threshold;
    mr_tuning tuning;
    bool deterministic; /* a token's results do not depend on the rest of its step */
} mr_device_config;

/* The largest step that something is prepared for. */
typedef struct mr_limits {
    int32_t tokens, sequences, logit_rows;
    int32_t context; /* tokens in a sequence */
} mr_limits;

/* A *round* of speculation drafts n_tokens - 1 tokens after each sequence's anchor, and verifies
 * them. In each of a round's batches, all runs have the same length, of at most 1 + MR_MAX_DRAFTS,
 * and their tokens may yet be rejected. The arrays are in device memory.
 *
 * A pass that drafts has c = n_logit_rows / n_sequences rows of logits for each sequence. Row
 * s * c + i gives draft j = first_draft + i of sequence s, which is the token at position
 * starts[s] + 1 + j. It is sampled with params[s], and with the noise of that position. */
typedef struct mr_round {
    int32_t n_tokens;              /* that a sequence has in verification; 0 outside a round */
    int32_t first_draft;           /* the drafts that earlier passes have made; 0 in verification */
    const int32_t *starts;         /* [n_sequences] the positions of the anchors */
    const mr_draft_params *params; /* [n_sequences] */
    int32_t *drafts;               /* [n_sequences][MR_MAX_DRAFTS], a part of mr_batch.slots */
    /* How many drafts sampling has accepted: by sequence, where it starts as 0; and by slot. */
    int32_t *accepted, *slot_accepted;
} mr_round;

/* A ragged batch. The arrays are in device memory, and stay unchanged while the step runs.
 * Operators that work row by row read only n_tokens. */
typedef struct mr_batch {
    int32_t n_tokens, n_sequences, n_logit_rows;
    int32_t n_single;    /* the first so many sequences decode: one token each */
    int32_t longest_run; /* the most tokens that any sequence has here */
    /* Outside a round, a bound on the summed lengths of the sequences after the first n_single, new
     * tokens included. It stops at INT32_MAX. */
    int32_t prefill_context;
    const int32_t *tokens;      /* [n_tokens] an id, or -1 - slot for the id that `slots` holds */
    const int32_t *positions;   /* [n_tokens] consecutive within a sequence */
    const int32_t *sequences;   /* [n_tokens] the sequence that each belongs to */
    const int32_t *first_token; /* [n_sequences + 1], as FlashAttention's cu_seqlens */
    const int32_t *logit_rows;  /* [n_logit_rows] indices of tokens */
    /* Position p of sequence s is in page pages[first_page[group][s] + p / block_size]. Entries
     * that lie wholly before a window are never read, and may be left out: first_page can be
     * negative. */
    const int32_t *first_page[MR_MAX_CACHE_GROUPS];
    const int32_t *pages;
    const int32_t *slots; /* each slot's last sampled token, and then round.drafts */
    /* [n_sequences] the recurrent state that each continues from, and the one that it leaves. They
     * may be the same, but no sequence reads or writes what another writes, except the spare. */
    const int32_t *old_states, *new_states;
    mr_round round;
} mr_batch;

/* The recurrent state that reads as zeros, whatever it holds, and takes the writes of padding. */
#define MR_SPARE_STATE 0

/* An entry of a sequence's page table, for a batch in host memory. */
static inline int32_t mr_batch_page(const mr_batch *batch, int32_t group, int32_t sequence,
                                    int32_t index)
{
    return batch->pages[batch->first_page[group][sequence] + index];
}

typedef struct mr_prepared mr_prepared; /* an operator, ready to run */

/* Device pointers, aligned to 16 bytes. */
typedef struct mr_operands {
    const void *src[MR_MAX_SRC]; /* the first element of each of the operator's views */
    void *dst;
    void *cache;            /* page 0 of the operator's pool */
    const void *src_scales; /* of a prequantized linear */
    void *dst_scales;       /* of a quantising mr_rows_op */
    /* Optional: the next linear to run, whose weights may be prefetched into L2. This also promises
     * that, as within a step, no later operator writes a cache or state that an earlier one has
     * written since the last copy_in(). Attention with `round_tokens` makes that promise too. */
    const mr_prepared *next_linear;
} mr_operands;

typedef struct mr_device mr_device;
typedef struct mr_sampler mr_sampler; /* likewise for sampling */
typedef struct mr_graph mr_graph;     /* a CUDA graph: captured runs that can be replayed */

/* Reserved virtual addresses, for memory that grows in place. A zeroed region is empty. */
typedef struct mr_region {
    char *base;
    size_t reserved, mapped; /* bytes; the back end may round both up */
    void *private_state;
} mr_region;

/* A rank's stream sockets to those that it exchanges data with; -1 where it has none. They outlive
 * the device. The CPU sends its data through them, and a GPU only what NCCL needs to connect. */
typedef struct mr_links {
    int32_t rank, n_ranks; /* within its pipeline stage */
    /* Rank 0 has one to each other rank of its stage, and those have only peers[0]. */
    int peers[MR_MAX_RANKS];
    int previous, next; /* the same rank of the neighbouring stages */
} mr_links;

typedef struct mr_backend {
    /* Whatever was made on the device has been freed by now. */
    void (*close)(mr_device *device);

    /* Memory. New memory holds anything, NaN included. */
    mr_status (*allocate)(void **out, mr_device *device, size_t size, mr_error *err);
    void (*release)(mr_device *device, void *memory);
    mr_status (*reserve_region)(mr_region *region, mr_device *device, size_t size, mr_error *err);
    /* Maps at least the first `size` bytes, or returns MR_ERR_MEMORY and leaves all usable. */
    mr_status (*grow_region)(mr_region *region, mr_device *device, size_t size, mr_error *err);
    void (*release_region)(mr_region *region, mr_device *device);
    /* What the device could still give, and what we hold outside regions, weights included. */
    mr_status (*memory_use)(size_t *available, size_t *held, mr_device *device, mr_error *err);

    /* Copies. copy_in is queued, yet `from` may be reused at once; copy_out waits. */
    mr_status (*copy_in)(mr_device *device, void *to, const void *from, size_t size, mr_error *err);
    mr_status (*copy_out)(mr_device *device, void *to, const void *from, size_t size,
                          mr_error *err);
    /* Starts a large copy, from bytes that stay valid until finish_preparing() has returned. */
    mr_status (*upload)(mr_device *device, void *to, const mr_span *from, mr_error *err);
    /* Queues a fill with values in (-1, 1). */
    mr_status (*fill_random)(mr_device *device, void *to, mr_float_type type, size_t count,
                             uint64_t seed, mr_error *err);

    /* Operators. Preparing only starts the uploads and compiles, so that they all overlap; nothing
     * may run until finish_preparing() has succeeded. Running allocates nothing. */
    mr_status (*prepare)(mr_prepared **out, mr_device *device, const mr_op *op,
                         const mr_limits *limits, mr_error *err);
    mr_status (*finish_preparing)(mr_device *device, mr_error *err);
    mr_status (*run)(mr_device *device, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err);
    void (*free_prepared)(mr_device *device, mr_prepared *prepared);

    /* Sampling. Each sample(), even of no rows, is followed by one collect() before the next,
     * and that waits for no more than the work queued up to the sample(). `round` is NULL unless
     * the logits are those of a round's verification. */
    mr_status (*prepare_sampler)(mr_sampler **out, mr_device *device, int32_t vocabulary,
                                 int32_t max_samples, mr_error *err);
    mr_status (*sample)(mr_device *device, mr_sampler *sampler, const float *logits, int32_t *slots,
                        const mr_sample *samples, int32_t n_samples, const mr_round *round,
                        mr_error *err);
    mr_status (*collect)(mr_sample_result *results, mr_device *device, mr_sampler *sampler,
                         mr_error *err);
    void (*free_sampler)(mr_device *device, mr_sampler *sampler);

    /* Rounds. post_drafts() queues a copy to the host of up to max_samples * MR_MAX_DRAFTS tokens,
     * and collect_drafts() waits for no more than that. */
    mr_status (*post_drafts)(mr_device *device, mr_sampler *sampler, const int32_t *drafts,
                             int32_t count, mr_error *err);
    mr_status (*collect_drafts)(int32_t *drafts, mr_device *device, mr_sampler *sampler,
                                mr_error *err);
    /* Queues positions[i] += slot_accepted[slots[i]], for each i < count where slots[i] is not -1.
     * Later work may read the positions as it would after copy_in(). */
    mr_status (*advance_positions)(mr_device *device, mr_sampler *sampler, int32_t *positions,
                                   const int32_t *slots, int32_t count,
                                   const int32_t *slot_accepted, mr_error *err);

    /* Several ranks. All ranks call connect(), once, before they prepare anything. A call may wait
     * for ever for a rank that has failed: whoever started the ranks then kills them all.
     *
     * A device that is not connected leaves the collectives out, so that one rank's share can be
     * timed. Its MR_ALL_GATHER fills the other ranks' columns with copies of its own. */
    mr_status (*connect)(mr_device *device, const mr_links *links, mr_error *err);
    /* Queues a copy of memory on the stage's rank 0 to the same memory on its other ranks. */
    mr_status (*broadcast)(mr_device *device, void *memory, size_t size, mr_error *err);
    /* Optional: fails if a connection has. Any thread may call it, at any time after connect(). */
    mr_status (*check_connections)(mr_device *device, mr_error *err);
    /* Optional, both or neither: memory for release() on which MR_ALL_REDUCE is faster, once it is
     * registered. Allocating is local. Registering is collective, and takes all such memory, of
     * which every rank of the stage has allocated the same sizes in the same order. */
    mr_status (*allocate_symmetric)(void **out, mr_device *device, size_t size, mr_error *err);
    mr_status (*register_symmetric)(mr_device *device, mr_error *err);

    /* CUDA graphs; optional, all or none. Between begin and end, run() is captured and not done.
     * A replay reads the batch's arrays anew, but keeps its counts and pointers. end_capture() is
     * due even after a failed run(). */
    mr_status (*begin_capture)(mr_device *device, mr_error *err);
    mr_status (*end_capture)(mr_graph **out, mr_device *device, mr_error *err);
    mr_status (*replay)(mr_device *device, mr_graph *graph, mr_error *err);
    void (*free_graph)(mr_device *device, mr_graph *graph);

    /* Waiting and measuring. stop_timer waits, and gives the device's time since start_timer. */
    mr_status (*wait)(mr_device *device, mr_error *err);
    mr_status (*start_timer)(mr_device *device, mr_error *err);
    mr_status (*stop_timer)(double *seconds, mr_device *device, mr_error *err);
    mr_status (*measure_bandwidth)(double *bytes_per_second, mr_device *device, mr_error *err);
    void (*mark_profiler)(mr_device *device, bool collect); /* optional */
    /* Optional: queue later work on the caller's CUDA stream, or with NULL on our own again. */
    mr_status (*use_stream)(mr_device *device, void *stream, mr_error *err);
} mr_backend;

/* The first member of each back end's own state. */
struct mr_device {
    const mr_backend *backend;
    char name[128];
    size_t total_memory;
    /* A hash of what decides how it rounds: the kind of processor or card, and of the compiler. */
    uint64_t arithmetic;
    bool is_gpu;         /* computes in 16 bits, asynchronously */
    bool has_own_memory; /* not the CPU, nor an integrated GPU */
    bool has_fp8;        /* tensor cores */
    mr_error no_gpu;     /* why "auto" fell back to the CPU; else its status is MR_OK */
    mr_error fallback;   /* likewise, why the first optional kernel gave way to a slower one */
};

mr_device_config mr_device_config_from(const mr_engine_options *options);
bool mr_device_is_auto(const char *name);

/* "auto" takes the first GPU that is usable, or else the CPU. */
mr_status mr_device_open(mr_device **out, const mr_device_config *config, mr_error *err);

mr_status mr_cpu_open(mr_device **out, const mr_device_config *config, mr_error *err);
mr_status mr_cuda_open(mr_device **out, int ordinal, const mr_device_config *config, mr_error *err);

#define MR_FIRST_FP8_ARCH 89

/* Gives the first GPU that is new enough and that NVRTC supports, without opening it. If there is
 * none, the error says why, with what to do. */
mr_status mr_cuda_find(int *ordinal, const mr_device_config *config, mr_error *err);
/* Opens that GPU or, if it does not start, the next such one. */
mr_status mr_cuda_open_any(mr_device **out, const mr_device_config *config, mr_error *err);
/* The GPUs that the driver shows, usable or not. Opens none. */
mr_status mr_cuda_count(int *count, mr_error *err);

/* Refuses an operator that the GPU does not run. It needs no GPU to say so, and reads only the
 * formats of weights. */
mr_status mr_cuda_check_op(const mr_op *op, mr_error *err);

/* The memory that a program's matrices take, as a GPU or the CPU lays them out; and the same with
 * its norms and biases. */
size_t mr_held_matrix_bytes(const mr_program *program, bool on_gpu);
size_t mr_held_weight_bytes(const mr_program *program, bool on_gpu);

/* The memory that one matrix takes on a GPU. */
size_t mr_cuda_weight_bytes(const mr_weight *weight);

/* The driver, GPUs, libraries and cache folder that were found, and what is missing; or NULL. */
json_t *mr_cuda_describe(const mr_device_config *config);

/* The stored tuning profiles, one for each card, cut down to the entries that bear on `program`; or
 * NULL. Opens no device. */
json_t *mr_cuda_describe_tuning(const mr_device_config *config, const mr_program *program,
                                mr_activations activations);
