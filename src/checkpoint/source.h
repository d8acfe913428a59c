/* Where a model's weights come from: a folder of safetensors files, a GGUF file, or random numbers.
 *
 * The model asks by Hugging Face's usual names, "model.layers.0.mlp.up_proj", "lm_head" and
 * "mtp.fc". Each source knows its own spelling of those three prefixes, and its storage. Any other
 * name, such as a drafter's "fc", is taken as it is. What it returns points into the context's
 * arena and the checkpoint's files, and outlives the source. */
#pragma once

#include "base/error.h"
#include "base/names.h"
#include "checkpoint/cut.h"

typedef struct mr_matrix_request {
    mr_name module;
    mr_weight_role role;
    int32_t rows, columns;
    /* For an expert: the layer's first one, which has the same format. A dialect may search all of
     * its settings or tensor names for each matrix, which is too slow for tens of thousands. */
    const mr_weight *like;
    bool bare; /* it is the 16- or 32-bit tensor named `module`, with no ".weight" */
} mr_matrix_request;

/* What a small tensor is for, which decides what values a random one gets. */
typedef enum mr_vector_role {
    MR_VECTOR_BIAS,  /* or anything else that lies around 0 */
    MR_VECTOR_SCALE, /* lies around 1 */
    MR_VECTOR_NORM,  /* an RMSNorm weight, to which some families add 1 */
    MR_VECTOR_FINAL_NORM,
    MR_VECTOR_ROUTER_BIAS,
    MR_VECTOR_LAYER_SCALAR,
} mr_vector_role;

/* A small tensor, which is held as f32 [rows][columns]. */
typedef struct mr_vector_request {
    mr_name name;
    mr_vector_role role;
    int32_t rows, columns;
} mr_vector_request;

/* A tensor of integers that lists distinct token ids. */
typedef struct mr_token_list_request {
    mr_name name;
    int32_t count, vocabulary;
    bool offsets; /* what is stored at index i is the id minus i */
} mr_token_list_request;

/* Which of a checkpoint's tensors a source is for, and so must not leave unread. */
typedef enum mr_source_part {
    MR_PART_DECODER, /* the layers and the LM head */
    MR_PART_MTP,     /* mtp.* */
    MR_PART_WHOLE,   /* all, in a drafter's own checkpoint */
} mr_source_part;

/* The heads of a model's gated-delta layers, by which some checkpoints order their rows. */
typedef struct mr_delta_heads {
    int32_t n_key_heads, n_value_heads, key_size, value_size;
} mr_delta_heads;

typedef struct mr_source mr_source;
typedef struct mr_experts mr_experts;

typedef struct mr_source_type {
    /* Reads a matrix as it is stored. */
    mr_status (*matrix)(mr_weight *out, mr_source *source, const mr_matrix_request *request);
    /* Reads a vector, and gives the type that it is stored in. */
    mr_status (*vector)(float *out, mr_float_type *type, mr_source *source,
                        const mr_vector_request *request);
    /* Gives the FP8 KV cache's scales for an attention module: [keys, values][n_kv_heads]. */
    mr_status (*kv_scales)(float *out, mr_source *source, mr_name module, int32_t n_kv_heads);
    /* Reads a list of token ids, and refuses one that lies outside the vocabulary. */
    mr_status (*token_list)(int32_t *out, mr_source *source, const mr_token_list_request *request);
    /* Whether the name of any stored tensor starts so. With `skip`, such tensors may go unread. */
    bool (*has)(mr_source *source, mr_name prefix, bool skip);
    /* Optional: reads a layer's experts if they are stored stacked, and says whether they are. */
    mr_status (*expert_stacks)(bool *found, mr_source *source, mr_experts *experts);
    /* Optional: refuses a parameter that the model has not asked for. */
    mr_status (*finish)(mr_source *source);
    /* Optional: the stored tensors whose names start so, for the caller to read, and the length of
     * that start as they spell it. */
    mr_tensor_table (*take_tensors)(size_t *length, mr_source *source, mr_name prefix);
} mr_source_type;

/* The first group is set by whoever opens the source, and the rest starts as zeros. */
struct mr_source {
    mr_load_context context;
    mr_quantize quantize; /* for the layers' matrices */
    mr_error *err;        /* where every failure goes */
    mr_source_part part;
    const char *family;
    /* Or NULL: what the checkpoint has for some components of the usual names, as "feed_forward"
     * for "mlp". Each applies to the result of those before it. */
    const mr_spelling *spellings;
    int32_t n_layers, width;
    int32_t top_k; /* the experts that a token chooses; 0 in a dense model */
    mr_delta_heads delta_heads;
    bool offset_norms; /* the family adds 1 to the weights of its norms */

    const mr_source_type *type;
    bool is_quantized;          /* its layers are stored so, although it has no dialect */
    bool overflows_f16;         /* its activations do, whatever type its matrices have */
    float embedding_scale;      /* if not 0, it replaces the family's */
    uint64_t parameters, bytes; /* read so far, as stored after any quantising */
    void *state;                /* the type's own, in the arena */
};

/* A usual name in the source's spellings, which leave its prefix alone. */
mr_name mr_respell(const mr_source *source, mr_name name);

/* Reads context.tensors, which must not be NULL. */
mr_status mr_source_open_folder(mr_source *source);

/* Likewise, where they are the tensors of `gguf`. */
mr_status mr_source_open_gguf(mr_source *source, const mr_gguf *gguf);

/* How the names of a checkpoint's MTP tensors start, or NULL if it has none. */
const char *mr_mtp_prefix(const mr_tensor_table *tensors);

/* Whether they are a GGUF file's, and include an MTP layer. */
bool mr_has_gguf_mtp(const mr_tensor_table *tensors);

/* Makes weights in the format that the config implies. A device fills in the elements of matrices
 * in its own way, unless `on_host` asks for the same ones on every device. `config` is
 * config.json, which may ask for skewed routing; see sources/router_skew.h. */
mr_status mr_source_open_random(mr_source *source, const json_t *config, bool on_host);

/* Zeroed memory that lives as long as the weights; NULL, with the error set, if there is none. */
void *mr_source_alloc(mr_source *source, size_t count, size_t size);

/* Quantises a matrix that has been read, if that was asked for, and counts it. */
mr_status mr_source_finish_matrix(mr_weight *weight, mr_source *source, mr_weight_role role);

/* These read, finish and count. mr_source_vector() reads into memory of the caller's, and
 * mr_source_new_vector() into the arena. */
mr_status mr_source_matrix(mr_weight *out, mr_source *source, const mr_matrix_request *request);
mr_status mr_source_vector(float *out, mr_source *source, const mr_vector_request *request);
mr_status mr_source_new_vector(float **out, mr_source *source, const mr_vector_request *request);

/* Keeps and counts a part of a finished matrix that a copy of the source has read. */
mr_status mr_source_keep(mr_weight *out, mr_source *source, const mr_weight *whole,
                         mr_interval rows, mr_interval columns);

/* Reads a list of token ids into the arena, refuses one that repeats an id, and counts its bytes.
 */
mr_status mr_source_token_list(const int32_t **out, mr_source *source,
                               const mr_token_list_request *request);

/* Reads `count` integers from 0 to `most`. If no such tensor is stored, `values` stay as they are.
 */
mr_status mr_source_integers(int64_t *values, mr_source *source, mr_name name, int32_t count,
                             int64_t most);
