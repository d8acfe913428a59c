/* The tensors of a model folder: one table of names over all of its safetensors shards. */
#pragma once

#include "base/json.h"
#include "checkpoint/tensor.h"

typedef struct mr_checkpoint mr_checkpoint;

/* Opens the shards, and checks their headers. `config` is the folder's config.json. */
mr_status mr_checkpoint_open(mr_checkpoint **out, const char *folder, const json_t *config,
                             mr_error *err);
void mr_checkpoint_free(mr_checkpoint *checkpoint);

/* Valid as long as the checkpoint; NULL for NULL. */
const mr_tensor_table *mr_checkpoint_tensors(const mr_checkpoint *checkpoint);
