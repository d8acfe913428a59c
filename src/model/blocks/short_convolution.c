/* LFM2's gated short convolution: one GEMM for B | C | x, the convolution over the sequence's last
 * inputs, and the output projection. Channels are independent, so ranks divide them. */
#include "model/blocks/blocks.h"

mr_status mr_block_short_convolution(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    const mr_short_convolution_shape *shape = &layer->short_convolution;
    int32_t width = b->architecture->width;
    mr_partition columns = mr_partition_width(b, width);
    mr_interval own = mr_part(&columns, b->rank);
    const mr_linear_spec in = {
        "conv_in",
        {{"conv.in_proj",
          3 * width,
          {own, mr_elements_of(own, 1, width), mr_elements_of(own, 1, 2 * width)}}},
        .biased = shape->biased,
        .norm = x->pre_norm};
    const mr_linear_spec out = {"conv_out",
                                {{"conv.out_proj", .rows = x->output.width}},
                                .biased = shape->biased,
                                .epilogue = x->epilogue,
                                .inputs = &columns};
    mr_view projected = mr_declare(b, "projected", 3 * own.count, b->program->activation_type);
    mr_view mixed = mr_declare(b, "mixed", own.count, b->program->activation_type);

    float *weights, *bias = NULL;
    MR_TRY(mr_load_vector(&weights, b, "conv.conv.weight", MR_VECTOR_BIAS, width, shape->taps));
    if (shape->biased) MR_TRY(mr_load_vector(&bias, b, "conv.conv.bias", MR_VECTOR_BIAS, 1, width));
    mr_short_convolution_op op = {own.count, shape->taps, mr_round_tokens(b),
                                  .weights = weights + (size_t)own.first * shape->taps,
                                  .bias = bias ? bias + own.first : NULL};
    op.cache = mr_place_in_state(b, mr_state_bytes(mr_short_convolution_recurrence(&op)));

    MR_TRY(mr_emit_linear(b, &in, x->input, projected));
    mr_emit(b, MR_OP_SHORT_CONVOLUTION, "conv", projected, mixed)->short_convolution = op;
    return mr_emit_linear(b, &out, mixed, x->output);
}
