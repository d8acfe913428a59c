/* The stages of a tokenizer. Text passes through them in the same order as in Hugging Face
 * tokenizers:
 *
 *   raw added tokens -> normaliser -> normalised added tokens -> pre-tokenizer -> BPE
 *
 * "truncation" and "padding" are for training, and are ignored: a prompt is never truncated. */
#pragma once

#include "text/tokenizer.h"
#include "text/tokenizer/config.h"
#include "text/tokenizer/stages/decoder.h"
#include "text/tokenizer/stages/post_processor.h"
#include "text/tokenizer/stages/pre_tokenizer.h"

struct mr_tokenizer {
    json_t *settings; /* the stages point into its strings */
    mr_tokenizer_config config;
    mr_added_tokens added;
    mr_normalizer normalizer;
    mr_pre_tokenizer pre;
    mr_bpe bpe;
    mr_post_processor post;
    mr_token_decoder decoder;
};
