#include "cli/bench/sweep.h"

int32_t cli_sweep_copies(const cli_sweep *sweep, size_t bytes)
{
    return (int32_t)MR_MIN(MR_DIVIDE_UP(sweep->rotated_bytes, bytes), sweep->most_copies);
}

mr_status cli_sweep_random(void **out, const cli_sweep *sweep, size_t bytes, mr_error *err)
{
    MR_TRY(mr_context_allocate(out, sweep->context, bytes, err));
    return mr_context_fill_random(sweep->context, *out, MR_DTYPE_BF16, bytes / 2, bytes, err);
}

typedef struct rotation {
    cli_run_copy *run;
    void *user;
    int32_t n_copies;
} rotation;

static mr_status rotate(void *user, mr_error *err)
{
    const rotation *r = user;
    for (int32_t copy = 0; copy < r->n_copies; copy++) MR_TRY(r->run(r->user, copy, err));
    return MR_OK;
}

mr_status cli_sweep_time(double *microseconds, const cli_sweep *sweep, mr_context *context,
                         int32_t n_copies, cli_run_copy *run, void *user, mr_error *err)
{
    double seconds;
    rotation r = {run, user, n_copies};
    mr_status status = mr_context_time(&seconds, context, rotate, &r, sweep->repeats, err);
    *microseconds = 1e6 * seconds / n_copies;
    return status;
}

mr_status cli_sweep_add(cli_sweep *sweep, json_t *row, mr_error *err)
{
    return json_array_append_new(sweep->rows, row) == 0 ? MR_OK : mr_fail_memory(err);
}
