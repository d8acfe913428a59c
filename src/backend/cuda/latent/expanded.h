/* Latent attention in the expanded form, for prompts. It costs a GEMM over the whole context, but a
 * half to a third of the absorbed form's FLOPs for each score, and it runs on the prefill kernel of
 * ordinary attention. Keys and values exist only in scratch memory, for one layer at a time. If
 * the contexts are too long for that, the heads take it in several passes. */
#pragma once

#include "backend/cuda/latent/shape.h"

/* All zeros where the operator never takes this form. */
typedef struct mr_expanded_form {
    mr_prepared *attention;    /* an ordinary one, which only reads its cache */
    mr_kernel *expand, *unpad; /* the second is NULL if values need no padding */
    int32_t n_heads;
    int32_t head_size; /* of queries, keys and values alike, with their padding */
    int32_t n_pages;   /* that the scratch has room for, with all the heads */
} mr_expanded_form;

mr_status mr_expanded_prepare(mr_expanded_form *form, mr_gpu *gpu, const mr_op *op,
                              const mr_limits *limits, mr_error *err);
void mr_expanded_release(mr_gpu *gpu, mr_expanded_form *form);

/* Whether the sequences that do not decode are to take this form. */
bool mr_expanded_suits(const mr_expanded_form *form, const mr_batch *batch);

/* Runs those, after latent_prologue. */
mr_status mr_expanded_run(mr_gpu *gpu, const mr_expanded_form *form,
                          const mr_latent_attention_op *op, mr_latent_arguments a,
                          const mr_batch *batch, mr_error *err);
