#include "server/http/error.h"

#include <stdarg.h>
#include <stdio.h>

bool http_fail(http_error *error, int status, const char *param, const char *format, ...)
{
    if (error->status) return false;
    error->status = status;
    error->param = param;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}

bool http_fail_memory(http_error *error)
{
    return http_fail(error, 503, NULL, HTTP_NO_MEMORY "; try again");
}

bool http_check(http_error *error, mr_status status, const char *param, const mr_error *err)
{
    if (error->status) return false;
    switch (status) {
    case MR_OK: return true;
    case MR_ERR_TOO_LONG: error->cause = HTTP_PROMPT_TOO_LONG; /* fall through */
    case MR_ERR_ARGUMENT:
    case MR_ERR_UNSUPPORTED: return http_fail(error, 400, param, "%s", err->message);
    case MR_ERR_BUSY:
    case MR_ERR_MEMORY:
    case MR_ERR_DEVICE: return http_fail(error, 503, NULL, "%s", err->message);
    default: return http_fail(error, 500, NULL, "%s", err->message);
    }
}
