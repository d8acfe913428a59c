/* Which tensors make up a model, by their published names. */
#include <math.h>

#include "checkpoint/slice.h"
#include "model/loader.h"

typedef struct part {
    const char *module; /* NULL ends a list */
    int32_t rows;
} part;

static mr_status load_projection(mr_projection *projection, mr_loader *load, mr_name path,
                                 const part parts[MR_MAX_PARTS], int32_t columns, bool biased)
{
    int32_t n_parts = 0, rows = 0;
    while (n_parts < MR_MAX_PARTS && parts[n_parts].module) rows += parts[n_parts++].rows;
    projection->n_parts = n_parts;
    for (int32_t i = 0; i < n_parts; i++) {
        mr_name module = mr_make_name("%s%s", path.text, parts[i].module);
        MR_TRY(mr_load_matrix(&projection->parts[i], load, module, MR_ROLE_LAYER, parts[i].rows,
                              columns));
    }
    if (!biased) return MR_OK;

    float *bias = mr_arena_alloc(load->arena, rows, sizeof *bias);
    if (!bias) return mr_fail_memory(load->err);
    projection->bias = bias;
    for (int32_t i = 0; i < n_parts; bias += parts[i++].rows) {
        mr_name full = mr_make_name("%s%s.bias", path.text, parts[i].module);
        MR_TRY(mr_read_floats(bias, load, full, 1, parts[i].rows, 0));
    }
    return MR_OK;
}

static mr_status load_single(mr_projection *projection, mr_loader *load, mr_name path,
                             const char *module, int32_t rows, int32_t columns, bool biased)
{
    const part parts[MR_MAX_PARTS] = {{module, rows}};
    return load_projection(projection, load, path, parts, columns, biased);
}

/* ---- Mixers ---------------------------------------------------------------------------------- */

static mr_status load_kv_scales(mr_mixer_weights *out, mr_loader *load, mr_name path,
                                int32_t n_kv_heads)
{
    float *scales = mr_arena_alloc(load->arena, 2 * (size_t)n_kv_heads, sizeof *scales);
    if (!scales) return mr_fail_memory(load->err);
    out->key_scales = scales;
    out->value_scales = scales + n_kv_heads;
    mr_name module = mr_make_name("%sself_attn", path.text);
    return mr_kv_scales_load(scales, scales + n_kv_heads, n_kv_heads, &load->request->source,
                             module.text, load->err);
}

/* What a layer needs to write its own keys and values, beside their projections. */
static mr_status load_cache_weights(mr_mixer_weights *out, mr_loader *load, mr_name path,
                                    const mr_attention_shape *shape)
{
    if (shape->head_norms)
        MR_TRY(mr_load_norm(&out->key_norm, load, path, "self_attn.k_norm", shape->head_size));
    if (shape->value_norm) {
        float *ones = mr_arena_alloc(load->arena, shape->head_size, sizeof *ones);
        if (!ones) return mr_fail_memory(load->err);
        for (int32_t i = 0; i < shape->head_size; i++) ones[i] = 1;
        out->value_norm = ones;
    }
    return load->request->kv_scales ? load_kv_scales(out, load, path, shape->n_kv_heads) : MR_OK;
}

static mr_status load_attention(mr_mixer_weights *out, mr_loader *load, mr_name path,
                                const mr_attention_shape *shape, bool own_cache)
{
    int32_t width = load->architecture->width;
    int32_t queries = shape->n_heads * shape->head_size;
    int32_t keys = shape->n_kv_heads * shape->head_size;
    part in[MR_MAX_PARTS] = {{"self_attn.q_proj", shape->gated ? 2 * queries : queries}};
    if (load->architecture->fused_projections) {
        in[0] = (part){"self_attn.qkv_proj", queries + 2 * keys};
    } else if (own_cache) {
        in[1] = (part){"self_attn.k_proj", keys};
        if (!shape->keys_are_values) in[2] = (part){"self_attn.v_proj", keys};
    } else { /* these are published with the tensors that they do not use */
        mr_loader_claim(load, mr_make_name("%sself_attn.k_", path.text));
        mr_loader_claim(load, mr_make_name("%sself_attn.v_", path.text));
    }
    MR_TRY(load_projection(&out->in, load, path, in, width, shape->qkv_bias));
    MR_TRY(load_single(&out->out, load, path, "self_attn.o_proj", width, queries, shape->out_bias));
    if (shape->head_norms)
        MR_TRY(mr_load_norm(&out->query_norm, load, path, "self_attn.q_norm", shape->head_size));
    if (shape->sinks) {
        float *sinks;
        mr_name full = mr_make_name("%sself_attn.sinks", path.text);
        MR_TRY(mr_load_floats(&sinks, load, full, 1, shape->n_heads, 0));
        out->sinks = sinks;
    }
    return own_cache ? load_cache_weights(out, load, path, shape) : MR_OK;
}

