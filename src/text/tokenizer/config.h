/* Applies the changes that transformers makes to tokenizer.json because of tokenizer_config.json
 * and related files. They are made to the parsed JSON, before the stages read it. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/vocab.h"

/* Settings from those files that have no key in tokenizer.json. */
typedef struct mr_tokenizer_config {
    bool split_special;       /* special tokens are not searched for */
    bool unknown_is_boundary; /* the BPE model's unk_token is the BOS or the EOS too */
    json_t *end_token;        /* the content of the EOS, which is empty if there is none; owned */
} mr_tokenizer_config;

/* Applies the folder's tokenizer_config.json and the older files that it replaced. Messages name
 * the file. */
mr_status mr_tokenizer_config_apply(mr_tokenizer_config *out, json_t *settings,
                                    const mr_vocab *vocab, const char *folder, mr_error *err);

enum { MR_N_TOKEN_ROLES = 7 }; /* BOS, EOS, unknown, separator, padding, classifier and mask */

/* A tokenizer class of transformers, such as LlamaTokenizer, which overrides parts of the
 * pipeline. */
typedef struct mr_tokenizer_class {
    const char *name;
    const char *default_tokens[MR_N_TOKEN_ROLES];
    /* What adds it. */
    enum { MR_CLASS_FIXED, MR_CLASS_METASPACE, MR_CLASS_BYTE_LEVEL } prefix_space;
    bool resets_flags; /* resets the flags of every special token that the config names */
} mr_tokenizer_class;

/* The part of mr_tokenizer_config_apply() that updates "added_tokens". `config` and `class` may be
 * NULL. */
mr_status mr_tokenizer_config_add_tokens(mr_tokenizer_config *out, json_t *settings,
                                         const mr_vocab *vocab, json_t *config,
                                         const mr_tokenizer_class *class, const char *folder,
                                         mr_error *err);
