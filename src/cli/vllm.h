/* The options of `vllm serve` that are not also ours. Each is obeyed, accepted because it cannot
 * change an answer, or refused with the reason. */
#pragma once

#include "cli/cli.h"

/* Those that can be obeyed only once the model is open. NULL is not given. */
typedef struct cli_vllm {
    const char *quantization, *load_format;
    const char *dtype; /* as mr_model_describe() names it */
} cli_vllm;

/* cli_parse() with vLLM's options too. `syntax` must have a `model` and an `engine`. */
void cli_vllm_parse(cli_vllm *out, cli_syntax syntax, int argc, char **argv);

/* Obeys --quantization: it must name the checkpoint's dialect, or one that we can quantise to. Also
 * checks that --load-format is the checkpoint's. */
mr_status cli_vllm_quantize(mr_engine_options *options, const cli_vllm *given, mr_model *model,
                            mr_error *err);

/* Says on standard error if the engine computes in another type than --dtype. */
mr_status cli_vllm_report_dtype(const cli_vllm *given, mr_model *model, mr_engine *engine,
                                mr_engine_options options, mr_error *err);
