/* Mixture of experts: the router's GEMM, and then one operator for top-k routing and the experts.
 * A shared expert runs as one more expert where it has the shape and format of the routed ones. */
#include <math.h>

#include "model/blocks/blocks.h"

/* So that each token's logits start on 32 bytes, for the GEMM's vector stores. */
enum { LOGIT_ALIGNMENT = 8 };

#define SHARED_GATE "mlp.shared_expert_gate"

/* A layer's experts, as the checkpoint has them. */
typedef struct layer_experts {
    mr_experts all;
    mr_source *source; /* that has read them */
    bool stay_whole;   /* mr_keeps_whole_experts() */
} layer_experts;

/* Emits the router and the operator for mr_count_experts(&op) experts, from `first` on. `op` comes
 * with its routing, its norm and its epilogue. Among several ranks, dst gets a partial sum. */
static mr_status emit_experts(mr_builder *b, const char *name, mr_moe_op op,
                              const layer_experts *loaded, int32_t first, mr_rmsnorm router_norm,
                              mr_view src, mr_view dst)
{
    const mr_experts *experts = &loaded->all;
    int32_t count = mr_count_experts(&op);
    op.gates = experts->parts[MR_GATE] + first, op.ups = experts->parts[MR_UP] + first;
    op.downs = experts->parts[MR_DOWN] + first;
    op.gate_up_bias = experts->gate_up_bias, op.down_bias = experts->down_bias;
    /* Gates and ups may differ in format, unless they have to share a quantiser of their input. */
    bool apart = !mr_weights_are_alike(op.gates, op.ups) &&
                 op.gates->input.scheme == MR_INPUT_16BIT && op.ups->input.scheme == MR_INPUT_16BIT;
    if (apart)
        MR_TRY(
            mr_experts_unify(&op.input, experts, loaded->source, MR_GATE, MR_GATE, first, count));
    MR_TRY(mr_experts_unify(&op.input, experts, loaded->source, apart ? MR_UP : MR_GATE, MR_UP,
                            first, count));
    MR_TRY(mr_experts_unify(&op.hidden_input, experts, loaded->source, MR_DOWN, MR_DOWN, first,
                            count));
    if (!mr_builder_quantizes(b, &op.input)) op.input = (mr_input_format){0};
    if (!mr_builder_quantizes(b, &op.hidden_input)) op.hidden_input = (mr_input_format){0};

    mr_linear_spec router = {"router", .role = MR_ROLE_ROUTER, .biased = experts->biased,
                             .norm = router_norm};
    mr_matrix_spec *part = router.parts;
    if (op.n_routed) *part++ = (mr_matrix_spec){experts->names->router, .rows = op.n_routed};
    if (op.shared) *part = (mr_matrix_spec){SHARED_GATE, .rows = 1};
    mr_view logits = mr_declare(b, "router_logits", MR_ROUND_UP(count, LOGIT_ALIGNMENT), MR_F32);
    MR_TRY(mr_emit_linear(b, &router, src, logits));
    mr_linear_op *linear = &mr_last_op(b)->linear;
    linear->skips_prefetch = true;
    linear->quantize_input = false; /* the choice of experts is too sensitive for that */

    mr_op *moe = mr_emit(b, MR_OP_MOE, name, src, dst);
    moe->src[1] = logits;
    moe->moe = op;
    return b->n_ranks > 1 ? mr_keep_expert_share(&moe->moe, b, loaded->stay_whole) : MR_OK;
}

/* Loads the routed experts, and describes an operator that has no shared one. */
static mr_status load_routed(layer_experts *out, mr_moe_op *op, mr_builder *b,
                             const mr_layer *layer)
{
    const mr_moe_shape *shape = &layer->experts;
    *out = (layer_experts){
        {b->path, shape->names, shape->n_routed, shape->width, .biased = shape->biased},
        b->n_ranks > 1 ? mr_whole_source(b) : b->source,
        mr_keeps_whole_experts(b, shape)};
    *op = (mr_moe_op){shape->n_routed, shape->top_k, .renormalize = shape->routing.renormalize,
                      .glu = layer->glu};
    mr_expert_share share = mr_share_of_experts(b, shape->n_routed, shape->width, out->stay_whole);
    out->all.kept_experts = share.routed, out->all.kept_hidden = share.hidden;
    uint64_t before = b->source->bytes;
    MR_TRY(mr_experts_load(&out->all, out->source));
    uint64_t each = (b->source->bytes - before) / shape->n_routed;
    b->idle_bytes += each * (shape->n_routed - shape->top_k);
    return MR_OK;
}

/* Loads the shared expert after the routed ones, and says whether it is like them. */
static mr_status load_shared(bool *alike, layer_experts *loaded, mr_builder *b, int32_t inner)
{
    static const char *const PARTS[] = {"gate_proj", "up_proj", "down_proj"};
    const mr_experts *experts = &loaded->all;
    *alike = true;
    for (int part = 0; part < MR_EXPERT_PARTS; part++) {
        mr_weight *weight = &experts->parts[part][experts->count];
        mr_name module = mr_make_name("%smlp.shared_expert.%s", b->path.text, PARTS[part]);
        mr_matrix_request request = mr_expert_request(module, part, inner, b->source->width);
        MR_TRY(mr_source_matrix(weight, loaded->source, &request));
        *alike &= mr_weights_are_alike(weight, experts->parts[part]);
    }
    return MR_OK;
}

mr_status mr_block_moe(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    layer_experts experts;
    mr_moe_op op;
    int32_t shared_width = layer->experts.shared_width;
    MR_TRY(load_routed(&experts, &op, b, layer));
    if (shared_width) MR_TRY(load_shared(&op.shared, &experts, b, shared_width));
    op.norm = x->pre_norm, op.epilogue = x->epilogue;

    /* An unlike shared expert runs apart, and first, while the residual stream is still its input.
     * If experts stay whole, the last rank has it. */
    mr_view apart = {0};
    if (shared_width && !op.shared && experts.stay_whole && b->rank < b->n_ranks - 1) {
        b->source->type->has(b->source, mr_make_name("%s" SHARED_GATE ".", b->path.text), true);
    } else if (shared_width && !op.shared) {
        apart = mr_declare(b, "second_branch", x->output.width, MR_F32);
        mr_moe_op shared = {.shared = true, .norm = op.norm, .glu = op.glu};
        MR_TRY(emit_experts(b, "shared_expert", shared, &experts, op.n_routed, op.norm, x->residual,
                            apart));
    }
    MR_TRY(emit_experts(b, "experts", op, &experts, 0, op.norm, x->residual, x->output));
    if (apart.width)
        mr_emit(b, MR_OP_MERGE, "ffn_merge", apart, x->output)->merge = (mr_merge_op){.scale = 1};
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
    mr_view sparse = mr_declare(b, "second_branch", width, MR_F32);
    MR_TRY(emit_experts(b, "experts", op, &experts, 0, (mr_rmsnorm){scale, op.norm.epsilon},
                        x->residual, sparse));
    mr_emit_all_reduce(b, b->n_ranks, sparse);

    mr_op *sum = mr_emit(b, MR_OP_MERGE, "ffn_merge", dense.output, x->residual);
    sum->src[1] = sparse;
    sum->merge = (mr_merge_op){.sum_norm = x->post_norm, .scale = 1};
    MR_TRY(mr_load_norm(&sum->merge.input_norm, b, "post_feedforward_layernorm_1", width));
    return mr_load_norm(&sum->merge.second_norm, b, "post_feedforward_layernorm_2", width);
}
