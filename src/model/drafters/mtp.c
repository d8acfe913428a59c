/* The multi-token prediction (MTP) head of Qwen3.5 and later, DeepSeek-V3 and GLM: one more layer
 * of the model's own kind, in the model's checkpoint. With h[i] the target's state after its final
 * norm,
 *
 *     z = norm(layer(fc([norm_e(embed(x[i + 1])); norm_h(h[i])])))
 *
 * and the target's LM head turns z into the logits of x[i + 2]. The next draft takes z for h.
 *
 * We keep this row at position i + 1, which RoPE cannot tell from i. A KV page then depends on no
 * token beyond it, as the prefix cache requires. */
#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"
#include "model/families/config.h"

/* ---- The passes ------------------------------------------------------------------------------ */

/* state = norm_h(final_norm(x)) */
static void emit_state(mr_builder *b, mr_rmsnorm final_norm, mr_rmsnorm norm_h, mr_view x,
                       mr_view state)
{
    mr_emit(b, MR_OP_MERGE, "draft_state", x, state)->merge =
        (mr_merge_op){.input_norm = final_norm, .sum_norm = norm_h, .scale = 1, .replaces = true};
}

/* x = fc([norm_e(embed(token)); previous]) */
static mr_status add_input(mr_builder *b, mr_view previous, mr_view x)
{
    mr_view joined = mr_declare(b, "projected", 2 * x.width, b->program->activation_type);
    mr_block_target_embedding(b, x, 1);
    mr_op *join = mr_emit(b, MR_OP_CONCAT, "draft_join", x, joined);
    join->src[1] = previous;
    join->concat = (mr_concat_op){.widths = {x.width, x.width}};
    MR_TRY(mr_load_norm(&join->concat.norms[0], b, "pre_fc_norm_embedding", x.width));
    const mr_linear_spec fc = {"draft_fc", .parts = {{"fc", .rows = x.width}}};
    return mr_emit_linear(b, &fc, joined, x);
}

static mr_status build(mr_builder *b, const mr_drafter *drafter)
{
    int32_t width = drafter->architecture.width;
    mr_view x = mr_declare(b, "residual", width, MR_F32);
    mr_view state = mr_declare(b, "draft_state", width, MR_F32);
    mr_view previous = mr_declare(b, "draft_previous", width, MR_F32);
    mr_rmsnorm norm_h, norm;
    b->path = mr_make_name("mtp.");
    MR_TRY(mr_load_norm(&norm_h, b, "pre_fc_norm_hidden", width));
    MR_TRY(mr_load_final_norm(&norm, b, width));
    if (b->architecture->mtp == MR_MTP_AS_NEXT_LAYER) { /* with copies of the model's two tables */
        b->source->type->has(b->source, mr_make_name("mtp.embed_tokens."), true);
        b->source->type->has(b->source, mr_make_name("mtp.shared_head.head."), true);
    }

    MR_TRY(add_input(b, previous, x));
    mr_pass input = {b->pass_start, b->program->n_ops, x.value};
    b->path = mr_make_name("mtp.layers.0.");
    MR_TRY(mr_block_layer(b, NULL, x));
    emit_state(b, norm, norm_h, x, previous);
    MR_TRY(mr_block_target_head(b, norm, b->target->head->linear.cap, x));
    MR_TRY(mr_block_sample_draft(b));

    mr_shift_op shift = mr_place_shift(b, width);
    emit_state(b, b->target->head->linear.norm, norm_h, x, state);
    mr_emit(b, MR_OP_SHIFT, "draft_shift", state, previous)->shift = shift;
    mr_emit_again(b, input);
    bool latent = drafter->architecture.layers->mixer == MR_MIXER_LATENT_ATTENTION;
    (latent ? mr_block_latent_cache_write : mr_block_cache_write)(b, 0, x);
    mr_end_pass(b, MR_PASS_DRAFT_CONTEXT, x, MR_TOKEN_ROWS);

    mr_block_shift_passes(b, shift, state, previous);
    return MR_OK;
}

/* ---- The config ------------------------------------------------------------------------------ */

static const json_t *text_config(const json_t *config)
{
    const json_t *inner = mr_json_field(config, "text_config");
    return inner ? inner : config;
}

static const char *layers_key(const mr_architecture *target)
{
    return target->mtp == MR_MTP_APART ? "mtp_num_hidden_layers" : "num_nextn_predict_layers";
}

