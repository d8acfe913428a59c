/* The arguments of the hyper-connection kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/runtime/arguments.h"

#define MR_FUSED_STREAM_TOKENS 4 /* the most that streams_down and streams_up take */

typedef struct mr_streams_arguments {
    const float *branch; /* the last one's output, y */
    float *streams;
    void *output;
    int output_in_f32; /* rather than the activation type */
    mr_rmsnorm_arguments norm;
    int injection; /* an mr_injection */
    int down_rows; /* of the first matrix: the rank, and then any weights of the next injection */
    int n_tokens;
    int early_pdl; /* trigger the next kernel before the PDL wait, so that it can load weights */
    /* Scratch, around the GEMMs. Without `normed`, streams_norm only injects. */
    unsigned short *normed, *activated, *gates;
    float *low;
    /* For the fused kernels, which keep their partial sums in `low`. */
    const unsigned short *down, *up;
} mr_streams_arguments;
