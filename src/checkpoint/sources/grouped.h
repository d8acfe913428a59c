/* Qwen3-Next's input projections of the gated delta rule. Its checkpoints have two matrices, whose
 * rows are grouped by key head: q, k, and its value heads' v and z in in_proj_qkvz; and their b and
 * a in in_proj_ba. The model asks for the four that Qwen3.5 stores. */
#pragma once

#include "checkpoint/source.h"

/* Whether a module, by its stored name, is one of the two. */
bool mr_is_grouped(mr_name stored);

mr_status mr_read_grouped(mr_weight *out, mr_source *source, const mr_matrix_request *request,
                          mr_name stored);
