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

/* The time of a round, for one sequence on an engine with fixed drafts. With `random_drafts`,
 * random tokens take the place of the drafter's. */
mr_status cli_run_speculative_trial(double *step_seconds, const cli_bench_engine *bench,
                                    const cli_workload *workload, bool random_drafts, uint64_t seed,
                                    mr_error *err);
