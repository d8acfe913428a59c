/* A rank's share of a layer's experts: a part of each one's hidden layer, as for a dense MLP, or
 * some of them whole (expert parallelism). Either way its result is a partial sum. */
#include "model/blocks/blocks.h"

/* Scale groups as narrow as the parts would be are slow, where they are possible at all. */
bool mr_keeps_whole_experts(const mr_builder *b, const mr_moe_shape *shape)
{
    bool too_narrow = mr_layers_are_quantized(b) && shape->width / MR_QUANTIZED_UNIT < b->n_ranks;
    return b->n_ranks > 1 && shape->n_routed >= b->n_ranks &&
           (b->options->place.whole_experts || too_narrow);
}

mr_expert_share mr_share_of_experts(const mr_builder *b, int32_t n_routed, int32_t inner,
                                    bool whole_experts)
{
    mr_partition experts = mr_partition_evenly(n_routed, 1, whole_experts ? b->n_ranks : 1);
    mr_partition hidden = mr_partition_width(b, inner);
    /* An expert is only a few scale groups wide, so one part may be twice another. The ranks take
     * turns, layer by layer, which evens out their memory. */
    mr_interval part = mr_part(&hidden, (b->rank + b->layer) % b->n_ranks);
    return (mr_expert_share){mr_part(&experts, b->rank),
                             whole_experts ? (mr_interval){0, inner} : part};
}

static mr_status keep_matrices(const mr_weight **weights, mr_builder *b, mr_interval experts,
                               mr_interval rows, mr_interval columns)
{
    mr_weight *kept = mr_source_alloc(b->source, experts.count, sizeof *kept);
    if (!kept) return MR_ERR_MEMORY;
    for (int32_t e = 0; e < experts.count; e++)
        MR_TRY(mr_source_keep(&kept[e], b->source, *weights + experts.first + e, rows, columns));
    *weights = kept;
    return MR_OK;
}

/* Keeps some columns of some rows of an array that is `width` wide, if there is one. */
static mr_status keep_biases(const float **biases, mr_builder *b, mr_interval rows,
                             mr_interval columns, int32_t width)
{
    if (!*biases) return MR_OK;
    const float *whole = *biases + (size_t)rows.first * width;
    float *next = mr_source_alloc(b->source, (size_t)rows.count * columns.count, sizeof *next);
    *biases = next;
    for (size_t row = 0; next && row < (size_t)rows.count; row++)
        next = mr_copy_range(next, whole + row * width, columns);
    return next ? MR_OK : MR_ERR_MEMORY;
}

mr_status mr_keep_expert_share(mr_moe_op *op, mr_builder *b, bool whole_experts)
{
    int32_t inner = op->ups->rows, width = op->ups->columns;
    mr_expert_share share = mr_share_of_experts(b, op->n_routed, inner, whole_experts);
    mr_interval experts = share.routed, hidden = share.hidden, all = {0, width};
    op->n_before = experts.first, op->n_after = op->n_routed - experts.first - experts.count;
    if (op->n_after) op->shared = 0; /* they are stored after the last routed expert */
    experts.count += op->shared;
    if (!whole_experts && b->rank > 0) op->down_bias = NULL;
    op->epilogue = mr_partial_epilogue(b, op->epilogue);

    uint64_t before = b->source->bytes;
    if (op->gates) MR_TRY(keep_matrices(&op->gates, b, experts, hidden, all));
    MR_TRY(keep_matrices(&op->ups, b, experts, hidden, all));
    MR_TRY(keep_matrices(&op->downs, b, experts, all, hidden));
    uint64_t routed = (b->source->bytes - before) / experts.count * (experts.count - op->shared);
    if (op->n_routed) b->idle_bytes += routed / op->n_routed * (op->n_routed - op->top_k);
    MR_TRY(keep_biases(&op->gate_up_bias, b, mr_elements_of(experts, 2, 0), hidden, inner));
    return keep_biases(&op->down_bias, b, experts, all, width);
}
