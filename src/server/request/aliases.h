/* Other names for fields that we implement: vLLM's former ones, SGLang's, llama.cpp's and
 * OpenRouter's. */
#pragma once

#include "server/fields.h"

/* json_equal(), but 1 is also 1.0. */
bool api_same_value(const json_t *a, const json_t *b);

/* Copies each alias's value to the field that it stands for. Two that conflict are a 400. */
void api_resolve_aliases(api_fields fields);

/* Makes an error about a field that was given by an alias blame the alias. */
void api_blame_alias(api_fields fields);
