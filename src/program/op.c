/* What the rest of the library asks about an operator, without knowing its kind. */
#include "program/op.h"

#include <math.h>

int32_t mr_op_weights(mr_weight_field fields[MR_MAX_PARTS], const mr_op *op)
{
    switch (op->kind) {
    case MR_OP_EMBED: fields[0] = (mr_weight_field){&op->embed.table, 1}; return 1;
    case MR_OP_LINEAR:
        for (int32_t i = 0; i < op->linear.n_parts; i++)
            fields[i] = (mr_weight_field){&op->linear.parts[i], 1};
        return op->linear.n_parts;
    case MR_OP_MOE: return mr_moe_weights(fields, &op->moe);
    case MR_OP_LATENT_ATTENTION: return mr_latent_attention_weights(fields, &op->latent_attention);
    case MR_OP_HYPER_CONNECTION: return mr_hyper_connection_weights(fields, &op->hyper_connection);
    case MR_OP_CENTROID_HEAD: fields[0] = (mr_weight_field){&op->centroid_head.head, 1}; return 1;
    case MR_OP_SELECTOR:
        fields[0] = (mr_weight_field){&op->selector.predecessors, 1};
        fields[1] = (mr_weight_field){&op->selector.successors, 1};
        return 2;
    default: return 0;
    }
}

const mr_cache_layout *mr_op_cache(const mr_op *op)
{
    switch (op->kind) {
    case MR_OP_ATTENTION: return &op->attention.cache;
    case MR_OP_LATENT_ATTENTION: return &op->latent_attention.cache;
    case MR_OP_DELTA: return &op->delta.cache;
    case MR_OP_MAMBA: return &op->mamba.cache;
    case MR_OP_SHORT_CONVOLUTION: return &op->short_convolution.cache;
    case MR_OP_INDEXER: return &op->indexer.cache;
    case MR_OP_NGRAM_EMBED: return &op->ngram_embed.cache;
    case MR_OP_NGRAM_GATE: return &op->ngram_gate.cache;
    case MR_OP_SHIFT: return &op->shift.cache;
    default: return NULL;
    }
}

const mr_host_table *mr_op_host_table(const mr_op *op)
{
    return op->kind == MR_OP_NGRAM_EMBED ? &op->ngram_embed.table : NULL;
}

void mr_hyper_connection_linears(mr_op *down, mr_op *up, const mr_op *op)
{
    const mr_hyper_connection_op *own = &op->hyper_connection;
    mr_float_type type = op->activation_type;
    mr_view streams = {own->down->columns, .type = type}, low = {own->down->rows, .type = type};
    mr_view products = {MR_ROUND_UP(low.width + own->n_streams, 8), .type = MR_F32};
    mr_linear_op linear = {.quantize_input = own->quantize_input, .repeatable = own->repeatable};
    *down = (mr_op){MR_OP_LINEAR, "streams_down", type, {streams}, products, .linear = linear};
    down->linear.parts[0] = own->down, down->linear.parts[1] = own->inject;
    down->linear.n_parts = own->inject ? 2 : 1;
    *up = (mr_op){MR_OP_LINEAR, "streams_up", type, {low}, streams, .linear = linear};
    up->linear.parts[0] = own->up, up->linear.n_parts = 1;
}

/* The first matrix of each field; for MoE, one expert. A GPU holds f32 weights in 16 bits. */
static size_t matrix_bytes(const mr_op *op, bool on_gpu)
{
    mr_weight_field fields[MR_MAX_PARTS];
    size_t bytes = 0;
    for (int32_t i = 0, n = mr_op_weights(fields, op); i < n; i++) {
        const mr_weight *weight = *fields[i].weights;
        bytes += mr_weight_bytes(weight) / (on_gpu && weight->code == MR_CODE_F32 ? 2 : 1);
    }
    return bytes;
}

/* B tokens that each take k of E experts reach each with the probability
 * 1 - (1 - k / E)^B. Only those that the operator holds are read. */
static double experts_reached(const mr_moe_op *op, int32_t n_tokens)
{
    double missed = op->n_routed ? pow(1 - (double)op->top_k / op->n_routed, n_tokens) : 0;
    return (mr_count_experts(op) - op->shared) * (1 - missed) + op->shared;
}

/* As mr_cost.gathered, for an operator that reads all of its cache. */
static size_t gathered_bytes(const mr_op *op, const mr_step_shape *shape, size_t matrices)
{
    switch (op->kind) {
    case MR_OP_EMBED: return shape->n_tokens * mr_weight_row_bytes(op->embed.table);
    case MR_OP_DELTA: return mr_recurrence_gathered(mr_delta_recurrence(&op->delta), shape);
    case MR_OP_LATENT_ATTENTION: return mr_latent_attention_gathered(&op->latent_attention, shape);
    case MR_OP_MAMBA: return mr_mamba_gathered(&op->mamba, shape);
    case MR_OP_SHORT_CONVOLUTION:
        return mr_short_convolution_gathered(&op->short_convolution, shape);
    case MR_OP_NGRAM_EMBED:
        return mr_host_table_row_bytes(&op->ngram_embed.table) * op->ngram_embed.n_heads *
               shape->n_tokens;
    case MR_OP_NGRAM_GATE:
        return mr_recurrence_gathered(mr_ngram_gate_recurrence(&op->ngram_gate), shape);
    case MR_OP_CENTROID_HEAD:
        return matrices / op->src[1].width * op->centroid_head.top_k * shape->n_tokens;
    case MR_OP_SELECTOR:
        return mr_weight_row_bytes(op->selector.successors) * shape->n_tokens *
               (op->selector.top_k + 1);
    default: return 0;
    }
}

mr_cost mr_op_cost(const mr_op *op, const mr_step_shape *shape)
{
    size_t matrices = matrix_bytes(op, shape->on_gpu);
    mr_cost cost = {.gathered = gathered_bytes(op, shape, matrices)};
    switch (op->kind) {
    case MR_OP_ATTENTION: return mr_attention_cost(&op->attention, shape);
    case MR_OP_INDEXER: return mr_indexer_cost(&op->indexer, shape);
    case MR_OP_EMBED:
    case MR_OP_CENTROID_HEAD:
    case MR_OP_SELECTOR: break; /* they only gather rows of their matrices */
    case MR_OP_MOE:
        cost.matrices = llround(experts_reached(&op->moe, shape->n_tokens) * (double)matrices);
        break;
    default: cost.matrices = matrices;
    }
    return cost;
}
