#include "backend/collective.h"

#include "base/error.h"

static mr_status check_gather(const mr_op *op, const mr_links *links, mr_error *err)
{
    const mr_collective_op *gather = &op->collective;
    int32_t n_ranks = gather->n_ranks;
    if (n_ranks < 1 || n_ranks > MR_MAX_RANKS || (links && n_ranks != links->n_ranks))
        return mr_fail(err, MR_ERR_ARGUMENT, "an all-gather over %d ranks does not fit its stage",
                       n_ranks);
    if (op->src[0].type != op->dst.type)
        return mr_fail(err, MR_ERR_ARGUMENT, "an all-gather cannot turn %s into %s",
                       mr_float_name(op->src[0].type), mr_float_name(op->dst.type));
    bool covers = gather->starts[0] == 0 && gather->starts[n_ranks] == op->dst.width;
    bool has_own = false;
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        covers &= mr_gathered_width(gather, rank) > 0;
        if (!links || rank == links->rank)
            has_own |= mr_gathered_width(gather, rank) == op->src[0].width;
    }
    if (!covers)
        return mr_fail(err, MR_ERR_ARGUMENT, "an all-gather's parts do not cover its %d columns",
                       op->dst.width);
    if (!has_own)
        return mr_fail(err, MR_ERR_ARGUMENT, "this rank's part of an all-gather is not %d wide",
                       op->src[0].width);
    return MR_OK;
}

mr_status mr_check_collective(const mr_op *op, const mr_links *links, mr_error *err)
{
    mr_collective kind = op->collective.kind;
    if (op->src[0].column || op->dst.column)
        return mr_fail(err, MR_ERR_ARGUMENT, "a collective takes only whole rows");
    if (kind == MR_ALL_REDUCE && op->dst.type != MR_F32)
        return mr_fail(err, MR_ERR_ARGUMENT, "an all-reduce sums f32, and not %s",
                       mr_float_name(op->dst.type));
    if (links && kind == MR_SEND && links->next < 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "the last pipeline stage has none to send to");
    if (links && kind == MR_RECEIVE && links->previous < 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "the first pipeline stage has none to receive from");
    return kind == MR_ALL_GATHER ? check_gather(op, links, err) : MR_OK;
}
