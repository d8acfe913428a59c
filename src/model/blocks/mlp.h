/* The two GEMMs of an MLP, for a block that runs other operators between them. */
#pragma once

#include "model/builder.h"

/* Its activation, and whether it has biases, are the layer's. */
typedef struct mr_mlp {
    const char *module;
    const char *up_name, *down_name; /* the operators' */
    int32_t inner;                   /* the width of its hidden layer */
} mr_mlp;

/* From the branch's input, through its pre-norm, to this rank's part of the hidden layer. */
mr_status mr_emit_mlp_up(mr_view *hidden, mr_builder *b, const mr_layer *layer, const mr_mlp *mlp,
                         const mr_branch *x);

/* From there to the branch's output, with its epilogue and any all-reduce. */
mr_status mr_emit_mlp_down(mr_builder *b, const mr_layer *layer, const mr_mlp *mlp, mr_view hidden,
                           const mr_branch *x);
