/* Prometheus metrics under vLLM's names, which dashboards and routers already know. */
#pragma once

#include "base/buffer.h"
#include "millrace.h"

/* The histograms. */
typedef enum api_metric {
    API_TTFT, /* time to first token */
    API_ITL,  /* inter-token latency */
    API_TPOT, /* time per output token: the mean of one request's inter-token latencies */
    API_E2E_LATENCY,
    API_QUEUE_TIME,
    API_PREFILL_TIME,
    API_DECODE_TIME,
    API_PROMPT_TOKENS, /* this and the next are in tokens, and those above in seconds */
    API_GENERATED_TOKENS,
    API_N_METRICS,
} api_metric;

enum { API_N_BUCKETS = 20 }; /* and one more, for +Inf */

typedef struct api_histogram {
    uint64_t counts[API_N_BUCKETS + 1];
    double sum;
} api_histogram;

/* Starts zeroed, and belongs to the event loop. Each choice counts as a request. */
typedef struct api_metrics {
    api_histogram histograms[API_N_METRICS];
    uint64_t n_stopped, n_truncated, n_aborted; /* finished_reason "stop", "length", "abort" */
} api_metrics;

void api_metrics_observe(api_metrics *metrics, api_metric metric, double value);
void api_metrics_write(mr_buffer *out, const api_metrics *metrics, const mr_engine_stats *stats,
                       const char *model_name);
