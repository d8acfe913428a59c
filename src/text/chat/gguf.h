/* Finds the chat templates and special tokens among a GGUF file's keys. */
#pragma once

#include "base/json.h"
#include "checkpoint/gguf.h"

/* As mr_chat_files_read(). */
mr_status mr_chat_gguf_read(json_t **templates, json_t **tokens, const mr_gguf *gguf,
                            mr_error *err);
