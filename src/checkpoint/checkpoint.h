/* The tensors of a model folder: one table of names over all of its safetensors shards. */
#pragma once

#include "base/json.h"
#include "checkpoint/weight.h"

#define MR_MAX_RANK 8

typedef struct mr_tensor {
    const char *name;
    const char *dtype; /* as safetensors spells it: "BF16", "F8_E4M3", "I32", ... */
    int rank;
    int64_t shape[MR_MAX_RANK];
    mr_span bytes;
} mr_tensor;

/* Tensors sorted by name. */
typedef struct mr_tensor_table {
    const mr_tensor *tensors;
    size_t count;
} mr_tensor_table;

const mr_tensor *mr_tensor_find(const mr_tensor_table *table, const char *name); /* or NULL */

/* The tensors whose names start with `opening`; none if `table` is NULL. */
mr_tensor_table mr_tensors_under(const mr_tensor_table *table, const char *opening);

/* Whether the tensor holds one of our floating-point types, and which. */
bool mr_tensor_float_type(mr_float_type *type, const mr_tensor *tensor);

/* Writes "[2, 3]". */
void mr_tensor_shape_text(char text[128], const mr_tensor *tensor);

typedef struct mr_checkpoint mr_checkpoint;

/* Maps and checks the shards. `config` is the folder's config.json. */
mr_status mr_checkpoint_open(mr_checkpoint **out, const char *folder, const json_t *config,
                             mr_error *err);
void mr_checkpoint_free(mr_checkpoint *checkpoint);

/* Valid as long as the checkpoint. */
const mr_tensor_table *mr_checkpoint_tensors(const mr_checkpoint *checkpoint);
