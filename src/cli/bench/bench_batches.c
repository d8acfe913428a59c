/* millrace bench --batches, --prefills: several batch sizes and prompt lengths on one engine. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "cli/bench/batches_trial.h"
#include "cli/bench/bench_trial.h"
#include "cli/cli.h"
#include "cli/node.h"
#include "cli/values.h"

enum { MOST_SIZES = 32, LARGEST_BATCH = 1024, LONGEST = 1 << 30 };

/* A prompt's length is timed this often, or until it has taken so long. */
enum { PREFILL_TRIALS = 3, PREFILL_SECONDS = 1 };

/* Ascending, and each only once. */
typedef struct size_list {
    int32_t items[MOST_SIZES], count;
} size_list;

typedef struct benchmark {
    cli_source source;
    size_list batches, prefills;
    int32_t context, steps;
    bool json;
    mr_engine_options options;

    cli_bench_engine under_test;
    cli_batch_timing timings[MOST_SIZES];
    double prefill_seconds[MOST_SIZES];
    double ceiling;        /* measured read bandwidth, in bytes a second */
    double busiest;        /* the busiest expert's load over the mean, or 0 */
    int32_t routed_tokens; /* over which that was measured */
} benchmark;

/* ---- Measuring ------------------------------------------------------------------------------- */

static int32_t largest(const size_list *list)
{
    return list->count ? list->items[list->count - 1] : 0;
}

static mr_status check_sizes(const benchmark *bench, mr_error *err)
{
    const mr_engine_stats *stats = &bench->under_test.stats;
    const char *limit = stats->longest_sequence < stats->context ? "cache" : "context";
    if (largest(&bench->prefills) > stats->longest_sequence - 2)
        return mr_fail(
            err, MR_ERR_TOO_LONG,
            "--prefills %d and 2 of a reply are more than the %d tokens that the %s holds",
            largest(&bench->prefills), stats->longest_sequence, limit);
    if (!bench->batches.count) return MR_OK;
    if (bench->context > stats->longest_sequence - bench->steps)
        return mr_fail(
            err, MR_ERR_TOO_LONG,
            "--mean-context %d and --generate %d are more than the %d tokens that the %s holds",
            bench->context, bench->steps, stats->longest_sequence, limit);
    return cli_bench_check_cache(&bench->under_test, "--batches", largest(&bench->batches),
                                 bench->context + bench->steps, err);
}

/* The median of three trials, or the faster of two. */
static mr_status time_prefill(double *seconds, const benchmark *bench, int32_t length,
                              mr_error *err)
{
    cli_workload workload = {.prompt = length, .generate = 1, .batch = 1};
    double least = INFINITY, most = 0, sum = 0;
    int32_t n_trials = 0;
    while (n_trials < PREFILL_TRIALS && sum < PREFILL_SECONDS) {
        cli_timing timing;
        MR_TRY(cli_run_trial(&timing, &bench->under_test, &workload, ++n_trials, false, err));
        least = fmin(least, timing.prefill_seconds), most = fmax(most, timing.prefill_seconds);
        sum += timing.prefill_seconds;
    }
    *seconds = n_trials == PREFILL_TRIALS ? sum - least - most : least;
    return MR_OK;
}

static mr_status measure(benchmark *bench, mr_error *err)
{
    cli_bench_engine *under_test = &bench->under_test;
    MR_TRY(cli_bench_start(under_test, bench->source, bench->options, err));
    MR_TRY(check_sizes(bench, err));
    int32_t longest = MR_MAX(largest(&bench->prefills), bench->batches.count ? bench->context : 0);
    bench->routed_tokens = MR_MIN(longest, under_test->stats.prefill_chunk);

    for (int32_t i = 0; i < bench->batches.count; i++)
        bench->timings[i].batch = bench->batches.items[i];
    /* The batches go first, since their prefill is not timed and warms the engine up. */
    cli_timing unused;
    cli_workload warm_up = {.prompt = bench->routed_tokens, .generate = 1, .batch = 1};
    MR_TRY(bench->batches.count ? cli_time_batches(bench->timings, bench->batches.count, under_test,
                                                   bench->context, bench->steps, err)
                                : cli_run_trial(&unused, under_test, &warm_up, 0, false, err));
    for (int32_t i = 0; i < bench->prefills.count; i++)
        MR_TRY(time_prefill(&bench->prefill_seconds[i], bench, bench->prefills.items[i], err));
    MR_TRY(mr_engine_measure_bandwidth(&bench->ceiling, under_test->engine, err));
    return mr_engine_measure_routing(&bench->busiest, under_test->engine, bench->routed_tokens,
                                     err);
}

/* ---- Reporting ------------------------------------------------------------------------------- */

static uint64_t step_bytes(const benchmark *bench, const cli_batch_timing *timing)
{
    return mr_engine_step_bytes(bench->under_test.engine, timing->batch, timing->mean_context);
}

static double ceiling_share(const benchmark *bench, const cli_batch_timing *timing)
{
    return (double)step_bytes(bench, timing) / timing->step_seconds / bench->ceiling;
}

