/* Gemma 4's assistants: a few narrow Gemma layers that attend to the target's KV cache, and keep
 * none of their own. With h the target's state before the anchor, after its final norm,
 *
 *     z = norm(layers(pre_projection([the target's embedding of the anchor; h])))
 *
 * and the assistant's own head turns z into logits. The next draft takes post_projection(z) for h,
 * at the same position. */
#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"
#include "model/families/layers.h"

#define TEXT_FAMILY "gemma4_text"

enum { MAX_CENTROIDS = 1 << 16 }; /* choosing among them takes quadratic time */

typedef struct assistant {
    int32_t target_width;
    int32_t n_centroids, top_k; /* 0 without ordered embeddings */
} assistant;

/* ---- The config ------------------------------------------------------------------------------ */

static bool recognizes(const json_t *config)
{
    const char *type = json_string_value(json_object_get(config, "model_type"));
    return type && strcmp(type, "gemma4_assistant") == 0;
}

/* What a Gemma 4 model may have, and an assistant may not. */
static void refuse_variants(mr_config text)
{
    if (strcmp(mr_config_string(text, "model_type", TEXT_FAMILY), TEXT_FAMILY) != 0)
        mr_config_reject(text, "model_type", TEXT_FAMILY);
    if (mr_config_integer(text, "hidden_size_per_layer_input", MR_REQUIRED, 0, INT32_MAX))
        mr_config_refuse(text, "hidden_size_per_layer_input", "an assistant's must be 0");
    if (mr_config_flag(text, "enable_moe_block", false))
        mr_config_refuse(text, "enable_moe_block", "an assistant's layers must be dense");
    if (mr_config_flag(text, "use_double_wide_mlp", false))
        mr_config_refuse(text, "use_double_wide_mlp", "an assistant's must be false");
    if (mr_config_get(text, "final_logit_softcapping"))
        mr_config_refuse(text, "final_logit_softcapping", "an assistant's logits are not capped");
    int32_t n_shared = mr_config_integer(text, "num_kv_shared_layers", 0, 0, INT32_MAX);
    if (n_shared && n_shared != mr_config_integer(text, "num_hidden_layers", 0, 1, INT32_MAX))
        mr_config_refuse(text, "num_kv_shared_layers", "all layers must read the target's cache");
}

static void read_centroids(assistant *self, mr_config config, int32_t vocabulary)
{
    self->n_centroids = mr_config_integer(config, "num_centroids", 2048, 1, MAX_CENTROIDS);
    if (vocabulary % self->n_centroids != 0)
        mr_config_reject(config, "num_centroids", "a divisor of vocab_size");
    self->top_k = mr_config_integer(config, "centroid_intermediate_top_k", 32, 1, INT32_MAX);
    if (self->top_k > self->n_centroids)
        mr_config_reject(config, "centroid_intermediate_top_k", "at most num_centroids");
}

static mr_status read_config(mr_drafter *drafter, const json_t *json, mr_arena *arena,
                             mr_error *err)
{
    assistant *self = mr_arena_alloc(arena, 1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    drafter->settings = self;
    drafter->traits = (mr_program_drafter){"Gemma assistant", .holds_position = true};

    mr_error fault = {0};
    mr_config config = {json, .fault = &fault}, text = mr_config_section(config, "text_config");
    if (!text.values) mr_config_reject(config, "text_config", "an object");
    refuse_variants(text);
    mr_architecture *own = &drafter->architecture;
    if (fault.status == MR_OK) {
        /* Its layers are read as those of a model that has its own keys. */
        json_t *changes = json_pack("{sssi}", "model_type", TEXT_FAMILY, "num_kv_shared_layers", 0);
        MR_TRY(mr_drafter_read_layers(own, text.values, changes, arena, err));
    }
    own->family = "gemma4_assistant";
    own->tied_head = mr_config_flag(config, "tie_word_embeddings", true);
    self->target_width = mr_config_integer(config, "backbone_hidden_size", 1536, 1, MR_MAX_WIDTH);
    if (mr_config_flag(config, "use_ordered_embeddings", false))
        read_centroids(self, config, own->vocabulary);
    if (fault.status == MR_OK) return MR_OK;
    return mr_fail(err, fault.status, "config.json: %s", fault.message);
}

/* ---- The target ------------------------------------------------------------------------------ */

/* The target's last layer of the same type, sliding or full; or NULL. */
static const mr_attention_shape *counterpart(const mr_attention_shape *own,
                                             const mr_architecture *target)
{
    for (int32_t i = target->n_layers - 1; i >= 0; i--)
        if (!target->layers[i].attention.declared_window == !own->declared_window)
            return &target->layers[i].attention;
    return NULL;
}

static mr_status match_layer(const mr_attention_shape *own, const mr_architecture *target,
                             mr_error *err)
{
    const mr_attention_shape *other = counterpart(own, target);
    const char *type = own->declared_window ? "sliding" : "full";
    if (!other)
        return mr_fail(err, MR_ERR_ARGUMENT, "it has %s attention layers, and the model has none",
                       type);
    if (own->n_kv_heads != other->n_kv_heads || own->head_size != other->head_size)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "its %s attention layers read %d KV heads of size %d, but the model's have "
                       "%d of size %d",
                       type, own->n_kv_heads, own->head_size, other->n_kv_heads, other->head_size);
    if (own->declared_window > other->declared_window)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "its sliding_window is %d, but the model keeps only %d tokens",
                       own->declared_window, other->declared_window);
    return MR_OK;
}

