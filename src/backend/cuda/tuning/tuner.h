/* The autotuner. It chooses GEMM configs, and the split-KV size of decode attention, by timing the
 * candidates on this card, and stores the winners in the tuning profile. */
#pragma once

#include "backend/cuda/gemm/gemm.h"

/* Tunes whatever the profile has no entry for, as far as the tuning mode allows. Call it after
 * mr_gpu_finish_pending(). */
mr_status mr_tune(mr_gpu *gpu, mr_error *err);
