#include "text/tokenizer/gguf/tokens.h"

#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "text/tokenizer/vocab.h"

#define TOKENS MR_GGUF_TOKENIZER "tokens"
#define TYPES MR_GGUF_TOKENIZER "token_type"

mr_status mr_gguf_slice(mr_slice *out, const mr_gguf *gguf, const char *key, mr_error *err)
{
    mr_gguf_string text = {"", 0};
    MR_TRY(mr_gguf_text(&text, gguf, key, err));
    *out = (mr_slice){text.data, text.length};
    if (mr_utf8_valid_length(text.data, text.length) == text.length) return MR_OK;
    return mr_gguf_fail(err, MR_ERR_FORMAT, gguf, "%s is not UTF-8", key);
}

mr_status mr_gguf_token_array(const mr_gguf_value **out, const mr_gguf_tokens *tokens,
                              const mr_gguf *gguf, const char *key, mr_gguf_kind kind,
                              mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_gguf_array(out, gguf, key, kind, err));
    if (!*out || (*out)->count == (size_t)tokens->count) return MR_OK;
    return mr_gguf_fail(err, MR_ERR_FORMAT, gguf, "%s has %zu elements, but " TOKENS " has %d", key,
                        (*out)->count, tokens->count);
}

/* The converter fills gaps with "[PAD<id>]", which older files give the type of an added token. */
static bool fills_gap(const mr_gguf_token *token, int32_t id)
{
    if (token->type == MR_GGUF_TOKEN_NORMAL) return false;
    char filler[sizeof "[PAD-2147483648]"];
    snprintf(filler, sizeof filler, "[PAD%d]", id);
    return mr_slice_is(token->spelling, filler);
}

static mr_status read_list(mr_gguf_tokens *tokens, const mr_gguf *gguf, mr_error *err)
{
    const mr_gguf_value *list = NULL, *types;
    MR_TRY(mr_gguf_array(&list, gguf, TOKENS, MR_GGUF_STRING, err));
    if (!list || !list->count) return MR_OK;
    if (list->count > MR_ID_LIMIT)
        return mr_gguf_fail(err, MR_ERR_UNSUPPORTED, gguf,
                            TOKENS " has more than the limit of %d tokens", MR_ID_LIMIT);
    tokens->by_id = mr_alloc(list->count, sizeof *tokens->by_id);
    if (!tokens->by_id) return mr_fail_memory(err);
    tokens->count = (int32_t)list->count;
    MR_TRY(mr_gguf_token_array(&types, tokens, gguf, TYPES, MR_GGUF_INTEGER, err));

    const uint8_t *cursor = list->data;
    for (int32_t id = 0; id < tokens->count; id++) {
        mr_gguf_string text = mr_gguf_next_string(&cursor);
        if (mr_utf8_valid_length(text.data, text.length) < text.length)
            return mr_gguf_fail(err, MR_ERR_FORMAT, gguf, TOKENS "[%d] is not UTF-8", id);
        double type = types ? mr_gguf_number_at(types, id) : MR_GGUF_TOKEN_NORMAL;
        if (type < MR_GGUF_TOKEN_NORMAL || type > MR_GGUF_TOKEN_BYTE)
            return mr_gguf_fail(err, MR_ERR_FORMAT, gguf,
                                TYPES "[%d] is %g, but must be from 1 to 6", id, type);
        mr_gguf_token *token = &tokens->by_id[id];
        *token = (mr_gguf_token){.spelling = {text.data, text.length}, .type = (int)type};
        if (!text.length || fills_gap(token, id)) token->type = MR_GGUF_TOKEN_UNUSED;
    }
    return MR_OK;
}

