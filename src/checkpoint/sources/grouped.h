/* Qwen3-Next's input projections of the gated delta rule. Its checkpoints have two matrices, whose
 * rows are grouped by key head: q, k, and its value heads' v and z in in_proj_qkvz; and their b and
 * a in in_proj_ba. The model asks for the four that Qwen3.5 stores. */
#pragma once

#include "checkpoint/source.h"

typedef enum mr_grouped_matrix {
    MR_GROUPED_QKV,
    MR_GROUPED_Z,
    MR_GROUPED_B,
    MR_GROUPED_A
} mr_grouped_matrix;

/* Where one of the four lies among the `group` rows of a key head. Its own rows are every head's
 * first part, then every head's second, and so on. Parts that it lacks are empty. */
typedef struct mr_grouped_layout {
    int32_t group;
    mr_interval parts[3];
} mr_grouped_layout;

mr_grouped_layout mr_grouped_layout_of(const mr_delta_heads *heads, mr_grouped_matrix matrix);

/* Whether a module, by its stored name, is one of the two. */
bool mr_is_grouped(mr_name stored);

mr_status mr_read_grouped(mr_weight *out, mr_source *source, const mr_matrix_request *request,
                          mr_name stored);
