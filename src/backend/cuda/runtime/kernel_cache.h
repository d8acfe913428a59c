/* Compiled kernels on disk. An entry is a line with a checksum, the recipe and the compiler's
 * report as text, a zero byte, and the image. It appears by rename, so there are no locks to wait
 * for or to clean up, and one that is damaged or belongs to another recipe counts as missing. */
#pragma once

#include "base/buffer.h"

/* Appends the image to `image` and returns true if the cache has it. `folder` may be NULL. */
bool mr_kernel_cache_read(mr_buffer *image, const char *folder, const char *name, const char *key);

/* Does its best: a cache that cannot be written only costs time. */
void mr_kernel_cache_write(const char *folder, const char *name, const char *key,
                           const char *report, const mr_buffer *image);
