/* Mixture of experts: the router's GEMM, and then one operator for top-k routing and the experts.
 *
 * A shared expert that has the shape and format of the routed ones is one more expert of that
 * operator, and costs no launch. An MLP is a sum over its hidden layer, so one that is n times as
 * wide is n more experts. Any other runs as a dense MLP around the operator; or, if it has a gate,
 * as an operator of its own. */
#include <assert.h>
#include <math.h>

#include "model/blocks/blocks.h"
#include "model/blocks/mlp.h"

/* So that each token's logits start on 32 bytes, for the GEMM's vector stores. */
enum { LOGIT_ALIGNMENT = 8 };

#define SHARED_EXPERT "mlp.shared_expert"
#define SHARED_GATE "mlp.shared_expert_gate"

/* A layer's experts, as the checkpoint has them. */
typedef struct layer_experts {
    mr_experts all;
    mr_source *source; /* that has read them */
    bool stay_whole;   /* mr_keeps_whole_experts() */
} layer_experts;

/* ---- Loading --------------------------------------------------------------------------------- */

static mr_status load_routing(mr_moe_op *op, mr_builder *b, const mr_moe_shape *shape)
{
    mr_source *source = b->source;
    op->routing = shape->routing;
    mr_name name = mr_make_name("%s" MR_CHOICE_BIAS, shape->names->router);
    float *bias = NULL, *factors = NULL;
    if (shape->choice_bias)
        MR_TRY(mr_load_vector(&bias, b, name.text, MR_VECTOR_ROUTER_BIAS, 1, op->n_routed));
    else if (source->type->has(source, mr_make_name("%s%s", b->path.text, name.text), false))
        return mr_fail(
            source->err, MR_ERR_FORMAT,
            "the checkpoint has a bias for the choice of experts in layer %d, which has "
            "no place in the %s model of config.json; check that the two belong together",
            b->layer, source->family);
    if (shape->routed_scale != 1) {
        factors = mr_source_alloc(source, op->n_routed, sizeof *factors);
        if (!factors) return MR_ERR_MEMORY;
        for (int32_t e = 0; e < op->n_routed; e++) factors[e] = shape->routed_scale;
    }
    op->choice_bias = bias, op->factors = factors;
    return MR_OK;
}

/* The experts that the shared one may run as, if its format allows; or 0. */
static int32_t count_shared_experts(const mr_layer *layer)
{
    const mr_moe_shape *shape = &layer->experts;
    int32_t count = shape->shared_width / shape->width;
    if (shape->shared_gate) return shape->shared_width > 0;
    bool fits = shape->shared_width % shape->width == 0 && !shape->latent_width &&
                shape->top_k + count <= MR_MAX_ACTIVE_EXPERTS;
    return fits ? count : 0;
}

/* Loads the routed experts, and describes an operator that has no shared one. */
static mr_status load_routed(layer_experts *out, mr_moe_op *op, mr_builder *b,
                             const mr_layer *layer)
{
    const mr_moe_shape *shape = &layer->experts;
    assert(!shape->biased ||
           (layer->glu != MR_GLU_RELU2 && !shape->routing.scales_input && !shape->shared_width));
    *out = (layer_experts){{b->path, shape->names, shape->n_routed, shape->width,
                            .width = shape->latent_width ? shape->latent_width : b->source->width,
                            .n_shared = count_shared_experts(layer),
                            .first_part = layer->glu == MR_GLU_RELU2 ? MR_UP : MR_GATE,
                            .biased = shape->biased},
                           b->n_ranks > 1 ? mr_whole_source(b) : b->source,
                           mr_keeps_whole_experts(b, shape)};
    *op = (mr_moe_op){shape->n_routed, shape->top_k, .glu = layer->glu};
    mr_expert_share share = mr_share_of_experts(b, shape->n_routed, shape->width, out->stay_whole);
    out->all.kept_experts = share.routed, out->all.kept_hidden = share.hidden;
    uint64_t before = b->source->bytes;
    MR_TRY(mr_experts_load(&out->all, out->source));
    uint64_t each = (b->source->bytes - before) / shape->n_routed;
    b->idle_bytes += each * (shape->n_routed - shape->top_k);
    return load_routing(op, b, shape);
}

/* Loads the shared expert after the routed ones, and adds it to `op` if it is like them. */
static mr_status load_shared(mr_moe_op *op, layer_experts *loaded, mr_builder *b,
                             const mr_moe_shape *shape)
{
    if (!loaded->all.n_shared) return MR_OK;
    bool alike;
    mr_source counted = *loaded->source;
    MR_TRY(mr_experts_load_shared(&alike, &loaded->all, &counted,
                                  mr_make_name("%s" SHARED_EXPERT, b->path.text),
                                  shape->shared_width, b->n_ranks > 1));
    alike &= !shape->latent_width;
    /* A dense MLP reads its matrices again, and counts them then. */
    if (alike || shape->shared_gate) *loaded->source = counted;
    if (alike) op->shared = loaded->all.n_shared, op->shared_gate = shape->shared_gate;
    return MR_OK;
}