static mr_status print_json(const benchmark *bench, mr_error *err)
{
    json_t *decode = json_array(), *prefill = json_array();
    int failed = 0;
    // clang-format off
    for (const cli_batch_timing *t = bench->timings; t < bench->timings + bench->batches.count; t++)
        failed |= json_array_append_new(decode, json_pack(
            "{s:i, s:f, s:f, s:i, s:i, s:i, s:I, s:f}", "batch", t->batch,
            "decode_tok_s", t->batch / t->step_seconds, "ms_per_step", 1e3 * t->step_seconds,
            "timed_steps", bench->steps, "mean_context", t->mean_context,
            "distinct_tokens", t->distinct_tokens, "bytes_per_step", (json_int_t)step_bytes(bench, t),
            "ceiling_share", ceiling_share(bench, t)));
    for (int32_t i = 0; i < bench->prefills.count; i++)
        failed |= json_array_append_new(prefill, json_pack(
            "{s:i, s:f, s:f}", "prompt", bench->prefills.items[i],
            "prefill_tok_s", bench->prefills.items[i] / bench->prefill_seconds[i],
            "prefill_ms", 1e3 * bench->prefill_seconds[i]));
    const mr_engine_stats *stats = &bench->under_test.stats;
    json_t *report = json_pack(
        "{s:s, s:f, s:o, s:o, s:o*, s:s*}", "device", stats->device,
        "read_ceiling_gb_s", bench->ceiling / 1e9, "decode", decode, "prefill", prefill,
        "busiest_expert", bench->busiest > 0 ? json_real(bench->busiest) : NULL,
        "kernel_fallback", stats->kernel_fallback);
    // clang-format on
    if (!failed) return cli_print_json(report, err);
    json_decref(report);
    return mr_fail_memory(err);
}

static void print_text(const benchmark *bench)
{
    const mr_engine_stats *stats = &bench->under_test.stats;
    printf("%s: a ceiling of %.1f GB/s\n", stats->device, bench->ceiling / 1e9);
    for (const cli_batch_timing *t = bench->timings; t < bench->timings + bench->batches.count; t++)
        printf("batch   %7d %10.1f tok/s %10.3f ms a step   %.1f%% of the ceiling, at a context "
               "of %d\n",
               t->batch, t->batch / t->step_seconds, 1e3 * t->step_seconds,
               100 * ceiling_share(bench, t), t->mean_context);
    for (int32_t i = 0; i < bench->prefills.count; i++)
        printf("prefill %7d %10.1f tok/s %10.3f ms\n", bench->prefills.items[i],
               bench->prefills.items[i] / bench->prefill_seconds[i],
               1e3 * bench->prefill_seconds[i]);
    cli_bench_print_notes(&bench->under_test, bench->busiest, bench->routed_tokens);
}

/* ---- The command ----------------------------------------------------------------------------- */

static void insert_size(size_list *list, int32_t size)
{
    int32_t at = 0;
    while (at < list->count && list->items[at] < size) at++;
    if (at < list->count && list->items[at] == size) return;
    for (int32_t i = list->count++; i > at; i--) list->items[i] = list->items[i - 1];
    list->items[at] = size;
}

/* `text` is NULL if the option was not given. */
static size_list read_sizes(const char *option, const char *text, int32_t most)
{
    size_list list = {0};
    int32_t sizes[MOST_SIZES],
        count = text ? cli_read_numbers(sizes, MOST_SIZES, text, 1, most) : 0;
    if (text && !count)
        cli_usage_error("bench",
                        "%s takes up to %d whole numbers from 1 to %d, with commas between them, "
                        "not '%s'",
                        option, MOST_SIZES, most, text);
    for (int32_t i = 0; i < count; i++) insert_size(&list, sizes[i]);
    return list;
}

int cli_bench_batches(int argc, char **argv)
{
    benchmark bench = {.context = 1024, .steps = 32};
    const char *batches = NULL, *prefills = NULL;
    const cli_option options[] = {
        {"--batches", "N,N...", "batch sizes at which to time decoding", .text = &batches},
        {"--prefills", "N,N...", "lengths of prompt to time, each alone", .text = &prefills},
        {"--mean-context", "N", "the context to aim for in decoding; default 1024",
         .integer = &bench.context, .min = 1},
        {"--generate", "N", "decode steps to time at each size; default 32",
         .integer = &bench.steps, .min = 1, .max = 1 << 20},
        {"--random-weights", NULL, "fill the weights on the device; needs only the config",
         .flag = &bench.options.random_weights},
        {"--one-rank", NULL, "time one rank's share of the model, without the collectives",
         .flag = &bench.options.one_rank},
        {"--json", NULL, "print one JSON object", .flag = &bench.json},
        {0},
    };
    cli_parse(
        &(cli_syntax){"Measures several batch sizes and prompt lengths, by the caller's clock.",
                      {{"MODEL", .text = &bench.source.name}},
                      options,
                      .engine = &bench.options,
                      .model = &bench.source},
        argc, argv);
    if (!batches && !prefills) cli_usage_error(argv[0], "give --batches or --prefills");
    if (cli_bench_speculates(&bench.source, &bench.options))
        cli_usage_error(argv[0], "--batches and --prefills time plain decoding; leave them out to "
                                 "time a drafter");
    bench.batches = read_sizes("--batches", batches, LARGEST_BATCH);
    bench.prefills = read_sizes("--prefills", prefills, LONGEST);
    cli_bench_settle_options(&bench.options, MR_MAX(largest(&bench.batches), 1), "--batches");
    if (bench.options.node_rank) return cli_run_node(bench.source, bench.options, NULL);

    mr_error err;
    mr_status status = measure(&bench, &err);
    if (status == MR_OK && bench.json)
        status = print_json(&bench, &err);
    else if (status == MR_OK)
        print_text(&bench);
    cli_bench_stop(&bench.under_test);
    return cli_finish(status, &err);
}
