/* A model's text: encoding, decoding and chat. */
#include "base/error.h"
#include "base/file.h"
#include "base/threads.h"
#include "model/handle.h"

/* ---- Loading ---- */

static mr_status folder_has(bool *has, const char *folder, const char *name, mr_error *err)
{
    char *path = mr_format("%s/%s", folder, name);
    if (!path) return mr_fail_memory(err);
    *has = mr_is_entry(path);
    mr_free(path);
    return MR_OK;
}

static mr_status load_gguf_tokenizer(mr_model_text *text, mr_error *err)
{
    MR_TRY(mr_tokenizer_load_gguf(&text->tokenizer, text->gguf, err));
    if (text->tokenizer) return MR_OK;
    text->lacks_tokenizer = true;
    return mr_fail(err, MR_ERR_UNSUPPORTED, "%s has no tokenizer (tokenizer.ggml.tokens)",
                   text->folder);
}

static mr_status load_tokenizer(mr_model_text *text, mr_error *err)
{
#define CONVERT                                                                                    \
    "write it with transformers' AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
    static const char *const OTHER_FORMATS[] = {"tokenizer.model", "vocab.json",   "tekken.json",
                                                "tiktoken.model",  "spiece.model", "vocab.txt"};
    if (text->gguf) return load_gguf_tokenizer(text, err);
    bool has;
    MR_TRY(folder_has(&has, text->folder, "tokenizer.json", err));
    if (has) return mr_tokenizer_load(&text->tokenizer, text->folder, err);
    for (size_t i = 0; i < MR_COUNT(OTHER_FORMATS); i++) {
        MR_TRY(folder_has(&has, text->folder, OTHER_FORMATS[i], err));
        if (has)
            return mr_fail(err, MR_ERR_UNSUPPORTED,
                           "%s/tokenizer.json is missing, and Millrace does not read %s; " CONVERT,
                           text->folder, OTHER_FORMATS[i]);
    }
    text->lacks_tokenizer = true;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "%s/tokenizer.json is missing; download it, or " CONVERT, text->folder);
}

static mr_status load_template(mr_model_text *text, mr_error *err)
{
    MR_TRY(mr_chat_template_load(&text->chat_template, text->folder, text->gguf,
                                 text->template_source, text->tokenizer, err));
    if (text->chat_template) return MR_OK;
    text->lacks_template = true;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "%s has no chat template; supply one, or use a raw prompt", text->folder);
}

static void *load_text(void *context)
{
    mr_model_text *text = context;
    if (load_tokenizer(text, &text->tokenizer_fault) == MR_OK)
        mr_generation_add_end_token(text->generation, mr_tokenizer_end_token(text->tokenizer));
    load_template(text, &text->template_fault);
    return NULL;
}

/* A child of fork() has none of its parent's threads, so fork() first waits for those that load. */
static pthread_mutex_t loading_lock = PTHREAD_MUTEX_INITIALIZER;
static mr_model_text *loading;
static bool fork_waits;

static void lock_and_join(void)
{
    pthread_mutex_lock(&loading_lock);
    while (loading) {
        mr_model_text *text = loading;
        loading = text->next;
        pthread_join(text->thread, NULL);
        text->ready = true;
    }
}

static void unlock(void)
{
    pthread_mutex_unlock(&loading_lock);
}

static void watch_fork(void)
{
    fork_waits = pthread_atfork(lock_and_join, unlock, unlock) == 0;
}

static bool start_thread(mr_model_text *text)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_fork);
    pthread_mutex_lock(&loading_lock);
    bool started = fork_waits && mr_thread_start(&text->thread, load_text, text) == 0;
    if (started) {
        text->next = loading;
        loading = text;
    }
    unlock();
    return started;
}

mr_status mr_model_text_start(mr_model_text *text, const char *folder, const mr_gguf *gguf,
                              const char *template_source, mr_generation *generation, mr_error *err)
{
    char *source = template_source ? mr_copy_string(template_source) : NULL;
    if (template_source && !source) return mr_fail_memory(err);
    *text = (mr_model_text){
        .folder = folder, .gguf = gguf, .template_source = source, .generation = generation};
    if (start_thread(text)) return MR_OK;
    load_text(text);
    text->ready = true;
    return MR_OK;
}

static const mr_model_text *wait_for(mr_model_text *text)
{
    if (!text->ready) {
        lock_and_join();
        unlock();
    }
    return text;
}

void mr_model_text_release(mr_model_text *text)
{
    if (!text->folder) return;
    wait_for(text);
    mr_tokenizer_free(text->tokenizer);
    mr_chat_template_free(text->chat_template);
    mr_free(text->template_source);
}

