/* Cases of the experts operator. Each runs at every count of tokens where a back end might change
 * kernels, with its tokens spread over the experts and with all of them on the same few. */
#pragma once

#include "random_weight.h"

/* For cases in which one value of h can carry a row. With scales that are powers of two, a card
 * without FP8 dequantises exactly, and so stays within the margin by which the inputs are chosen.
 */
#define EXACT_FP8_BLOCK(rows)                                                                      \
    FORMAT(E4M3, rows, GRID(128, E8M0), .group_rows = 128, INPUT(E4M3_GROUP, .power_of_two = true))

typedef struct experts_spec {
    const char *name;
    int32_t columns, n_routed, top_k;
    weight_spec format; /* its rows are an expert's width; its scheme is for both GEMMs */
    int32_t shared;
    bool no_shared_gate, biases, choice_bias, factors;
    mr_routing routing;
    bool raw_weights; /* leaves out the renormalising */
    bool no_norm;     /* of the experts' x, as in a latent space */
    bool own_router_norm;
    bool f16;    /* activations; otherwise bf16 */
    bool stores; /* otherwise it adds */
    bool in_place;
    mr_glu glu;
    /* If not 0, the experts are also dealt out to this many ranks, the shared ones to the last. All
     * ranks but the first store. */
    int32_t n_ranks;
    weight_spec up_format; /* if it has rows; otherwise the ups are like the gates */
} experts_spec;

void prepare_experts(trial *t);
void check_experts(trial *t);

/* Cases with ranks. They also check the CPU against itself, so both back ends run them. */
case_list expert_parallel_cases(void);
