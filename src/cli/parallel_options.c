#include "cli/parallel_options.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "cli/values.h"

#define SECRET "MILLRACE_CLUSTER_SECRET"

static const int32_t *read_stage_layers(const char *text, int32_t n_stages, const char *command)
{
    static int32_t layers[CLI_MAX_RANKS]; /* a program parses one command line */
    int32_t count = cli_read_numbers(layers, CLI_MAX_RANKS, text, 1, INT32_MAX);
    if (!count)
        cli_usage_error(command,
                        "--stage-layers takes a number of layers for each stage, such as 20,12, "
                        "not '%s'",
                        text);
    if (count != n_stages)
        cli_usage_error(command, "--stage-layers names %d %s, but --pipeline-parallel-size is %d",
                        count, count == 1 ? "stage" : "stages", n_stages);
    return layers;
}

void cli_parallel_apply(mr_engine_options *engine, const cli_parallel_values *given,
                        const char *command)
{
    if (given->stage_layers)
        engine->stage_layers = read_stage_layers(
            given->stage_layers, MR_MAX(engine->pipeline_parallel_size, 1), command);
    if (engine->device && strchr(engine->device, ',') && engine->tensor_parallel_size <= 1 &&
        engine->pipeline_parallel_size <= 1)
        cli_usage_error(command,
                        "--device %s names several cards; say how they share the model, with "
                        "--tensor-parallel-size or --pipeline-parallel-size",
                        engine->device);
    int32_t n_nodes = MR_MAX(engine->n_nodes, 1);
    if (engine->node_rank >= n_nodes)
        cli_usage_error(command, "--node-rank is %d, but must be below --nnodes, which is %d",
                        engine->node_rank, n_nodes);
    if (given->headless && !engine->node_rank)
        cli_usage_error(command,
                        "--headless needs a --node-rank above 0: machine 0 has the engine");
    /* The library's defaults, for messages to name. */
    if (!engine->master_addr) engine->master_addr = "127.0.0.1";
    if (!engine->master_port) engine->master_port = 29501;
    engine->rank_program = "/proc/self/exe";
}

void cli_parallel_read_secret(mr_engine_options *engine, const char *command)
{
    if (engine->n_nodes <= 1) return;
    engine->cluster_secret = getenv(SECRET);
    if (!engine->cluster_secret || !*engine->cluster_secret)
        cli_usage_error(command, "--nnodes needs the same secret in " SECRET " on every machine; "
                                 "`openssl rand -hex 16` makes one");
}
