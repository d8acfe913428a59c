/* The arguments of the kernels with a recurrent state. Both the host and the kernels include this.
 */
#pragma once

#define MR_DELTA_CHUNK 64 /* tokens in a chunk of the prefill */

/* Beyond 128 bytes, NVRTC 13 spills registers in delta_decode. */
typedef struct mr_delta_arguments {
    const unsigned short *input;
    void *output;
    unsigned char *states; /* this layer's part of state 0 */
    unsigned long long state_bytes;
    const int *positions, *first_token, *old_states, *new_states;
    const float *convolution, *decay, *a_bias; /* in Mamba-2, each head's D follows the decays */
    union {
        const float *norm;             /* the gated delta rule's */
        const float *convolution_bias; /* the others' */
    };
    float epsilon;
    int first;                   /* the first token or sequence that this launch takes */
    int n_single;                /* the sequences that decode */
    short in_round, first_draft; /* see mr_round */
    int n_resident;              /* the blocks of delta_recurrent that run at once */
    int next_layer; /* floats from this layer's part of a state to the next's, if it is to be
                       prefetched */
    void *chunks;   /* scratch, for delta_scan */
} mr_delta_arguments;

typedef struct mr_mamba_gate_arguments {
    const unsigned short *z;
    const float *y, *norm;
    unsigned short *output;
    float epsilon;
    int early_pdl; /* trigger the next kernel before the PDL wait, so that it can load weights */
} mr_mamba_gate_arguments;
