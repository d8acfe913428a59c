/* Measuring several ranks. */
#include <math.h>

#include "parallel/executor/calls.h"

/* Adds a stage's row to that of the same operator, or else appends it. */
static bool add_row(json_t *rows, json_t *row)
{
    size_t i;
    json_t *sum;
    json_array_foreach(rows, i, sum)
    {
        if (!json_equal(json_object_get(sum, "operator"), json_object_get(row, "operator")))
            continue;
        json_t *count = json_object_get(sum, "count"), *bytes = json_object_get(sum, "bytes");
        json_t *seconds = json_object_get(sum, "seconds");
        json_integer_set(count, json_integer_value(count) +
                                    json_integer_value(json_object_get(row, "count")));
        json_integer_set(bytes, json_integer_value(bytes) +
                                    json_integer_value(json_object_get(row, "bytes")));
        json_real_set(seconds,
                      json_real_value(seconds) + json_real_value(json_object_get(row, "seconds")));
        return true;
    }
    return json_array_append(rows, row) == 0;
}

static mr_status add_stage(json_t *rows, mr_group_executor *self, int32_t rank, mr_wire_step step,
                           mr_error *err)
{
    json_t *own;
    MR_TRY(mr_call_with_step(self, (mr_ranks){rank, rank + 1}, MR_CALL_PROFILE, step, err));
    MR_TRY(mr_group_receive(&self->reply, self->group, rank, MR_CALL_PROFILE, INFINITY, err));
    MR_TRY(mr_json_decode(&own, self->reply.data, self->reply.length, "a profile", 0, err));
    bool added = true;
    for (size_t i = 0; i < json_array_size(own); i++)
        added &= add_row(rows, json_array_get(own, i));
    json_decref(own);
    return added ? MR_OK : mr_fail_memory(err);
}

/* The operators of the first rank of each stage, which has the largest share. */
mr_status mr_ranks_profile(json_t **out, mr_executor *executor, const mr_step_sequence *sequences,
                           int32_t n_sequences, mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    json_t *rows = json_array();
    mr_status status = rows ? MR_OK : mr_fail_memory(err);
    for (int32_t rank = 0; rank < self->all.end && status == MR_OK; rank += mr_stage_size(self))
        status = add_stage(rows, self, rank, (mr_wire_step){sequences, n_sequences, 0}, err);
    *out = status == MR_OK ? rows : NULL;
    if (!*out) json_decref(rows);
    return status;
}

mr_status mr_ranks_measure_routing(double *busiest, mr_executor *executor,
                                   const mr_step_sequence *sequence, mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    double own;
    *busiest = 0;
    MR_TRY(
        mr_call_with_step(self, self->all, MR_CALL_ROUTING, (mr_wire_step){sequence, 1, 0}, err));
    for (int32_t rank = 0; rank < self->all.end; rank++) {
        MR_TRY(mr_await_reply(&own, sizeof own, self, rank, MR_CALL_ROUTING, err));
        *busiest = fmax(*busiest, own);
    }
    return MR_OK;
}

mr_status mr_ranks_measure_bandwidth(double *bytes_per_second, mr_executor *executor, mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    double own, sum = 0;
    MR_TRY(mr_call_ranks(self, self->last_stage, MR_CALL_BANDWIDTH, NULL, 0, err));
    for (int32_t rank = self->last_stage.first; rank < self->last_stage.end; rank++) {
        MR_TRY(mr_await_reply(&own, sizeof own, self, rank, MR_CALL_BANDWIDTH, err));
        sum += own;
    }
    *bytes_per_second = sum;
    return MR_OK;
}

void mr_ranks_mark_profiler(mr_executor *executor, bool collect)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    mr_call_ranks(self, self->all, MR_CALL_MARK, &(int32_t){collect}, sizeof(int32_t), NULL);
}
