#include "model/weights.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/error.h"
#include "checkpoint/shards.h"

#define HEAD "lm_head"

typedef struct loader {
    const mr_architecture *architecture;
    const mr_weights_request *request;
    const mr_tensor_table *tensors; /* NULL for random weights */
    mr_arena *arena;
    const char *prefix; /* of every name but the head's */
    bool *used;         /* for each tensor */
    mr_model_weights *weights;
    mr_error *err;
} loader;

/* Names are made of our own parts, so they are never cut. */
typedef struct name {
    char text[128];
} name;

__attribute__((format(printf, 1, 2))) static name make_name(const char *format, ...)
{
    name made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

static bool starts_with(const char *text, const char *opening)
{
    return strncmp(text, opening, strlen(opening)) == 0;
}

static bool has_tensors_under(const loader *load, const char *opening)
{
    for (size_t i = 0; load->tensors && i < load->tensors->count; i++)
        if (starts_with(load->tensors->tensors[i].name, opening)) return true;
    return false;
}

/* Finds a tensor, and notes that it has a use. */
static const mr_tensor *claim(loader *load, name full)
{
    const mr_tensor *tensor = mr_tensor_find(load->tensors, full.text);
    if (tensor) load->used[tensor - load->tensors->tensors] = true;
    return tensor;
}

/* ---- Vectors --------------------------------------------------------------------------------- */

static void fill_random(float *values, int32_t count, float centre, name full)
{
    uint64_t seed = mr_hash(0, full.text, strlen(full.text));
    for (int32_t i = 0; i < count; i++) {
        float unit = (float)(mr_mix(seed + i) >> 40) * 0x1p-24F;
        values[i] = centre + (unit - 0.5F) / 2;
    }
}

/* Random values, where there is no checkpoint, lie around `centre`. */
static mr_status read_vector(float *values, loader *load, name full, int32_t count, float centre)
{
    mr_float_type type = load->request->source.plain_type;
    if (load->tensors) {
        const mr_tensor *tensor = claim(load, full);
        if (!tensor)
            return mr_fail(load->err, MR_ERR_FORMAT,
                           "the checkpoint lacks %s, which config.json calls for; check that the "
                           "two belong together",
                           full.text);
        if (tensor->rank != 1 || tensor->shape[0] != count ||
            !mr_tensor_float_type(&type, tensor) || mr_float_size(type) < 2) {
            char shape[128];
            mr_tensor_shape_text(shape, tensor);
            return mr_fail(load->err, MR_ERR_FORMAT,
                           "%s is %s of shape %s, but config.json calls for 16- or 32-bit floats "
                           "of shape [%d]; check that the two belong together",
                           full.text, tensor->dtype, shape, count);
        }
        mr_widen(values, tensor->bytes.data, type, count);
    } else {
        fill_random(values, count, centre, full);
    }
    load->weights->parameters += count;
    load->weights->bytes += count * mr_float_size(type);
    return MR_OK;
}

static mr_status load_norm(const float **out, loader *load, name parent, const char *module,
                           int32_t count)
{
    float *values = mr_arena_alloc(load->arena, count, sizeof *values);
    if (!values) return mr_fail_memory(load->err);
    *out = values;
    return read_vector(values, load, make_name("%s%s.weight", parent.text, module), count, 1);
}

/* ---- Matrices -------------------------------------------------------------------------------- */

static mr_status load_matrix(mr_weight *weight, loader *load, name module, mr_weight_role role,
                             int32_t rows, int32_t columns)
{
    const mr_weights_request *request = load->request;
    const char *lasting = mr_arena_copy(load->arena, module.text, strlen(module.text));
    if (!lasting) return mr_fail_memory(load->err);
    if (load->tensors) claim(load, make_name("%s.weight", lasting));
    MR_TRY(mr_weight_load(weight, &request->source, lasting, role, rows, columns, load->err));
    if (role != MR_ROLE_LAYER || request->quantize == MR_QUANTIZE_NONE) return MR_OK;
    return mr_weight_quantize(weight, request->quantize, &request->source, load->err);
}

static void count_matrix(loader *load, const mr_weight *weight)
{
    load->weights->parameters += (uint64_t)weight->rows * weight->columns;
    load->weights->bytes += mr_weight_bytes(weight);
}

typedef struct part {
    const char *module;
    int32_t rows;
} part;

static mr_status load_projection(mr_projection *projection, loader *load, name layer,
                                 const part parts[MR_MAX_PARTS], int32_t columns, bool biased)
{
    int32_t n_parts = 0, rows = 0;
    while (n_parts < MR_MAX_PARTS && parts[n_parts].module) rows += parts[n_parts++].rows;
    projection->n_parts = n_parts;
    for (int32_t i = 0; i < n_parts; i++) {
        name module = make_name("%s%s", layer.text, parts[i].module);
        MR_TRY(load_matrix(&projection->parts[i], load, module, MR_ROLE_LAYER, parts[i].rows,
                           columns));
        count_matrix(load, &projection->parts[i]);
    }
    if (!biased) return MR_OK;

    float *bias = mr_arena_alloc(load->arena, rows, sizeof *bias);
    if (!bias) return mr_fail_memory(load->err);
    projection->bias = bias;
    for (int32_t i = 0; i < n_parts; bias += parts[i++].rows) {
        name full = make_name("%s%s.bias", layer.text, parts[i].module);
        MR_TRY(read_vector(bias, load, full, parts[i].rows, 0));
    }
    return MR_OK;
}

/* ---- Layers ---------------------------------------------------------------------------------- */

static mr_status load_kv_scales(mr_layer_weights *out, loader *load, name path, int32_t n_kv_heads)
{
    float *scales = mr_arena_alloc(load->arena, 2 * n_kv_heads, sizeof *scales);
    if (!scales) return mr_fail_memory(load->err);
    out->key_scales = scales;
    out->value_scales = scales + n_kv_heads;
    name module = make_name("%sself_attn", path.text);
    return mr_kv_scales_load(scales, scales + n_kv_heads, n_kv_heads, &load->request->source,
                             module.text, load->err);
}

static mr_status load_attention(mr_layer_weights *out, loader *load, name path,
                                const mr_layer *layer)
{
    int32_t width = load->architecture->width;
    int32_t queries = layer->n_heads * layer->head_size;
    int32_t keys = layer->n_kv_heads * layer->head_size;
    const part qkv[MR_MAX_PARTS] = {
        {"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
    const part output[MR_MAX_PARTS] = {{"self_attn.o_proj", width}};

    MR_TRY(load_norm(&out->mixer_norm, load, path, "input_layernorm", width));
    MR_TRY(load_projection(&out->qkv, load, path, qkv, width, layer->qkv_bias));
    MR_TRY(load_projection(&out->out, load, path, output, queries, layer->out_bias));
    if (layer->head_norms) {
        MR_TRY(load_norm(&out->query_norm, load, path, "self_attn.q_norm", layer->head_size));
        MR_TRY(load_norm(&out->key_norm, load, path, "self_attn.k_norm", layer->head_size));
    }
    return load->request->kv_scales ? load_kv_scales(out, load, path, layer->n_kv_heads) : MR_OK;
}

static mr_status load_ffn(mr_layer_weights *out, loader *load, name path, const mr_layer *layer)
{
    int32_t width = load->architecture->width, inner = layer->ffn_width;
    const part gate_up[MR_MAX_PARTS] = {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}};
    const part down[MR_MAX_PARTS] = {{"mlp.down_proj", width}};

    MR_TRY(load_norm(&out->ffn_norm, load, path, "post_attention_layernorm", width));
    MR_TRY(load_projection(&out->gate_up, load, path, gate_up, width, layer->ffn_bias));
    return load_projection(&out->down, load, path, down, inner, layer->ffn_bias);
}

/* ---- The embedding and the head -------------------------------------------------------------- */

typedef struct comparison {
    const char *left, *right;
    size_t size;
    atomic_bool differs;
} comparison;

enum { COMPARED_BYTES = 4 << 20 };

static void compare_piece(void *context, size_t index, int worker)
{
    (void)worker;
    comparison *job = context;
    size_t start = index * COMPARED_BYTES, size = MR_MIN(job->size - start, (size_t)COMPARED_BYTES);
    if (!job->differs && memcmp(job->left + start, job->right + start, size) != 0)
        job->differs = true;
}

static bool same_plain_matrix(const mr_weight *a, const mr_weight *b, mr_pool *pool)
{
    if (a->code != b->code || mr_code_bits(a->code) < 16) return false;
    comparison job = {a->elements.data, b->elements.data, a->elements.size, false};
    mr_pool_run(pool, MR_DIVIDE_UP(job.size, COMPARED_BYTES), compare_piece, &job);
    return !job.differs;
}

/* A tied matrix may be stored under either name or under both. Like transformers, we untie two
 * stored copies that differ; that is the one case in which loading reads a plain matrix. */
static mr_status load_ends(loader *load)
{
    const mr_architecture *architecture = load->architecture;
    int32_t rows = architecture->vocabulary, columns = architecture->width;
    mr_weight *embedding = mr_arena_alloc(load->arena, 2, sizeof *embedding);
    if (!embedding) return mr_fail_memory(load->err);
    mr_weight *head = embedding + 1;

    bool tied = architecture->tied_head, head_stored = has_tensors_under(load, HEAD ".");
    name table = make_name("%sembed_tokens", load->prefix);
    bool only_head = tied && head_stored && !has_tensors_under(load, table.text);
    if (only_head) table = make_name(HEAD);
    MR_TRY(load_matrix(embedding, load, table, MR_ROLE_EMBEDDING, rows, columns));
    count_matrix(load, embedding);
    load->weights->embedding = load->weights->head = embedding;
    if (tied && (only_head || !head_stored)) return MR_OK;

    MR_TRY(load_matrix(head, load, make_name(HEAD), MR_ROLE_HEAD, rows, columns));
    if (tied && same_plain_matrix(embedding, head, load->request->source.pool)) return MR_OK;
    count_matrix(load, head);
    load->weights->head = head;
    return MR_OK;
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* Older quantisers give every matrix a bias, of zeros where the model has none. */
static bool is_zero_bias(const mr_tensor *tensor)
{
    mr_float_type type;
    if (!mr_ends_with(tensor->name, ".bias") || !mr_tensor_float_type(&type, tensor)) return false;
    for (size_t i = 0; i < tensor->bytes.size / mr_float_size(type); i++)
        if (mr_float_at(tensor->bytes.data, type, i) != 0) return false;
    return true;
}

/* A parameter that we would drop means that the config describes some other model. Buffers, such
 * as stored RoPE frequencies and cache scales, have other endings. */
static mr_status refuse_leftovers(const loader *load)
{
    name layers = make_name("%slayers.", load->prefix);
    for (size_t i = 0; i < load->tensors->count; i++) {
        const mr_tensor *tensor = &load->tensors->tensors[i];
        bool ours = starts_with(tensor->name, layers.text) || starts_with(tensor->name, HEAD ".");
        bool parameter =
            mr_ends_with(tensor->name, ".weight") || mr_ends_with(tensor->name, ".bias");
        if (ours && parameter && !load->used[i] && !is_zero_bias(tensor))
            return mr_fail(load->err, MR_ERR_FORMAT,
                           "the checkpoint holds %s, which has no place in the %d-layer %s model "
                           "of config.json; check that the two belong together",
                           tensor->name, load->architecture->n_layers, load->architecture->family);
    }
    return MR_OK;
}

mr_status mr_model_weights_load(mr_model_weights *weights, const mr_architecture *architecture,
                                const mr_weights_request *request, mr_error *err)
{
    const mr_tensor_table *tensors = request->source.tensors;
    mr_arena *arena = request->source.arena;
    mr_layer_weights *layers = mr_arena_alloc(arena, architecture->n_layers, sizeof *layers);
    bool *used = mr_arena_alloc(arena, tensors ? tensors->count : 1, sizeof *used);
    if (!layers || !used) return mr_fail_memory(err);
    *weights = (mr_model_weights){.layers = layers};
    loader load = {architecture, request, tensors, arena, "model.", used, weights, err};
    if (has_tensors_under(&load, "layers.")) load.prefix = ""; /* saved without its head's class */

    MR_TRY(load_ends(&load));
    for (int32_t i = 0; i < architecture->n_layers; i++) {
        name path = make_name("%slayers.%d.", load.prefix, i);
        MR_TRY(load_attention(&layers[i], &load, path, &architecture->layers[i]));
        MR_TRY(load_ffn(&layers[i], &load, path, &architecture->layers[i]));
    }
    MR_TRY(load_norm(&weights->final_norm, &load, make_name("%s", load.prefix), "norm",
                     architecture->width));
    return tensors ? refuse_leftovers(&load) : MR_OK;
}