mr_status mr_model_check_text(bool *has_tokenizer, bool *has_template, mr_model *model,
                              mr_error *err)
{
    *has_tokenizer = *has_template = false;
    if (!model) return mr_fail(err, MR_ERR_ARGUMENT, "the model is NULL");
    const mr_model_text *text = wait_for(&model->text);
    *has_tokenizer = text->tokenizer != NULL;
    *has_template = text->chat_template != NULL;
    if (!*has_tokenizer && !text->lacks_tokenizer)
        return mr_fail_again(err, &text->tokenizer_fault);
    if (!*has_template && !text->lacks_template) return mr_fail_again(err, &text->template_fault);
    return MR_OK;
}

mr_status mr_model_tokenizer(const mr_tokenizer **out, mr_model *model, mr_error *err)
{
    *out = NULL;
    if (!model) return mr_fail(err, MR_ERR_ARGUMENT, "the model is NULL");
    *out = wait_for(&model->text)->tokenizer;
    return *out ? MR_OK : mr_fail_again(err, &model->text.tokenizer_fault);
}

mr_status mr_model_chat_template(const mr_chat_template **out, mr_model *model, mr_error *err)
{
    *out = NULL;
    if (!model) return mr_fail(err, MR_ERR_ARGUMENT, "the model is NULL");
    *out = wait_for(&model->text)->chat_template;
    return *out ? MR_OK : mr_fail_again(err, &model->text.template_fault);
}

/* ---- Encoding and decoding ---- */

mr_status mr_model_encode_within(int32_t **ids, size_t *n_ids, mr_model *model, const char *text,
                                 size_t length, bool add_special, size_t max_tokens, mr_error *err)
{
    const mr_tokenizer *tokenizer;
    *ids = NULL;
    *n_ids = 0;
    if (!text && length) return mr_fail(err, MR_ERR_ARGUMENT, "the text is NULL");
    MR_TRY(mr_model_tokenizer(&tokenizer, model, err));
    mr_encode_options options = {.add_special = add_special, .max_tokens = max_tokens};
    return mr_tokenizer_encode_with(ids, n_ids, tokenizer, text ? text : "", length, &options, err);
}

mr_status mr_model_encode(int32_t **ids, size_t *n_ids, mr_model *model, const char *text,
                          size_t length, bool add_special, mr_error *err)
{
    return mr_model_encode_within(ids, n_ids, model, text, length, add_special, 0, err);
}

/* Hands a finished text to the caller, who may not want its length. */
static mr_status give_text(char **text, size_t *length, mr_buffer *buffer, mr_error *err)
{
    size_t written = buffer->length;
    *text = mr_buffer_take(buffer);
    if (!*text) return mr_fail_memory(err);
    if (length) *length = written;
    return MR_OK;
}

/* A model may have more logits than its tokenizer has tokens. Those ids are real, and silent. */
static mr_status check_id(int32_t id, const mr_model *model, const mr_tokenizer *tokenizer,
                          mr_error *err)
{
    int32_t limit = MR_MAX(mr_tokenizer_size(tokenizer), model->architecture.vocabulary);
    if (id >= 0 && id < limit) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "token id %d is outside the vocabulary of %d", id, limit);
}

mr_status mr_model_decode(char **text, size_t *length, mr_model *model, const int32_t *ids,
                          size_t n_ids, bool keep_special, mr_error *err)
{
    mr_detokenizer state = {.keep_special = keep_special};
    *text = NULL;
    if (length) *length = 0;
    if (!ids && n_ids) return mr_fail(err, MR_ERR_ARGUMENT, "the token ids are NULL");
    MR_TRY(mr_model_tokenizer(&state.tokenizer, model, err));
    for (size_t i = 0; i < n_ids; i++) MR_TRY(check_id(ids[i], model, state.tokenizer, err));

    mr_buffer decoded = {0};
    for (size_t i = 0; i < n_ids; i++) mr_detokenizer_push(&decoded, &state, ids[i]);
    mr_detokenizer_finish(&decoded, &state);
    return give_text(text, length, &decoded, err);
}

mr_status mr_model_token_bytes(const char **bytes, size_t *length, mr_model *model, int32_t id,
                               mr_error *err)
{
    const mr_tokenizer *tokenizer;
    *bytes = NULL;
    *length = 0;
    MR_TRY(mr_model_tokenizer(&tokenizer, model, err));
    *bytes = mr_tokenizer_bytes(length, tokenizer, id);
    return MR_OK;
}
