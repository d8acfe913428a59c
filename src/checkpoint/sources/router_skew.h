/* Skewed routing for random weights. A trained router has a few hot experts and a long tail of cold
 * ones, where a random one loads all alike. A gain on each row of the router's matrix gives that
 * skew, and leaves the operators and their kernels as they are. */
#pragma once

#include "base/error.h"

/* The key in config.json: the busiest expert's load over the mean. Real weights do not read it. */
#define MR_ROUTER_SKEW_KEY "random_router_skew"

/* Refuses a skew that gains cannot give to a router of this size. */
mr_status mr_router_check_skew(double skew, int32_t n_experts, int32_t top_k, mr_error *err);

/* Fills gains[n_experts] so that the experts' loads are log-normal, and the busiest has `skew`
 * times the mean. `seed` picks which experts are hot. */
void mr_router_gains(float *gains, double skew, int32_t n_experts, int32_t top_k, uint64_t seed);
