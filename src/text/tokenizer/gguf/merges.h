/* Loads the BPE model from a GGUF file: its vocabulary, and its merges or SentencePiece scores. */
#pragma once

#include "text/tokenizer/bpe.h"
#include "text/tokenizer/gguf/tokens.h"

/* As mr_bpe_load(). `model` is that part of mr_gguf_tokenizer_settings(). */
mr_status mr_bpe_load_gguf(mr_bpe *bpe, const json_t *model, const mr_gguf_tokens *tokens,
                           const mr_gguf *gguf, mr_error *err);
