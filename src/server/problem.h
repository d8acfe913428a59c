/* Why a request failed, in OpenAI's terms. The first failure stays, so that a run of checks needs
 * one test at its end. A zeroed problem is none. */
#pragma once

#include "base/buffer.h"
#include "millrace.h"

typedef struct api_problem {
    int status;               /* HTTP's */
    const char *param, *code; /* static strings, or NULL */
    char message[1100];
} api_problem;

/* Both return whether there is still no problem, which for api_fail() is never. */
bool api_fail(api_problem *problem, int status, const char *param, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
bool api_check(api_problem *problem, mr_status status, const char *param, const mr_error *err);

bool api_fail_memory(api_problem *problem);

void api_problem_write(mr_buffer *out, const api_problem *problem);

/* What that writes for api_fail_memory(), for when there is no memory to write it in. */
extern const char API_NO_MEMORY[];
