/* Reading what a user gives a command. The path "-" is standard input. */
#pragma once

#include "millrace.h"

/* What to call the input in a message. */
const char *cli_input_name(const char *path);

/* The bytes as they are, terminated, for mr_free(). */
mr_status cli_read_bytes(char **data, size_t *size, const char *path, mr_error *err);

/* Terminated UTF-8 for mr_free(), without a byte-order mark and with CRLF as LF: the same text
 * gives the same tokens whichever system saved it. */
mr_status cli_read_text(char **text, size_t *length, const char *path, mr_error *err);

/* The same for text from the command line. `name` is for messages. */
mr_status cli_copy_text(char **text, size_t *length, const char *argument, const char *name,
                        mr_error *err);

/* A JSON array of token ids, for mr_free(). */
mr_status cli_read_ids(int32_t **ids, size_t *n_ids, const char *path, mr_error *err);
