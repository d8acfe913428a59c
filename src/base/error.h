/* Errors are values: a status for the program and a message for its user. */
#pragma once

#include "millrace.h"

void mr_error_set(mr_error *err, mr_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Puts "context: " before the message that `err` already holds. */
void mr_error_prefix(mr_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Records a failure and evaluates to its status. It is a macro so that analysers see which status,
 * and so it evaluates `status` twice. */
#define mr_fail(err, status, ...) (mr_error_set((err), (status), __VA_ARGS__), (status))
#define mr_fail_memory(err) mr_fail((err), MR_ERR_MEMORY, "out of host memory")

/* Copies an earlier mr_error into `err`, and evaluates to its status. */
#define mr_fail_again(err, earlier) mr_fail((err), (earlier)->status, "%s", (earlier)->message)

/* Returns from a function that has nothing to clean up, if `call` fails. */
#define MR_TRY(call)                                                                               \
    do {                                                                                           \
        mr_status tried_ = (call);                                                                 \
        if (tried_ != MR_OK) return tried_;                                                        \
    } while (0)
