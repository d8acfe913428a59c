/* From an engine's options to a program on a device: what one process and several ranks share. */
#pragma once

#include "executor/executor.h"

/* For the whole model, or with `one_rank` for that rank's share. */
mr_program_options mr_program_options_from(const mr_engine_options *options, bool for_gpu,
                                           bool has_fp8);

/* Whether an engine should start without the checkpoint's MTP head, if it cannot with it. */
bool mr_head_is_optional(const mr_model *model, const mr_engine_options *options);

/* The memory cap in bytes of one of `n_sharing` ranks on a device: the lower of `memory` and its
 * part of `memory_share`, or 0 if neither is set. */
size_t mr_memory_cap(const mr_device *device, const mr_engine_options *options, int32_t n_sharing);

mr_loaded_sizes mr_loaded_sizes_of(const mr_runner *runner, const mr_program *program, bool on_gpu);
