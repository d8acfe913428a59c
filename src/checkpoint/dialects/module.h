/* The state of reading one module, such as "model.layers.0.mlp.up_proj": its tensors, which are
 * checked as they are taken, and the weight that they become. Tensors are named by their suffix
 * after the module's name, such as ".weight". */
#pragma once

#include "base/error.h"
#include "checkpoint/random.h"

#define MR_MAX_TENSOR_NAME 512
#define MR_MAX_MODULE_TENSORS 16

typedef struct mr_module {
    const char *name;
    mr_weight_role role;
    const char *dialect; /* its name, for messages */
    const json_t *settings;
    const mr_load_context *context;
    mr_weight *weight; /* has its name and size */
    mr_error *err;
    mr_error *pattern_fault; /* a failure to match a pattern; overrides `err` */
    const mr_tensor *taken[MR_MAX_MODULE_TENSORS];
    int n_taken;
} mr_module;

/* These give NULL for an absent tensor. Taking marks it as used; one never taken is a leftover. */
const mr_tensor *mr_module_peek(const mr_module *module, const char *suffix);
const mr_tensor *mr_module_take(mr_module *module, const char *suffix);

/* The first of `suffixes`, up to a NULL, that the module has; failing that, the very first. */
const char *mr_module_choose(const mr_module *module, const char *const *suffixes);

/* Whether any module of the checkpoint has a tensor with this in its name. */
bool mr_checkpoint_mentions(const mr_module *module, const char *part);

/* Takes a tensor that must be there, whatever it holds. */
mr_status mr_module_require(const mr_tensor **out, mr_module *module, const char *suffix);

/* Takes a matrix of this size, ignoring dimensions of 1. A NULL `dtype` is F32, BF16 or F16. */
mr_status mr_module_matrix(const mr_tensor **out, mr_module *module, const char *suffix,
                           const char *dtype, int64_t rows, int64_t columns);

/* The checks of mr_module_matrix(), one by one. */
mr_status mr_module_check_dtype(const mr_module *module, const mr_tensor *tensor,
                                const char *dtype);
mr_status mr_module_check_shape(const mr_module *module, const mr_tensor *tensor, int64_t rows,
                                int64_t columns);

/* Gives the bytes of a span, until the next view. */
static inline mr_status mr_module_view(const void **bytes, const mr_module *module, mr_span span)
{
    return mr_load_view(bytes, module->context, span, module->err);
}

/* Takes a tensor as the weight's elements, with no repacking. */
mr_status mr_module_elements(mr_module *module, const char *suffix, const char *dtype,
                             mr_code code);

bool mr_module_is_empty(const mr_module *module);

/* Fails if a tensor under the module was not taken, and is not someone else's to read. */
mr_status mr_module_check_leftovers(const mr_module *module);

/* ---- Scales ---------------------------------------------------------------------------------- */

typedef enum mr_scale_use { MR_MULTIPLY, MR_DIVIDE } mr_scale_use;

/* A group size that spans the matrix. */
#define MR_WHOLE INT32_MAX

/* Takes a tensor with one scale for each scale group of this size. */
mr_status mr_module_scales(mr_module *module, const char *suffix, int32_t group_rows,
                           int32_t group_columns, mr_scale_use use);

/* Takes the one scale of a static scheme, and sets the weight's input format. */
mr_status mr_module_input_scale(mr_module *module, const char *suffix, mr_input_scheme scheme,
                                mr_scale_use use);

/* Normalises the finished weight: a single zero point if all are equal, and row factors in place of
 * per-channel or per-tensor scales. */
mr_status mr_module_simplify(mr_module *module);
