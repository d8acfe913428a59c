/* Detects text that a template drops. A copy of the conversation gets a unique numeric tag (a
 * canary) in each text that must reach the model. The copy is rendered, and any tag missing from
 * the output identifies the text that was dropped. */
#pragma once

#include "millrace.h"
#include "text/slice.h"

typedef struct mr_trace {
    json_t *messages, *tools; /* the tagged copies; `tools` is NULL if there are none */
    struct mr_tagged *tagged; /* where each tag was put, indexed by its number */
    size_t n_tagged, capacity;
    bool failed;
} mr_trace;

/* `messages` must be adapted, and `tools` must outlive `trace`. Release `trace` after a failure
 * too. */
mr_status mr_trace_init(mr_trace *trace, const json_t *messages, const json_t *tools,
                        mr_error *err);
void mr_trace_release(mr_trace *trace);

/* Gives MR_ERR_ARGUMENT for the first text whose tag is not in `output`. */
mr_status mr_trace_check(mr_trace *trace, mr_slice output, mr_error *err);
