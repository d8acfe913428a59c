/* Mixture of experts. */
#pragma once

#include "program/operators/common.h"

/* The most experts, routed and shared, that a GPU runs for one token. */
#define MR_MAX_ACTIVE_EXPERTS 32

/* How a token's router logits choose and weight its experts. */
typedef struct mr_routing {
    bool sigmoid; /* an expert's score is the sigmoid of its logit, and not their softmax */
    /* If not 0, consecutive experts form so many groups, and only the best `top_groups` compete. A
     * group counts as the sum of its best two under `sigmoid`, and otherwise as its best one. */
    int32_t n_groups, top_groups;
    bool renormalize; /* the chosen scores are divided by their sum plus `sum_epsilon` */
    float sum_epsilon;
    bool scales_input; /* the weight multiplies an expert's input, and not its output */
} mr_routing;

/* Top-k routing and the chosen experts' MLPs. src[0] is x, in f32. src[1] is the router's f32
 * logits: one for each routed expert, and then one for the shared experts if `shared_gate`.
 *
 *   s = softmax or sigmoid of the routed experts' logits
 *   h = glu(gates[e] norm(x) + bias, ups[e] norm(x) + bias)
 *   y = sum of w[e] (downs[e] h + bias)
 *
 * The sum is over the top_k experts by s + choice_bias, in that order; among experts and among
 * groups, ties go to the lowest index. w[e] is s[e], renormalised as `routing` says, times
 * factors[e]. The shared experts are added last, with w = 1 or the sigmoid of their logit. Under
 * `scales_input`, w[e] multiplies the products of norm(x) instead. norm(x) and h are rounded to the
 * activation type. Gates and ups have one shape. All gates have one storage format, as have all ups
 * and all downs. There are no biases with `scales_input` or without gates.
 *
 * With expert parallelism, other ranks hold the first n_before and the last n_after routed experts.
 * Those are chosen and weighted as usual, but add nothing, and only the routing's arrays have
 * entries for them. */
typedef struct mr_moe_op {
    int32_t n_routed, top_k; /* both 0 if there are only shared experts */
    int32_t shared;          /* how many experts every token takes */
    bool shared_gate;
    mr_routing routing;
    mr_rmsnorm norm;
    const float *choice_bias; /* [n_routed], or NULL; only with the sigmoid */
    const float *factors;     /* [n_routed], or NULL */
    /* Arrays: the routed experts, then the shared ones. With MR_GLU_RELU2, `gates` is NULL. */
    const mr_weight *gates, *ups, *downs;
    const float *gate_up_bias;           /* [expert][gate, up][rows], or NULL */
    const float *down_bias;              /* [expert][dst.width], or NULL */
    mr_input_format input, hidden_input; /* quantisers of norm(x) and of h, for all experts */
    mr_glu glu;
    mr_epilogue epilogue; /* stores or adds, in f32; dst may be src[0] */
    int32_t n_before, n_after;
} mr_moe_op;

/* These two count the shared experts. The first counts only those that the operator holds. */
static inline int32_t mr_count_experts(const mr_moe_op *op)
{
    return op->n_routed - op->n_before - op->n_after + op->shared;
}

static inline int32_t mr_experts_per_token(const mr_moe_op *op)
{
    return op->top_k + op->shared;
}

static inline int32_t mr_moe_weights(mr_weight_field *fields, const mr_moe_op *op)
{
    fields[0] = (mr_weight_field){&op->ups, mr_count_experts(op)};
    fields[1] = (mr_weight_field){&op->downs, mr_count_experts(op)};
    fields[2] = (mr_weight_field){&op->gates, mr_count_experts(op)};
    return op->gates ? 3 : 2;
}

/* Whether the choice of experts needs their scores. Otherwise it goes by the logits, which are in
 * the same order and do not saturate. */
static inline bool mr_ranks_by_scores(const mr_moe_op *op)
{
    return op->routing.sigmoid && (op->choice_bias || op->routing.n_groups);
}

typedef struct mr_expert_choice {
    int32_t expert; /* among those of all ranks; the shared ones follow the routed */
    float weight;
} mr_expert_choice;

/* Makes a token's mr_experts_per_token() choices. `scratch` holds 2 * n_routed floats. */
void mr_route_token(mr_expert_choice *choices, float *scratch, const float *logits,
                    const mr_moe_op *op);
