/* Runs requests on a real engine, notes what its drafter computes, and can replace the drafts.
 * Usage: watch_drafts JOB, where the job is a JSON object:
 *
 *   model, draft   folders; without a draft, `speculate` is an mr_speculate
 *   options        fields of mr_engine_options
 *   waves          lists of requests that start together, once the wave before has ended
 *   logits         the file that gets each draft's row of f32 logits
 *
 * A request has "prompt", "max_tokens", "temperature", and perhaps "forced": the draft to verify at
 * each position. Prints {"drafter", "accepted", "replies", "drafts"}, the last in the file's order.
 */
#include <stdio.h>
#include <stdlib.h>

#include "engine/engine.h"
#include "runner/state.h"

enum { MOST_REQUESTS = 16 };

static struct {
    mr_backend table;
    const mr_backend *real;
    mr_engine *engine;
    json_t *specs[MOST_REQUESTS]; /* a request's seed is 1 + its index here */
    mr_request *requests[MOST_REQUESTS];
    size_t n_requests;
    json_t *drafts;
    FILE *logits;
} watch;

static mr_error error;

static void check(mr_status status)
{
    if (status == MR_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static int32_t number(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_true(value) ? 1 : (int32_t)json_integer_value(value);
}

static const char *text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

/* ---- The watched device ---------------------------------------------------------------------- */

static void fetch(void *to, const void *from, size_t size)
{
    check(watch.real->copy_out(watch.engine->executor->device, to, from, size, &error));
}

static void save_logits(int32_t row)
{
    const mr_program *program = watch.engine->program;
    const mr_pass *pass = &program->passes[MR_PASS_DRAFT];
    const mr_op *head = &program->ops[pass->end - 1];
    while (!head->dst.width || head->dst.value != pass->output) head--;
    size_t width = head->dst.width;
    float *logits = malloc(width * sizeof *logits);
    fetch(logits, (float *)watch.engine->executor->runner->values[pass->output] + row * width,
          width * sizeof *logits);
    fwrite(logits, sizeof *logits, width, watch.logits);
    free(logits);
}

/* Notes the draft that a row of logits has given, and replaces it if its request says so. */
static void note_draft(const mr_batch *batch, int32_t row)
{
    const mr_round *round = &batch->round;
    int32_t each = batch->n_logit_rows / batch->n_sequences;
    int32_t sequence = row / each, index = round->first_draft + row % each, anchor, proposed;
    int32_t *draft = &round->drafts[sequence * MR_MAX_DRAFTS + index];
    mr_draft_params params;
    fetch(&params, &round->params[sequence], sizeof params);
    if (!params.seed) return; /* this sequence takes no drafts */
    int request = (int)params.seed - 1;
    fetch(&anchor, &round->starts[sequence], sizeof anchor);
    fetch(&proposed, draft, sizeof proposed);
    save_logits(row);

    const json_t *list = json_object_get(watch.specs[request], "forced");
    const json_t *forced = json_array_get(list, anchor + 1 + index);
    int32_t token = forced ? (int32_t)json_integer_value(forced) : proposed;
    check(watch.real->copy_in(watch.engine->executor->device, draft, &token, sizeof token, &error));
    json_array_append_new(watch.drafts,
                          json_pack("{s:i, s:i, s:i, s:i, s:i, s:i}", "request", request, "anchor",
                                    anchor, "index", index, "proposed", proposed, "token", token,
                                    "batch", batch->n_sequences));
}

static mr_status run(mr_device *device, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    MR_TRY(watch.real->run(device, prepared, operands, batch, err));
    const mr_pass *pass = &watch.engine->program->passes[MR_PASS_DRAFT];
    if (pass->end && prepared == watch.engine->executor->runner->prepared[pass->end - 1])
        for (int32_t row = 0; row < batch->n_logit_rows; row++) note_draft(batch, row);
    return MR_OK;
}

/* A step that is not padded has no graph, and so runs operator by operator. */
static mr_status start_watching(mr_engine *engine, void *context, mr_error *err)
{
    (void)context, (void)err;
    watch.real = engine->executor->device->backend;
    watch.table = *watch.real;
    watch.table.run = run;
    engine->executor->runner->backend = &watch.table;
    engine->executor->runner->packer.pads = false;
    return MR_OK;
}

/* ---- Requests -------------------------------------------------------------------------------- */

/* An engine call, so that no step runs before the whole wave is queued. */
static mr_status submit_wave(mr_engine *engine, void *wave, mr_error *err)
{
    for (size_t i = 0; i < json_array_size(wave); i++) {
        json_t *spec = watch.specs[watch.n_requests] = json_array_get(wave, i);
        const json_t *ids = json_object_get(spec, "prompt");
        int32_t *prompt = calloc(json_array_size(ids), sizeof *prompt);
        for (size_t j = 0; j < json_array_size(ids); j++)
            prompt[j] = (int32_t)json_integer_value(json_array_get(ids, j));
        mr_request_options options = {
            .size = sizeof options,
            .max_tokens = number(spec, "max_tokens"),
            .temperature = (float)json_number_value(json_object_get(spec, "temperature")),
            .seed = 1 + watch.n_requests,
            .ignore_eos = true,
            .ids_only = true};
        mr_status status = mr_engine_submit(&watch.requests[watch.n_requests++], engine, prompt,
                                            json_array_size(ids), &options, err);
        free(prompt);
        MR_TRY(status);
    }
    return MR_OK;
}

static json_t *read_reply(mr_request *request)
{
    json_t *tokens = json_array();
    mr_event event = {.size = sizeof event};
    while (event.kind != MR_EVENT_END) {
        check(mr_request_next(&event, request, true, &error));
        if (event.kind == MR_EVENT_TOKEN) json_array_append_new(tokens, json_integer(event.token));
    }
    mr_request_free(request);
    return json_pack("{s:o, s:i}", "tokens", tokens, "cached", event.cached_tokens);
}

static void create_engine(mr_model *model, mr_model *draft, const json_t *given)
{
    mr_engine_options options = {.size = sizeof options,
                                 .device = text(given, "device"),
                                 .cache_dir = text(given, "cache_dir"),
                                 .cuda_arch = number(given, "cuda_arch"),
                                 .prefill_chunk = number(given, "prefill_chunk"),
                                 .kv_dtype = number(given, "kv_dtype"),
                                 .quantize = number(given, "quantize"),
                                 .activations = number(given, "activations"),
                                 .deterministic = number(given, "deterministic"),
                                 .speculate = number(given, "speculate"),
                                 .draft_tokens = number(given, "draft_tokens"),
                                 .context = 512,
                                 .threads = 1,
                                 .tuning = MR_TUNING_OFF,
                                 .fixed_drafts = true,
                                 .draft = draft};
    check(mr_engine_create(&watch.engine, model, &options, &error));
    check(mr_loop_call(watch.engine, start_watching, NULL, &error));
}

int main(int argc, char **argv)
{
    json_t *job = json_loads(argc == 2 ? argv[1] : "", 0, NULL);
    if (!job || !(watch.logits = fopen(text(job, "logits"), "wb"))) return 2;
    mr_model *model, *draft = NULL;
    check(mr_model_open(&model, text(job, "model"), NULL, &error));
    if (text(job, "draft")) check(mr_model_open(&draft, text(job, "draft"), NULL, &error));
    create_engine(model, draft, json_object_get(job, "options"));

    json_t *replies = json_array(), *waves = json_object_get(job, "waves");
    watch.drafts = json_array();
    for (size_t i = 0; i < json_array_size(waves); i++) {
        check(mr_loop_call(watch.engine, submit_wave, json_array_get(waves, i), &error));
        while (json_array_size(replies) < watch.n_requests)
            json_array_append_new(replies, read_reply(watch.requests[json_array_size(replies)]));
    }
    mr_engine_stats stats = {.size = sizeof stats};
    check(mr_engine_read_stats(&stats, watch.engine, &error));
    json_t *report =
        json_pack("{s:s?, s:i, s:o, s:o}", "drafter", stats.drafter, "accepted",
                  (int)stats.accepted_tokens, "replies", replies, "drafts", watch.drafts);
    mr_engine_free(watch.engine);
    json_dumpf(report, stdout, 0);
    json_decref(report);
    json_decref(job);
    mr_model_free(draft);
    mr_model_free(model);
    return fclose(watch.logits) != 0;
}
