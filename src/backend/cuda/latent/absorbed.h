/* Latent attention in the absorbed form: the host side of latent_absorbed and latent_output. */
#pragma once

#include "backend/cuda/latent/shape.h"

typedef struct mr_absorbed_form {
    mr_kernel *attend, *output;
    int32_t block_rows; /* query rows in a block of `attend` */
    int32_t blocks_to_fill, min_split_tiles, max_splits;
    size_t log_sums_at, splits_at; /* in the scratch that starts with the partials */
} mr_absorbed_form;

mr_status mr_absorbed_prepare(mr_absorbed_form *form, mr_gpu *gpu, const mr_op *op,
                              const mr_limits *limits, mr_error *err);

/* Follows latent_prologue. No absorbed sequence has more than `longest_run` tokens. */
mr_status mr_absorbed_run(mr_gpu *gpu, const mr_absorbed_form *form,
                          const mr_latent_attention_op *op, mr_latent_arguments a,
                          int32_t longest_run, mr_error *err);

/* The groups of tokens that give each SM about two blocks, if a group has `group_blocks`. */
static inline int32_t mr_token_groups(const mr_gpu *gpu, int32_t group_blocks)
{
    return MR_MAX(2 * gpu->card.n_sms / group_blocks, 1);
}