/* Gives `op` this rank's share of mr_count_experts(op) experts, from `first` on. */
static mr_status attach_experts(mr_moe_op *op, mr_builder *b, const layer_experts *loaded,
                                int32_t first)
{
    const mr_experts *experts = &loaded->all;
    int32_t count = mr_count_experts(op);
    op->gates = experts->parts[MR_GATE] ? experts->parts[MR_GATE] + first : NULL;
    op->ups = experts->parts[MR_UP] + first, op->downs = experts->parts[MR_DOWN] + first;
    op->gate_up_bias = experts->gate_up_bias, op->down_bias = experts->down_bias;
    /* Gates and ups may differ in format, unless they have to share a quantiser of their input. */
    bool apart = op->gates && !mr_weights_are_alike(op->gates, op->ups) &&
                 op->gates->input.scheme == MR_INPUT_16BIT &&
                 op->ups->input.scheme == MR_INPUT_16BIT;
    if (apart)
        MR_TRY(
            mr_experts_unify(&op->input, experts, loaded->source, MR_GATE, MR_GATE, first, count));
    MR_TRY(mr_experts_unify(&op->input, experts, loaded->source,
                            apart ? MR_UP : experts->first_part, MR_UP, first, count));
    MR_TRY(mr_experts_unify(&op->hidden_input, experts, loaded->source, MR_DOWN, MR_DOWN, first,
                            count));
    if (!mr_builder_quantizes(b, &op->input)) op->input = (mr_input_format){0};
    if (!mr_builder_quantizes(b, &op->hidden_input)) op->hidden_input = (mr_input_format){0};
    return b->n_ranks > 1 ? mr_keep_expert_share(op, b, loaded->stay_whole) : MR_OK;
}

/* ---- Emitting -------------------------------------------------------------------------------- */

/* The router of an operator, which must be the next one. */
static mr_status emit_router(mr_view *logits, mr_builder *b, const mr_moe_shape *shape,
                             const mr_moe_op *op, mr_rmsnorm norm, mr_view src)
{
    mr_linear_spec router = {"router", .role = MR_ROLE_ROUTER, .biased = shape->biased,
                             .norm = norm};
    mr_matrix_spec *part = router.parts;
    if (op->n_routed) *part++ = (mr_matrix_spec){shape->names->router, .rows = op->n_routed};
    if (op->shared_gate) *part = (mr_matrix_spec){SHARED_GATE, .rows = 1};
    *logits = mr_declare(b, "router_logits",
                         MR_ROUND_UP(op->n_routed + op->shared_gate, LOGIT_ALIGNMENT), MR_F32);
    MR_TRY(mr_emit_linear(b, &router, src, *logits));
    mr_linear_op *linear = &mr_last_op(b)->linear;
    linear->skips_prefetch = true;
    linear->quantize_input = false; /* the choice of experts is too sensitive for that */
    return MR_OK;
}

/* Among several ranks, dst gets a partial sum. */
static void emit_experts(mr_builder *b, const char *name, const mr_moe_op *op, mr_view src,
                         mr_view logits, mr_view dst)
{
    mr_op *moe = mr_emit(b, MR_OP_MOE, name, src, dst);
    moe->src[1] = logits;
    moe->moe = *op;
}

/* A projection that every rank runs whole. Its result is only summed, so ranks may round it
 * differently. */
static mr_status emit_projection(mr_builder *b, const mr_linear_spec *spec, mr_view src,
                                 mr_view dst)
{
    MR_TRY(mr_emit_linear(b, spec, src, dst));
    mr_last_op(b)->linear.repeatable = false;
    return MR_OK;
}

/* Leaves this rank's partial sum in the branch's output. The projection out of a latent space is
 * linear, so each rank applies it to its own partial sum, and one all-reduce still serves. */
static mr_status emit_routed(mr_builder *b, const mr_layer *layer, const mr_moe_op *op,
                             const mr_branch *x)
{
    const mr_moe_shape *shape = &layer->experts;
    mr_view logits, src = x->residual, dst = x->output;
    const mr_linear_spec in = {
        "latent_in", {{"mlp.fc1_latent_proj", .rows = shape->latent_width}}, .norm = x->pre_norm};
    const mr_linear_spec out = {"latent_out",
                                {{"mlp.fc2_latent_proj", .rows = x->output.width}},
                                .epilogue = mr_partial_epilogue(b, x->epilogue)};
    if (shape->latent_width) {
        src = dst = mr_declare(b, "expert_latent", shape->latent_width, MR_F32);
        MR_TRY(emit_projection(b, &in, x->residual, src));
    }
    MR_TRY(emit_router(&logits, b, shape, op, x->pre_norm, x->residual));
    emit_experts(b, "experts", op, src, logits, dst);
    return shape->latent_width ? emit_projection(b, &out, dst, x->output) : MR_OK;
}

/* The MLP's first GEMM runs while the residual stream is still its input. The second adds to every
 * rank's partial sum, and its all-reduce ends the block. */
