/* Builds a program. A block uses this to load its weights and emit its operators, in one go. */
#pragma once

#include "model/model.h"
#include "model/partition.h"

#define MR_MAX_FEATURES 16

/* The target's hidden states that a drafter reads, side by side in one value. */
typedef struct mr_features {
    int32_t count;
    int32_t states[MR_MAX_FEATURES]; /* i is the input of layer i, or the output of layer i - 1 */
    bool in_f32;                     /* rather than the activation type */
    int32_t cached_layers; /* if it reads their KV cache: the target's last so many layers */

    /* The target's body fills in the rest. */
    mr_view view;                       /* [tokens][count][the target's width] */
    mr_rmsnorm *norms[MR_MAX_FEATURES]; /* of each copy; none unless the drafter loads one */
} mr_features;

/* A matrix with a row for each token id, which is cut by those: an embedding or an LM head. It also
 * applies any multiplier of the logits. */
typedef struct mr_table {
    const mr_weight *weight; /* this rank's rows */
    mr_partition ids;
} mr_table;

/* A program's target has one builder, and its drafter another. */
typedef struct mr_builder {
    const mr_architecture *architecture;
    const mr_program_options *options;
    mr_source *source; /* its `err` takes every failure */
    mr_program *program;
    mr_op *ops;                      /* the program's */
    const struct mr_builder *target; /* for a drafter, the target's, which is done; else NULL */
    mr_features features;            /* in the target's */

    /* Tensor parallelism. A drafter that each rank runs whole is rank 0 of 1. */
    int32_t rank, n_ranks;
    mr_source whole; /* see mr_whole_source() */
    mr_arena *whole_arena;
    /* Pipeline parallelism: see stages.h. */
    bool elsewhere;
    mr_pass stage_ops;

    int32_t pass_start; /* the first operator of the pass being built */
    int32_t layer;      /* the one being built */
    mr_name path;       /* starts the names of its weights: "model.layers.0." */

    /* What has been built so far. */
    mr_table embedding;
    float embedding_scale;
    const mr_op **attention; /* [n_layers] each layer's, which follows its QKV projection */
    const mr_op *head;       /* which is cut like the embedding */
    mr_view logits;
    mr_injection injection; /* what the streams of hyper-connections have yet to take */
    uint64_t idle_bytes;    /* as in mr_program */
} mr_builder;

/* ---- Values and operators -------------------------------------------------------------------- */

/* A view of the value of this name, which is declared by its first use and sized by its widest. */
mr_view mr_declare(mr_builder *b, const char *name, int32_t width, mr_float_type type);

/* The same for f32 values that have no more rows than the logits. */
mr_view mr_declare_logit_rows(mr_builder *b, const char *name, int32_t width);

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

/* ---- Tensor parallelism ---------------------------------------------------------------------- */

/* Where quantised matrices are best cut: at their widest usual scale group. */
#define MR_QUANTIZED_UNIT 128

bool mr_layers_are_quantized(const mr_builder *b);

/* Divides a dimension that has no heads, such as an MLP's hidden layer, among the ranks. */
mr_partition mr_partition_width(const mr_builder *b, int32_t width);

/* A source for matrices of which mr_source_keep() is to keep only a share. What it reads is not
 * counted, and lasts until the next call. */
mr_source *mr_whole_source(mr_builder *b);

/* Copies a range of a vector, and returns the end of the copy. */
static inline float *mr_copy_range(float *to, const float *vector, mr_interval range)
{
    return mempcpy(to, vector + range.first, range.count * sizeof *to);
}

/* The epilogue of a partial sum. Only rank 0 adds the residual, and the others overwrite theirs. So
 * an all-reduce in place completes the residual add, without another kernel. */
static inline mr_epilogue mr_partial_epilogue(const mr_builder *b, mr_epilogue epilogue)
{
    return b->rank == 0 ? epilogue : MR_EPILOGUE_STORE;
}

/* The first does nothing for one rank. */
void mr_emit_all_reduce(mr_builder *b, int32_t n_ranks, mr_view sum);
mr_status mr_emit_all_gather(mr_builder *b, const mr_partition *columns, mr_view part,
                             mr_view whole, mr_extent rows);

/* ---- The cache ------------------------------------------------------------------------------- */

/* Takes a slice of the pages of the cache group with this window, or starts that group. */
mr_cache_layout mr_place_in_cache(mr_builder *b, int32_t window, mr_float_type type, size_t bytes);

/* The same of the recurrent state. */
mr_cache_layout mr_place_in_state(mr_builder *b, size_t bytes);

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

mr_status mr_weightless_norm(mr_rmsnorm *out, mr_builder *b, int32_t width);

/* The module "norm", before an LM head. */
mr_status mr_load_final_norm(mr_rmsnorm *out, mr_builder *b, int32_t width);

/* Whether this program's GEMMs quantise their activations to the format. */
bool mr_builder_quantizes(const mr_builder *b, const mr_input_format *format);

/* ---- Linears (linears.c) --------------------------------------------------------------------- */

/* In Megatron-LM's terms, a linear with `kept` rows is column-parallel, and one with `inputs` is
 * row-parallel. Every rank runs any other whole. */
typedef struct mr_matrix_spec {
    const char *module;  /* NULL ends a list */
    int32_t rows;        /* all its outputs */
    mr_interval kept[3]; /* this rank's; several in a fused matrix */
} mr_matrix_spec;

typedef struct mr_linear_spec {
    const char *name;                   /* the operator's */
    mr_matrix_spec parts[MR_MAX_PARTS]; /* matrices that share the input, and so make one GEMM */
    mr_weight_role role;
    bool biased;
    mr_rmsnorm norm; /* the prologue */
    mr_epilogue epilogue;
    mr_glu glu; /* with MR_EPILOGUE_GLU, a single part holds the rows of gate and then of up */
    const mr_partition *inputs; /* of which the source holds this rank's; or NULL */
    int32_t n_unbiased;         /* of the last parts, which have no bias even if it is `biased` */
} mr_linear_spec;

/* The rows that this rank has, of all parts. */
int32_t mr_linear_rows(const mr_linear_spec *spec);

/* Loads the matrices and biases, and emits the operator. A row-parallel one is followed by
 * its all-reduce. */
mr_status mr_emit_linear(mr_builder *b, const mr_linear_spec *spec, mr_view src, mr_view dst);

/* ---- Residual branches ----------------------------------------------------------------------- */

/* Where branches are added as m * y, the stream is held divided by m, so that the residual add
 * needs no factor. Only the embedding and the epsilon of the stream's norms then change. */
static inline float mr_stream_epsilon(const mr_architecture *model)
{
    return model->norm_epsilon / (model->residual_multiplier * model->residual_multiplier);
}

/* residual += post_norm(block(pre_norm(residual))), where either norm may be absent.
 *
 * The block's first GEMM takes `pre_norm` as its prologue. Its last GEMM writes to `output` with
 * `epilogue`: that is the residual add itself, unless a post-norm comes between. With
 * hyper-connections there is no norm, and `residual` is only the input. */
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
