/* What a rank does for its engine: it loads its share of the model, and runs the engine's steps. */
#pragma once

#include "parallel/rank.h"

/* Returns only with a failure, which fails the group. Frees nothing, since freeing may wait for
 * another rank, and the process is about to end. */
mr_status mr_worker_run(mr_rank *rank, mr_error *err);
