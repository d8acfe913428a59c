/* The shift operator: gives each position the hidden state of the position before. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

static char *cached_row(const mr_shift_op *shift, const mr_operands *operands,
                        const mr_batch *batch, int32_t sequence, int32_t position)
{
    const mr_cache_layout *cache = &shift->cache;
    size_t page = mr_batch_page(batch, cache->pool, sequence, position / cache->block_size);
    return (char *)operands->cache + page * cache->page_bytes + cache->layer_offset +
           (size_t)(position % 2) * shift->width * mr_float_size(cache->type);
}

static const float *source_row(const mr_op *op, const mr_operands *operands, size_t token)
{
    return (const float *)operands->src[0] + token * op->src[0].width;
}

static void load_run(const mr_op *op, const mr_operands *operands, const mr_batch *batch,
                     int32_t sequence)
{
    const mr_shift_op *shift = &op->shift;
    int32_t first = batch->first_token[sequence], end = batch->first_token[sequence + 1];
    for (int32_t token = first; token < end; token++) {
        float *to = (float *)operands->dst + (size_t)token * op->dst.width;
        int32_t position = batch->positions[token];
        if (token > first)
            memcpy(to, source_row(op, operands, token - 1), shift->width * sizeof *to);
        else if (position == 0)
            memset(to, 0, shift->width * sizeof *to);
        else
            mr_widen(to, cached_row(shift, operands, batch, sequence, position - 1),
                     shift->cache.type, shift->width);
    }
}

static void store_run(const mr_op *op, const mr_operands *operands, const mr_batch *batch,
                      int32_t sequence)
{
    const mr_shift_op *shift = &op->shift;
    int32_t first = batch->first_token[sequence], end = batch->first_token[sequence + 1];
    if (batch->round.n_tokens) end = first + 1 + batch->round.accepted[sequence];
    for (int32_t token = first; token < end; token++) {
        int32_t position = batch->positions[token];
        if (token + 1 == end || (position + 1) % shift->cache.block_size == 0)
            mr_narrow(cached_row(shift, operands, batch, sequence, position), shift->cache.type,
                      source_row(op, operands, token), shift->width);
    }
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)op, (void)limits;
    return (mr_cpu_scratch_size){0};
}

static void run_shift(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                      const mr_batch *batch)
{
    (void)cpu;
    for (int32_t sequence = 0; sequence < batch->n_sequences; sequence++)
        (op->shift.stores ? store_run : load_run)(op, operands, batch, sequence);
}

const mr_cpu_operator mr_cpu_shift_operator = {scratch_size, run_shift};
