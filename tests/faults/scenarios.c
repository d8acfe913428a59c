#include "scenarios.h"

#include <limits.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"

static void note(trial *t, const void *result, size_t size)
{
    t->digest = mr_hash(t->digest, result, size);
}

static void note_text(trial *t)
{
    note(t, t->text, strlen(t->text));
    mr_free(t->text);
    t->text = NULL;
}

static mr_engine_options engine_options(const trial *t)
{
    return (mr_engine_options){.size = sizeof(mr_engine_options),
                               .device = text_of(t, "device"),
                               .cache_dir = text_of(t, "cache_dir"),
                               .memory = 1 << 30,
                               .context = 256 + number_of(t, "prompt"),
                               .prefill_chunk = MR_MAX(16, number_of(t, "batch")),
                               .max_batch = MR_MAX(2, number_of(t, "batch")),
                               .threads = number_of(t, "threads"),
                               .no_prefix_cache = number_of(t, "uncached"),
                               .quantize = number_of(t, "quantize"),
                               .speculate =
                                   number_of(t, "drafts") ? MR_SPECULATE_NGRAM : MR_SPECULATE_OFF,
                               .tuning = number_of(t, "tune") ? MR_TUNING_FULL : MR_TUNING_OFF,
                               .random_weights = !number_of(t, "weights")};
}

/* ---- Models and text ------------------------------------------------------------------------- */

static mr_status open_model(trial *t, mr_error *err)
{
    mr_model_options options = {sizeof options, .without_weights = !number_of(t, "weights"),
                                .chat_template = text_of(t, "template")};
    return mr_model_open(&t->model, text_of(t, "model"), &options, err);
}

static mr_status tokenize(trial *t, mr_error *err)
{
    const char *text = text_of(t, "text");
    size_t n_ids;
    MR_TRY(mr_model_encode_within(&t->ids, &n_ids, t->model, text, strlen(text), true,
                                  number_of(t, "budget"), err));
    note(t, t->ids, n_ids * sizeof *t->ids);
    MR_TRY(mr_model_decode(&t->text, NULL, t->model, t->ids, n_ids, true, err));
    note_text(t);
    return MR_OK;
}

static mr_status render(trial *t, mr_error *err)
{
    MR_TRY(mr_model_render_chat(&t->text, NULL, t->model, text_of(t, "chat"), err));
    note_text(t);
    return MR_OK;
}

static mr_status describe(trial *t, mr_error *err)
{
    mr_engine_options options = engine_options(t);
    MR_TRY(mr_model_describe(&t->text, t->model, &options, err));
    note_text(t);
    return MR_OK;
}

/* Opening puts off its reports until a part is used. */
static mr_status open_and_use(trial *t, mr_error *err)
{
    MR_TRY(open_model(t, err));
    if (text_of(t, "text")) MR_TRY(tokenize(t, err));
    if (text_of(t, "chat")) MR_TRY(render(t, err));
    return text_of(t, "device") ? describe(t, err) : MR_OK;
}

static mr_status pull(trial *t, mr_error *err)
{
    MR_TRY(mr_model_pull(&t->text, text_of(t, "model"), NULL, err));
    const json_t *files = json_object_get(t->settings, "files");
    for (size_t i = 0; i < json_array_size(files); i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", t->text, json_string_value(json_array_get(files, i)));
        FILE *file = fopen(path, "re");
        for (int byte; file && (byte = getc(file)) != EOF;) note(t, &byte, sizeof byte);
        if (file) fclose(file);
    }
    return MR_OK;
}

static mr_status constrain(trial *t, mr_error *err)
{
    const char *schema = text_of(t, "schema"), *chat = text_of(t, "chat");
    if (schema) MR_TRY(mr_constraint_from_schema(&t->constraint, t->model, schema, err));
    if (chat) MR_TRY(mr_constraint_from_chat(&t->constraint, t->model, chat, err));
    note(t, &(bool){t->constraint}, sizeof(bool));
    return MR_OK;
}

