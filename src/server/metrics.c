#include "server/metrics.h"

#include <inttypes.h>

#include "base/memory.h"

/* The buckets' upper bounds, in milliseconds or in tokens. */
static const double BUCKET_BOUNDS[API_N_BUCKETS] = {
    0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};

static double bucket_end(api_metric metric, int bucket)
{
    return metric >= API_PROMPT_TOKENS ? BUCKET_BOUNDS[bucket] : BUCKET_BOUNDS[bucket] / 1000;
}

void api_metrics_observe(api_metrics *metrics, api_metric metric, double value)
{
    int bucket = 0;
    while (bucket < API_N_BUCKETS && value > bucket_end(metric, bucket)) bucket++;
    metrics->histograms[metric].counts[bucket]++;
    metrics->histograms[metric].sum += value;
}

static void write_heading(mr_buffer *out, const char *name, const char *type, const char *help)
{
    mr_buffer_printf(out, "# HELP vllm:%s %s\n# TYPE vllm:%s %s\n", name, help, name, type);
}

static void write_histograms(mr_buffer *out, const api_metrics *metrics, const char *label)
{
    static const struct {
        const char *name;
        api_metric metric;
        const char *help;
    } HISTOGRAMS[] = {
        {"time_to_first_token_seconds", API_TTFT, "From arrival to the first token."},
        {"inter_token_latency_seconds", API_ITL, "From one token to the next."},
        {"time_per_output_token_seconds", API_ITL, "The same, by its older name."},
        {"request_time_per_output_token_seconds", API_TPOT, "A request's mean of those."},
        {"e2e_request_latency_seconds", API_E2E_LATENCY, "From arrival to the last token."},
        {"request_queue_time_seconds", API_QUEUE_TIME, "Waiting for a first turn."},
        {"request_prefill_time_seconds", API_PREFILL_TIME, "From that turn to the first token."},
        {"request_decode_time_seconds", API_DECODE_TIME, "From the first token to the last."},
        {"request_prompt_tokens", API_PROMPT_TOKENS, "Tokens in a prompt."},
        {"request_generation_tokens", API_GENERATED_TOKENS, "Tokens in a reply."},
    };
    for (size_t i = 0; i < MR_COUNT(HISTOGRAMS); i++) {
        const char *name = HISTOGRAMS[i].name;
        const api_histogram *histogram = &metrics->histograms[HISTOGRAMS[i].metric];
        write_heading(out, name, "histogram", HISTOGRAMS[i].help);
        uint64_t count = 0;
        for (int bucket = 0; bucket <= API_N_BUCKETS; bucket++) {
            count += histogram->counts[bucket];
            mr_buffer_printf(out, "vllm:%s_bucket{%s,le=\"", name, label);
            if (bucket == API_N_BUCKETS)
                mr_buffer_append_string(out, "+Inf");
            else
                mr_buffer_printf(out, "%.10g", bucket_end(HISTOGRAMS[i].metric, bucket));
            mr_buffer_printf(out, "\"} %" PRIu64 "\n", count);
        }
        mr_buffer_printf(out, "vllm:%s_sum{%s} %.15g\n", name, label, histogram->sum);
        mr_buffer_printf(out, "vllm:%s_count{%s} %" PRIu64 "\n", name, label, count);
    }
}

static void write_engine(mr_buffer *out, const mr_engine_stats *stats, const char *label)
{
    const struct {
        const char *name, *type;
        double value;
        const char *help;
    } rows[] = {
        {"num_requests_running", "gauge", stats->running, "Requests in the batch."},
        {"num_requests_waiting", "gauge", stats->waiting, "Requests in the queue."},
        {"kv_cache_usage_perc", "gauge", stats->cache_use, "Share of the cache in use, 0 to 1."},
        {"gpu_cache_usage_perc", "gauge", stats->cache_use, "The same, by its older name."},
        {"engine_steps_total", "counter", stats->steps, "Forward passes."},
        {"prompt_tokens_total", "counter", stats->prompt_tokens, "Tokens of prompts."},
        {"generation_tokens_total", "counter", stats->generated_tokens, "Tokens generated."},
        {"prefix_cache_queries_total", "counter", stats->prompt_tokens, "Tokens looked up."},
        {"prefix_cache_hits_total", "counter", stats->cached_tokens, "Tokens found."},
        {"num_preemptions_total", "counter", stats->preemptions, "Requests that lost their pages."},
        {"spec_decode_num_drafts_total", "counter", stats->drafts, "Runs of drafts checked."},
        {"spec_decode_num_draft_tokens_total", "counter", stats->drafted_tokens, "Their tokens."},
        {"spec_decode_num_accepted_tokens_total", "counter", stats->accepted_tokens, "Those kept."},
    };
    for (size_t i = 0; i < MR_COUNT(rows); i++) {
        write_heading(out, rows[i].name, rows[i].type, rows[i].help);
        mr_buffer_printf(out, "vllm:%s{%s} %.15g\n", rows[i].name, label, rows[i].value);
    }
}

static void write_outcomes(mr_buffer *out, const api_metrics *metrics, const char *label)
{
    const char *reasons[] = {"stop", "length", "abort"};
    uint64_t counts[] = {metrics->n_stopped, metrics->n_truncated, metrics->n_aborted};
    write_heading(out, "request_success_total", "counter", "Requests that have ended.");
    for (size_t i = 0; i < MR_COUNT(reasons); i++)
        mr_buffer_printf(out, "vllm:request_success_total{%s,finished_reason=\"%s\"} %" PRIu64 "\n",
                         label, reasons[i], counts[i]);
}

void api_metrics_write(mr_buffer *out, const api_metrics *metrics, const mr_engine_stats *stats,
                       const char *model_name)
{
    mr_buffer label = {0};
    mr_buffer_append_string(&label, "model_name=\"");
    for (const char *c = model_name; *c; c++) {
        if (*c == '"' || *c == '\\' || *c == '\n') mr_buffer_append_byte(&label, '\\');
        mr_buffer_append_byte(&label, *c == '\n' ? 'n' : *c);
    }
    mr_buffer_append_byte(&label, '"');
    out->failed |= label.failed;
    if (!label.failed) {
        write_engine(out, stats, label.data);
        write_outcomes(out, metrics, label.data);
        write_histograms(out, metrics, label.data);
    }
    mr_buffer_release(&label);
}
