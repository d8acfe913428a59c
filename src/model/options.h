/* An engine's options, which also say how a model or the machine is to be described. */
#pragma once

#include "millrace.h"

/* As mr_read_options(), and refuses a value that is out of range for every model. */
mr_status mr_read_engine_options(mr_engine_options *options, const mr_engine_options *given,
                                 mr_error *err);

/* After that, the parallel sizes and n_nodes are at least 1. */
static inline int32_t mr_count_ranks(const mr_engine_options *options)
{
    return options->tensor_parallel_size * options->pipeline_parallel_size;
}
