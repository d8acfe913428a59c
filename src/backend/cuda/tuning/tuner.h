/* Chooses among routes, and among ways to split attention, by measuring them on this card. */
#pragma once

#include "backend/cuda/gemm/gemm.h"

/* Gives a new plan its routes, from the profile or else the defaults, and prepares them. */
mr_status mr_gemm_plan_choose(mr_gpu *gpu, mr_gemm_plan *plan, mr_error *err);

/* Measures what the profile lacks, as far as the tuning mode allows. The device has settled. */
mr_status mr_tune(mr_gpu *gpu, mr_error *err);
