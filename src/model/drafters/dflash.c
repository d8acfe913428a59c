/* DFlash and DFlash 2: a few Qwen3 layers that draft a whole block in one pass. The block is the
 * anchor and then mask tokens, and each of its rows predicts the token at its own position:
 *
 *     logits = target_head(norm(layers(target_embedding(block))))
 *
 * The layers see no earlier token. Their KV cache is instead projected from the target's states,
 *
 *     context = hidden_norm(fc(the outputs of some of the target's layers))
 *
 * The block writes its own keys and values after those, where verification then overwrites them.
 *
 * DFlash 2 puts a convolution before and after each attention and MLP, and chooses each draft from
 * the row's best logits by how well it follows the draft before. */
#include "model/blocks/blocks.h"
#include "model/drafters/dflash_config.h"

/* dst = norm(x), for several operators to read. */
static void emit_norm(mr_builder *b, mr_rmsnorm norm, mr_view x, mr_view dst)
{
    mr_emit(b, MR_OP_ROWS, "draft_norm", x, dst)->rows = (mr_rows_op){.norm = norm};
}

/* ---- DFlash 2 -------------------------------------------------------------------------------- */

static void emit_convolution(mr_builder *b, mr_convolution_op convolution, mr_view src,
                             mr_view dynamic, mr_view dst)
{
    mr_op *op = mr_emit(b, MR_OP_CONVOLUTION, "draft_convolution", src, dst);
    op->src[1] = dynamic;
    op->convolution = convolution;
}

/* x += second(block(first(norm(x)))), where the block is attention or the MLP. One projection of
 * norm(x) gives the dynamic weights of both convolutions. */
static mr_status add_convolved_branch(mr_builder *b, const mr_dflash_settings *settings,
                                      bool attends, mr_view x)
{
    const char *module = attends ? "attention_conv" : "mlp_conv";
    int32_t taps = settings->taps, n_dynamic = taps * (x.width / settings->group_size);
    mr_rmsnorm norm;
    float *base;
    MR_TRY(
        mr_load_norm(&norm, b, attends ? "input_layernorm" : "post_attention_layernorm", x.width));
    MR_TRY(mr_load_vector(&base, b, mr_make_name("%s.base_kernel", module).text, MR_VECTOR_SCALE,
                          2 * taps, x.width));
    const mr_convolution_op first = {taps, settings->group_size, 0, base, MR_EPILOGUE_STORE};
    const mr_convolution_op second = {taps, settings->group_size, n_dynamic,
                                      base + (size_t)taps * x.width, MR_EPILOGUE_ADD};

    /* Neither block uses "mixed" in its first GEMM. */
    mr_view normed = mr_declare(b, "projected", x.width, b->program->activation_type);
    mr_view dynamic = mr_declare(b, "draft_dynamic", 2 * n_dynamic, MR_F32);
    const mr_branch branch = {.input = mr_declare(b, "mixed", x.width, normed.type),
                              .output = mr_declare(b, "branch", x.width, MR_F32),
                              .epilogue = MR_EPILOGUE_STORE};
    const mr_name matrix = mr_make_name("%s.kernel_projection", module);
    const mr_linear_spec projection = {"draft_dynamic",
                                       .parts = {{matrix.text, .rows = dynamic.width}}};
    const mr_layer *layer = &b->architecture->layers[b->layer];

    emit_norm(b, norm, x, normed);
    MR_TRY(mr_emit_linear(b, &projection, normed, dynamic));
    emit_convolution(b, first, normed, dynamic, branch.input);
    MR_TRY(attends ? mr_block_attention(b, &layer->attention, &branch)
                   : mr_block_mlp(b, layer, &branch));
    emit_convolution(b, second, branch.output, dynamic, x);
    return MR_OK;
}

static mr_status add_convolved_layer(mr_builder *b, const mr_dflash_settings *settings, mr_view x)
{
    MR_TRY(add_convolved_branch(b, settings, true, x));
    return add_convolved_branch(b, settings, false, x);
}

/* The codebooks are published without ".weight", though an embedding is usually saved with it. */
static mr_status load_codebook(const mr_weight **out, mr_builder *b, const char *name, int32_t rank)
{
    mr_source *source = b->source;
    mr_matrix_request request = {mr_make_name("%scandidate_selector.%s", b->path.text, name),
                                 MR_ROLE_EMBEDDING, b->program->vocabulary, .columns = rank};
    request.bare = !source->type->has(source, mr_make_name("%s.", request.module.text), false);
    mr_weight *codebook = mr_source_alloc(source, 1, sizeof *codebook);
    if (!codebook) return MR_ERR_MEMORY;
    MR_TRY(mr_source_matrix(codebook, source, &request));
    *out = codebook;
    if (!mr_code_is_quantized(codebook->code)) return MR_OK;
    return mr_fail(source->err, MR_ERR_UNSUPPORTED,
                   "%s is quantised, which is not supported; the codebooks must have 16 or 32 bits",
                   codebook->name);
}

