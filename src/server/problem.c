#include "server/problem.h"

#include <stdarg.h>
#include <stdio.h>

#include "server/write.h"

#define NO_MEMORY "the server is out of memory; try again"

const char API_NO_MEMORY[] = "{\"error\":{\"message\":\"" NO_MEMORY
                             "\",\"type\":\"server_error\",\"param\":null,\"code\":null}}";

bool api_fail(api_problem *problem, int status, const char *param, const char *format, ...)
{
    if (problem->status) return false;
    problem->status = status;
    problem->param = param;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem->message, sizeof problem->message, format, arguments);
    va_end(arguments);
    return false;
}

bool api_fail_memory(api_problem *problem)
{
    return api_fail(problem, 503, NULL, NO_MEMORY);
}

bool api_check(api_problem *problem, mr_status status, const char *param, const mr_error *err)
{
    if (problem->status) return false;
    switch (status) {
    case MR_OK: return true;
    case MR_ERR_TOO_LONG: problem->code = "context_length_exceeded"; /* fall through */
    case MR_ERR_ARGUMENT:
    case MR_ERR_UNSUPPORTED: return api_fail(problem, 400, param, "%s", err->message);
    case MR_ERR_BUSY:
    case MR_ERR_MEMORY:
    case MR_ERR_DEVICE: return api_fail(problem, 503, NULL, "%s", err->message);
    default: return api_fail(problem, 500, NULL, "%s", err->message);
    }
}

void api_problem_write(mr_buffer *out, const api_problem *problem)
{
    mr_buffer_append_string(out, "{\"error\":{\"message\":");
    api_write_text(out, problem->message);
    api_write_key(out, "type");
    api_write_text(out, problem->status < 500 ? "invalid_request_error" : "server_error");
    api_write_key(out, "param");
    api_write_text(out, problem->param);
    api_write_key(out, "code");
    api_write_text(out, problem->code);
    mr_buffer_append_string(out, "}}");
}
