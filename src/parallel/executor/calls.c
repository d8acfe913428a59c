#include "parallel/executor/calls.h"

#include <math.h>

/* Ranks can be alive and yet wait for each other for ever, as when the network between their cards
 * has failed. No step on a GPU takes this long. */
#define GPU_STEP_SECONDS 300.0

mr_status mr_call_ranks(mr_group_executor *self, mr_ranks ranks, mr_call call, const void *bytes,
                        size_t size, mr_error *err)
{
    if (size > MR_MAX_MESSAGE_BYTES) {
        MR_TRY(mr_call_ranks(self, ranks, MR_CALL_PART, bytes, MR_MAX_MESSAGE_BYTES, err));
        return mr_call_ranks(self, ranks, call, (const char *)bytes + MR_MAX_MESSAGE_BYTES,
                             size - MR_MAX_MESSAGE_BYTES, err);
    }
    for (int32_t rank = ranks.first; rank < ranks.end; rank++)
        MR_TRY(mr_group_send(self->group, rank, call, bytes, size, err));
    return MR_OK;
}

mr_status mr_call_with_step(mr_group_executor *self, mr_ranks ranks, mr_call call,
                            mr_wire_step step, mr_error *err)
{
    mr_buffer_truncate(&self->call, 0);
    mr_wire_write_step(&self->call, self->base.program, step);
    if (self->call.failed) return mr_fail_memory(err);
    return mr_call_ranks(self, ranks, call, self->call.data, self->call.length, err);
}

mr_status mr_await_reply(void *out, size_t size, mr_group_executor *self, int32_t rank,
                         mr_call call, mr_error *err)
{
    bool loads = call == MR_CALL_HELLO || call == MR_CALL_LOAD;
    double seconds = self->base.is_gpu && !loads ? GPU_STEP_SECONDS : INFINITY;
    mr_error why;
    MR_TRY(mr_group_receive(&self->reply, self->group, rank, call, seconds, err));
    if (mr_wire_read(out, size, &self->reply, &why) == MR_OK) return MR_OK;
    return mr_group_fail(self->group, rank, &why, err);
}
