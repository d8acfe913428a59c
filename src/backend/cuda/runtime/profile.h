/* The tuning profile: readable JSON in the cache folder, one file for each card and build of the
 * kernels. Each of its "entries" has a "key", a "winner", the "reason" and the "times_us". */
#pragma once

#include "backend/cuda/runtime/gpu.h"

/* The entry that the device's tuning mode lets it use, or NULL. Reads the file at first use; one
 * that is damaged counts as empty. */
const json_t *mr_profile_find(mr_gpu *gpu, const char *key);

/* Takes over an entry, which replaces any with its key. */
void mr_profile_put(mr_gpu *gpu, json_t *entry);

/* Replaces the file, keeping what other processes have added. Failing to only costs time. */
void mr_profile_save(mr_gpu *gpu);

/* Whether a stored entry has what is read of it, and whether a file is for this build's kernels. */
bool mr_profile_entry_is_whole(const json_t *entry);
bool mr_profile_is_current(const json_t *file);

/* A product's "format": its storage, and how its inputs are quantised. */
typedef char mr_profile_format[80];
void mr_profile_name_format(mr_profile_format name, const mr_weight *weight,
                            mr_input_scheme scheme);

/* The reason of an entry that was not measured. A full tuning measures it. */
#define MR_OUT_OF_TIME "the default: start-up had no time left to measure; `millrace tune` does"
