/* millrace bench: a model's prefill and decode speed, compared with the memory bandwidth. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "cli/bench/bench_trial.h"
#include "cli/cli.h"

enum { MOST_REPEATS = 100, WARM_UP_STEPS = 8 };

typedef struct benchmark {
    const char *model_name;
    cli_workload workload;
    int32_t repeats;
    bool json, profile;
    mr_engine_options options;

    mr_model *model;
    mr_engine *engine;
    mr_engine_stats stats;
    cli_timing timing;     /* the medians */
    double ceiling;        /* measured read bandwidth, in bytes a second */
    double verify_seconds; /* seconds of a step that verifies drafts, or 0 */
    double busiest;        /* the busiest expert's load over the mean, or 0 */
    json_t *decode_profile, *prefill_profile;
} benchmark;

/* ---- Measuring ------------------------------------------------------------------------------- */

static mr_status start_engine(benchmark *bench, mr_error *err)
{
    const cli_workload *workload = &bench->workload;
    cli_source source = {bench->model_name, .without_weights = bench->options.random_weights};
    MR_TRY(cli_open_model(&bench->model, source, err));
    bench->options.no_prefix_cache = true;
    MR_TRY(mr_engine_create(&bench->engine, bench->model, &bench->options, err));
    bench->stats.size = sizeof bench->stats;
    MR_TRY(mr_engine_read_stats(&bench->stats, bench->engine, err));
    if (workload->prompt > bench->stats.longest_sequence - workload->generate)
        return mr_fail(
            err, MR_ERR_TOO_LONG,
            "--prompt %d and --generate %d are more than the %d tokens that the %s holds",
            workload->prompt, workload->generate, bench->stats.longest_sequence,
            bench->stats.longest_sequence < bench->stats.context ? "cache" : "context");
    int32_t length = workload->prompt + workload->generate;
    /* Up to a batch of one the weights are the same; beyond it, more experts are read. */
    uint64_t weights = mr_engine_step_bytes(bench->engine, 0, 0);
    uint64_t needed = workload->batch * (mr_engine_step_bytes(bench->engine, 1, length) - weights);
    if (needed > bench->stats.cache_bytes)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "--batch %d needs %.1f MB of cache, and there are %.1f; use fewer sequences "
                       "or tokens, or raise --memory",
                       workload->batch, needed / 1e6, bench->stats.cache_bytes / 1e6);
    return MR_OK;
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
    MR_TRY(cli_run_trial(&timings[0], bench->engine, &warm_up, 0, false, err));
    for (int32_t i = 0; i < bench->repeats; i++)
        MR_TRY(cli_run_trial(&timings[i], bench->engine, &bench->workload, i + 1,
                             bench->profile && i + 1 == bench->repeats, err));

    qsort(timings, bench->repeats, sizeof *timings, by_step);
    bench->timing = timings[bench->repeats / 2];
    qsort(timings, bench->repeats, sizeof *timings, by_prefill);
    bench->timing.prefill_seconds = timings[bench->repeats / 2].prefill_seconds;
    return MR_OK;
}

static mr_status time_speculative_trials(benchmark *bench, mr_error *err)
{
    double seconds[1 + MOST_REPEATS]; /* the first is a warm-up */
    for (int32_t i = 0; i <= bench->repeats; i++)
        MR_TRY(cli_run_speculative_trial(&seconds[i], bench->engine, &bench->workload, i, err));
    qsort(seconds + 1, bench->repeats, sizeof *seconds, by_value);
    bench->verify_seconds = seconds[1 + bench->repeats / 2];
    return MR_OK;
}

static mr_status profile_step(json_t **out, benchmark *bench, int32_t batch, int32_t tokens,
                              int32_t context, mr_error *err)
{
    char *text;
    MR_TRY(mr_engine_profile(&text, bench->engine, batch, tokens, context, err));
    return cli_take_json(out, text, err);
}

static int32_t profiled_chunk(const benchmark *bench)
{
    return MR_MIN(bench->workload.prompt, bench->stats.prefill_chunk);
}

