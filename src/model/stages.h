/* Pipeline stages. Every stage builds the whole model, so that each block finds what earlier ones
 * have left for it, but only measures the weights of other stages' parts. It then keeps its own
 * operators, which are consecutive. */
#pragma once

#include "model/builder.h"

/* How far a model and its drafter, which may be NULL, can be divided. */
mr_cut_limits mr_find_cut_limits(const mr_architecture *target, const mr_architecture *drafter,
                                 const mr_features *features);

/* Refuses a place that does not exist in such a model. */
mr_status mr_check_place(const mr_place *place, const mr_cut_limits *limits, mr_error *err);

/* Says whether what is built from now on belongs to another stage. */
void mr_build_elsewhere(mr_builder *b, bool elsewhere);

/* To be called before each of the target's layers. Where this stage begins or ends, it receives or
 * sends those of the `carried` values that have a width. */
void mr_cross_stages(mr_builder *b, const mr_view *carried, size_t n_carried);

/* Drops the other stages' operators from a finished program, and the values that only they use. */
mr_status mr_keep_stage(const mr_builder *b);
