/* millrace bench --op: times one operator over a sweep of sizes. */
#include "cli/bench/sweep.h"

#include <stdio.h>

/* Several times the L2 cache of any GPU, and the last cache of most processors. */
enum { GPU_ROTATED_BYTES = 400000000, CPU_ROTATED_BYTES = 32000000, CPU_MOST_COPIES = 32 };

/* ---- Reporting ------------------------------------------------------------------------------- */

/* The row's keys if `heading`, and otherwise its values. */
static void print_line(json_t *row, bool heading)
{
    const char *key;
    json_t *value;
    json_object_foreach(row, key, value)
    {
        int width = MR_MAX((int)strlen(key), json_is_string(value) ? 10 : 8) + 2;
        if (heading || json_is_string(value))
            printf("%*s", width, heading ? key : json_string_value(value));
        else
            printf("%*.*f", width, json_is_real(value) ? 2 : 0, json_number_value(value));
    }
    putchar('\n');
}

static mr_status report(const cli_sweep *sweep, const char *name, bool json, mr_error *err)
{
    const char *device = mr_context_device(sweep->context);
    if (json)
        return cli_print_json(json_pack("{s:s, s:s, s:I, s:O}", "op", name, "device", device,
                                        "rotated_bytes", (json_int_t)sweep->rotated_bytes, "rows",
                                        sweep->rows),
                              err);
    printf("%s on %s: median of %d, over up to %zu MB of rotating data\n", name, device,
           sweep->repeats, sweep->rotated_bytes / 1000000);
    print_line(json_array_get(sweep->rows, 0), true);
    for (size_t i = 0; i < json_array_size(sweep->rows); i++)
        print_line(json_array_get(sweep->rows, i), false);
    return MR_OK;
}

/* ---- The command ----------------------------------------------------------------------------- */

static const struct {
    const char *name;
    mr_status (*run)(cli_sweep *sweep, mr_error *err);
    int32_t fewest_tokens;
    int32_t most_on_cpu; /* by default */
} sweeps[] = {
    {"attention", cli_sweep_attention, 128, INT32_MAX},
    {"linear", cli_sweep_linear, 1, 64},
    {"fusion", cli_sweep_fusion, 1, INT32_MAX},
};

static mr_status start(cli_sweep *sweep, const mr_engine_options *given, int op, mr_error *err)
{
    sweep->options = (mr_context_options){.size = sizeof sweep->options,
                                          .device = given->device,
                                          .cache_dir = given->cache_dir,
                                          .threads = given->threads,
                                          .cuda_arch = given->cuda_arch,
                                          .tuning = given->tuning};
    MR_TRY(mr_context_create(&sweep->context, &sweep->options, err));
    bool gpu = mr_context_is_gpu(sweep->context);
    sweep->rotated_bytes = gpu ? GPU_ROTATED_BYTES : CPU_ROTATED_BYTES;
    sweep->most_copies = gpu ? CLI_MOST_COPIES : CPU_MOST_COPIES;
    if (!sweep->repeats) sweep->repeats = gpu ? 5 : 1;
    if (!sweep->max_tokens) sweep->max_tokens = gpu ? INT32_MAX : sweeps[op].most_on_cpu;
    sweep->rows = json_array();
    return sweep->rows ? MR_OK : mr_fail_memory(err);
}

int cli_bench_op(int argc, char **argv)
{
    cli_sweep sweep = {0};
    mr_engine_options shared = {0};
    int op = 0;
    bool json = false;
    const cli_option options[] = {
        {"--op", "attention|linear|fusion", "what to measure", .choice = &op},
        {"--max-tokens", "N",
         "leave out the cases with more tokens; default for linear on a CPU: 64",
         .integer = &sweep.max_tokens, .min = 1},
        {"--repeats", "N", "report the median of so many; default 5 (CPU: 1)",
         .integer = &sweep.repeats, .min = 1, .max = 100},
        {"--json", NULL, "print one JSON object", .flag = &json},
        {0},
    };
    cli_parse(
        &(cli_syntax){"Times an operator on random data, in microseconds.\n"
                      "  attention  decode with 16 query and 8 KV heads of 256, in every form\n"
                      "  linear     GEMMs of common shapes, in each weight format\n"
                      "  fusion     a norm or gate and a quantiser, apart and fused",
                      .options = options, .engine = &shared, .device_only = true},
        argc, argv);
    if (sweep.max_tokens && sweep.max_tokens < sweeps[op].fewest_tokens)
        cli_usage_error(argv[0], "--op %s starts at %d tokens, so --max-tokens %d leaves nothing",
                        sweeps[op].name, sweeps[op].fewest_tokens, sweep.max_tokens);
    if (shared.attention != MR_ATTENTION_AUTO)
        cli_usage_error(argv[0], "--attention does not go with --op, which tries every form");

    mr_error err;
    mr_status status = start(&sweep, &shared, op, &err);
    if (status == MR_OK) status = sweeps[op].run(&sweep, &err);
    if (status == MR_OK) status = report(&sweep, sweeps[op].name, json, &err);
    json_decref(sweep.rows);
    mr_context_free(sweep.context);
    return cli_finish(status, &err);
}
