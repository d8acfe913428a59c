/* What the sweeps of `bench --op` share. A sweep times one operator over many sizes, and adds a row
 * of numbers for each, for a table or JSON. */
#pragma once

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "cli/cli.h"
#include "millrace_ops.h"

/* Bounds the launches in a CUDA graph. With this limit, a few rows of activations stay in the L2
 * cache, where a model would have them too. */
enum { CLI_MOST_COPIES = 512 };

typedef struct cli_sweep {
    mr_context_options options;
    mr_context *context; /* made from those */
    int32_t max_tokens;  /* larger cases are left out */
    int32_t repeats;
    size_t rotated_bytes;
    size_t most_copies;
    json_t *rows;
} cli_sweep;

mr_status cli_sweep_attention(cli_sweep *sweep, mr_error *err);
mr_status cli_sweep_linear(cli_sweep *sweep, mr_error *err);
mr_status cli_sweep_fusion(cli_sweep *sweep, mr_error *err);

/* How many copies of data of this size to rotate through, so that no run finds its data in a
 * cache. */
int32_t cli_sweep_copies(const cli_sweep *sweep, size_t bytes);

/* Device memory with random bf16 values. */
mr_status cli_sweep_random(void **out, const cli_sweep *sweep, size_t bytes, mr_error *err);

/* Gives the microseconds of one call of `run`, timed over all copies. */
typedef mr_status cli_run_copy(void *user, int32_t copy, mr_error *err);
mr_status cli_sweep_time(double *microseconds, const cli_sweep *sweep, mr_context *context,
                         int32_t n_copies, cli_run_copy *run, void *user, mr_error *err);

/* Takes `row`, where NULL is out of memory. All rows of a sweep have the same keys. */
mr_status cli_sweep_add(cli_sweep *sweep, json_t *row, mr_error *err);
