/* The definition of a MoE operator's routing, as plain loops. */
#include "program/operators/moe.h"

static float sigmoid(float logit)
{
    return 1 / (1 + expf(-logit));
}

static float score_of_group(const float *ranks, int32_t size, bool best_two)
{
    float best = -INFINITY, second = -INFINITY;
    for (int32_t i = 0; i < size; i++) {
        second = fmaxf(second, fminf(best, ranks[i]));
        best = fmaxf(best, ranks[i]);
    }
    return best_two ? best + second : best;
}

/* Ranks the experts outside the best groups last. */
static void limit_to_groups(float *ranks, float *group_scores, const mr_moe_op *op)
{
    int32_t n_groups = op->routing.n_groups, size = op->n_routed / n_groups;
    for (int32_t g = 0; g < n_groups; g++)
        group_scores[g] = score_of_group(ranks + (size_t)g * size, size, op->routing.sigmoid);
    for (int32_t g = 0; g < n_groups; g++) {
        int32_t n_better = 0;
        for (int32_t other = 0; other < n_groups; other++)
            n_better += other < g ? group_scores[other] >= group_scores[g]
                                  : group_scores[other] > group_scores[g];
        for (int32_t i = 0; n_better >= op->routing.top_groups && i < size; i++)
            ranks[g * size + i] = -INFINITY;
    }
}

static int32_t best_remaining(const float *ranks, int32_t n_routed, const mr_expert_choice *taken,
                              int32_t n_taken)
{
    int32_t best = -1;
    for (int32_t e = 0; e < n_routed; e++) {
        bool better = best < 0 || ranks[e] > ranks[best];
        for (int32_t k = 0; better && k < n_taken; k++) better = taken[k].expert != e;
        if (better) best = e;
    }
    return best;
}

static void weigh(mr_expert_choice *choices, const float *logits, const mr_moe_op *op)
{
    const mr_routing *routing = &op->routing;
    /* A score is its weight so far, divided by `unit`: the softmax's denominator, or 1. */
    float largest = logits[choices->expert], unit = routing->sigmoid, chosen = 0;
    for (int32_t e = 0; !routing->sigmoid && e < op->n_routed; e++)
        unit += expf(logits[e] - largest);
    for (mr_expert_choice *c = choices; c < choices + op->top_k; c++) {
        c->weight =
            routing->sigmoid ? sigmoid(logits[c->expert]) : expf(logits[c->expert] - largest);
        chosen += c->weight;
    }
    float divisor = routing->renormalize ? chosen + routing->sum_epsilon * unit : unit;
    for (mr_expert_choice *c = choices; c < choices + op->top_k; c++)
        c->weight = c->weight / divisor * (op->factors ? op->factors[c->expert] : 1);
}

void mr_route_token(mr_expert_choice *choices, float *scratch, const float *logits,
                    const mr_moe_op *op)
{
    float *ranks = scratch;
    for (int32_t e = 0; e < op->n_routed; e++) {
        ranks[e] = mr_ranks_by_scores(op) ? sigmoid(logits[e]) : logits[e];
        if (op->choice_bias) ranks[e] += op->choice_bias[e];
    }
    if (op->routing.n_groups) limit_to_groups(ranks, scratch + op->n_routed, op);
    for (int32_t k = 0; k < op->top_k; k++)
        choices[k].expert = best_remaining(ranks, op->n_routed, choices, k);
    if (op->top_k) weigh(choices, logits, op);
    for (int32_t i = 0; i < op->shared; i++)
        choices[op->top_k + i] = (mr_expert_choice){
            op->n_routed + i, .weight = op->shared_gate ? sigmoid(logits[op->n_routed]) : 1};
}
