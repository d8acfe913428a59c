/* EAGLE-3: one layer that drafts from several of the target's hidden states. With those joined,
 *
 *     g[i] = fc(states[i])
 *     y    = g[i] + attention([input_layernorm(embed(x[i + 1])); hidden_norm(g[i])])
 *     y   += mlp(post_attention_layernorm(y))
 *
 * and the drafter's own LM head turns norm(y) into the logits of x[i + 2], usually for only the
 * commonest tokens. The next draft takes y for g. As with MTP, we keep this row at position i + 1.
 *
 *     norm_before_fc         a norm over the joined states
 *     fc_norm                a norm over each state
 *     norm_before_residual   y starts as hidden_norm(g[i])
 *     norm_output            the next draft takes norm(y) */
#include "model/drafters/eagle.h"

#include "model/blocks/blocks.h"

static bool is_stored(const mr_builder *b, const char *prefix)
{
    return b->source->type->has(b->source, mr_make_name("%s", prefix), false);
}

static void norm_in_place(mr_builder *b, mr_rmsnorm norm, mr_view x)
{
    mr_emit(b, MR_OP_MERGE, "draft_norm", x, x)->merge =
        (mr_merge_op){.input_norm = norm, .scale = 1, .replaces = true};
}

/* The target's table, unless the drafter has one that differs. Many store only a copy. */
static mr_status load_embedding(mr_builder *b)
{
    const mr_architecture *own = b->architecture;
    const mr_table *shared = &b->target->embedding;
    bool fits = shared->weight->columns == own->width;
    b->embedding = *shared;
    if (fits && !is_stored(b, "embed_tokens.")) return MR_OK;
    mr_matrix_request request = {mr_make_name("embed_tokens"), MR_ROLE_EMBEDDING, own->vocabulary,
                                 .columns = own->width};
    return mr_load_table(&b->embedding, b, &request, shared->ids.n_ranks,
                         fits ? shared->weight : NULL);
}

/* joined = [input_layernorm(embed(token)); hidden_norm(g)] */
static mr_status add_input(mr_builder *b, mr_view g, mr_view joined)
{
    mr_view embedded = mr_declare(b, "residual", g.width, MR_F32);
    mr_emit_embedding(b, "draft_embed", &b->embedding, 1, embedded);
    mr_op *join = mr_emit(b, MR_OP_CONCAT, "draft_join", embedded, joined);
    join->src[1] = g;
    join->concat = (mr_concat_op){.widths = {g.width, g.width}};
    MR_TRY(mr_load_norm(&join->concat.norms[0], b, "input_layernorm", g.width));
    return mr_load_norm(&join->concat.norms[1], b, "hidden_norm", g.width);
}

/* Follows add_input(), and turns g into y. */
static mr_status add_layer(mr_builder *b, const mr_eagle *self, mr_view joined, mr_view g)
{
    const mr_layer *layer = &b->architecture->layers[0];
    if (self->norm_before_residual) norm_in_place(b, mr_last_op(b)->concat.norms[1], g);
    mr_branch branch;
    MR_TRY(mr_open_branch(&branch, b, g, NULL, NULL));
    branch.input = joined;
    MR_TRY(mr_block_attention(b, &layer->attention, &branch));
    return mr_block_ffn(b, layer, g);
}

/* A drafter that has the whole vocabulary and neither table uses the target's head too. */
static mr_status add_head(mr_builder *b, const mr_eagle *self, mr_rmsnorm norm, mr_view y)
{
    mr_view logits = b->target->logits;
    bool mapped = self->draft_vocabulary != logits.width || is_stored(b, "d2t");
    if (!mapped && b->embedding.weight == b->target->embedding.weight && !is_stored(b, "lm_head."))
        return mr_block_target_head(b, norm, 0, y);
    const mr_linear_spec head = {"draft_head",
                                 .parts = {{"lm_head", .rows = self->draft_vocabulary}},
                                 .role = MR_ROLE_HEAD, .norm = norm};
    if (!mapped) return mr_emit_linear(b, &head, y, logits);

    mr_view reduced = mr_declare_logit_rows(b, "draft_logits", self->draft_vocabulary);
    MR_TRY(mr_emit_linear(b, &head, y, reduced));
    MR_TRY(mr_block_shrink_head(b));
    mr_op *scatter = mr_emit(b, MR_OP_SCATTER, "draft_scatter", reduced, logits);
    const mr_token_list_request map = {mr_make_name("d2t"), reduced.width, logits.width,
                                       .offsets = true};
    return mr_source_token_list(&scatter->scatter.tokens, b->source, &map);
}

/* state = fc(the target's hidden states) */
static mr_status add_fc(mr_builder *b, const mr_eagle *self, mr_view state)
{
    const mr_features *features = &b->target->features;
    for (int32_t i = 0; self->fc_norm && i < features->count; i++)
        MR_TRY(mr_load_norm(features->norms[i], b, mr_make_name("fc_norm.%d", i).text,
                            self->target_width));
    mr_linear_spec fc = {"draft_fc", .parts = {{"fc", .rows = state.width}}};
    if (self->norm_before_fc) MR_TRY(mr_load_norm(&fc.norm, b, "input_norm", features->view.width));
    return mr_emit_linear(b, &fc, features->view, state);
}

static mr_status build(mr_builder *b, const mr_drafter *drafter)
{
    const mr_eagle *self = drafter->settings;
    int32_t width = drafter->architecture.width;
    mr_view state = mr_declare(b, "draft_state", width, MR_F32);
    mr_view g = mr_declare(b, "draft_previous", width, MR_F32);
    mr_view joined = mr_declare(b, "hidden", 2 * width, b->program->activation_type);
    mr_rmsnorm norm;
    MR_TRY(load_embedding(b));
    MR_TRY(mr_load_final_norm(&norm, b, width));
    /* Only training needs these. */
    b->source->type->has(b->source, mr_make_name("t2d"), true);
    b->source->type->has(b->source, mr_make_name("verifier_"), true);

    b->path = mr_make_name(is_stored(b, "midlayer.") ? "midlayer." : "layers.0.");
    MR_TRY(add_input(b, g, joined));
    mr_pass input = {b->pass_start, b->program->n_ops, joined.value};
    MR_TRY(add_layer(b, self, joined, g));
    b->path = (mr_name){""};
    if (self->norm_output) norm_in_place(b, norm, g);
    MR_TRY(add_head(b, self, self->norm_output ? (mr_rmsnorm){0} : norm, g));
    MR_TRY(mr_block_sample_draft(b));

    mr_shift_op shift = mr_place_shift(b, width);
    MR_TRY(add_fc(b, self, state));
    mr_emit(b, MR_OP_SHIFT, "draft_shift", state, g)->shift = shift;
    mr_emit_again(b, input);
    mr_block_cache_write(b, 0, joined);
    mr_end_pass(b, MR_PASS_DRAFT_CONTEXT, state, MR_TOKEN_ROWS);

    mr_block_shift_passes(b, shift, state, g);
    return MR_OK;
}

const mr_drafter_kind mr_eagle_kind = {MR_PART_WHOLE, mr_eagle_recognizes, mr_eagle_read,
                                       mr_eagle_match, build};
