/* The trial of `millrace bench --batches`: times decoding at several batch sizes after one prefill.
 * It submits the largest batch, times some steps, cancels down to the next size, and so on. */
#pragma once

#include "cli/bench/bench_engine.h"

typedef struct cli_batch_timing {
    int32_t batch; /* set by the caller */
    double step_seconds;
    int32_t mean_context;    /* in the timed steps */
    int32_t distinct_tokens; /* among those of the last timed step */
} cli_batch_timing;

/* Times `steps` steps of each batch, with a mean context near `context`. The batches ascend. */
mr_status cli_time_batches(cli_batch_timing *timings, int32_t n_timings,
                           const cli_bench_engine *bench, int32_t context, int32_t steps,
                           mr_error *err);
