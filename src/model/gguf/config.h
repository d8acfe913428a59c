/* The config.json that a GGUF file stands for. */
#pragma once

#include "base/json.h"
#include "checkpoint/gguf.h"

/* A key that would change the model's answer is translated, or refused by name. */
mr_status mr_gguf_config(json_t **out, const mr_gguf *gguf, mr_error *err);
