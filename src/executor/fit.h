/* How much memory a model needs, and how many GPUs. */
#pragma once

#include "model/model.h"

/* What one sequence's KV cache holds once it is this long. */
uint64_t mr_sequence_cache_bytes(const mr_program *program, int32_t tokens);

/* A program's weights, and the cache and state of one such sequence. */
uint64_t mr_needed_bytes(const mr_program *program, bool on_gpu, int32_t tokens);

/* For a model that is short of `memory` on each of its `n_ranks` devices: adds to the message the
 * fewest that would hold it, if that is more. `options` are the whole model's. */
void mr_suggest_ranks(mr_error *err, const mr_model *model, mr_checkpoints checkpoints,
                      mr_program_options options, int32_t n_ranks, size_t memory);
