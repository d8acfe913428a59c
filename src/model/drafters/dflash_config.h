/* The config of a DFlash or DFlash 2 drafter: a Qwen3 model's, with settings of its own. */
#pragma once

#include "model/drafters/drafter.h"

typedef struct mr_dflash_settings {
    int32_t n_target_layers;                        /* 0 if the config does not say */
    int32_t n_features, layer_ids[MR_MAX_FEATURES]; /* the target's layers whose outputs it reads */
    float embedding_scale, logit_multiplier, logit_cap;
    /* The convolutions and the selector of DFlash 2; all 0 in DFlash. */
    int32_t taps, group_size, rank, top_k;
} mr_dflash_settings;

/* Entries of mr_drafter_kind. */
bool mr_dflash_recognizes(const json_t *config);
mr_status mr_dflash_read(mr_drafter *drafter, const json_t *config, mr_arena *arena, mr_error *err);
mr_status mr_dflash_match(mr_features *features, const mr_drafter *drafter,
                          const mr_architecture *target, mr_error *err);
