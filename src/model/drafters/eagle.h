/* EAGLE-3: what eagle_config.c reads for eagle.c. */
#pragma once

#include "model/drafters/drafter.h"

typedef struct mr_eagle {
    int32_t target_width;
    int32_t draft_vocabulary;        /* the rows of its LM head */
    int32_t n_states;                /* 0 for the default ones, which depend on the target */
    int32_t states[MR_MAX_FEATURES]; /* as in mr_features, and increasing */
    /* The config's switches; eagle.c says what each does. */
    bool norm_before_fc, fc_norm, norm_before_residual, norm_output;
} mr_eagle;

/* Entries of mr_drafter_kind. The settings are an mr_eagle. */
bool mr_eagle_recognizes(const json_t *config);
mr_status mr_eagle_read(mr_drafter *drafter, const json_t *json, mr_arena *arena, mr_error *err);
mr_status mr_eagle_match(mr_features *features, const mr_drafter *drafter,
                         const mr_architecture *target, mr_error *err);
