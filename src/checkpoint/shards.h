/* Which of a model's files hold its weights. The choice is the same for a folder and for a hub
 * repository, so it is made from a list of names. A list is the keys of a JSON object. */
#pragma once

#include "base/json.h"

#define MR_SINGLE_SHARD "model.safetensors"
#define MR_SHARD_INDEX "model.safetensors.index.json"
#define MR_ADAPTER_CONFIG "adapter_config.json"

/* Quantisers copy an MTP head, which they do not load, to one of these files. It then stands beside
 * a single shard, or may be missing from the index. */
static const char *const MR_MTP_SHARDS[] = {"model_mtp.safetensors", "mtp.safetensors"};

/* Lists what is directly in a folder. */
mr_status mr_list_folder(json_t **names, const char *folder, mr_error *err);

/* Fails if any of `names` belongs to an adapter, since the weights alone are then not the model. */
mr_status mr_refuse_adapter(json_t *names, const char *place, mr_error *err);

/* Picks the one safetensors file, or the index of several, among `names`. Failing that, says what
 * is there instead. The result lives as long as `names` and `config`; `place` is for messages. */
mr_status mr_shards_choose(const char **entry, json_t *names, const json_t *config,
                           const char *place, mr_error *err);

/* Lists the shards that `entry` stands for: itself, or those that the index in `folder` names.
 * The value beside each is a list of the tensors that it is said to hold. */
mr_status mr_shards_list(json_t **shards, const char *folder, const char *entry, mr_error *err);
