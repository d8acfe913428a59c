/* MLP: down(act(gate(x)) * up(x)), or without a gate down(relu(up(x))^2), in two GEMMs. The norm is
 * the first one's prologue; the activation and the residual add are epilogues. */
#include "model/blocks/mlp.h"

#include "model/blocks/blocks.h"

mr_status mr_emit_mlp_up(mr_view *hidden, mr_builder *b, const mr_layer *layer, const mr_mlp *mlp,
                         const mr_branch *x)
{
    int32_t inner = mlp->inner;
    mr_partition parts = mr_partition_width(b, inner);
    mr_interval own = mr_part(&parts, b->rank);
    mr_name gate = mr_make_name("%s.gate_proj", mlp->module),
            up = mr_make_name("%s.up_proj", mlp->module),
            both = mr_make_name("%s.gate_up_proj", mlp->module);
    mr_linear_spec spec = {mlp->up_name, .biased = layer->ffn_bias, .norm = x->pre_norm,
                           .epilogue = MR_EPILOGUE_GLU, .glu = layer->glu};
    if (layer->glu == MR_GLU_RELU2) {
        spec.parts[0] = (mr_matrix_spec){up.text, inner, {own}};
        spec.epilogue = MR_EPILOGUE_RELU2;
    } else if (b->architecture->fused_projections ||
               mr_stores_gate_with_up(b->source, mr_make_name("%s%s", b->path.text, mlp->module))) {
        spec.parts[0] =
            (mr_matrix_spec){both.text, 2 * inner, {own, mr_elements_of(own, 1, inner)}};
    } else {
        spec.parts[0] = (mr_matrix_spec){gate.text, inner, {own}};
        spec.parts[1] = (mr_matrix_spec){up.text, inner, {own}};
    }
    *hidden = mr_declare(b, "hidden", own.count, b->program->activation_type);
    return mr_emit_linear(b, &spec, x->input, *hidden);
}

mr_status mr_emit_mlp_down(mr_builder *b, const mr_layer *layer, const mr_mlp *mlp, mr_view hidden,
                           const mr_branch *x)
{
    mr_partition parts = mr_partition_width(b, mlp->inner);
    mr_name down = mr_make_name("%s.down_proj", mlp->module);
    const mr_linear_spec spec = {mlp->down_name,
                                 {{down.text, .rows = x->output.width}},
                                 .biased = layer->ffn_bias,
                                 .epilogue = x->epilogue,
                                 .inputs = &parts};
    return mr_emit_linear(b, &spec, hidden, x->output);
}

mr_status mr_block_mlp(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    const mr_mlp mlp = {"mlp", layer->glu == MR_GLU_RELU2 ? "up" : "gate_up", "down",
                        layer->ffn_width};
    mr_view hidden;
    MR_TRY(mr_emit_mlp_up(&hidden, b, layer, &mlp, x));
    return mr_emit_mlp_down(b, layer, &mlp, hidden, x);
}
