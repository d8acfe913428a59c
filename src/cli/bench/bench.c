/* millrace bench: a model's prefill and decode speed, compared with the memory bandwidth. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "cli/bench/bench_trial.h"
#include "cli/cli.h"
#include "cli/node.h"

enum { MOST_REPEATS = 100, WARM_UP_STEPS = 8, RANDOM_DRAFTS = 4 };

typedef struct benchmark {
    cli_source source;
    cli_workload workload;
    int32_t repeats;
    bool json, profile;
    mr_engine_options options;

    cli_bench_engine under_test;
    cli_timing timing;     /* the medians */
    uint64_t step_bytes;   /* of a plain step */
    double ceiling;        /* measured read bandwidth, in bytes a second */
    double verify_seconds; /* seconds of a step that verifies drafts, or 0 */
    int32_t n_drafts;      /* in that step */
    double busiest;        /* the busiest expert's load over the mean, or 0 */
    json_t *decode_profile, *prefill_profile;
} benchmark;

/* ---- Measuring ------------------------------------------------------------------------------- */

static mr_status start_engine(benchmark *bench, mr_error *err)
{
    const cli_workload *workload = &bench->workload;
    const mr_engine_stats *stats = &bench->under_test.stats;
    MR_TRY(cli_bench_start(&bench->under_test, bench->source, bench->options, err));
    if (workload->prompt > stats->longest_sequence - workload->generate)
        return mr_fail(
            err, MR_ERR_TOO_LONG,
            "--prompt %d and --generate %d are more than the %d tokens that the %s holds",
            workload->prompt, workload->generate, stats->longest_sequence,
            stats->longest_sequence < stats->context ? "cache" : "context");
    return cli_bench_check_cache(&bench->under_test, "--batch", workload->batch,
                                 workload->prompt + workload->generate, err);
}

