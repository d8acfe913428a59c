/* Which layers each pipeline stage gets. */
#pragma once

#include "program/program.h"

/* Sets starts[0 to pipeline_parallel_size], for the whole model's program. The layers are as the
 * options say, or else as makes each stage's weights the same share of its `memory`, which is NULL
 * for equal devices. The number of stages has passed mr_check_cut(). */
mr_status mr_divide_layers(int32_t *starts, const mr_program *whole,
                           const mr_engine_options *options, const size_t *memory, mr_error *err);