static mr_status load_delta(mr_mixer_weights *out, mr_loader *load, mr_name layer,
                            const mr_delta_op *shape)
{
    mr_name path = mr_make_name("%slinear_attn.", layer.text);
    int32_t width = load->architecture->width, heads = shape->n_value_heads;
    int32_t channels = mr_delta_channels(shape), values = shape->n_value_heads * shape->value_size;
    const part in[MR_MAX_PARTS] = {{"in_proj_qkv", channels},
                                   {"in_proj_z", values},
                                   {"in_proj_b", heads},
                                   {"in_proj_a", heads}};
    MR_TRY(load_projection(&out->in, load, path, in, width, false));
    MR_TRY(load_single(&out->out, load, path, "out_proj", width, values, false));

    float *taps, *decay, *bias, *norm; /* this norm's weights never lack a 1 */
    MR_TRY(mr_load_floats(&taps, load, mr_make_name("%sconv1d.weight", path.text), channels,
                          shape->taps, 0));
    MR_TRY(mr_load_floats(&decay, load, mr_make_name("%sA_log", path.text), 1, heads, 0));
    MR_TRY(mr_load_floats(&bias, load, mr_make_name("%sdt_bias", path.text), 1, heads, 0));
    MR_TRY(mr_load_floats(&norm, load, mr_make_name("%snorm.weight", path.text), 1,
                          shape->value_size, 1));
    for (int32_t head = 0; head < heads; head++) decay[head] = -expf(decay[head]);
    out->convolution = taps;
    out->decay = decay;
    out->a_bias = bias;
    out->delta_norm = norm;
    return MR_OK;
}

/* ---- Layers ---------------------------------------------------------------------------------- */

static mr_status load_fused_gate_up(mr_projection *out, mr_loader *load, mr_name path,
                                    int32_t inner)
{
    mr_weight whole, *gate = &out->parts[0], *up = &out->parts[1];
    mr_name module = mr_make_name("%smlp.gate_up_proj", path.text);
    out->n_parts = 2;
    MR_TRY(
        mr_read_matrix(&whole, load, module, MR_ROLE_LAYER, 2 * inner, load->architecture->width));
    MR_TRY(mr_weight_split(gate, up, &whole, false, &load->request->source, load->err));
    if (!load->tensors) MR_TRY(mr_rename_matrix(up, load, mr_make_name("%s.up", module.text)));
    MR_TRY(mr_finish_matrix(gate, load, MR_ROLE_LAYER));
    return mr_finish_matrix(up, load, MR_ROLE_LAYER);
}

static mr_status load_dense(mr_ffn_weights *out, mr_loader *load, mr_name path,
                            const mr_layer *layer)
{
    int32_t width = load->architecture->width, inner = layer->ffn_width;
    const part gate_up[MR_MAX_PARTS] = {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}};
    MR_TRY(load->architecture->fused_projections
               ? load_fused_gate_up(&out->gate_up, load, path, inner)
               : load_projection(&out->gate_up, load, path, gate_up, width, layer->ffn_bias));
    return load_single(&out->down, load, path, "mlp.down_proj", width, inner, layer->ffn_bias);
}

static mr_status load_norms(mr_layer_weights *out, mr_loader *load, mr_name path,
                            const mr_layer *layer)
{
    const mr_architecture *architecture = load->architecture;
    bool outputs = architecture->output_norms, both = layer->ffn_width && layer->experts.n_routed;
    const struct {
        bool wanted;
        const char *module;
        const float **place;
    } norms[] = {
        {true, "input_layernorm", &out->mixer.norm},
        {true, "post_attention_layernorm", outputs ? &out->mixer.output_norm : &out->ffn.norm},
        {outputs, "pre_feedforward_layernorm", &out->ffn.norm},
        {outputs, "post_feedforward_layernorm", &out->ffn.output_norm},
        {both, "post_feedforward_layernorm_1", &out->ffn.dense_output_norm},
        {both, "post_feedforward_layernorm_2", &out->ffn.experts_output_norm},
        {architecture->layer_input_width > 0, "post_per_layer_input_norm", &out->input_output_norm},
    };
    for (size_t i = 0; i < MR_COUNT(norms); i++)
        if (norms[i].wanted)
            MR_TRY(mr_load_norm(norms[i].place, load, path, norms[i].module, architecture->width));
    return MR_OK;
}

