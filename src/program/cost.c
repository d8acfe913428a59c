#include "program/cost.h"

#include "backend/backend.h"

/* ---- Held ------------------------------------------------------------------------------------ */

/* `weights` may be NULL. */
static size_t held(const mr_weight *weights, int32_t count, bool on_gpu)
{
    size_t bytes = 0;
    for (int32_t i = 0; weights && i < count; i++)
        bytes += on_gpu ? mr_cuda_weight_bytes(&weights[i]) : mr_weight_bytes(&weights[i]);
    return bytes;
}

static size_t held_by_experts(const mr_moe_op *op, bool on_gpu)
{
    int32_t count = mr_count_experts(op);
    return held(op->router, 1, on_gpu) + held(op->shared_router, 1, on_gpu) +
           held(op->gates, count, on_gpu) + held(op->ups, count, on_gpu) +
           held(op->downs, count, on_gpu);
}

static bool uses_weight(const mr_op *op, const mr_weight *weight)
{
    if (op->kind == MR_OP_EMBED) return op->embed.table == weight;
    for (int32_t p = 0; op->kind == MR_OP_LINEAR && p < op->linear.n_parts; p++)
        if (op->linear.parts[p] == weight) return true;
    return false;
}

static size_t held_if_new(const mr_program *program, const mr_op *op, const mr_weight *weight,
                          bool on_gpu)
{
    for (const mr_op *earlier = program->ops; earlier < op; earlier++)
        if (uses_weight(earlier, weight)) return 0;
    return held(weight, 1, on_gpu);
}

size_t mr_program_matrix_bytes(const mr_program *program, bool on_gpu)
{
    size_t bytes = 0;
    for (const mr_op *op = program->ops; op < program->ops + program->n_ops; op++) {
        if (op->kind == MR_OP_EMBED) bytes += held_if_new(program, op, op->embed.table, on_gpu);
        if (op->kind == MR_OP_MOE) bytes += held_by_experts(&op->moe, on_gpu);
        for (int32_t p = 0; op->kind == MR_OP_LINEAR && p < op->linear.n_parts; p++)
            bytes += held_if_new(program, op, op->linear.parts[p], on_gpu);
    }
    return bytes;
}

/* ---- Read ------------------------------------------------------------------------------------ */

/* A GPU holds f32 weights in 16 bits. */
static size_t read_once(const mr_weight *weight, bool on_gpu)
{
    return mr_weight_bytes(weight) / (on_gpu && weight->code == MR_CODE_F32 ? 2 : 1);
}

/* Tokens that each take k of E experts reach E (1 - (1 - k / E)^tokens) of them. */
static size_t read_by_experts(const mr_moe_op *op, int32_t n_tokens, bool on_gpu)
{
    size_t one =
        read_once(op->gates, on_gpu) + read_once(op->ups, on_gpu) + read_once(op->downs, on_gpu);
    size_t bytes = op->shared_router ? read_once(op->shared_router, on_gpu) + one : 0;
    if (op->n_routed == 0) return bytes;
    double reached = 1 - pow(1 - (double)op->top_k / op->n_routed, n_tokens);
    return bytes + read_once(op->router, on_gpu) + llround(reached * op->n_routed * (double)one);
}

size_t mr_op_matrix_reads(const mr_op *op, int32_t n_tokens, bool on_gpu)
{
    if (op->kind == MR_OP_MOE) return read_by_experts(&op->moe, n_tokens, on_gpu);
    size_t bytes = 0;
    for (int32_t p = 0; op->kind == MR_OP_LINEAR && p < op->linear.n_parts; p++)
        bytes += read_once(op->linear.parts[p], on_gpu);
    return bytes;
}
