/* Finds and downloads models by their Hugging Face Hub name, "owner/model[:tag][@revision]", in the
 * cache that huggingface_hub also uses. `options` is never NULL here. Paths are for mr_free(). */
#pragma once

#include "millrace.h"

/* Gives the snapshot folder of the cached revision, or else of the latest, with the configs,
 * tokenizer and template in it. Uses no network if all that `options` asks for is cached, and falls
 * back on the cache if the hub cannot be reached. For a name that stands for a GGUF file, fetches
 * that whole and gives its path instead. */
mr_status mr_hub_fetch_text(char **path, const char *name, const mr_model_options *options,
                            mr_error *err);

/* Adds whatever weights that folder lacks. */
mr_status mr_hub_fetch_weights(const char *folder, const char *name,
                               const mr_model_options *options, mr_error *err);

/* Fetches the latest revision. The one that was cached stays in use until this one is whole. */
mr_status mr_hub_pull(char **path, const char *name, const mr_model_options *options,
                      mr_error *err);
