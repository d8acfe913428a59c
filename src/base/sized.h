/* ABI versioning: public structs begin with their size, so that a caller built against any version
 * can pass them. */
#pragma once

#include "millrace.h"

/* Copies a caller's struct, or NULL, into one of this version's size.
 * Fields that the caller's version lacks become zero. */
mr_status mr_read_options(void *ours, size_t size, const void *theirs, mr_error *err);

/* The reverse: fills as much of the caller's struct as both versions have. */
mr_status mr_write_sized(void *theirs, const void *ours, size_t size, mr_error *err);