static int by_value(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static int by_prefill(const void *a, const void *b)
{
    return by_value(&((const cli_timing *)a)->prefill_seconds,
                    &((const cli_timing *)b)->prefill_seconds);
}

static int by_step(const void *a, const void *b)
{
    return by_value(&((const cli_timing *)a)->step_seconds, &((const cli_timing *)b)->step_seconds);
}

static mr_status time_trials(benchmark *bench, mr_error *err)
{
    cli_timing timings[MOST_REPEATS];
    cli_workload warm_up = bench->workload;
    warm_up.generate = MR_MIN(warm_up.generate, WARM_UP_STEPS);
    MR_TRY(cli_run_trial(&timings[0], &bench->under_test, &warm_up, 0, false, err));
    for (int32_t i = 0; i < bench->repeats; i++)
        MR_TRY(cli_run_trial(&timings[i], &bench->under_test, &bench->workload, i + 1,
                             bench->profile && i + 1 == bench->repeats, err));

    qsort(timings, bench->repeats, sizeof *timings, by_step);
    bench->timing = timings[bench->repeats / 2];
    qsort(timings, bench->repeats, sizeof *timings, by_prefill);
    bench->timing.prefill_seconds = timings[bench->repeats / 2].prefill_seconds;
    return MR_OK;
}

static mr_status time_speculative_trials(benchmark *bench, mr_error *err)
{
    /* Lookups find nothing in random text, so random tokens stand in for their drafts. */
    mr_engine_options options = bench->options;
    bool random_drafts = options.speculate == MR_SPECULATE_NGRAM;
    if (random_drafts && !options.draft_tokens) options.draft_tokens = RANDOM_DRAFTS;
    MR_TRY(cli_bench_restart_with_drafter(&bench->under_test, options, err));
    cli_print_drafter(&bench->under_test.stats, &(mr_engine_options){.fixed_drafts = true});
    if (!bench->under_test.stats.drafter) return MR_OK;
    bench->n_drafts = (int32_t)bench->under_test.stats.draft_tokens;

    double seconds[1 + MOST_REPEATS]; /* the first is a warm-up */
    for (int32_t i = 0; i <= bench->repeats; i++)
        MR_TRY(cli_run_speculative_trial(&seconds[i], &bench->under_test, &bench->workload,
                                         random_drafts, i, err));
    qsort(seconds + 1, bench->repeats, sizeof *seconds, by_value);
    bench->verify_seconds = seconds[1 + bench->repeats / 2];
    return MR_OK;
}

static mr_status profile_step(json_t **out, benchmark *bench, int32_t batch, int32_t tokens,
                              int32_t context, mr_error *err)
{
    char *text;
    MR_TRY(mr_engine_profile(&text, bench->under_test.engine, batch, tokens, context, err));
    return cli_take_json(out, text, err);
}

static int32_t profiled_chunk(const benchmark *bench)
{
    return MR_MIN(bench->workload.prompt, bench->under_test.stats.prefill_chunk);
}

static mr_status measure_plain(benchmark *bench, mr_error *err)
{
    MR_TRY(start_engine(bench, err));
    MR_TRY(time_trials(bench, err));
    bench->step_bytes = mr_engine_step_bytes(bench->under_test.engine, bench->workload.batch,
                                             bench->timing.mean_context);
    MR_TRY(mr_engine_measure_bandwidth(&bench->ceiling, bench->under_test.engine, err));
    MR_TRY(mr_engine_measure_routing(&bench->busiest, bench->under_test.engine,
                                     profiled_chunk(bench), err));
    if (!bench->profile) return MR_OK;
    MR_TRY(profile_step(&bench->decode_profile, bench, bench->workload.batch, 1,
                        bench->timing.mean_context, err));
    return profile_step(&bench->prefill_profile, bench, 1, profiled_chunk(bench),
                        bench->workload.prompt, err);
}

static mr_status measure(benchmark *bench, mr_error *err)
{
    MR_TRY(measure_plain(bench, err));
    if (!cli_bench_speculates(&bench->source, &bench->options)) return MR_OK;
    if (bench->workload.batch == 1) return time_speculative_trials(bench, err);
    fputs("note: a drafter is timed only at --batch 1\n", stderr);
    return MR_OK;
}

/* ---- Reporting ------------------------------------------------------------------------------- */

static double field(const json_t *row, const char *key)
{
    return json_number_value(json_object_get(row, key));
}

static void print_profile(const json_t *rows)
{
    double total = 0;
    for (size_t i = 0; i < json_array_size(rows); i++)
        total += field(json_array_get(rows, i), "seconds");
    printf("  %-14s %6s %10s %10s %7s %9s\n", "operator", "count", "us each", "ms in all", "share",
           "GB/s");
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
        double count = field(row, "count"), seconds = field(row, "seconds");
        printf("  %-14s %6.0f %10.2f %10.3f %6.1f%% %9.1f\n",
               json_string_value(json_object_get(row, "operator")), count, 1e6 * seconds / count,
               1e3 * seconds, 100 * seconds / total, field(row, "bytes") / seconds / 1e9);
    }
    printf("  %-14s %28.3f\n", "all", 1e3 * total);
}

static mr_status report(const benchmark *bench, mr_error *err)
{
    const cli_workload *workload = &bench->workload;
    const cli_timing *timing = &bench->timing;
    double prefill_rate = (double)workload->batch * workload->prompt / timing->prefill_seconds;
    double decode_rate = workload->batch / timing->step_seconds;
    double read_rate = (double)bench->step_bytes / timing->step_seconds;
    if (bench->json) {
        json_t *profile = bench->profile ? json_pack("{s:O, s:O}", "decode", bench->decode_profile,
                                                     "prefill", bench->prefill_profile)
                                         : NULL;
        // clang-format off
        return cli_print_json(json_pack(
            "{s:s, s:i, s:i, s:i, s:f, s:f, s:f, s:f, s:i, s:i, s:I, s:f, s:f, s:o*, s:o*, s:o*, s:s*, s:o*}",
            "device", bench->under_test.stats.device,
            "prompt", workload->prompt, "generate", workload->generate, "batch", workload->batch,
            "prefill_tok_s", prefill_rate, "prefill_ms", 1e3 * timing->prefill_seconds,
            "decode_tok_s", decode_rate, "ms_per_step", 1e3 * timing->step_seconds,
            "timed_steps", timing->steps, "mean_context", timing->mean_context,
            "bytes_per_step", (json_int_t)bench->step_bytes, "read_ceiling_gb_s", bench->ceiling / 1e9,
            "ceiling_share", read_rate / bench->ceiling,
            "speculative_step_ms", bench->verify_seconds > 0 ? json_real(1e3 * bench->verify_seconds) : NULL,
            "draft_tokens", bench->n_drafts ? json_integer(bench->n_drafts) : NULL,
            "busiest_expert", bench->busiest > 0 ? json_real(bench->busiest) : NULL,
            "kernel_fallback", bench->under_test.stats.kernel_fallback,
            "profile", profile), err);
        // clang-format on
    }

    printf("%s: batch %d, prompt %d, %d decode steps; median of %d\n",
           bench->under_test.stats.device, workload->batch, workload->prompt, timing->steps,
           bench->repeats);
    printf("prefill %10.1f tok/s %10.3f ms\n", prefill_rate, 1e3 * timing->prefill_seconds);
    printf("decode  %10.1f tok/s %10.3f ms a step   %.1f GB/s, %.1f%% of the ceiling of %.1f\n",
           decode_rate, 1e3 * timing->step_seconds, read_rate / 1e9,
           100 * read_rate / bench->ceiling, bench->ceiling / 1e9);
    if (bench->verify_seconds > 0)
        printf("%d drafts %26.3f ms a step   %.2f times a plain step\n", bench->n_drafts,
               1e3 * bench->verify_seconds, bench->verify_seconds / timing->step_seconds);
    cli_bench_print_notes(&bench->under_test, bench->busiest, profiled_chunk(bench));
    if (!bench->profile) return MR_OK;
    printf("\nA decode step at a context of %d:\n", timing->mean_context);
    print_profile(bench->decode_profile);
    printf("\nA prefill step of %d tokens:\n", profiled_chunk(bench));
    print_profile(bench->prefill_profile);
    return MR_OK;
}

