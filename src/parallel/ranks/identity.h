/* Digests that tell whether two processes have the same build and the same model. */
#pragma once

#include "model/model.h"

/* The version, and a digest of the library's sources. The build generates it. */
extern const char mr_build_id[];

typedef struct mr_digest {
    char hex[65]; /* SHA-256 */
} mr_digest;

/* Of the config with its overrides, and of the quantisation's settings, in any order of keys. */
mr_status mr_digest_config(mr_digest *digest, const mr_model *model, mr_error *err);

/* For one machine: of the config, and of the inodes, sizes and times of the weights' files. */
mr_status mr_digest_files(mr_digest *digest, const mr_model *model, mr_error *err);

/* For several: of the name, dtype and shape of every tensor, and a sample of its bytes. */
mr_status mr_digest_weights(mr_digest *digest, const mr_model *model, mr_error *err);
