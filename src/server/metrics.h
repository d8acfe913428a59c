/* Prometheus metrics under vLLM's names, which dashboards and routers already know. */
#pragma once

#include "base/buffer.h"
#include "millrace.h"

typedef enum api_measure {
    API_FIRST_TOKEN,
    API_BETWEEN_TOKENS,
    API_PER_TOKEN, /* a request's mean of those */
    API_WHOLE,
    API_QUEUED,
    API_PREFILL,
    API_DECODE,
    API_PROMPT_TOKENS,
    API_GENERATED_TOKENS,
    API_N_MEASURES,
} api_measure;

enum { API_N_BUCKETS = 20 }; /* and one for all that is larger */

typedef struct api_histogram {
    uint64_t counts[API_N_BUCKETS + 1];
    double sum;
} api_histogram;

/* Starts zeroed. Each choice counts as a request. */
typedef struct api_metrics {
    api_histogram histograms[API_N_MEASURES];
    uint64_t stopped, cut, aborted;
} api_metrics;

void api_metrics_observe(api_metrics *metrics, api_measure measure, double value);
void api_metrics_write(mr_buffer *out, const api_metrics *metrics, const mr_engine_stats *stats,
                       const char *model_name);