static mr_status parse(trial *t, mr_error *err)
{
    MR_TRY(mr_reply_parser_create(&t->parser, t->model, text_of(t, "chat"), err));
    const char *rest = text_of(t, "reply"), *text;
    for (size_t piece = 1; piece; rest += piece) {
        piece = strnlen(rest, 24);
        MR_TRY(mr_reply_parser_feed(t->parser, rest, piece, !piece, err));
        size_t length;
        for (mr_part_kind kind; (kind = mr_reply_parser_next(&text, &length, t->parser));) {
            note(t, &kind, sizeof kind);
            note(t, text, length);
        }
    }
    return MR_OK;
}

/* ---- Engines --------------------------------------------------------------------------------- */

/* At least as long as "prompt" says. Each `start` gives another. */
static mr_status make_prompt(size_t *length, trial *t, size_t start, mr_error *err)
{
    *length = MR_MAX(18, number_of(t, "prompt"));
    mr_free(t->ids);
    t->ids = mr_alloc(*length, sizeof *t->ids);
    if (!t->ids) return mr_fail_memory(err);
    for (size_t i = 0; i < *length; i++) t->ids[i] = (int32_t)(mr_mix(mr_mix(start) + i) % 100);
    return MR_OK;
}

static mr_status create_engine(trial *t, mr_error *err)
{
    mr_engine_options options = engine_options(t);
    return mr_engine_create(&t->engine, t->model, &options, err);
}

static mr_status generate(trial *t, mr_error *err)
{
    MR_TRY(constrain(t, err));
    mr_request_options options = {.size = sizeof options,
                                  .max_tokens = 6,
                                  .temperature = 0.8f,
                                  .repetition_penalty = 1.2f,
                                  .logit_bias = &(mr_token_value){3, 1},
                                  .n_logit_bias = 1,
                                  .stop = (const char *[]){"never"},
                                  .n_stop = 1,
                                  .constraint = t->constraint,
                                  .logprobs = true,
                                  .top_logprobs = 2,
                                  .random_drafts = number_of(t, "drafts")};
    size_t batch = MR_MAX(2, number_of(t, "batch")), length;
    for (size_t i = 0; i < batch; i++, options.score_prompt = i == 1) {
        MR_TRY(make_prompt(&length, t, i, err));
        MR_TRY(mr_engine_submit(&t->requests[i], t->engine, t->ids, length, &options, err));
    }
    for (size_t i = 0; i < batch; i++) {
        for (mr_event event = {.size = sizeof event}; event.kind != MR_EVENT_END;) {
            MR_TRY(mr_request_next(&event, t->requests[i], true, err));
            note(t, &event.token, sizeof event.token);
            note(t, event.text, event.length);
        }
    }
    return MR_OK;
}

static mr_status use_session(trial *t, mr_error *err)
{
    static float logits[1 << 12];
    size_t length;
    MR_TRY(make_prompt(&length, t, 0, err));
    MR_TRY(mr_session_create(&t->session, t->engine, err));
    MR_TRY(mr_session_append(NULL, 0, t->session, t->ids, length, err));
    MR_TRY(mr_session_rewind(t->session, 3, err));
    MR_TRY(mr_session_append(logits, 2, t->session, t->ids, 2, err));
    note(t, logits, sizeof logits);
    return MR_OK;
}

/* A fault that creating passes over must not show in the results either. */
static mr_status create_and_use_engine(trial *t, mr_error *err)
{
    MR_TRY(create_engine(t, err));
    return use_session(t, err);
}

/* With the model "draft", or else with the model's MTP head. */
static mr_status speculate(trial *t, mr_error *err)
{
    mr_engine_options options = engine_options(t);
    options.speculate = text_of(t, "draft") ? MR_SPECULATE_OFF : MR_SPECULATE_MTP;
    options.draft_tokens = 2, options.fixed_drafts = true;
    mr_model_options no_weights = {sizeof no_weights, .without_weights = true};
    if (text_of(t, "draft"))
        MR_TRY(mr_model_open(&t->draft, text_of(t, "draft"), &no_weights, err));
    options.draft = t->draft;
    MR_TRY(mr_engine_create(&t->engine, t->model, &options, err));
    return generate(t, err);
}