static mr_status match(mr_features *features, const mr_drafter *drafter,
                       const mr_architecture *target, mr_error *err)
{
    const assistant *self = drafter->settings;
    const mr_architecture *own = &drafter->architecture;
    if (strcmp(target->family, "gemma4") != 0 && strcmp(target->family, TEXT_FAMILY) != 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "it is an assistant for Gemma 4, but the model is %s",
                       target->family);
    MR_TRY(mr_drafter_match_size("hidden_size", self->target_width, target->width, err));
    MR_TRY(mr_drafter_match_size("vocab_size", own->vocabulary, target->vocabulary, err));
    for (int32_t i = 0; i < own->n_layers; i++) {
        MR_TRY(match_layer(&own->layers[i].attention, target, err));
        int32_t read = counterpart(&own->layers[i].attention, target)->kv_layer;
        features->cached_layers = MR_MAX(features->cached_layers, target->n_layers - read);
    }
    return MR_OK;
}

/* ---- The passes ------------------------------------------------------------------------------ */

/* x = pre_projection([embed(token); previous]) */
static mr_status add_input(mr_builder *b, mr_view previous, mr_view x)
{
    mr_view embedded = mr_declare(b, "residual", previous.width, MR_F32);
    mr_view joined = mr_declare(b, "projected", 2 * previous.width, b->program->activation_type);
    mr_block_target_embedding(b, embedded, b->target->embedding_scale);
    mr_op *join = mr_emit(b, MR_OP_CONCAT, "draft_join", embedded, joined);
    join->src[1] = previous;
    join->concat = (mr_concat_op){.widths = {previous.width, previous.width}};
    const mr_linear_spec in = {"draft_in", .parts = {{"pre_projection", .rows = x.width}}};
    return mr_emit_linear(b, &in, joined, x);
}

/* Gives the builder a copy of its architecture in which each layer reads the target's cache. */
static mr_status bind_to_target(mr_builder *b)
{
    mr_architecture *bound = mr_source_alloc(b->source, 1, sizeof *bound);
    mr_layer *layers = mr_source_alloc(b->source, b->architecture->n_layers, sizeof *layers);
    if (!bound || !layers) return MR_ERR_MEMORY;
    *bound = *b->architecture;
    for (int32_t i = 0; i < bound->n_layers; i++) {
        layers[i] = bound->layers[i];
        mr_attention_shape *shape = &layers[i].attention;
        shape->kv_layer = counterpart(shape, b->target->architecture)->kv_layer;
        shape->reads_target = true, shape->window = shape->declared_window;
    }
    bound->layers = layers;
    b->architecture = bound;
    return MR_OK;
}

static mr_status add_layers(mr_builder *b, mr_view x)
{
    MR_TRY(bind_to_target(b));
    for (b->layer = 0; b->layer < b->architecture->n_layers; b->layer++) {
        b->path = mr_make_name("model.layers.%d.", b->layer);
        MR_TRY(mr_block_layer(b, NULL, x));
    }
    return MR_OK;
}

