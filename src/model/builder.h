/* Builds a program. A block uses this to load its weights and emit its operators, in one go. */
#pragma once

#include "model/families/architecture.h"
#include "model/model.h"

typedef struct mr_builder {
    const mr_architecture *architecture;
    const mr_program_options *options;
    mr_source *source; /* its `err` takes every failure */
    mr_program *program;
    mr_op *ops; /* the program's */

    int32_t layer;                 /* the one being built */
    mr_name path;                  /* starts the names of its weights: "model.layers.0." */
    const mr_weight *embedding;    /* for a tied head */
    mr_cache_layout *layer_caches; /* [n_layers], for layers that read another's KV cache */
    const mr_attention_op *group_owners[MR_MAX_CACHE_GROUPS]; /* each group's first layer */
} mr_builder;

/* ---- Values and operators -------------------------------------------------------------------- */

/* A view of the value of this name, which is declared by its first use and sized by its widest. */
mr_view mr_declare(mr_builder *b, const char *name, int32_t width, mr_float_type type);

/* Appends an operator, whose own description the caller then fills in. */
mr_op *mr_emit(mr_builder *b, mr_op_kind kind, const char *name, mr_view src, mr_view dst);

static inline mr_op *mr_last_op(const mr_builder *b)
{
    return &b->ops[b->program->n_ops - 1];
}

/* Makes a pass of the operators since the last one. */
void mr_end_pass(mr_builder *b, mr_pass_id id, mr_view output, mr_extent rows);

/* ---- Weights, by their names after b->path --------------------------------------------------- */

mr_status mr_load_vector(float **out, mr_builder *b, const char *name, mr_vector_role role,
                         int32_t rows, int32_t columns);

/* With a NULL `module` there is no norm. */
mr_status mr_load_norm(mr_rmsnorm *out, mr_builder *b, const char *module, int32_t width);

/* Whether this program's GEMMs quantise their activations to the format. */
bool mr_builder_quantizes(const mr_builder *b, const mr_input_format *format);

/* ---- Linears --------------------------------------------------------------------------------- */

/* How tensor parallelism divides a matrix among ranks, in Megatron-LM's terms. */
typedef enum mr_tp_cut {
    MR_TP_REPLICATED,
    MR_TP_COLUMN_PARALLEL, /* by outputs */
    MR_TP_ROW_PARALLEL,    /* by inputs */
} mr_tp_cut;

typedef struct mr_matrix_spec {
    const char *module; /* NULL ends a list */
    int32_t rows;       /* its outputs; its inputs are the width of the linear's source */
    mr_tp_cut cut;      /* recorded with the block that knows it; every program has one rank */
    int32_t unit;       /* rows or columns that a cut must keep together, such as a head; or 0 */
} mr_matrix_spec;

typedef struct mr_linear_spec {
    const char *name;                   /* the operator's */
    mr_matrix_spec parts[MR_MAX_PARTS]; /* matrices that share the input, and so make one GEMM */
    mr_weight_role role;
    bool biased;
    mr_rmsnorm norm; /* the prologue */
    mr_epilogue epilogue;
    mr_glu glu; /* with MR_EPILOGUE_GLU, a single part holds the rows of gate and then of up */
} mr_linear_spec;

/* The rows of all parts. */
int32_t mr_linear_rows(const mr_linear_spec *spec);

/* Loads the matrices and biases, and emits the operator. */
mr_status mr_emit_linear(mr_builder *b, const mr_linear_spec *spec, mr_view src, mr_view dst);

/* ---- Residual branches ----------------------------------------------------------------------- */

/* residual += post_norm(block(pre_norm(residual))), where either norm may be absent.
 *
 * The block's first GEMM takes `pre_norm` as its prologue. Its last GEMM writes to `output` with
 * `epilogue`: that is the residual add itself, unless a post-norm comes between. */
typedef struct mr_branch {
    mr_view residual, output;
    mr_rmsnorm pre_norm, post_norm;
    mr_epilogue epilogue;
} mr_branch;

/* Loads the two norms by their modules' names. */
mr_status mr_open_branch(mr_branch *out, mr_builder *b, mr_view residual, const char *pre_norm,
                         const char *post_norm);

/* Emits the post-norm and its residual add, if the branch has one. */
void mr_close_branch(mr_builder *b, const char *name, const mr_branch *branch);