static mr_status measure(trial *t, mr_error *err)
{
    double busiest;
    MR_TRY(mr_engine_measure_routing(&busiest, t->engine, 8, err));
    return mr_engine_profile(&t->text, t->engine, 1, 1, 8, err);
}

static mr_status describe_system(trial *t, mr_error *err)
{
    mr_engine_options options = engine_options(t);
    return mr_system_describe(&t->text, &options, err);
}

/* ---- Operators ------------------------------------------------------------------------------- */

enum { ROWS = 32, COLUMNS = 64, TOKENS = 2, ARRAY_BYTES = 1 << 12 };

/* "tensors" holds objects with a name, a dtype, a shape, and a place in the file "path". */
static mr_status create_matrix(trial *t, mr_error *err)
{
    const json_t *list = json_object_get(t->settings, "tensors");
    mr_raw_tensor tensors[8] = {0};
    for (size_t i = 0; i < json_array_size(list); i++) {
        mr_raw_tensor *tensor = &tensors[i];
        const trial entry = {.settings = json_array_get(list, i)};
        const json_t *shape = json_object_get(entry.settings, "shape");
        *tensor = (mr_raw_tensor){text_of(&entry, "name"), text_of(&entry, "dtype"),
                                  .length = number_of(&entry, "length"), .path = text_of(t, "path"),
                                  .offset = number_of(&entry, "offset")};
        for (; tensor->rank < (int32_t)json_array_size(shape); tensor->rank++)
            tensor->shape[tensor->rank] = json_integer_value(json_array_get(shape, tensor->rank));
    }
    mr_matrix_options options = {sizeof options,
                                 "m",
                                 ROWS,
                                 COLUMNS,
                                 text_of(t, "quantization"),
                                 tensors,
                                 json_array_size(list),
                                 .quantize = number_of(t, "quantize")};
    return mr_matrix_create(&t->matrix, t->context, &options, err);
}

static mr_status prepare_operators(trial *t, mr_error *err)
{
    static const float NORM[COLUMNS] = {1, 2, 3}, FREQUENCIES[4] = {1, 0.1f};
    mr_linear_options linear = {sizeof linear, {t->matrix}, TOKENS, .norm = {NORM, 1e-6f}};
    mr_rows_options rows = {sizeof rows, COLUMNS, .max_tokens = TOKENS, .norm = {NORM, 1e-6f}};
    mr_attention_options attention = {sizeof attention,
                                      1,
                                      1,
                                      16,
                                      .max_tokens = TOKENS,
                                      .max_context = 16,
                                      .rope_width = 8,
                                      .rope_frequencies = FREQUENCIES,
                                      .fused = true};
    MR_TRY(mr_linear_prepare(&t->operators[0], t->context, &linear, err));
    MR_TRY(mr_rows_prepare(&t->operators[1], t->context, &rows, err));
    return mr_attention_prepare(&t->operators[2], t->context, &attention, err);
}

static mr_status run_operator(trial *t, size_t which, mr_error *err)
{
    mr_operator_arguments arguments = {sizeof arguments, TOKENS,       t->plan,
                                       t->arrays[0],     t->arrays[1], .cache = t->arrays[2]};
    return mr_operator_run(t->operators[which], &arguments, err);
}

static mr_status run_linear(void *t, mr_error *err)
{
    return run_operator(t, 0, err);
}

