/* The tokens of a GGUF file, with their types and roles. The tokenizer, the chat template's
 * variables and the end tokens all come from these. */
#pragma once

#include "checkpoint/gguf.h"
#include "text/slice.h"

#define MR_GGUF_TOKENIZER "tokenizer.ggml." /* begins the keys */

/* The format's numbers. */
typedef enum mr_gguf_token_type {
    MR_GGUF_TOKEN_NORMAL = 1,
    MR_GGUF_TOKEN_UNKNOWN,
    MR_GGUF_TOKEN_CONTROL,
    MR_GGUF_TOKEN_USER_DEFINED, /* an added token that is not special */
    MR_GGUF_TOKEN_UNUSED,       /* pads the vocabulary, and has no text */
    MR_GGUF_TOKEN_BYTE,
} mr_gguf_token_type;

typedef struct mr_gguf_token {
    mr_slice spelling; /* UTF-8, in the file's header */
    mr_gguf_token_type type;
    bool ends_reply;
} mr_gguf_token;

typedef enum mr_gguf_role {
    MR_GGUF_BOS,
    MR_GGUF_EOS,
    MR_GGUF_EOT,
    MR_GGUF_EOM,
    MR_GGUF_UNK,
    MR_GGUF_SEP,
    MR_GGUF_PAD,
    MR_GGUF_MASK,
    MR_GGUF_N_ROLES,
} mr_gguf_role;

typedef struct mr_gguf_tokens {
    mr_slice model;               /* the kind of tokenizer; empty if the file has none */
    mr_gguf_token *by_id;         /* for mr_free(), even after a failure */
    int32_t count;                /* 0 if the file lists none */
    int32_t ids[MR_GGUF_N_ROLES]; /* or -1; below `count`, unless that is 0 */
} mr_gguf_tokens;

mr_status mr_gguf_tokens_read(mr_gguf_tokens *tokens, const mr_gguf *gguf, mr_error *err);

/* Empty if no token has the role. */
mr_slice mr_gguf_role_spelling(const mr_gguf_tokens *tokens, mr_gguf_role role);

/* An array with one element for each token, or NULL if the key is absent. */
mr_status mr_gguf_token_array(const mr_gguf_value **out, const mr_gguf_tokens *tokens,
                              const mr_gguf *gguf, const char *key, mr_gguf_kind kind,
                              mr_error *err);

/* Empty if the key is absent. */
mr_status mr_gguf_slice(mr_slice *out, const mr_gguf *gguf, const char *key, mr_error *err);

/* mr_fail() with the file's path first. */
#define mr_gguf_fail(err, status, gguf, format, ...)                                               \
    mr_fail((err), (status), "%s: " format, mr_gguf_path(gguf), __VA_ARGS__)
