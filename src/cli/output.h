/* An output file that is written atomically: it appears only when complete. A failure, or a signal
 * that ends the program, leaves any older file of that name as it was, and no temporary file. Only
 * one may be open at a time. */
#pragma once

#include <stdio.h>

#include "millrace.h"

/* A zeroed one is closed. */
typedef struct cli_output {
    FILE *stream;
    const char *path;
    char *target; /* the file that it will become, behind any link; NULL for a pipe or a device */
    char unnamed[32]; /* the /proc path of an O_TMPFILE; else empty */
} cli_output;

/* Refuses a terminal, since the data is binary, and the file `input` ("-" is standard input). If
 * `path` is standard output, whatever is printed from now on goes to standard error. Release the
 * output even after a failure. */
mr_status cli_output_open(cli_output *output, const char *path, const char *input, mr_error *err);
mr_status cli_output_write(cli_output *output, const void *data, size_t size, mr_error *err);
mr_status cli_output_finish(cli_output *output, mr_error *err);

/* Removes what was not finished. */
void cli_output_release(cli_output *output);
