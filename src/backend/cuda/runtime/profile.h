/* The tuning profile, which stores the autotuner's choices: a JSON file in the cache folder for
 * each GPU model and build of the kernels. Each of its "entries" has a "key", a "winner", a
 * "reason" and the measured "times_us". */
#pragma once

#include "backend/cuda/runtime/gpu.h"

/* The entry for `key`, or NULL if there is none that the tuning mode allows. The file is read at
 * first use, and a damaged file counts as empty. */
const json_t *mr_profile_find(mr_gpu *gpu, const char *key);

/* Takes ownership of `entry`, which replaces any entry with the same key. */
void mr_profile_put(mr_gpu *gpu, json_t *entry);

/* Rewrites the file, keeping the entries that other processes have added. Ignores errors, which
 * only cost time. */
void mr_profile_save(mr_gpu *gpu);

/* Whether an entry has a key, a winner and a reason; whether a file is for this build's kernels. */
bool mr_profile_entry_is_whole(const json_t *entry);
bool mr_profile_is_current(const json_t *file);

/* The "format" of a GEMM's entry: the weight format, and how the activations are quantised. */
typedef char mr_profile_format[80];
void mr_profile_name_format(mr_profile_format name, const mr_weight *weight,
                            mr_input_scheme scheme);

/* The "reason" of an entry that was not measured. MR_TUNING_FULL measures such entries. */
#define MR_OUT_OF_TIME "the default: start-up had no time left to measure; `millrace tune` does"
