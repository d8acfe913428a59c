/* Which device each of this machine's ranks uses. */
#pragma once

#include "checkpoint/tensor.h"
#include "program/op.h"

typedef struct mr_placement {
    int32_t first, count; /* this machine's ranks */
    bool on_gpu;
    int cards[MR_MAX_RANKS]; /* [count]; all 0 on the CPU */
} mr_placement;

/* Reads options->device. Creates no CUDA context. `no_gpu` is as in mr_group_start(). */
mr_status mr_place_ranks(mr_placement *placement, mr_error *no_gpu,
                         const mr_engine_options *options, mr_error *err);

/* These take a rank of this machine, numbered among all ranks. */
mr_name mr_placement_device(const mr_placement *placement, int32_t rank);  /* "cpu" or "cuda:N" */
int32_t mr_placement_sharing(const mr_placement *placement, int32_t rank); /* itself included */

bool mr_placement_shares_a_card(const mr_placement *placement);