static mr_status use_operators(trial *t, mr_error *err)
{
    mr_engine_options like = engine_options(t);
    mr_context_options options = {sizeof options, like.device, like.cache_dir, like.threads,
                                  .tuning = like.tuning};
    MR_TRY(mr_context_create(&t->context, &options, err));
    MR_TRY(create_matrix(t, err));
    MR_TRY(prepare_operators(t, err));
    MR_TRY(mr_plan_create(&t->plan, t->context, 1, 0, err));
    MR_TRY(mr_plan_set(t->plan, &(mr_plan_sequence){0, TOKENS, (int32_t[]){0}, 1}, 1, err));

    char result[ARRAY_BYTES] = {0};
    for (size_t i = 0; i < MR_COUNT(t->arrays); i++)
        MR_TRY(mr_context_allocate(&t->arrays[i], t->context, ARRAY_BYTES, err));
    MR_TRY(
        mr_context_fill_random(t->context, t->arrays[0], MR_DTYPE_BF16, ARRAY_BYTES / 2, 1, err));
    MR_TRY(mr_context_copy_in(t->context, t->arrays[1], result, ARRAY_BYTES, err));
    mr_file_range range = {text_of(t, "path"), 0, 8, t->arrays[2]};
    MR_TRY(mr_context_upload(t->context, &range, 1, err));
    for (size_t i = 0; i < MR_COUNT(t->operators); i++) {
        MR_TRY(run_operator(t, i, err));
        MR_TRY(mr_context_copy_out(t->context, result, t->arrays[1], ARRAY_BYTES, err));
        note(t, result, ARRAY_BYTES);
    }
    return mr_context_time(&(double){0}, t->context, run_linear, t, 1, err);
}

/* ---- The list -------------------------------------------------------------------------------- */

const scenario *find_scenario(const json_t *settings)
{
    static const scenario SCENARIOS[] = {
        {"open", ON_NOTHING, open_and_use},
        {"pull", ON_NOTHING, pull},
        {"system", ON_NOTHING, describe_system},
        {"operators", ON_NOTHING, use_operators},
        {"tokenize", ON_MODEL, tokenize},
        {"render", ON_MODEL, render},
        {"constrain", ON_MODEL, constrain},
        {"parse", ON_MODEL, parse},
        {"engine", ON_MODEL, create_and_use_engine},
        {"speculate", ON_MODEL, speculate},
        {"generate", ON_ENGINE, generate},
        {"session", ON_ENGINE, use_session},
        {"measure", ON_ENGINE, measure},
        {"serve", ON_ENGINE, serve},
    };
    const char *name = json_string_value(json_object_get(settings, "scenario"));
    for (size_t i = 0; name && i < MR_COUNT(SCENARIOS); i++)
        if (!strcmp(name, SCENARIOS[i].name)) return &SCENARIOS[i];
    return NULL;
}

mr_status lay_ground(trial *t, ground wanted, mr_error *err)
{
    if (wanted == ON_NOTHING) return MR_OK;
    MR_TRY(open_model(t, err));
    const char *bytes; /* asking for these waits for the thread that reads the text */
    mr_model_token_bytes(&bytes, &(size_t){0}, t->model, 0, NULL);
    return wanted == ON_ENGINE ? create_engine(t, err) : MR_OK;
}

void clear_trial(trial *t, ground kept)
{
    for (size_t i = 0; i < MR_COUNT(t->operators); i++) mr_operator_free(t->operators[i]);
    for (size_t i = 0; t->context && i < MR_COUNT(t->arrays); i++)
        mr_context_release(t->context, t->arrays[i]);
    mr_plan_free(t->plan);
    mr_matrix_free(t->matrix);
    mr_context_free(t->context);

    mr_session_free(t->session);
    for (size_t i = 0; i < MR_COUNT(t->requests); i++) mr_request_free(t->requests[i]);
    mr_reply_parser_free(t->parser);
    mr_constraint_free(t->constraint);
    mr_free(t->ids);
    mr_free(t->text);
    if (kept < ON_ENGINE) mr_engine_free(t->engine);
    mr_model_free(t->draft);
    if (kept < ON_MODEL) mr_model_free(t->model);
    *t = (trial){.settings = t->settings,
                 .model = kept < ON_MODEL ? NULL : t->model,
                 .engine = kept < ON_ENGINE ? NULL : t->engine};
}