/* ---- The command ----------------------------------------------------------------------------- */

static bool has_option(int argc, char **argv, const char *name)
{
    size_t length = strlen(name);
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (strcspn(argv[i], "=") == length && strncmp(argv[i], name, length) == 0) return true;
    return false;
}

int cli_bench(int argc, char **argv)
{
    if (has_option(argc, argv, "--op")) return cli_bench_op(argc, argv);
    if (has_option(argc, argv, "--batches") || has_option(argc, argv, "--prefills"))
        return cli_bench_batches(argc, argv);
    benchmark bench = {.workload = {.prompt = 512, .generate = 128, .batch = 1}, .repeats = 3};
    cli_workload *workload = &bench.workload;
    const cli_option options[] = {
        {"--prompt", "N", "random tokens in each prompt; default 512", .integer = &workload->prompt,
         .min = 1},
        {"--generate", "N", "decode steps to time; default 128", .integer = &workload->generate,
         .min = 1},
        {"--batch", "N", "sequences; default 1", .integer = &workload->batch, .min = 1,
         .max = 1024},
        {"--repeats", "N", "report the median of so many; default 3", .integer = &bench.repeats,
         .min = 1, .max = MOST_REPEATS},
        {"--random-weights", NULL, "fill the weights on the device; needs only the config",
         .flag = &bench.options.random_weights},
        {"--one-rank", NULL, "time one rank's share of the model, without the collectives",
         .flag = &bench.options.one_rank},
        {"--profile", NULL, "time each operator, and mark the decode steps for a profiler",
         .flag = &bench.profile},
        {"--json", NULL, "print one JSON object", .flag = &bench.json},
        {0},
    };
    cli_parse(
        &(cli_syntax){"Measures prefill and decode by the caller's clock.\n"
                      "For several sizes in one run, see 'millrace bench --batches 1 --help'.\n"
                      "For one operator instead, see 'millrace bench --op attention --help'.",
                      {{"MODEL", .text = &bench.source.name}},
                      options,
                      .engine = &bench.options,
                      .model = &bench.source},
        argc, argv);
    cli_bench_settle_options(&bench.options, workload->batch, "--batch");
    if (bench.options.n_nodes > 1 && cli_bench_speculates(&bench.source, &bench.options))
        cli_usage_error(argv[0],
                        "a drafter is timed on a second engine, which --nnodes cannot start");
    if (bench.options.node_rank) return cli_run_node(bench.source, bench.options, NULL);

    mr_error err;
    mr_status status = measure(&bench, &err);
    if (status == MR_OK) status = report(&bench, &err);
    json_decref(bench.decode_profile);
    json_decref(bench.prefill_profile);
    cli_bench_stop(&bench.under_test);
    return cli_finish(status, &err);
}
