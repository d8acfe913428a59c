/* The config of compressed-tensors: groups of modules, each with a scheme. */
#pragma once

#include "checkpoint/dialects/module.h"

typedef struct mr_compressed_scheme {
    int bits; /* 0: the weights are not quantised */
    bool is_float;
    int32_t group_rows, group_columns; /* the scale group; may be MR_WHOLE */
    mr_input_scheme input;
    bool asymmetric, asymmetric_input;
    bool act_order; /* a g_idx tensor gives each input's group */
} mr_compressed_scheme;

mr_status mr_compressed_check(const json_t *settings, mr_error *err);

const char *mr_compressed_unsupported_activations(const json_t *settings);

/* The scheme whose targets name the module most exactly, in checked settings. */
mr_compressed_scheme mr_compressed_scheme_of(const mr_module *module);

bool mr_compressed_ignores(const mr_module *module);
