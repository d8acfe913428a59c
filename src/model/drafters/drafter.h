/* A drafter proposes the tokens that a round of speculation verifies. It is built from the same
 * blocks as any model, as further passes of its target's program. Each kind is a row of the table
 * in kinds.c. */
#pragma once

#include "model/builder.h"

#define MR_DEFAULT_DRAFTS 7

typedef struct mr_drafter mr_drafter;

typedef struct mr_drafter_kind {
    mr_source_part part; /* which of a checkpoint's tensors are its own */

    /* Whether config.json describes a drafter of this kind. */
    bool (*recognizes)(const json_t *config);

    /* Reads config.json into a drafter that has only its kind. The result points into `arena`. */
    mr_status (*read)(mr_drafter *drafter, const json_t *config, mr_arena *arena, mr_error *err);

    /* Optional: refuses a target that the drafter was not made for, and lists the target's hidden
     * states that the drafter reads. `features` starts as zeros. */
    mr_status (*match)(mr_features *features, const mr_drafter *drafter,
                       const mr_architecture *target, mr_error *err);

    /* Loads the weights and emits the passes, in any order, after the target's. `b` has the
     * drafter's architecture and source, and room for MR_DRAFTER_OPS() operators. */
    mr_status (*build)(mr_builder *b, const mr_drafter *drafter);
} mr_drafter_kind;

#define MR_DRAFTER_OPS(n_layers) (48 * (size_t)(n_layers) + 32)

struct mr_drafter {
    const mr_drafter_kind *kind;  /* NULL if there is no drafter */
    mr_program_drafter traits;    /* its name, and how it drafts */
    mr_architecture architecture; /* of its own layers */
    const void *settings;         /* whatever else its kind has read */
};

/* Reads a config.json that describes a drafter and nothing else. For any other, such as a plain
 * model's, it leaves the kind NULL. */
mr_status mr_drafter_read(mr_drafter *drafter, const json_t *config, mr_arena *arena,
                          mr_error *err);

extern const mr_drafter_kind mr_assistant_kind, mr_dflash_kind, mr_eagle_kind;

/* For a kind's read(): mr_architecture_read() of `config` with the keys of `changes`, which is
 * released. NULL, a failed construction, is out of memory. */
mr_status mr_drafter_read_layers(mr_architecture *out, const json_t *config, json_t *changes,
                                 mr_arena *arena, mr_error *err);

/* For a kind's match(): refuses a target whose config has another value for `key`. */
mr_status mr_drafter_match_size(const char *key, int32_t wanted, int32_t found, mr_error *err);

/* A plain model as a drafter. The result points into the architecture. */
mr_drafter mr_draft_model(const mr_architecture *architecture);

/* Whether a model has an MTP head: by its tensors, or if those are NULL by its config. */
bool mr_mtp_exists(const mr_architecture *target, const json_t *config,
                   const mr_tensor_table *tensors);

/* Describes a model's MTP head, or says what is missing. The result points into `arena`. */
mr_status mr_mtp_read(mr_drafter *drafter, const mr_architecture *target, const json_t *config,
                      const mr_tensor_table *tensors, mr_arena *arena, mr_error *err);
