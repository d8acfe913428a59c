/* An error response in no particular API's format; an adapter's write_error() formats it.
 *
 * A zeroed http_error means no error. The first error that is recorded stays, so a run of
 * validation calls needs only one test at its end. */
#pragma once

#include "millrace.h"

#define HTTP_NO_MEMORY "the server is out of memory"
#define HTTP_OVERLOADED "the server holds as many requests as it can; try again"

/* Causes that the status code does not tell apart, but that clients act on. */
typedef enum http_cause { HTTP_OTHER_CAUSE, HTTP_PROMPT_TOO_LONG, HTTP_UNKNOWN_MODEL } http_cause;

typedef struct http_error {
    int status; /* the HTTP status code */
    http_cause cause;
    char message[1100];
    const char *param; /* the request field at fault: a static string, `path`, or NULL */
    char path[160];    /* of a nested field, such as input[3].call_id */
} http_error;

/* Both record an error, unless there is one already. They always return false. */
bool http_fail(http_error *error, int status, const char *param, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
bool http_fail_memory(http_error *error);

/* Records the failure of a library call, if it failed, as a 400, 500 or 503. Returns whether there
 * is still no error. */
bool http_check(http_error *error, mr_status status, const char *param, const mr_error *err);
