/* Loads a tokenizer, and looks up single tokens. */
#include "text/tokenizer/pipeline.h"

#include "base/error.h"
#include "base/file.h"
#include "text/tokenizer/gguf/merges.h"
#include "text/tokenizer/gguf/settings.h"

/* Loads all but the model. On failure, `*stage` is the key of the stage at fault. */
static mr_status load_stages(mr_tokenizer *t, const char **stage, mr_error *err)
{
    const json_t *root = t->settings;
    *stage = "normalizer";
    MR_TRY(mr_normalizer_load(&t->normalizer, json_object_get(root, *stage), err));
    *stage = "added_tokens";
    MR_TRY(mr_added_tokens_load(&t->added, json_object_get(root, *stage), &t->bpe.vocab,
                                &t->normalizer, t->config.split_special, err));
    *stage = "pre_tokenizer";
    MR_TRY(mr_pre_tokenizer_load(&t->pre, json_object_get(root, *stage), err));
    *stage = "post_processor";
    MR_TRY(mr_post_processor_load(&t->post, json_object_get(root, *stage), err));
    *stage = "decoder";
    return mr_token_decoder_load(&t->decoder, json_object_get(root, *stage), &t->bpe.vocab,
                                 &t->added, err);
}

static mr_status parse(mr_tokenizer *t, mr_slice text, const char *folder, const char *path,
                       mr_error *err)
{
    mr_tokenizer_file file;
    MR_TRY(mr_tokenizer_file_parse(&file, text, path, err));
    t->settings = file.settings;
    const char *stage = "model";
    mr_status status = mr_bpe_load(&t->bpe, &file, err);
    if (status == MR_OK) {
        MR_TRY(mr_tokenizer_config_apply(&t->config, t->settings, &t->bpe.vocab, folder, err));
        status = load_stages(t, &stage, err);
    }
    if (status != MR_OK) mr_error_prefix(err, "%s: %s", path, stage);
    return status;
}

mr_status mr_tokenizer_load(mr_tokenizer **out, const char *folder, mr_error *err)
{
    *out = NULL;
    char *text = NULL;
    size_t length;
    char *path = mr_format("%s/tokenizer.json", folder);
    mr_tokenizer *tokenizer = mr_alloc(1, sizeof *tokenizer);
    mr_status status =
        path && tokenizer ? mr_file_read_text(&text, &length, path, err) : mr_fail_memory(err);
    if (status == MR_OK) status = parse(tokenizer, (mr_slice){text, length}, folder, path, err);
    mr_free(text);
    mr_free(path);
    if (status == MR_OK)
        *out = tokenizer;
    else
        mr_tokenizer_free(tokenizer);
    return status;
}

static mr_status translate(mr_tokenizer *t, const mr_gguf_tokens *tokens, const mr_gguf *gguf,
                           mr_error *err)
{
    MR_TRY(mr_gguf_tokenizer_settings(&t->settings, tokens, gguf, err));
    MR_TRY(mr_bpe_load_gguf(&t->bpe, json_object_get(t->settings, "model"), tokens, gguf, err));
    int32_t unknown = t->bpe.unknown_id;
    t->config.unknown_is_boundary =
        unknown >= 0 && (unknown == tokens->ids[MR_GGUF_BOS] || tokens->by_id[unknown].ends_reply);
    const char *stage;
    mr_status status = load_stages(t, &stage, err);
    if (status != MR_OK)
        mr_error_prefix(err, "%s: " MR_GGUF_TOKENIZER "tokens: %s", mr_gguf_path(gguf), stage);
    return status;
}

mr_status mr_tokenizer_load_gguf(mr_tokenizer **out, const mr_gguf *gguf, mr_error *err)
{
    *out = NULL;
    mr_gguf_tokens tokens;
    mr_tokenizer *tokenizer = NULL;
    mr_status status = mr_gguf_tokens_read(&tokens, gguf, err);
    if (status == MR_OK && (tokens.model.length || tokens.count)) {
        tokenizer = mr_alloc(1, sizeof *tokenizer);
        status = tokenizer ? translate(tokenizer, &tokens, gguf, err) : mr_fail_memory(err);
    }
    mr_free(tokens.by_id);
    if (status == MR_OK)
        *out = tokenizer;
    else
        mr_tokenizer_free(tokenizer);
    return status;
}

void mr_tokenizer_free(mr_tokenizer *tokenizer)
{
    if (!tokenizer) return;
    mr_token_decoder_release(&tokenizer->decoder);
    mr_post_processor_release(&tokenizer->post);
    mr_bpe_release(&tokenizer->bpe);
    mr_pre_tokenizer_release(&tokenizer->pre);
    mr_normalizer_release(&tokenizer->normalizer);
    mr_added_tokens_release(&tokenizer->added);
    json_decref(tokenizer->config.end_token);
    json_decref(tokenizer->settings);
    mr_free(tokenizer);
}

int32_t mr_tokenizer_size(const mr_tokenizer *tokenizer)
{
    return tokenizer->decoder.n_tokens;
}

int32_t mr_tokenizer_end_token(const mr_tokenizer *tokenizer)
{
    return mr_vocab_find(&tokenizer->added.by_content, mr_json_slice(tokenizer->config.end_token));
}

const char *mr_tokenizer_bytes(size_t *length, const mr_tokenizer *tokenizer, int32_t id)
{
    const mr_token_text *token = mr_token_decoder_find(&tokenizer->decoder, id);
    mr_slice bytes =
        token ? mr_token_decoder_bytes(&tokenizer->decoder, token->middle) : mr_slice_of("");
    *length = bytes.length;
    return bytes.data;
}

bool mr_tokenizer_is_special(const mr_tokenizer *tokenizer, int32_t id)
{
    const mr_token_text *token = mr_token_decoder_find(&tokenizer->decoder, id);
    return token && token->special;
}

bool mr_tokenizer_is_added(const mr_tokenizer *tokenizer, int32_t id)
{
    const mr_token_text *token = mr_token_decoder_find(&tokenizer->decoder, id);
    return token && token->added;
}
