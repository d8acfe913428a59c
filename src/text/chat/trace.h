/* Finds what a template leaves out of a conversation. A copy gets a numbered tag in each text that
 * must reach the model; it is rendered, and a tag that the output lacks names what was lost. */
#pragma once

#include "millrace.h"
#include "text/slice.h"

typedef struct mr_trace {
    json_t *messages, *tools; /* the tagged copies; `tools` is NULL if there are none */
    struct mr_tagged *tagged; /* by tag */
    size_t n_tagged, capacity;
    bool failed;
} mr_trace;

/* `messages` are adapted, and `tools` outlive `trace`. Release `trace` even after a failure. */
mr_status mr_trace_init(mr_trace *trace, const json_t *messages, const json_t *tools,
                        mr_error *err);
void mr_trace_release(mr_trace *trace);

/* Gives MR_ERR_ARGUMENT for the first text whose tag is not in `output`. */
mr_status mr_trace_check(mr_trace *trace, mr_slice output, mr_error *err);
