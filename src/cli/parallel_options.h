/* The options that spread a model over several devices and machines. */
#pragma once

#include "cli/cli.h"

/* The values that need checking or converting for mr_engine_options. */
typedef struct cli_parallel_values {
    const char *stage_layers;
    bool headless;
} cli_parallel_values;

/* Exits with a usage error if the options contradict each other. */
void cli_parallel_apply(mr_engine_options *engine, const cli_parallel_values *given,
                        const char *command);

/* Reads $MILLRACE_CLUSTER_SECRET if there are several machines, and exits if it is not set. */
void cli_parallel_read_secret(mr_engine_options *engine, const char *command);
