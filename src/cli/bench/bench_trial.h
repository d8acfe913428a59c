/* One timed trial of `millrace bench`: a batch of requests, timed on the thread that reads them. */
#pragma once

#include "cli/bench/bench_engine.h"

typedef struct cli_workload {
    int32_t prompt, generate, batch;
} cli_workload;

typedef struct cli_timing {
    double prefill_seconds; /* until every sequence has its first token */
    double step_seconds;    /* of the decode steps after that */
    int32_t steps;
    int32_t mean_context; /* in those steps */
} cli_timing;

/* `seed` picks the prompts. With `mark`, a profiler is told to collect the timed decode steps. */
mr_status cli_run_trial(cli_timing *timing, const cli_bench_engine *bench,
                        const cli_workload *workload, uint64_t seed, bool mark, mr_error *err);

enum { CLI_TIMED_DRAFTS = 4 };

/* The time of a step that verifies that many draft tokens, for one sequence on a speculating
 * engine. */
mr_status cli_run_speculative_trial(double *step_seconds, mr_engine *engine,
                                    const cli_workload *workload, uint64_t seed, mr_error *err);
