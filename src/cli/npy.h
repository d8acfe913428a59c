/* Writes an f32 matrix in NumPy's format, a part at a time. A run that fails leaves any older file
 * of that name as it was. */
#pragma once

#include <stdio.h>

#include "millrace.h"

/* A zeroed one is closed. */
typedef struct cli_npy {
    FILE *stream;
    const char *path;
    char *draft; /* where it is written until finished; NULL for a pipe, a device or a link */
} cli_npy;

mr_status cli_npy_open(cli_npy *npy, const char *path, size_t rows, size_t columns, mr_error *err);
mr_status cli_npy_write(cli_npy *npy, const float *values, size_t count, mr_error *err);
mr_status cli_npy_finish(cli_npy *npy, mr_error *err);

/* Removes what was not finished. */
void cli_npy_release(cli_npy *npy);
