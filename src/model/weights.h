/* From tensor names to the weights that an architecture calls for. A vector that it does not call
 * for is NULL. */
#pragma once

#include "checkpoint/dialect.h"
#include "model/families/architecture.h"

/* Matrices that read the same input, and so make one product. */
typedef struct mr_projection {
    mr_weight parts[MR_MAX_PARTS];
    int32_t n_parts;
    const float *bias; /* for the rows of all parts, or NULL */
} mr_projection;

typedef struct mr_mixer_weights {
    const float *norm, *output_norm; /* [width] */
    mr_projection in, out;

    const float *query_norm, *key_norm, *value_norm; /* [head_size] */
    const float *sinks;                              /* [n_heads] */
    const float *key_scales, *value_scales;          /* [n_kv_heads], if they were asked for */

    const float *convolution, *decay, *a_bias, *delta_norm; /* as in mr_delta_op */
} mr_mixer_weights;

typedef struct mr_ffn_weights {
    const float *norm, *output_norm; /* [width] */
    mr_projection gate_up, down;
    /* Operators that are complete but for their gate and step. `shared` is used, and has a router,
     * only if the shared expert is too unlike the routed ones to be among them. */
    mr_moe_op experts, shared;
    const float *dense_output_norm, *experts_output_norm; /* where the two run side by side */
} mr_ffn_weights;

typedef struct mr_layer_weights {
    mr_mixer_weights mixer;
    mr_ffn_weights ffn;
    mr_projection input_gate, input_projection; /* for the layer's own input */
    const float *input_output_norm;
    float scalar;
} mr_layer_weights;

typedef struct mr_model_weights {
    const mr_weight *embedding, *head; /* the same one if they are tied */
    const float *final_norm;
    /* The layers' own inputs come from a table, and from the embedding through a matrix. */
    mr_weight input_table;
    mr_projection input_projection;
    const float *input_norm;
    const mr_layer_weights *layers;
    uint64_t parameters, bytes; /* as stored, a tied head counting once */
    uint64_t idle_bytes;        /* that one token leaves unread: tables, and the other experts */
} mr_model_weights;

typedef struct mr_weights_request {
    mr_weight_source source;
    mr_quantize quantize; /* for the layers' matrices */
    bool kv_scales;
    bool random_on_host; /* random matrices get their elements now, and not from the device */
} mr_weights_request;

/* Finds and checks every weight; one that is left over in a layer is an error too. The result
 * points into the source's tensors and arena. */
mr_status mr_model_weights_load(mr_model_weights *weights, const mr_architecture *architecture,
                                const mr_weights_request *request, mr_error *err);
