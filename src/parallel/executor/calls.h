/* The inside of the group executor, for the files of this folder. Each of its functions is a call
 * of wire.h to some of the ranks. */
#pragma once

#include "base/error.h"
#include "parallel/group_executor.h"
#include "parallel/wire.h"

/* Ranks `first` to `end - 1`. */
typedef struct mr_ranks {
    int32_t first, end;
} mr_ranks;

typedef struct mr_group_executor {
    mr_executor base;
    mr_group *group;
    mr_ranks all, last_stage; /* the first rank of the last stage samples */
    mr_hello hellos[MR_MAX_RANKS];
    mr_loaded_sizes sizes[MR_MAX_RANKS];
    mr_buffer call, reply;

    mr_arena arena;              /* holds the next two */
    mr_step_sequence *sequences; /* a round, as the earlier stages get it */
    int32_t *drafts;             /* [n_sequences][MR_MAX_DRAFTS] */
    int32_t n_sequences;         /* of the last step */
    /* The samples of each step that has not been collected, oldest first. */
    int32_t n_samples[MR_MAX_RANKS + 1], n_uncollected;
} mr_group_executor;

static inline int32_t mr_stage_size(const mr_group_executor *self)
{
    return self->last_stage.end - self->last_stage.first;
}

/* ---- calls.c --------------------------------------------------------------------------------- */

mr_status mr_call_ranks(mr_group_executor *self, mr_ranks ranks, mr_call call, const void *bytes,
                        size_t size, mr_error *err);
mr_status mr_call_with_step(mr_group_executor *self, mr_ranks ranks, mr_call call,
                            mr_wire_step step, mr_error *err);

/* Waits for a reply of exactly `size` bytes. */
mr_status mr_await_reply(void *out, size_t size, mr_group_executor *self, int32_t rank,
                         mr_call call, mr_error *err);

/* ---- steps.c and measure.c: entries of mr_executor_type -------------------------------------- */

int32_t mr_ranks_grow_cache(mr_executor *executor, int32_t pool, int32_t wanted);
mr_status mr_ranks_forward(mr_executor *executor, const mr_step_sequence *sequences,
                           int32_t n_sequences, int32_t n_drafts, mr_error *err);
mr_status mr_ranks_read_drafts(int32_t *drafts, mr_executor *executor, mr_error *err);
mr_status mr_ranks_sample(mr_executor *executor, const mr_sample *samples, int32_t n_samples,
                          mr_error *err);
mr_status mr_ranks_collect(mr_sample_result *results, mr_executor *executor, mr_error *err);
mr_status mr_ranks_read_logits(float *logits, mr_executor *executor, int32_t first_row,
                               int32_t n_rows, mr_error *err);

mr_status mr_ranks_profile(json_t **out, mr_executor *executor, const mr_step_sequence *sequences,
                           int32_t n_sequences, mr_error *err);
mr_status mr_ranks_measure_routing(double *busiest, mr_executor *executor,
                                   const mr_step_sequence *sequence, mr_error *err);
mr_status mr_ranks_measure_bandwidth(double *bytes_per_second, mr_executor *executor,
                                     mr_error *err);
void mr_ranks_mark_profiler(mr_executor *executor, bool collect);