/* Chooses the drafts from the logits that the last operator writes, and ends MR_PASS_DRAFT. */
static mr_status add_selector(mr_builder *b, const mr_dflash_settings *settings, mr_rmsnorm norm,
                              mr_view x)
{
    mr_view logits = mr_last_op(b)->dst;
    mr_view hidden = mr_declare(b, "projected", settings->rank, MR_F32);
    const mr_linear_spec projection = {
        "draft_selector_in",
        {{"candidate_selector.hidden_projection", .rows = hidden.width}},
        .norm = norm};
    MR_TRY(mr_emit_linear(b, &projection, x, hidden));
    mr_last_op(b)->linear.logit_rows = true;

    mr_op *op = mr_emit(b, MR_OP_SELECTOR, "draft_selector", logits, (mr_view){0});
    op->src[1] = hidden;
    op->selector = (mr_selector_op){.top_k = settings->top_k};
    MR_TRY(load_codebook(&op->selector.predecessors, b, "predecessor_codebook", settings->rank));
    MR_TRY(load_codebook(&op->selector.successors, b, "successor_codebook", settings->rank));
    mr_end_pass(b, MR_PASS_DRAFT, logits, MR_LOGIT_ROWS);
    return MR_OK;
}

/* ---- The passes ------------------------------------------------------------------------------ */

/* The head has no bias, so the multiplier of its logits can go into the norm before it. */
static mr_status add_head(mr_builder *b, const mr_dflash_settings *settings, mr_rmsnorm norm,
                          mr_view x)
{
    float *weight = mr_source_alloc(b->source, x.width, sizeof *weight);
    if (!weight) return MR_ERR_MEMORY;
    for (int32_t i = 0; i < x.width; i++) weight[i] = norm.weight[i] * settings->logit_multiplier;
    return mr_block_target_head(b, (mr_rmsnorm){weight, norm.epsilon}, settings->logit_cap, x);
}

static mr_status build_draft(mr_builder *b, const mr_dflash_settings *settings, mr_view x)
{
    mr_block_target_embedding(b, x, settings->embedding_scale);
    for (b->layer = 0; b->layer < b->architecture->n_layers; b->layer++) {
        b->path = mr_make_name("model.layers.%d.", b->layer);
        MR_TRY(settings->taps ? add_convolved_layer(b, settings, x) : mr_block_layer(b, NULL, x));
    }
    b->path = mr_make_name("model.");
    mr_rmsnorm norm;
    MR_TRY(mr_load_final_norm(&norm, b, x.width));
    MR_TRY(add_head(b, settings, norm, x));
    return settings->rank ? add_selector(b, settings, norm, x) : mr_block_sample_draft(b);
}

static mr_status build_context(mr_builder *b, mr_view x)
{
    /* transformers, and so the drafter's training, has the last layer's output after the norm. */
    const mr_builder *target = b->target;
    for (int32_t i = 0; i < target->features.count; i++)
        if (target->features.states[i] == target->architecture->n_layers)
            *target->features.norms[i] = target->head->linear.norm;

    const mr_linear_spec fc = {"draft_fc", .parts = {{"fc", .rows = x.width}}};
    mr_view context = mr_declare(b, "mixed", x.width, b->program->activation_type);
    mr_rmsnorm norm;
    MR_TRY(mr_load_norm(&norm, b, "hidden_norm", x.width));
    MR_TRY(mr_emit_linear(b, &fc, target->features.view, x));
    emit_norm(b, norm, x, context);
    MR_TRY(mr_block_all_cache_writes(b, context));
    mr_end_pass(b, MR_PASS_DRAFT_CONTEXT, context, MR_TOKEN_ROWS);
    return MR_OK;
}

static mr_status build(mr_builder *b, const mr_drafter *drafter)
{
    mr_view x = mr_declare(b, "residual", drafter->architecture.width, MR_F32);
    MR_TRY(build_draft(b, drafter->settings, x));
    return build_context(b, x);
}

const mr_drafter_kind mr_dflash_kind = {MR_PART_WHOLE, mr_dflash_recognizes, mr_dflash_read,
                                        mr_dflash_match, build};
