/* The cost model: predicts the time of a step that has prefill in it.
 *
 * The time is a sum of terms, each an amount of work times its unit cost. The costs depend on the
 * model and the device, so a Kalman filter learns them from the times of steps. The filter also
 * knows how uncertain each cost is, and predictions allow for that. So they are cautious at first,
 * and for work unlike any that was measured lately, such as a sudden long context. */
#pragma once

#include <stdint.h>

typedef enum mr_cost_term {
    MR_COST_STEP,            /* 1: launches, and reading the weights */
    MR_COST_TOKENS,          /* GEMMs */
    MR_COST_RUNS,            /* the LM head, sampling and recurrent state */
    MR_COST_DECODE_CONTEXT,  /* positions that runs of one token read from the KV cache */
    MR_COST_PREFILL_CONTEXT, /* positions that longer runs read, however few tokens they have */
    MR_COST_ATTENTION,       /* those runs' tokens, times the context that each attends to */
    MR_COST_TERMS,
} mr_cost_term;

/* The work of a step, by term. An empty step is all zeros. */
typedef struct mr_step_work {
    double amounts[MR_COST_TERMS];
} mr_step_work;

typedef struct mr_cost_model {
    double costs[MR_COST_TERMS]; /* seconds for each unit of work */
    double covariance[MR_COST_TERMS][MR_COST_TERMS];
    double measured_tokens; /* the most tokens in a recent step; it decays with each other step */
} mr_cost_model;

/* Adds a run of `n_tokens` that begins at position `start`. */
void mr_step_work_add(mr_step_work *work, int32_t start, int32_t n_tokens);

void mr_cost_model_init(mr_cost_model *model);

/* The seconds that a step is expected to take, and those that it is unlikely to exceed. */
double mr_cost_model_expected(const mr_cost_model *model, const mr_step_work *work);
double mr_cost_model_at_most(const mr_cost_model *model, const mr_step_work *work);

/* Learns from a step that took `seconds`. Steps without prefill are ignored, since they replay a
 * CUDA graph of other kernels. */
void mr_cost_model_observe(mr_cost_model *model, const mr_step_work *work, double seconds);
