/* The weights of one MoE layer's experts, from any source and however they are stored. */
#pragma once

#include "checkpoint/source.h"

typedef enum mr_expert_part { MR_GATE, MR_UP, MR_DOWN, MR_EXPERT_PARTS } mr_expert_part;

/* Follows a router's name: the bias on its scores by which experts are chosen. */
#define MR_CHOICE_BIAS ".e_score_correction_bias"

/* Where a family keeps its experts within a layer. */
typedef struct mr_expert_names {
    const char *router, *experts;
    const char *mlx_experts;
    const char *parts[MR_EXPERT_PARTS]; /* of an expert that is stored by itself */
    /* In a fused stack, gate and up rows alternate, and plain matrices are [inputs][outputs]. */
    bool interleaved;
    bool input_major; /* a fused stack of square matrices is [inputs][outputs] */
} mr_expert_names;

struct mr_experts {
    /* The request. */
    mr_name layer; /* "model.layers.0." */
    const mr_expert_names *names;
    int32_t count, inner;      /* experts, and the width of each one's hidden layer */
    int32_t width;             /* of an expert's input and output */
    int32_t n_shared;          /* the experts that mr_experts_load_shared() makes */
    mr_expert_part first_part; /* MR_UP if there are no gates */
    bool biased;
    /* What a rank will keep: some experts, or some of each hidden layer. A count of 0 is all. */
    mr_interval kept_experts, kept_hidden;

    /* The result. Each array has room for the shared experts after the routed ones, or is NULL. */
    mr_weight *parts[MR_EXPERT_PARTS];
    float *gate_up_bias, *down_bias; /* [expert][gate, up][inner] and [expert][width], or NULL */
};

mr_status mr_experts_load(mr_experts *experts, mr_source *source);

/* Cuts the MLP `module`, whose hidden layer is `inner` wide, into n_shared experts that add up to
 * it, and says whether they are like the routed ones. If there are several and they are not, the
 * rest may be left unread. With `cut_again`, they can be given to mr_source_keep(). */
mr_status mr_experts_load_shared(bool *alike, mr_experts *experts, mr_source *source,
                                 mr_name module, int32_t inner, bool cut_again);

/* Whether an MLP has one gate_up_proj in place of a gate_proj and an up_proj. */
bool mr_stores_gate_with_up(mr_source *source, mr_name module);

/* The shape of one part of an expert. */
mr_matrix_request mr_expert_request(mr_name module, mr_expert_part part, int32_t inner,
                                    int32_t width);

float *mr_expert_bias(const mr_experts *experts, mr_expert_part part, size_t expert);

/* Whether two weights have one shape and format. Their zero points may differ. */
bool mr_weights_are_alike(const mr_weight *a, const mr_weight *b);

/* Prepares `count` experts, from `first` on, for one grouped GEMM over parts `from` to `to`: checks
 * that they are alike, and finds the one quantiser of their input. Static input scales become the
 * largest of them, under which no expert's input is clipped. */
mr_status mr_experts_unify(mr_input_format *input, const mr_experts *experts, mr_source *source,
                           mr_expert_part from, mr_expert_part to, int32_t first, int32_t count);
