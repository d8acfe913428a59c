/* Gated MLP (SwiGLU or GeGLU): down(act(gate(x)) * up(x)), in two GEMMs. The norm is the first
 * one's prologue; the activation and the residual add are epilogues. */
#include "model/blocks/blocks.h"

mr_status mr_block_mlp(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    int32_t inner = layer->ffn_width;
    mr_partition parts = mr_partition_width(b, inner);
    mr_interval own = mr_part(&parts, b->rank);
    mr_linear_spec gate_up = {"gate_up",
                              {{"mlp.gate_proj", inner, {own}}, {"mlp.up_proj", inner, {own}}},
                              .biased = layer->ffn_bias,
                              .norm = x->pre_norm,
                              .epilogue = MR_EPILOGUE_GLU,
                              .glu = layer->glu};
    if (b->architecture->fused_projections) {
        gate_up.parts[0] =
            (mr_matrix_spec){"mlp.gate_up_proj", 2 * inner, {own, mr_elements_of(own, 1, inner)}};
        gate_up.parts[1] = (mr_matrix_spec){0};
    }
    const mr_linear_spec down = {"down",
                                 {{"mlp.down_proj", .rows = x->output.width}},
                                 .biased = layer->ffn_bias,
                                 .epilogue = x->epilogue,
                                 .inputs = &parts};

    mr_view hidden = mr_declare(b, "hidden", own.count, b->program->activation_type);
    MR_TRY(mr_emit_linear(b, &gate_up, x->input, hidden));
    return mr_emit_linear(b, &down, hidden, x->output);
}
