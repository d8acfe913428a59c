/* From tensor names to the weights that an architecture calls for. */
#pragma once

#include "checkpoint/dialect.h"
#include "model/architecture.h"

/* Matrices that read the same input, and so make one product. */
typedef struct mr_projection {
    mr_weight parts[MR_MAX_PARTS];
    int32_t n_parts;
    const float *bias; /* for the rows of all parts, or NULL */
} mr_projection;

typedef struct mr_layer_weights {
    const float *mixer_norm, *ffn_norm;     /* [width] */
    const float *query_norm, *key_norm;     /* [head_size], or NULL */
    const float *key_scales, *value_scales; /* [n_kv_heads], or NULL if not asked for */
    mr_projection qkv, out, gate_up, down;
} mr_layer_weights;

typedef struct mr_model_weights {
    const mr_weight *embedding, *head; /* the same one if they are tied */
    const float *final_norm;
    const mr_layer_weights *layers;
    uint64_t parameters, bytes; /* as stored, a tied head counting once */
} mr_model_weights;

typedef struct mr_weights_request {
    mr_weight_source source;
    mr_quantize quantize; /* for the layers' matrices */
    bool kv_scales;
} mr_weights_request;

/* Finds and checks every weight; one that is left over in a layer is an error too. The result
 * points into the source's tensors and arena. */
mr_status mr_model_weights_load(mr_model_weights *weights, const mr_architecture *architecture,
                                const mr_weights_request *request, mr_error *err);
