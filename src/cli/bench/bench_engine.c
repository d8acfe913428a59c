#include "cli/bench/bench_engine.h"

#include <stdio.h>

#include "base/error.h"
#include "base/numbers.h"
#include "cli/cli.h"

void cli_bench_settle_options(mr_engine_options *options, int32_t largest, const char *option)
{
    options->no_prefix_cache = true;
    if (!options->max_batch) options->max_batch = largest;
    if (largest > options->max_batch)
        cli_usage_error("bench", "%s is more than --max-batch", option);
    if (options->prefill_chunk && largest > options->prefill_chunk)
        cli_usage_error("bench", "%s is more than the --prefill-chunk that a step can hold",
                        option);
}

bool cli_bench_speculates(const cli_source *source, const mr_engine_options *options)
{
    return source->draft || options->speculate != MR_SPECULATE_OFF;
}

static mr_status start_engine(cli_bench_engine *bench, mr_engine_options options, mr_error *err)
{
    MR_TRY(cli_create_engine(&bench->engine, bench->model, &options, err));
    bench->stats.size = sizeof bench->stats;
    return mr_engine_read_stats(&bench->stats, bench->engine, err);
}

mr_status cli_bench_start(cli_bench_engine *bench, cli_source source, mr_engine_options options,
                          mr_error *err)
{
    source.without_weights = options.random_weights;
    MR_TRY(cli_open_with_draft(&bench->model, &options, source, err));
    bench->draft = options.draft;
    options.draft = NULL, options.speculate = MR_SPECULATE_OFF;
    options.draft_tokens = 0, options.fixed_drafts = false;
    MR_TRY(start_engine(bench, options, err));
    bench->n_ids = bench->stats.vocabulary;
    if (options.one_rank) bench->n_ids /= MR_MAX(options.tensor_parallel_size, 1);
    json_t *facts;
    MR_TRY(cli_describe_config(&facts, bench->model, err));
    bench->state_bytes = json_integer_value(json_object_get(facts, "state_bytes"));
    bench->has_experts = json_integer_value(json_object_get(facts, "experts")) > 0;
    json_decref(facts);
    return MR_OK;
}

mr_status cli_bench_restart_with_drafter(cli_bench_engine *bench, mr_engine_options options,
                                         mr_error *err)
{
    mr_engine_free(bench->engine);
    bench->engine = NULL;
    options.draft = bench->draft;
    options.fixed_drafts = true;
    return start_engine(bench, options, err);
}

void cli_bench_stop(cli_bench_engine *bench)
{
    mr_engine_free(bench->engine);
    mr_model_free(bench->draft);
    mr_model_free(bench->model);
}

mr_status cli_bench_check_cache(const cli_bench_engine *bench, const char *option, int32_t batch,
                                int32_t length, mr_error *err)
{
    uint64_t kv_bytes =
        mr_engine_step_bytes(bench->engine, 1, length) - mr_engine_step_bytes(bench->engine, 1, 0);
    uint64_t needed = batch * (kv_bytes + bench->state_bytes);
    if (needed <= bench->stats.cache_bytes) return MR_OK;
    return mr_fail(err, MR_ERR_TOO_LONG,
                   "%s %d needs %.1f MB of cache, and there are %.1f; use fewer sequences or "
                   "tokens, or raise --memory",
                   option, batch, needed / 1e6, bench->stats.cache_bytes / 1e6);
}

/* With random weights the next greedy token depends mostly on the last one, so two sequences that
 * meet at a token stay together, and a batch soon reaches too few experts. So in a MoE model all
 * but the last sequence sample, each with its own seed. */
mr_request_options cli_bench_request(const cli_bench_engine *bench, int32_t index, int32_t batch)
{
    return (mr_request_options){
        .size = sizeof(mr_request_options),
        .temperature = bench->has_experts && index + 1 < batch ? 1.0f : 0.0f,
        .seed = index,
        .ignore_eos = true,
        .ids_only = true,
        .group = 1, /* one client, so that its prompts are not throttled */
    };
}

void cli_bench_print_notes(const cli_bench_engine *bench, double busiest, int32_t tokens)
{
    if (busiest > 0)
        printf("routing    the busiest expert has %.2f times the mean load, over %d tokens\n",
               busiest, tokens);
    if (bench->stats.kernel_fallback)
        printf("A slower kernel stood in, because %s\n", bench->stats.kernel_fallback);
}

void cli_random_tokens(int32_t *ids, size_t n_ids, int32_t vocabulary, uint64_t seed)
{
    for (size_t i = 0; i < n_ids; i++) ids[i] = (int32_t)(mr_mix(mr_mix(seed) + i) % vocabulary);
}
