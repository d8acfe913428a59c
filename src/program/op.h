/* Operators as data: what each one computes, whatever the device. They are coarse and fused, since
 * every kernel launch costs a decode step a few microseconds. All accumulation is in f32.
 *
 * A description points into host memory, which must outlive everything prepared from it. */
#pragma once

#include "program/operators/attention.h"
#include "program/operators/collective.h"
#include "program/operators/delta.h"
#include "program/operators/drafting.h"
#include "program/operators/hyper_connection.h"
#include "program/operators/indexer.h"
#include "program/operators/latent_attention.h"
#include "program/operators/linear.h"
#include "program/operators/mamba.h"
#include "program/operators/moe.h"
#include "program/operators/ngram.h"
#include "program/operators/rows.h"
#include "program/operators/short_convolution.h"

typedef enum mr_op_kind {
    MR_OP_EMBED,
    MR_OP_LINEAR,
    MR_OP_ATTENTION,
    MR_OP_ROWS,
    MR_OP_MERGE,
    MR_OP_MOE,
    MR_OP_DELTA,
    MR_OP_LATENT_ATTENTION,
    MR_OP_MAMBA,
    MR_OP_SHORT_CONVOLUTION,
    MR_OP_HYPER_CONNECTION,
    MR_OP_INDEXER,
    MR_OP_NGRAM_EMBED,
    MR_OP_NGRAM_GATE,
    MR_OP_CONCAT,
    MR_OP_SHIFT,
    MR_OP_SAMPLE,
    MR_OP_SCATTER,
    MR_OP_CENTROID_HEAD,
    MR_OP_CONVOLUTION,
    MR_OP_SELECTOR,
    MR_OP_COLLECTIVE,
} mr_op_kind;

/* An operand: a row-major [rows][width] array, of which the operator may use only some columns. */
typedef struct mr_view {
    int32_t width;      /* the row pitch, in elements; 0 if there is no such operand */
    mr_float_type type; /* f32, or the activation type */
    int32_t value;      /* in a program: the index of the mr_value that holds it */
    int32_t column;     /* in a program: where it starts in each row; a multiple of 4 */
} mr_view;

typedef struct mr_op {
    mr_op_kind kind;
    const char *name; /* for the profile, and the same in every layer: "qkv", "attention", ... */
    /* The type of GEMM inputs: bf16 or f16 on a GPU; on the CPU also f32. */
    mr_float_type activation_type;
    mr_view src[MR_MAX_SRC], dst;
    union {
        mr_embed_op embed;
        mr_linear_op linear;
        mr_attention_op attention;
        mr_rows_op rows;
        mr_merge_op merge;
        mr_moe_op moe;
        mr_delta_op delta;
        mr_latent_attention_op latent_attention;
        mr_mamba_op mamba;
        mr_short_convolution_op short_convolution;
        mr_hyper_connection_op hyper_connection;
        mr_indexer_op indexer;
        mr_ngram_embed_op ngram_embed;
        mr_ngram_gate_op ngram_gate;
        mr_concat_op concat;
        mr_shift_op shift;
        mr_sample_op sample;
        mr_scatter_op scatter;
        mr_centroid_head_op centroid_head;
        mr_convolution_op convolution;
        mr_selector_op selector;
        mr_collective_op collective;
    };
} mr_op;

/* Lists an operator's matrices, and returns the number of fields. */
int32_t mr_op_weights(mr_weight_field fields[MR_MAX_PARTS], const mr_op *op);

/* Where the operator keeps data between steps, or NULL if it keeps none. */
const mr_cache_layout *mr_op_cache(const mr_op *op);

/* The table that it reads from host memory, or NULL. This is none of its matrices. */
const mr_host_table *mr_op_host_table(const mr_op *op);

mr_cost mr_op_cost(const mr_op *op, const mr_step_shape *shape);

/* The two GEMMs within an mr_hyper_connection_op that has matrices. The first gives the products
 * with `down` and then those with `inject`, in f32. */
void mr_hyper_connection_linears(mr_op *down, mr_op *up, const mr_op *op);