static mr_status load_layer(mr_layer_weights *out, mr_loader *load, int32_t index)
{
    const mr_architecture *architecture = load->architecture;
    const mr_layer *layer = &architecture->layers[index];
    mr_name path = mr_make_name("%slayers.%d.", load->prefix, index);
    MR_TRY(load_norms(out, load, path, layer));
    MR_TRY(layer->attention.n_heads ? load_attention(&out->mixer, load, path, &layer->attention,
                                                     layer->attention.kv_layer == index)
                                    : load_delta(&out->mixer, load, path, &layer->delta));
    if (layer->ffn_width) MR_TRY(load_dense(&out->ffn, load, path, layer));
    if (layer->experts.n_routed) MR_TRY(mr_load_moe(&out->ffn, load, path, layer));

    int32_t width = architecture->width, own = architecture->layer_input_width;
    if (own) {
        MR_TRY(
            load_single(&out->input_gate, load, path, "per_layer_input_gate", own, width, false));
        MR_TRY(load_single(&out->input_projection, load, path, "per_layer_projection", width, own,
                           false));
    }
    if (architecture->layer_scalars)
        MR_TRY(
            mr_read_floats(&out->scalar, load, mr_make_name("%slayer_scalar", path.text), 1, 1, 1));
    /* A product of random scalars could drown the embedding, which tells the tokens apart. */
    if (!load->tensors) out->scalar = 1;
    return MR_OK;
}

/* ---- The embeddings and the head ------------------------------------------------------------- */

/* A tied matrix may be stored under either name or under both. Like transformers, we untie two
 * stored copies that differ; that is the one case in which loading reads a plain matrix. */
static mr_status load_ends(mr_loader *load)
{
    const mr_architecture *architecture = load->architecture;
    int32_t rows = architecture->vocabulary, columns = architecture->width;
    mr_weight *embedding = mr_arena_alloc(load->arena, 2, sizeof *embedding);
    if (!embedding) return mr_fail_memory(load->err);
    mr_weight *head = embedding + 1;

    mr_name table = mr_make_name("%sembed_tokens", load->prefix);
    mr_name last = mr_make_name("%s", load->head);
    bool tied = architecture->tied_head;
    bool head_stored = mr_loader_has(load, mr_make_name("%s.", last.text));
    bool only_head = tied && head_stored && !mr_loader_has(load, mr_make_name("%s.", table.text));
    MR_TRY(mr_load_matrix(embedding, load, only_head ? last : table, MR_ROLE_EMBEDDING, rows,
                          columns));
    load->weights->embedding = load->weights->head = embedding;
    if (tied && (only_head || !head_stored)) return MR_OK;

    MR_TRY(mr_read_matrix(head, load, last, MR_ROLE_HEAD, rows, columns));
    bool same = false;
    if (tied && head->code == embedding->code && !mr_code_is_quantized(head->code))
        MR_TRY(mr_spans_compare(&same, embedding->elements, head->elements,
                                load->request->source.pool, load->err));
    if (same) return MR_OK;
    load->weights->head = head;
    load->weights->idle_bytes += mr_weight_bytes(embedding);
    return mr_finish_matrix(head, load, MR_ROLE_HEAD);
}

static mr_status load_layer_inputs(mr_loader *load, mr_name path)
{
    const mr_architecture *architecture = load->architecture;
    mr_model_weights *weights = load->weights;
    int32_t each = architecture->layer_input_width, all = architecture->n_layers * each;
    MR_TRY(mr_load_matrix(&weights->input_table, load,
                          mr_make_name("%sembed_tokens_per_layer", path.text), MR_ROLE_EMBEDDING,
                          architecture->layer_input_vocabulary, all));
    weights->idle_bytes += mr_weight_bytes(&weights->input_table);
    MR_TRY(load_single(&weights->input_projection, load, path, "per_layer_model_projection", all,
                       architecture->width, false));
    return mr_load_norm(&weights->input_norm, load, path, "per_layer_projection_norm", each);
}

static mr_status load_final_norm(mr_loader *load, mr_name path)
{
    int32_t width = load->architecture->width;
    if (load->tensors || !mr_first_expert_layer(load->architecture))
        return mr_load_norm(&load->weights->final_norm, load, path, "norm", width);
    /* With random experts the embedding outweighs the layers, so a tied head would only repeat its
     * token, and with it the choice of experts. Weights of both signs prevent that. */
    float *mixed;
    MR_TRY(mr_load_floats(&mixed, load, mr_make_name("%snorm.weight", path.text), 1, width, 0));
    load->weights->final_norm = mixed;
    return MR_OK;
}

mr_status mr_model_weights_load(mr_model_weights *weights, const mr_architecture *architecture,
                                const mr_weights_request *request, mr_error *err)
{
    mr_layer_weights *layers =
        mr_arena_alloc(request->source.arena, architecture->n_layers, sizeof *layers);
    if (!layers) return mr_fail_memory(err);
    *weights = (mr_model_weights){.layers = layers};
    mr_loader load;
    MR_TRY(mr_loader_start(&load, weights, architecture, request, err));

    mr_name path = mr_make_name("%s", load.prefix);
    MR_TRY(load_ends(&load));
    if (architecture->layer_input_width) MR_TRY(load_layer_inputs(&load, path));
    for (int32_t i = 0; i < architecture->n_layers; i++) MR_TRY(load_layer(&layers[i], &load, i));
    MR_TRY(load_final_norm(&load, path));
    return mr_loader_finish(&load);
}