static mr_status emit_within_shared_mlp(mr_builder *b, const mr_layer *layer, const mr_moe_op *op,
                                        const mr_branch *x)
{
    const mr_mlp mlp = {SHARED_EXPERT, "shared_up", "shared_down", layer->experts.shared_width};
    mr_view hidden;
    MR_TRY(mr_emit_mlp_up(&hidden, b, layer, &mlp, x));
    MR_TRY(emit_routed(b, layer, op, x));
    mr_op *down = mr_last_op(b) + 1;
    MR_TRY(mr_emit_mlp_down(b, layer, &mlp, hidden, x));
    if (down->kind != MR_OP_LINEAR)
        return mr_fail(b->source->err, MR_ERR_UNSUPPORTED,
                       "%s" SHARED_EXPERT " has reordered inputs (act-order), which tensor "
                       "parallelism cannot cut; use a release without it",
                       b->path.text);
    down->linear.epilogue = MR_EPILOGUE_ADD;
    return MR_OK;
}

/* A gated shared expert as an operator of its own. It runs first, while the residual stream is
 * still its input. If experts stay whole, the last rank has it, and for the others `result` stays
 * empty. */
static mr_status emit_gated_shared(mr_view *result, mr_builder *b, const mr_layer *layer,
                                   const layer_experts *experts, const mr_branch *x)
{
    if (experts->stay_whole && b->rank < b->n_ranks - 1) {
        b->source->type->has(b->source, mr_make_name("%s" SHARED_GATE ".", b->path.text), true);
        return MR_OK;
    }
    mr_moe_op op = {.shared = 1, .shared_gate = true, .norm = x->pre_norm, .glu = layer->glu};
    mr_view logits;
    *result = mr_declare(b, "second_branch", x->output.width, MR_F32);
    MR_TRY(attach_experts(&op, b, experts, experts->all.count));
    MR_TRY(emit_router(&logits, b, &layer->experts, &op, x->pre_norm, x->residual));
    emit_experts(b, "shared_expert", &op, x->residual, logits, *result);
    return MR_OK;
}

mr_status mr_block_moe(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    const mr_moe_shape *shape = &layer->experts;
    layer_experts experts;
    mr_moe_op op;
    MR_TRY(load_routed(&experts, &op, b, layer));
    MR_TRY(load_shared(&op, &experts, b, shape));
    bool shared_is_apart = shape->shared_width && !op.shared;
    if (!shape->latent_width) op.norm = x->pre_norm, op.epilogue = x->epilogue;
    MR_TRY(attach_experts(&op, b, &experts, 0));
    if (shared_is_apart && !shape->shared_gate) return emit_within_shared_mlp(b, layer, &op, x);

    mr_view shared = {0};
    if (shared_is_apart) MR_TRY(emit_gated_shared(&shared, b, layer, &experts, x));
    MR_TRY(emit_routed(b, layer, &op, x));
    if (shared.width)
        mr_emit(b, MR_OP_MERGE, "ffn_merge", shared, x->output)->merge = (mr_merge_op){.scale = 1};
    mr_emit_all_reduce(b, b->n_ranks, x->output);
    return MR_OK;
}

/* residual += post_norm(norm_1(MLP(pre_norm(residual))) + norm_2(MoE(residual))). The experts and
 * their router each norm the residual in their own way, and each expert has a factor. */
mr_status mr_block_mlp_and_moe(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    int32_t width = x->residual.width;
    mr_branch dense = {x->residual, mr_declare(b, "branch", width, MR_F32), x->input,
                       .pre_norm = x->pre_norm};
    MR_TRY(mr_block_mlp(b, layer, &dense));

    layer_experts experts;
    mr_moe_op op;
    float *scale, *factors;
    MR_TRY(load_routed(&experts, &op, b, layer));
    MR_TRY(mr_load_norm(&op.norm, b, "pre_feedforward_layernorm_2", width));
    MR_TRY(mr_load_vector(&scale, b, "router.scale", MR_VECTOR_SCALE, 1, width));
    MR_TRY(mr_load_vector(&factors, b, "router.per_expert_scale", MR_VECTOR_SCALE, 1, op.n_routed));
    for (int32_t i = 0; i < width; i++) scale[i] /= sqrtf((float)width);
    op.factors = factors;
    mr_view logits, sparse = mr_declare(b, "second_branch", width, MR_F32);
    MR_TRY(attach_experts(&op, b, &experts, 0));
    MR_TRY(emit_router(&logits, b, &layer->experts, &op, (mr_rmsnorm){scale, op.norm.epsilon},
                       x->residual));
    emit_experts(b, "experts", &op, x->residual, logits, sparse);
    mr_emit_all_reduce(b, b->n_ranks, sparse);

    mr_op *sum = mr_emit(b, MR_OP_MERGE, "ffn_merge", dense.output, x->residual);
    sum->src[1] = sparse;
    sum->merge = (mr_merge_op){.sum_norm = x->post_norm, .scale = 1};
    MR_TRY(mr_load_norm(&sum->merge.input_norm, b, "post_feedforward_layernorm_1", width));
    return mr_load_norm(&sum->merge.second_norm, b, "post_feedforward_layernorm_2", width);
}