/* The assistant never embeds a token, so its table is only a head. As in transformers, a head that
 * is stored beside the table wins. */
static mr_matrix_request find_head(const mr_builder *b)
{
    mr_source *source = b->source;
    const mr_architecture *own = b->architecture;
    bool tied = own->tied_head && !source->type->has(source, mr_make_name("lm_head."), false);
    if (!tied) source->type->has(source, mr_make_name("model.embed_tokens."), true);
    return (mr_matrix_request){mr_make_name(tied ? "model.embed_tokens" : "lm_head"),
                               tied ? MR_ROLE_EMBEDDING : MR_ROLE_HEAD, own->vocabulary,
                               .columns = own->width};
}

static mr_status add_dense_head(mr_builder *b, mr_rmsnorm norm, mr_view x, mr_view logits)
{
    mr_matrix_request head = find_head(b);
    const mr_linear_spec spec = {"draft_head", .parts = {{head.module.text, .rows = head.rows}},
                                 .role = head.role, .norm = norm};
    return mr_emit_linear(b, &spec, x, logits);
}

/* Ordered embeddings: centroids choose the few clusters of tokens that get logits. */
static mr_status add_centroid_head(mr_builder *b, const assistant *self, mr_rmsnorm norm, mr_view x,
                                   mr_view logits)
{
    mr_view scores = mr_declare_logit_rows(b, "draft_scores", self->n_centroids);
    const mr_linear_spec centroids = {
        "draft_centroids", .parts = {{"masked_embedding.centroids", .rows = scores.width}},
        .role = MR_ROLE_ROUTER, .norm = norm};
    MR_TRY(mr_emit_linear(b, &centroids, x, scores));

    mr_weight *head = mr_source_alloc(b->source, 1, sizeof *head);
    if (!head) return MR_ERR_MEMORY;
    mr_matrix_request request = find_head(b);
    MR_TRY(mr_source_matrix(head, b->source, &request));
    mr_op *op = mr_emit(b, MR_OP_CENTROID_HEAD, "draft_head", x, logits);
    op->src[1] = scores;
    op->centroid_head = (mr_centroid_head_op){head, norm, .top_k = self->top_k};
    const mr_token_list_request ordering = {mr_make_name("masked_embedding.token_ordering"),
                                            .count = logits.width, .vocabulary = logits.width};
    return mr_source_token_list(&op->centroid_head.tokens, b->source, &ordering);
}

static mr_status build(mr_builder *b, const mr_drafter *drafter)
{
    const assistant *self = drafter->settings;
    const mr_op *target_head = b->target->head;
    mr_view x = mr_declare(b, "residual", drafter->architecture.width, MR_F32);
    mr_view state = mr_declare(b, "draft_state", self->target_width, MR_F32);
    mr_view previous = mr_declare(b, "draft_previous", self->target_width, MR_F32);
    mr_rmsnorm norm;
    MR_TRY(add_input(b, previous, x));
    MR_TRY(add_layers(b, x));
    b->path = mr_make_name("model.");
    MR_TRY(mr_load_final_norm(&norm, b, x.width));
    b->path = (mr_name){""};
    const mr_linear_spec out = {"draft_out", .parts = {{"post_projection", .rows = previous.width}},
                                .norm = norm};
    MR_TRY(mr_emit_linear(b, &out, x, previous));
    MR_TRY(self->n_centroids ? add_centroid_head(b, self, norm, x, b->target->logits)
                             : add_dense_head(b, norm, x, b->target->logits));
    MR_TRY(mr_block_sample_draft(b));

    mr_emit(b, MR_OP_MERGE, "draft_state", target_head->src[0], state)->merge =
        (mr_merge_op){.input_norm = target_head->linear.norm, .scale = 1, .replaces = true};
    mr_end_pass(b, MR_PASS_DRAFT_CONTEXT, state, MR_TOKEN_ROWS);

    mr_block_shift_passes(b, mr_place_shift(b, state.width), state, previous);
    return MR_OK;
}

const mr_drafter_kind mr_assistant_kind = {MR_PART_WHOLE, recognizes, read_config, match, build};
