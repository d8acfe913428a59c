/* A machine other than the first, which only runs ranks. */
#pragma once

#include "cli/vllm.h"

/* The whole of a command whose --node-rank is above 0, in place of its own work. `options` must be
 * those that it would give its engine on machine 0. `vllm` may be NULL. Returns the exit status. */
int cli_run_node(cli_source source, mr_engine_options options, const cli_vllm *vllm);