static bool has_tensors(const mr_architecture *target, const mr_tensor_table *tensors)
{
    if (mr_has_gguf_mtp(tensors)) return true;
    if (target->mtp == MR_MTP_APART) return mr_mtp_prefix(tensors) != NULL;
    return mr_tensors_under(tensors,
                            mr_make_name("model.layers.%d.eh_proj.", target->n_layers).text)
        .count;
}

/* Empty if nothing is. A conversion may drop the tensors and keep the key, or the other way round.
 */
static mr_name what_is_missing(const mr_architecture *target, const json_t *config,
                               const mr_tensor_table *tensors)
{
    const char *key = layers_key(target);
    const json_t *layers = mr_json_field(text_config(config), key);
    if (!target->mtp)
        return mr_make_name("Millrace runs only those of Qwen3-Next and later, DeepSeek-V3 and "
                            "GLM, and Llama heads of Qwen's form");
    if (json_is_number(layers) && json_number_value(layers) == 0)
        return mr_make_name("config.json has %s 0", key);
    if (tensors && !has_tensors(target, tensors))
        return target->mtp == MR_MTP_APART
                   ? mr_make_name("its checkpoint has no mtp.* tensors")
                   : mr_make_name("its checkpoint has no layer %d", target->n_layers);
    return tensors || layers ? (mr_name){""} : mr_make_name("config.json lacks %s", key);
}

/* DeepSeek's names for a head, which is the layer after the last; NULL if memory runs out. */
static const mr_spelling *spell_as_next_layer(const mr_architecture *target, mr_arena *arena)
{
    mr_name layer = mr_make_name("model.layers.%d", target->n_layers);
    const char *place = mr_arena_copy(arena, layer.text, strlen(layer.text));
    const mr_spelling own[] = {{"fc", "eh_proj"},
                               {"pre_fc_norm_embedding", "enorm"},
                               {"pre_fc_norm_hidden", "hnorm"},
                               {"mtp.norm", "mtp.shared_head.norm"},
                               {"mtp.layers.0", "mtp"},
                               {"mtp", place}};
    size_t count = 0;
    while (target->spellings[count].usual) count++;
    mr_spelling *all = mr_arena_alloc(arena, MR_COUNT(own) + count + 1, sizeof *all);
    if (!all || !place) return NULL;
    memcpy(mempcpy(all, own, sizeof own), target->spellings, count * sizeof *all);
    return all;
}

bool mr_mtp_exists(const mr_architecture *target, const json_t *config,
                   const mr_tensor_table *tensors)
{
    return !what_is_missing(target, config, tensors).text[0];
}

static const mr_layer *last_attention_layer(const mr_architecture *target)
{
    for (int32_t i = target->n_layers - 1; i >= 0; i--)
        if (target->layers[i].attention.n_heads) return &target->layers[i];
    return NULL;
}

mr_status mr_mtp_read(mr_drafter *drafter, const mr_architecture *target, const json_t *config,
                      const mr_tensor_table *tensors, mr_arena *arena, mr_error *err)
{
    static const mr_drafter_kind KIND = {MR_PART_MTP, .build = build};
    mr_name missing = what_is_missing(target, config, tensors);
    if (missing.text[0])
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "this %s model has no MTP head: %s; use --speculate ngram, or --draft",
                       target->family, missing.text);

    mr_error fault = {0};
    mr_config text = {text_config(config), .fault = &fault};
    const mr_layer *like = last_attention_layer(target);
    if (mr_config_integer(text, layers_key(target), 1, 1, INT32_MAX) > 1)
        mr_config_refuse(text, layers_key(target), "the head must have one layer");
    if (mr_config_flag(text, "mtp_use_dedicated_embeddings", false))
        mr_config_refuse(text, "mtp_use_dedicated_embeddings", "the head must share the model's");
    if (!like)
        mr_config_refuse(text, layers_key(target), "the model must have a full-attention layer");
    if (!like || fault.status != MR_OK)
        return mr_fail(err, fault.status, "the MTP head: config.json: %s", fault.message);

    mr_layer *layer = mr_arena_alloc(arena, 1, sizeof *layer);
    if (!layer) return mr_fail_memory(err);
    *layer = *like;
    layer->attention.kv_layer = 0, layer->attention.skips_first = true;
    *drafter = (mr_drafter){&KIND, {.name = "MTP"}, .architecture = *target};
    drafter->architecture.layers = layer, drafter->architecture.n_layers = 1;
    if (target->mtp == MR_MTP_APART) return MR_OK;
    drafter->architecture.spellings = spell_as_next_layer(target, arena);
    return drafter->architecture.spellings ? MR_OK : mr_fail_memory(err);
}
