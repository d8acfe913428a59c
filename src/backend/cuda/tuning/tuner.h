/* Chooses among routes, and among ways to split attention, by measuring them on this card. */
#pragma once

#include "backend/cuda/gemm/gemm.h"

/* Measures what the profile lacks, as far as the tuning mode allows. The device has settled. */
mr_status mr_tune(mr_gpu *gpu, mr_error *err);
