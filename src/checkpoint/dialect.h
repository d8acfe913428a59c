/* Reads one module's raw tensors into an mr_weight. A dialect is one library's format for quantised
 * checkpoints, such as GPTQ's or AWQ's; nothing above this header knows which was used. */
#pragma once

#include "base/memory.h"
#include "base/threads.h"
#include "checkpoint/checkpoint.h"

/* A checkpoint's quantisation settings. */
typedef struct mr_dialect mr_dialect;

/* Finds the settings in `config` or in the side files of `folder`, which may be NULL. An
 * unquantised checkpoint has a dialect too. A scheme that we do not run is refused by name. */
mr_status mr_dialect_open(mr_dialect **out, const json_t *config, const char *folder,
                          mr_error *err);
void mr_dialect_free(mr_dialect *dialect);
const char *mr_dialect_name(const mr_dialect *dialect);       /* "none", "awq", ... */
bool mr_dialect_quantizes(const mr_dialect *dialect);         /* is not "none" */
const json_t *mr_dialect_settings(const mr_dialect *dialect); /* NULL for "none" */

/* Refuses MR_ACTIVATIONS_CHECKPOINT if the checkpoint's scheme is one that the operators lack. */
mr_status mr_dialect_check_activations(const mr_dialect *dialect, mr_activations activations,
                                       mr_error *err);

/* What loading a matrix reads from, and the memory and threads that it may use. */
typedef struct mr_load_context {
    const mr_dialect *dialect;
    const mr_tensor_table *tensors; /* NULL for random weights, in the format that config implies */
    mr_float_type plain_type;       /* of a random weight that is not quantised */
    mr_arena *arena;                /* receives whatever had to be rearranged */
    mr_buffer *scratch;             /* holds what was last read from a file */
    mr_pool *pool;                  /* may be NULL */
    /* Weights are only to be checked, measured and named: their large arrays are not made. */
    bool sizes_only;
    /* The rows and columns that a rank will keep of the matrix; a count of 0 is all. Repacking and
     * quantising may leave the others unread, and their elements wrong. */
    mr_interval kept_rows, kept_columns;
    /* May be NULL. A list that starts empty, through which random weights of one shape and format
     * share their arrays. */
    struct mr_random_weight **made;
} mr_load_context;

/* Gives the bytes of a span, until the next view through this context. */
static inline mr_status mr_load_view(const void **bytes, const mr_load_context *context,
                                     mr_span span, mr_error *err)
{
    return mr_span_view(bytes, span, context->scratch, context->pool, err);
}

typedef enum mr_weight_role {
    MR_ROLE_LAYER,
    MR_ROLE_EMBEDDING,
    MR_ROLE_HEAD,
    MR_ROLE_ROUTER,
    MR_ROLE_GATES, /* of hyper-connections; like a router, they are not quantised on load */
} mr_weight_role;

/* Reads the matrix of `module`, such as "model.layers.0.mlp.up_proj", which must have this shape.
 * Any tensor under the module that is not understood, other than its bias, is an error. */
mr_status mr_weight_load(mr_weight *weight, const mr_load_context *context, const char *module,
                         mr_weight_role role, int32_t rows, int32_t columns, mr_error *err);

/* Replaces a 16- or 32-bit weight with a quantised one. A random weight stays random. */
mr_status mr_weight_quantize(mr_weight *weight, mr_quantize format, const mr_load_context *context,
                             mr_error *err);

/* The FP8 cache scales stored for an attention module such as "model.layers.0.self_attn", one for
 * each KV head; 1 where the checkpoint has none. */
mr_status mr_kv_scales_load(float *key_scales, float *value_scales, int32_t n_kv_heads,
                            const mr_load_context *context, const char *module, mr_error *err);
