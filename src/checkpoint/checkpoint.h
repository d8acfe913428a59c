/* A model's tensors: one table of names over a folder's safetensors shards, or a GGUF file's. */
#pragma once

#include "base/json.h"
#include "checkpoint/gguf.h"

typedef struct mr_checkpoint mr_checkpoint;

/* Opens the shards, and checks their headers. `config` is the folder's config.json. */
mr_status mr_checkpoint_open(mr_checkpoint **out, const char *folder, const json_t *config,
                             mr_error *err);

/* `gguf` must outlive the checkpoint. */
mr_status mr_checkpoint_of_gguf(mr_checkpoint **out, const mr_gguf *gguf, mr_error *err);
void mr_checkpoint_free(mr_checkpoint *checkpoint);

/* Valid as long as the checkpoint; NULL for NULL. */
const mr_tensor_table *mr_checkpoint_tensors(const mr_checkpoint *checkpoint);
const mr_gguf *mr_checkpoint_gguf(const mr_checkpoint *checkpoint); /* NULL for a folder's */
