/* The weights of one MoE layer's experts, from any source and however they are stored. */
#pragma once

#include "checkpoint/source.h"

typedef enum mr_expert_part { MR_GATE, MR_UP, MR_DOWN, MR_EXPERT_PARTS } mr_expert_part;

/* Where a family keeps its experts within a layer. */
typedef struct mr_expert_names {
    const char *router, *experts;
    const char *mlx_experts;
    const char *parts[MR_EXPERT_PARTS]; /* of an expert that is stored by itself */
    /* In a fused stack, gate and up rows alternate, and plain matrices are [inputs][outputs]. */
    bool interleaved;
} mr_expert_names;

struct mr_experts {
    /* The request. */
    mr_name layer; /* "model.layers.0." */
    const mr_expert_names *names;
    int32_t count, inner; /* experts, and the width of each one's hidden layer */
    bool biased;
    /* What a rank will keep: some experts, or some of each hidden layer. A count of 0 is all. */
    mr_interval kept_experts, kept_hidden;

    /* The result. Each array has room for a shared expert after the routed ones. */
    mr_weight *parts[MR_EXPERT_PARTS];
    float *gate_up_bias, *down_bias; /* [expert][gate, up][inner] and [expert][width], or NULL */
};

mr_status mr_experts_load(mr_experts *experts, mr_source *source);

/* The shape of one part of an expert. */
mr_matrix_request mr_expert_request(mr_name module, mr_expert_part part, int32_t inner,
                                    int32_t width);

float *mr_expert_bias(const mr_experts *experts, mr_expert_part part, size_t expert, int32_t width);

/* Whether two weights have one shape and format. Their zero points may differ. */
bool mr_weights_are_alike(const mr_weight *a, const mr_weight *b);

/* Prepares `count` experts, from `first` on, for one grouped GEMM over parts `from` to `to`: checks
 * that they are alike, and finds the one quantiser of their input. Static input scales become the
 * largest of them, under which no expert's input is clipped. */
mr_status mr_experts_unify(mr_input_format *input, const mr_experts *experts, mr_source *source,
                           mr_expert_part from, mr_expert_part to, int32_t first, int32_t count);
