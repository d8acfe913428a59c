/* The disk cache of compiled kernels. An entry holds a checksum line, the key (the text that was
 * compiled), the compiler's log, a zero byte, and the image (cubin or PTX). Entries are written by
 * atomic rename, so there are no locks. One that is damaged or has another key is a miss. */
#pragma once

#include "base/buffer.h"

/* Appends the image to `image` and returns true if the cache has it. `folder` may be NULL. */
bool mr_kernel_cache_read(mr_buffer *image, const char *folder, const char *name, const char *key);

/* Ignores errors: a cache that cannot be written only costs time. */
void mr_kernel_cache_write(const char *folder, const char *name, const char *key,
                           const char *report, const mr_buffer *image);
