/* RoPE's scaling, from a GGUF file's keys and its tensors of frequency factors. */
#pragma once

#include "model/gguf/config_keys.h"

/* Sets "rope_scaling" in `config`, if there is any. `width` values of a head are rotated, and
 * `truncate` is YaRN's setting where the file has none. */
void mr_gguf_rope_scaling(json_t *config, mr_gguf_keys *keys, int32_t width, bool truncate);
