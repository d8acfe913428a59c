#include "cli/node.h"

#include <stdio.h>

int cli_run_node(cli_source source, mr_engine_options options, const cli_vllm *vllm)
{
    mr_error err;
    mr_model *model;
    source.without_weights = options.random_weights;
    mr_status status = cli_open_with_draft(&model, &options, source, &err);
    if (status == MR_OK && vllm) status = cli_vllm_quantize(&options, vllm, model, &err);
    if (status == MR_OK) {
        fprintf(
            stderr,
            "Machine %d waits for machine 0 at %s, port %d, and runs ranks until that one stops.\n",
            options.node_rank, options.master_addr, options.master_port);
        status = mr_node_run(model, &options, &err);
    }
    mr_model_free(options.draft);
    mr_model_free(model);
    return cli_finish(status, &err);
}
