/* millrace tune: fills the kernel and tuning caches, so that later starts are quick. */
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/threads.h"
#include "cli/cli.h"
#include "cli/node.h"

static mr_status report(const mr_engine_stats *stats, const mr_engine_options *options,
                        double seconds, mr_error *err)
{
    json_t *system;
    MR_TRY(cli_describe_system(&system, options, err));
    const char *device = options->device && strcmp(options->device, "auto") != 0
                             ? options->device
                             : json_string_value(json_object_get(system, "default_device"));
    const char *folder =
        json_string_value(json_object_get(json_object_get(system, "cuda"), "cache_dir"));
    if (strcmp(device, "cpu") == 0)
        printf("%s runs the model, and has nothing to compile or tune.\n", stats->device);
    else
        printf("Tuned for %s, up to a batch of %d, in %.1f s.\n", stats->device, stats->max_batch,
               seconds);
    if (folder) printf("Kernels and tuning for GPUs are cached in %s\n", folder);
    json_decref(system);
    return MR_OK;
}

int cli_tune(int argc, char **argv)
{
    cli_source source = {0};
    mr_engine_options options = {
        .tuning = MR_TUNING_FULL, .speculate = MR_SPECULATE_AUTO, .preallocate = true};
    const cli_option own[] = {
        {"--random-weights", NULL, "fill the weights on the device; needs only the config",
         .flag = &options.random_weights},
        {0},
    };
    const cli_syntax syntax = {
        .summary =
            "Compiles a model's kernels and times their candidates, however long that takes.\n"
            "Give the options that the model will be run with, such as --max-batch.",
        .operands = {{"MODEL", .text = &source.name}},
        .options = own,
        .engine = &options,
        .model = &source,
    };
    cli_parse(&syntax, argc, argv);
    if (options.tuning != MR_TUNING_FULL)
        cli_usage_error(argv[0], "--tuning is for the other commands: this one always tunes");
    if (options.node_rank) return cli_run_node(source, options, NULL);

    mr_error err;
    mr_model *model;
    mr_engine *engine = NULL;
    mr_engine_stats stats;
    source.without_weights = options.random_weights;
    mr_status status = cli_open_with_draft(&model, &options, source, &err);
    double start = mr_now();
    if (status == MR_OK) status = cli_start_engine(&engine, &stats, model, &options, &err);
    if (status == MR_OK) status = report(&stats, &options, mr_now() - start, &err);
    mr_engine_free(engine);
    mr_model_free(options.draft);
    mr_model_free(model);
    return cli_finish(status, &err);
}
