/* Translates a GGUF file's sampling defaults and end tokens to a generation_config.json. */
#pragma once

#include "base/json.h"
#include "checkpoint/gguf.h"

/* A key under general.sampling is obeyed or refused, unless `overrides`, which may be NULL, has a
 * null under its name. */
mr_status mr_gguf_generation(json_t **out, const mr_gguf *gguf, const json_t *overrides,
                             mr_error *err);

/* Whether this override is such a null. `gguf` may be NULL. */
bool mr_gguf_generation_drops(const mr_gguf *gguf, const char *key, const json_t *value);
