/* mr_model_options' overrides of config.json and generation_config.json. */
#pragma once

#include "base/json.h"

/* Reads the option `name`, which is a JSON object as text. NULL gives NULL. */
mr_status mr_overrides_parse(json_t **out, const char *text, const char *name, mr_error *err);

/* Merges as vLLM does: a key replaces the file's, but "text_config" is merged recursively.
 *
 * No override is lost to the file's layout. The text model's keys may be given with or without
 * "text_config", and a setting that has two spellings replaces the file's under either.
 * `overrides` may be NULL, and is of no further use. */
mr_status mr_overrides_apply(json_t *config, json_t *overrides, mr_error *err);