static mr_status measure(benchmark *bench, mr_error *err)
{
    MR_TRY(start_engine(bench, err));
    MR_TRY(time_trials(bench, err));
    if (bench->options.speculate != MR_SPECULATE_OFF && bench->workload.batch == 1)
        MR_TRY(time_speculative_trials(bench, err));
    MR_TRY(mr_engine_measure_bandwidth(&bench->ceiling, bench->engine, err));
    MR_TRY(mr_engine_measure_routing(&bench->busiest, bench->engine, profiled_chunk(bench), err));
    if (!bench->profile) return MR_OK;
    MR_TRY(profile_step(&bench->decode_profile, bench, bench->workload.batch, 1,
                        bench->timing.mean_context, err));
    return profile_step(&bench->prefill_profile, bench, 1, profiled_chunk(bench),
                        bench->workload.prompt, err);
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
    uint64_t step_bytes =
        mr_engine_step_bytes(bench->engine, workload->batch, timing->mean_context);
    double prefill_rate = (double)workload->batch * workload->prompt / timing->prefill_seconds;
    double decode_rate = workload->batch / timing->step_seconds;
    double read_rate = (double)step_bytes / timing->step_seconds;
    if (bench->json) {
        json_t *profile = bench->profile ? json_pack("{s:O, s:O}", "decode", bench->decode_profile,
                                                     "prefill", bench->prefill_profile)
                                         : NULL;
        // clang-format off
        return cli_print_json(json_pack(
            "{s:s, s:i, s:i, s:i, s:f, s:f, s:f, s:f, s:i, s:i, s:I, s:f, s:f, s:o*, s:o*, s:s*, s:o*}",
            "device", bench->stats.device,
            "prompt", workload->prompt, "generate", workload->generate, "batch", workload->batch,
            "prefill_tok_s", prefill_rate, "prefill_ms", 1e3 * timing->prefill_seconds,
            "decode_tok_s", decode_rate, "ms_per_step", 1e3 * timing->step_seconds,
            "timed_steps", timing->steps, "mean_context", timing->mean_context,
            "bytes_per_step", (json_int_t)step_bytes, "read_ceiling_gb_s", bench->ceiling / 1e9,
            "ceiling_share", read_rate / bench->ceiling,
            "speculative_step_ms", bench->verify_seconds > 0 ? json_real(1e3 * bench->verify_seconds) : NULL,
            "busiest_expert", bench->busiest > 0 ? json_real(bench->busiest) : NULL,
            "kernel_fallback", bench->stats.kernel_fallback, "profile", profile), err);
        // clang-format on
    }

    printf("%s: batch %d, prompt %d, %d decode steps; median of %d\n", bench->stats.device,
           workload->batch, workload->prompt, timing->steps, bench->repeats);
    printf("prefill %10.1f tok/s %10.3f ms\n", prefill_rate, 1e3 * timing->prefill_seconds);
    printf("decode  %10.1f tok/s %10.3f ms a step   %.1f GB/s, %.1f%% of the ceiling of %.1f\n",
           decode_rate, 1e3 * timing->step_seconds, read_rate / 1e9,
           100 * read_rate / bench->ceiling, bench->ceiling / 1e9);
    if (bench->verify_seconds > 0)
        printf("%d drafts %26.3f ms a step   %.2f times a plain step\n", CLI_TIMED_DRAFTS,
               1e3 * bench->verify_seconds, bench->verify_seconds / timing->step_seconds);
    if (bench->busiest > 0)
        printf("routing    the busiest expert has %.2f times the mean load, over %d tokens\n",
               bench->busiest, profiled_chunk(bench));
    if (bench->stats.kernel_fallback)
        printf("A slower kernel stood in, because %s\n", bench->stats.kernel_fallback);
    if (!bench->profile) return MR_OK;
    printf("\nA decode step at a context of %d:\n", timing->mean_context);
    print_profile(bench->decode_profile);
    printf("\nA prefill step of %d tokens:\n", profiled_chunk(bench));
    print_profile(bench->prefill_profile);
    return MR_OK;
}

/* ---- The command ----------------------------------------------------------------------------- */

static bool names_operator(int argc, char **argv)
{
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (strcmp(argv[i], "--op") == 0 || strncmp(argv[i], "--op=", strlen("--op=")) == 0)
            return true;
    return false;
}

int cli_bench(int argc, char **argv)
{
    if (names_operator(argc, argv)) return cli_bench_op(argc, argv);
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
        {"--profile", NULL, "time each operator, and mark the decode steps for a profiler",
         .flag = &bench.profile},
        {"--json", NULL, "print one JSON object", .flag = &bench.json},
        {0},
    };
    cli_parse(&(cli_syntax){"Measures prefill and decode by the caller's clock.\n"
                            "For one operator instead, see 'millrace bench --op attention --help'.",
                            {{"MODEL", .text = &bench.model_name}},
                            options,
                            .engine = &bench.options},
              argc, argv);
    if (!bench.options.max_batch) bench.options.max_batch = workload->batch;
    if (workload->batch > bench.options.max_batch)
        cli_usage_error(argv[0], "--batch is more than --max-batch");
    if (bench.options.prefill_chunk && workload->batch > bench.options.prefill_chunk)
        cli_usage_error(argv[0], "--batch is more than the --prefill-chunk that a step can hold");

    mr_error err;
    mr_status status = measure(&bench, &err);
    if (status == MR_OK) status = report(&bench, &err);
    json_decref(bench.decode_profile);
    json_decref(bench.prefill_profile);
    mr_engine_free(bench.engine);
    mr_model_free(bench.model);
    return cli_finish(status, &err);
}
