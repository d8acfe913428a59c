/* Which GGUF file a folder or a hub name stands for. `names` is a list of files, as in shards.h.
 * The result is one of them, or the first part of their split set, for mr_free(). Side files, such
 * as a vision tower or an importance matrix, are not models. */
#pragma once

#include "base/json.h"

bool mr_gguf_is_among(json_t *names);

/* Whether there are GGUF files, and no safetensors or adapter, which would come before them. */
bool mr_gguf_is_only_format(json_t *names);

/* Picks the only model of a local folder. */
mr_status mr_gguf_choose_lone(char **file, json_t *names, const char *folder, mr_error *err);

/* Picks the model whose path holds `tag` as a word, in any case, or whose path it is. An empty tag
 * takes Q4_K_M, or else Q8_0, or else the first. Messages call the repository "it". */
mr_status mr_gguf_choose_tagged(char **file, json_t *names, const char *tag, mr_error *err);