static mr_status read_roles(mr_gguf_tokens *tokens, const mr_gguf *gguf, mr_error *err)
{
    static const struct {
        const char *key;
        int32_t in_sentencepiece; /* if the key is absent */
    } ROLES[MR_GGUF_N_ROLES] = {
        [MR_GGUF_BOS] = {MR_GGUF_TOKENIZER "bos_token_id", 1},
        [MR_GGUF_EOS] = {MR_GGUF_TOKENIZER "eos_token_id", 2},
        [MR_GGUF_EOT] = {MR_GGUF_TOKENIZER "eot_token_id", -1},
        [MR_GGUF_EOM] = {MR_GGUF_TOKENIZER "eom_token_id", -1},
        [MR_GGUF_UNK] = {MR_GGUF_TOKENIZER "unknown_token_id", 0},
        [MR_GGUF_SEP] = {MR_GGUF_TOKENIZER "seperator_token_id", -1}, /* the format's spelling */
        [MR_GGUF_PAD] = {MR_GGUF_TOKENIZER "padding_token_id", -1},
        [MR_GGUF_MASK] = {MR_GGUF_TOKENIZER "mask_token_id", -1},
    };
    bool has_defaults = mr_slice_is(tokens->model, "llama") && tokens->count > 2;
    int32_t limit = tokens->count ? tokens->count : MR_ID_LIMIT;
    for (int role = 0; role < MR_GGUF_N_ROLES; role++) {
        int64_t id = has_defaults ? ROLES[role].in_sentencepiece : -1;
        MR_TRY(mr_gguf_integer(&id, gguf, ROLES[role].key, err));
        if (id == UINT32_MAX) id = -1; /* "none", in an unsigned key */
        if (id < -1 || id >= limit)
            return mr_gguf_fail(err, MR_ERR_FORMAT, gguf, "%s is %lld, but must be from 0 to %d",
                                ROLES[role].key, (long long)id, limit - 1);
        tokens->ids[role] = (int32_t)id;
    }
    return MR_OK;
}

/* A key holds one id, where generation_config.json had a list. The others go by their spelling. */
static void mark_ends(mr_gguf_tokens *tokens)
{
    static const char *const ENDS[] = {"<|eot_id|>",    "<|eom_id|>",       "<|end_of_text|>",
                                       "<|im_end|>",    "<|endoftext|>",    "<eos>",
                                       "<end_of_turn>", "<turn|>",          "<|return|>",
                                       "<|call|>",      "<|tool_response>", "<|eot|>"};
    mr_gguf_token *end = NULL, *eom = NULL;
    bool is_harmony = false; /* gpt-oss's format, in which <|end|> ends only one part of a reply */
    bool has_messages = false; /* likewise <|eom|> in Muse Glimmer's, but not in Llama 4's */
    for (int32_t id = 0; id < tokens->count; id++) {
        mr_gguf_token *token = &tokens->by_id[id];
        token->ends_reply = id == tokens->ids[MR_GGUF_EOS] || id == tokens->ids[MR_GGUF_EOT] ||
                            id == tokens->ids[MR_GGUF_EOM];
        if (!mr_slice_starts(token->spelling, mr_slice_of("<"))) continue;
        for (size_t i = 0; i < MR_COUNT(ENDS); i++)
            token->ends_reply |= mr_slice_is(token->spelling, ENDS[i]);
        is_harmony |= mr_slice_is(token->spelling, "<|return|>");
        if (mr_slice_is(token->spelling, "<|end|>")) end = token;
        has_messages |= mr_slice_is(token->spelling, "<|message|>");
        if (mr_slice_is(token->spelling, "<|eom|>")) eom = token;
    }
    if (eom) eom->ends_reply = !has_messages;
    if (end) end->ends_reply = !is_harmony;
}

mr_status mr_gguf_tokens_read(mr_gguf_tokens *tokens, const mr_gguf *gguf, mr_error *err)
{
    *tokens = (mr_gguf_tokens){0};
    MR_TRY(mr_gguf_slice(&tokens->model, gguf, MR_GGUF_TOKENIZER "model", err));
    if (mr_slice_is(tokens->model, "none") || mr_slice_is(tokens->model, "no_vocab"))
        tokens->model.length = 0;
    MR_TRY(read_list(tokens, gguf, err));
    MR_TRY(read_roles(tokens, gguf, err));
    mark_ends(tokens);
    return MR_OK;
}

mr_slice mr_gguf_role_spelling(const mr_gguf_tokens *tokens, mr_gguf_role role)
{
    int32_t id = tokens->ids[role];
    return id >= 0 && id < tokens->count ? tokens->by_id[id].spelling : mr_slice_of("");
}
