/* millrace batch: answers a file of API requests, and shows the progress. */
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/threads.h"
#include "cli/cli.h"
#include "cli/input.h"
#include "cli/node.h"
#include "cli/terminal.h"
#include "server/batch/batch.h"

typedef struct settings {
    cli_source model;
    const char *input, *output;
    mr_engine_options engine;
    api_options api;
} settings;

/* ---- Progress -------------------------------------------------------------------------------- */

enum { BAR_WIDTH = 20, MAX_FAILURES_SHOWN = 10 };

typedef struct display {
    batch_progress progress;
    const char *input_name;
    bool terminal; /* which gets one line that is rewritten; a log gets a line now and then */
    double started_at, shown_at;
} display;

static void clear_bar(const display *shown)
{
    if (shown->terminal) fputs("\r\033[K", cli_unguarded_stderr());
}

static void show_bar(display *shown)
{
    const batch_progress *progress = &shown->progress;
    size_t n_new = progress->n_succeeded + progress->n_failed, n_done = progress->n_kept + n_new;
    shown->shown_at = mr_now();
    double seconds = shown->shown_at - shown->started_at;
    int filled = (int)(BAR_WIDTH * n_done / progress->n_total);
    clear_bar(shown);
    fprintf(stderr, "[%-*.*s] %zu/%zu", BAR_WIDTH, filled, "####################", n_done,
            progress->n_total);
    if (progress->n_failed) fprintf(stderr, ", %zu failed", progress->n_failed);
    if (n_new) fprintf(stderr, ", %.0f tok/s", progress->generated_tokens / seconds);
    if (n_new && n_done < progress->n_total) {
        long left = (long)(seconds * (progress->n_total - n_done) / n_new);
        fprintf(stderr, ", %ld:%02ld:%02ld left", left / 3600, left / 60 % 60, left % 60);
    }
    if (!shown->terminal) fputc('\n', stderr);
}

static void on_result(void *user, const batch_progress *progress, const batch_request *request,
                      const char *failure)
{
    display *shown = user;
    shown->progress = *progress;
    if (failure && progress->n_failed <= MAX_FAILURES_SHOWN) {
        clear_bar(shown);
        fprintf(stderr, "%s, line %zu: %s\n", shown->input_name, request->line, failure);
    }
    if (mr_now() - shown->shown_at >= (shown->terminal ? 0.1 : 5)) show_bar(shown);
}

/* ---- The run --------------------------------------------------------------------------------- */

/* Hashes the options that decide what an answer is, so that a run resumes only under the same. */
static mr_status hash_settings(uint64_t *hash, const settings *given, mr_error *err)
{
    const cli_source *model = &given->model;
    const api_defaults *defaults = &given->api.defaults;
    json_t *all = json_pack("[O?O?O?iiI]", model->config_overrides, model->generation_overrides,
                            defaults->template_kwargs, given->engine.quantize,
                            given->engine.kv_dtype, (json_int_t)defaults->seed);
    char *text = all ? mr_json_print(all, JSON_SORT_KEYS) : NULL;
    json_decref(all);
    if (!text) return mr_fail_memory(err);
    const char *parts[] = {text, model->name, model->template_path ? model->template_path : ""};
    *hash = 0;
    for (size_t i = 0; i < MR_COUNT(parts); i++) {
        size_t length = strlen(parts[i]);
        while (length && parts[i][length - 1] == '/') length--; /* as a shell completes a folder */
        *hash = mr_hash(*hash, parts[i], length);
    }
    mr_free(text);
    return MR_OK;
}

static mr_status read_requests(batch_requests *out, const settings *given, mr_error *err)
{
    char *text;
    size_t length;
    uint64_t hash;
    MR_TRY(hash_settings(&hash, given, err));
    MR_TRY(cli_read_bytes(&text, &length, given->input, err));
    mr_status status =
        batch_requests_parse(out, text, length, cli_input_name(given->input), hash, err);
    mr_free(text);
    return status;
}

static mr_status run_shown(batch_requests *requests, batch_results *results, mr_model *model,
                           mr_engine *engine, const settings *given, mr_error *err)
{
    display shown = {
        .progress = {.n_total = requests->count, .n_kept = results->n_kept},
        .input_name = cli_input_name(given->input),
        /* Results on the same terminal would break into the bar's line. */
        .terminal = isatty(STDERR_FILENO) && (given->output || !isatty(STDOUT_FILENO)),
        .started_at = mr_now(),
    };
    show_bar(&shown);
    mr_status status = batch_run(requests, results, model, engine, &given->api,
                                 (batch_watcher){on_result, &shown}, err);
    show_bar(&shown);
    if (shown.terminal) fputc('\n', stderr);
    if (status != MR_OK && results->resumable)
        fputs("The results so far are kept, and the same command resumes.\n", stderr);
    if (status != MR_OK || !shown.progress.n_failed) return status;
    return mr_fail(err, MR_ERR_ARGUMENT, "%zu of %zu requests failed; the last results say why",
                   shown.progress.n_failed, requests->count);
}

static mr_status answer(batch_requests *requests, batch_results *results, const settings *given,
                        mr_error *err)
{
    if (results->n_kept)
        fprintf(stderr, "%s already has %zu of the %zu results.\n", results->name, results->n_kept,
                requests->count);
    if (results->n_kept == requests->count) return batch_results_finish(results, err);

    mr_model *model;
    mr_engine *engine = NULL;
    mr_engine_stats stats;
    mr_engine_options options = given->engine;
    options.max_queue = BATCH_MAX_QUEUE;
    mr_status status = cli_open_with_draft(&model, &options, given->model, err);
    if (status == MR_OK) status = cli_check_defaults(model, &given->api.defaults, err);
    if (status == MR_OK) status = cli_start_engine(&engine, &stats, model, &options, err);
    if (status == MR_OK) status = run_shown(requests, results, model, engine, given, err);
    mr_engine_free(engine);
    mr_model_free(options.draft);
    mr_model_free(model);
    return status;
}

int cli_batch(int argc, char **argv)
{
    settings given = {.engine = {.size = sizeof given.engine,
                                 .speculate = MR_SPECULATE_AUTO,
                                 .preallocate = true}};
    const cli_option options[] = {
        {"--output", "FILE", "for the results, in place of standard output; resumes from it",
         .text = &given.output, .alias = "-o"},
        {0},
    };
    const cli_syntax syntax = {
        .summary = "Answers a file of requests in OpenAI's batch format (JSONL); - is standard "
                   "input.\n--max-batch defaults to 256 (CPU: 32).",
        .operands = {{"MODEL", .text = &given.model.name}, {"FILE", .text = &given.input}},
        .options = options,
        .engine = &given.engine,
        .model = &given.model,
        .requests = &given.api,
    };
    cli_parse(&syntax, argc, argv);
    if (given.engine.node_rank) return cli_run_node(given.model, given.engine, NULL);
    if (given.output && !strcmp(given.output, "-")) given.output = NULL;

    mr_error err;
    batch_requests requests = {0};
    batch_results results = {0};
    mr_status status = read_requests(&requests, &given, &err);
    if (status == MR_OK) status = batch_results_open(&results, given.output, &requests, &err);
    if (status == MR_OK) status = answer(&requests, &results, &given, &err);
    batch_results_release(&results);
    batch_requests_release(&requests);
    return cli_finish(status, &err);
}
