/* Builds a program. A block uses this to load its weights and emit its operators, in one go. */
#pragma once

#include "model/families/architecture.h"
#include "model/model.h"

#define MR_MAX_FEATURES 16

/* The target's hidden states that a drafter reads, side by side in one value. */
typedef struct mr_features {
    int32_t count;
    int32_t states[MR_MAX_FEATURES]; /* i is the input of layer i, or the output of layer i - 1 */
    bool in_f32;                     /* rather than the activation type */

    /* The target's body fills in the rest. */
    mr_view view;                       /* [tokens][count][the target's width] */
    mr_rmsnorm *norms[MR_MAX_FEATURES]; /* of each copy; none unless the drafter loads one */
} mr_features;

/* A program's target has one builder, and its drafter another. */
typedef struct mr_builder {
    const mr_architecture *architecture;
    const mr_program_options *options;
    mr_source *source; /* its `err` takes every failure */
    mr_program *program;
    mr_op *ops;                      /* the program's */
    const struct mr_builder *target; /* for a drafter, the target's, which is done; else NULL */
    mr_features features;            /* in the target's */

    int32_t pass_start; /* the first operator of the pass being built */
    int32_t layer;      /* the one being built */
    mr_name path;       /* starts the names of its weights: "model.layers.0." */

    /* What has been built so far. */
    const mr_weight *embedding;
    float embedding_scale;
    const mr_op **attention; /* [n_layers] each layer's, which follows its QKV projection */
    const mr_op *head;
    uint64_t idle_bytes; /* as in mr_program */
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

/* Appends copies of earlier operators, which then share their weights. */
void mr_emit_again(mr_builder *b, mr_pass ops);

/* Makes a pass of the operators since the last one. */
void mr_end_pass(mr_builder *b, mr_pass_id id, mr_view output, mr_extent rows);

/* ---- The cache ------------------------------------------------------------------------------- */

/* Takes a slice of the pages of the cache group with this window, or starts that group. */
mr_cache_layout mr_place_in_cache(mr_builder *b, int32_t window, mr_float_type type, size_t bytes);

/* The most tokens that a sequence has in a round, or 0 if the program has no rounds. */
static inline int32_t mr_round_tokens(const mr_builder *b)
{
    return b->program->max_drafts ? 1 + b->program->max_drafts : 0;
}

/* ---- Weights, by their names after b->path --------------------------------------------------- */

mr_status mr_load_vector(float **out, mr_builder *b, const char *name, mr_vector_role role,
                         int32_t rows, int32_t columns);

/* With a NULL `module` there is no norm. */
mr_status mr_load_norm(mr_rmsnorm *out, mr_builder *b, const char *module, int32_t width);

/* The module "norm", before an LM head. */
mr_status mr_load_final_norm(mr_rmsnorm *out, mr_builder *b, int32_t width);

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
    mr_view input; /* the residual, unless a drafter gives its block another, of any width */
    mr_rmsnorm pre_norm, post_norm;
    mr_epilogue epilogue;
} mr_branch;

/* Loads the two norms by their modules' names. */
mr_status mr_open_branch(mr_branch *out, mr_builder *b, mr_view residual, const char *pre_norm,
                         const char *post_norm);

/* Emits the post-norm and its residual add, if the branch has one. */
void mr_close_branch(mr_builder *b, const char *name, const mr_branch *branch);
