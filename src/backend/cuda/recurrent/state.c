#include "backend/cuda/recurrent/state.h"

#include <assert.h>

void mr_release_recurrence(mr_gpu *gpu, mr_prepared *prepared)
{
    const mr_delta_arguments *a = &((mr_gpu_recurrence *)prepared)->constants;
    const float *arrays[] = {a->convolution, a->decay, a->a_bias, a->norm};
    for (size_t i = 0; i < MR_COUNT(arrays); i++) mr_gpu_release(&gpu->device, (void *)arrays[i]);
}

mr_buffer mr_state_defines(const mr_op *op, mr_recurrence shape)
{
    mr_buffer defines = {0};
    mr_buffer_printf(&defines, "ACTIVATION=%s INPUT_PITCH=%d CHANNELS=%d TAPS=%d ",
                     mr_type_define(op->activation_type), op->src[0].width, shape.channels,
                     shape.taps);
    mr_buffer_printf(&defines, "VALUE_HEADS=%d KEY_SIZE=%d VALUE_SIZE=%d ", shape.n_heads,
                     shape.key_size, shape.value_size);
    mr_buffer_printf(&defines, "RING_ROWS=%d ROUND_TOKENS=%d ", mr_ring_rows(shape),
                     shape.round_tokens);
    mr_buffer_printf(&defines, "LOG_PERIOD=%d LOG_CAPACITY=%d LOG_FLOATS=%zu ", MR_LOG_PERIOD,
                     mr_log_capacity(shape), mr_log_entry(shape, mr_log_capacity(shape)));
    return defines;
}

mr_delta_arguments mr_step_arguments(const mr_gpu_recurrence *self, const mr_operands *operands,
                                     const mr_batch *batch)
{
    mr_delta_arguments a = self->constants;
    a.input = operands->src[0], a.output = operands->dst;
    a.states = (unsigned char *)operands->cache + self->shape.cache.layer_offset;
    a.state_bytes = self->shape.cache.page_bytes;
    a.positions = batch->positions, a.first_token = batch->first_token;
    a.old_states = batch->old_states, a.new_states = batch->new_states;
    a.n_single = batch->n_single;
    a.in_round = (short)(batch->round.n_tokens > 0);
    a.first_draft = (short)batch->round.first_draft;
    assert(!a.in_round || a.first_draft + batch->longest_run <= self->shape.round_tokens);
    return a;
}
