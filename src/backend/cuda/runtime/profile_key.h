/* The key of an entry in the tuning profile: a hash of the operator's shape, and a token count. */
#pragma once

#include <inttypes.h>
#include <stdio.h>

#include "backend/cuda/runtime/profile.h"

typedef char mr_profile_key[48];

static inline void mr_profile_write_key(mr_profile_key key, const void *shape, size_t size,
                                        int32_t tokens)
{
    snprintf(key, sizeof(mr_profile_key), "%016" PRIx64 "-%d", mr_hash(0, shape, size), tokens);
}

/* The name of the candidate that the profile records as the best, or NULL if it has no entry. */
static inline const char *mr_profile_winner(mr_gpu *gpu, const void *shape, size_t size,
                                            int32_t tokens)
{
    mr_profile_key key;
    mr_profile_write_key(key, shape, size, tokens);
    return json_string_value(json_object_get(mr_profile_find(gpu, key), "winner"));
}
