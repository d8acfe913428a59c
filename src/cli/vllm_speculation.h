/* vLLM's --speculative-config, and the --spec-* options that each give one of its keys. */
#pragma once

#include "cli/cli.h"

typedef struct cli_vllm_speculation {
    json_t *config;             /* --speculative-config */
    const char *method, *model; /* --spec-method and --spec-model; or NULL */
    char *draft;                /* the model's name with its revision */
} cli_vllm_speculation;

/* Empty destinations for those options. They live until the program exits, as argv does. */
cli_vllm_speculation *cli_vllm_speculation_start(void);

/* Sets what --speculate, --draft and --draft-tokens would. Notes on standard error each key that
 * has no effect, and exits with a usage error for one that is refused or contradicted. */
void cli_vllm_speculation_apply(cli_vllm_speculation *given, mr_engine_options *engine,
                                cli_source *model, const char *command);
