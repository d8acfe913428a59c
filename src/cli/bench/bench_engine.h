/* The engine that `millrace bench` measures, and the requests that it sends. */
#pragma once

#include "cli/cli.h"

typedef struct cli_bench_engine {
    mr_model *model, *draft;
    mr_engine *engine;
    mr_engine_stats stats; /* as it started */
    uint64_t state_bytes;  /* a sequence's recurrent state, as it is held */
    bool has_experts;
    int32_t n_ids; /* for prompts: the vocabulary, or with --one-rank ids that the rank embeds */
} cli_bench_engine;

/* Turns the prefix cache off. Makes `largest` the default of --max-batch, and exits with a usage
 * error if a step cannot hold so many sequences. `option` is the one that gave the number. */
void cli_bench_settle_options(mr_engine_options *options, int32_t largest, const char *option);

bool cli_bench_speculates(const cli_source *source, const mr_engine_options *options);

/* Starts an engine without a prefix cache, and without a drafter, whose upkeep would slow even the
 * requests that draft nothing. `bench` starts as zeros; stop it even if this fails. */
mr_status cli_bench_start(cli_bench_engine *bench, cli_source source, mr_engine_options options,
                          mr_error *err);

/* Replaces the engine with one that has the drafter, and always takes all its drafts. */
mr_status cli_bench_restart_with_drafter(cli_bench_engine *bench, mr_engine_options options,
                                         mr_error *err);
void cli_bench_stop(cli_bench_engine *bench);

/* Refuses a batch of sequences of `length` tokens that the cache cannot hold. */
mr_status cli_bench_check_cache(const cli_bench_engine *bench, const char *option, int32_t batch,
                                int32_t length, mr_error *err);

/* The options for request `index` of a batch, with no limit on its tokens. */
mr_request_options cli_bench_request(const cli_bench_engine *bench, int32_t index, int32_t batch);

/* Prints the busiest expert's load over `tokens`, unless it is 0, and any kernel fallback. */
void cli_bench_print_notes(const cli_bench_engine *bench, double busiest, int32_t tokens);

void cli_random_tokens(int32_t *ids, size_t n_ids, int32_t vocabulary, uint64_t seed);
