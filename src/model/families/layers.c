/* Decides the kind of each layer, and has its parts read. */
#include "model/families/layers.h"

#include "base/buffer.h"
#include "base/error.h"
#include "model/families/reader.h"

#define LETTERS_KEY "hybrid_override_pattern"

enum { MAX_EXPERTS_IN_ALL = 1 << 17 };

/* A local layer is the family's other kind of mixer: windowed, chunked or recurrent. */
typedef enum layer_type { FULL, LOCAL, ONLY_EXPERTS, ONLY_MLP } layer_type;

/* ---- The kinds of layer ---------------------------------------------------------------------- */

/* The names that the family's layer_types may hold, of which some may be NULL. */
typedef struct type_name {
    const char *name;
    layer_type type;
} type_name;

static layer_type listed_type(const mr_layer_reader *read)
{
    const mr_layer_rules *rules = &read->family->layers;
    bool mamba = rules->recurrence == MR_MIXER_MAMBA,
         single = rules->pattern == MR_ONE_BLOCK_A_LAYER, indexed = read->family->attention.indexer;
    const char *local = rules->recurrence == MR_MIXER_SHORT_CONVOLUTION ? "conv"
                        : rules->recurrence                             ? "linear_attention"
                        : rules->chunked                                ? "chunked_attention"
                                                                        : "sliding_attention";
    const type_name names[] = {{"full_attention", FULL},
                               {local, LOCAL},
                               {indexed ? "indexed_attention" : NULL, FULL},
                               {indexed ? "qwen_sparse_attention" : NULL, FULL},
                               {mamba ? "attention" : NULL, FULL},
                               {mamba ? "mamba" : NULL, LOCAL},
                               {single ? "moe" : NULL, ONLY_EXPERTS},
                               {single ? "mlp" : NULL, ONLY_MLP}};
    const char *key = "layer_types", *name = mr_config_name_at(read->config, key, read->index);
    for (const type_name *known = names; known < names + MR_COUNT(names); known++) {
        if (!known->name || strcmp(name, known->name) != 0) continue;
        if (known->type == LOCAL && !rules->recurrence && mr_read_window(read) == 0)
            mr_config_reject(read->config, key,
                             rules->chunked ? "all full_attention, with no attention_chunk_size"
                                            : "all full_attention, as no sliding_window is in use");
        return known->type;
    }
    mr_buffer remedy = {0};
    for (const type_name *known = names; known < names + MR_COUNT(names); known++)
        if (known->name)
            mr_buffer_printf(&remedy, "%s %s", known == names ? "each may be" : " or", known->name);
    mr_config_refuse(read->config, key, remedy.failed ? "" : remedy.data);
    mr_buffer_release(&remedy);
    return FULL;
}

static layer_type lettered_type(const mr_layer_reader *read)
{
    static const char LETTERS[] = {
        [FULL] = '*', [LOCAL] = 'M', [ONLY_EXPERTS] = 'E', [ONLY_MLP] = '-'};
    const char *letters = mr_config_string(read->config, LETTERS_KEY, "");
    for (layer_type type = FULL; type <= ONLY_MLP; type++)
        if (letters[read->index] == LETTERS[type]) return type;
    mr_config_refuse(read->config, LETTERS_KEY, "each letter may be M, *, E or -");
    return FULL;
}

static bool is_local(const mr_layer_reader *read)
{
    const mr_layer_rules *rules = &read->family->layers;
    mr_config config = read->config;
    int32_t index = read->index, period = rules->period;
    if (rules->period_key)
        period = mr_config_integer(config, rules->period_key, period, 1, INT32_MAX);
    switch (rules->pattern) {
    case MR_ALL_LOCAL: return true;
    case MR_LATE_LOCAL:
        return index >= mr_config_integer(config, "max_window_layers", 0, 0, INT32_MAX);
    case MR_MOSTLY_LOCAL: return (index + 1) % period != 0;
    case MR_LOCAL_FROM_END: return (read->architecture->n_layers - 1 - index) % period != 0;
    case MR_LOCAL_WITH_ROPE: return mr_has_rope(read);
    case MR_FULL_IF_LISTED: return !mr_config_lists(config, "full_attn_idxs", index, true);
    default: return false;
    }
}

static layer_type type_of(const mr_layer_reader *read)
{
    const mr_layer_rules *rules = &read->family->layers;
    if (rules->last_is_full && read->index == read->architecture->n_layers - 1) return FULL;
    if (rules->reads_types && mr_config_get(read->config, "layer_types")) return listed_type(read);
    if (rules->pattern == MR_ONE_BLOCK_A_LAYER) return lettered_type(read);
    return is_local(read) ? LOCAL : FULL;
}

/* Where each layer is one block, their list says how many there are. */
static int32_t count_layers(mr_config config, const mr_family *family)
{
    const char *key = "num_hidden_layers";
    if (family->layers.pattern != MR_ONE_BLOCK_A_LAYER)
        return mr_config_integer(config, key, MR_REQUIRED, 1, MR_MAX_LAYERS);
    const json_t *types = mr_config_get(config, "layer_types");
    size_t count =
        types ? json_array_size(types) : strlen(mr_config_string(config, LETTERS_KEY, ""));
    if (count < 1 || count > MR_MAX_LAYERS) {
        mr_config_reject(config, types ? "layer_types" : LETTERS_KEY, "the kind of each layer");
        return 1;
    }
    return mr_config_integer(config, key, (int32_t)count, (int32_t)count, (int32_t)count);
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* A late layer reads the cache of the last one of its type that has its own. */
static void share_kv(mr_layer *layer, mr_config config, const mr_attention_shape *last)
{
    mr_attention_shape *own = &layer->attention;
    if (last && last->head_size == own->head_size && last->n_kv_heads == own->n_kv_heads)
        own->kv_layer = last->kv_layer;
    else
        mr_config_reject(config, "num_kv_shared_layers",
                         "small enough to leave each kind of layer one with its own keys");
    if (mr_config_flag(config, "use_double_wide_mlp", false)) layer->ffn_width *= 2;
}

/* `last` has the previous full and local attention layers. */
static void read_layer(mr_layer *layer, const mr_layer_reader *read,
                       const mr_attention_shape **last, bool shares_kv)
{
    const mr_family *family = read->family;
    layer_type type = type_of(read);
    if (family->layers.ngrams) layer->ngrams = mr_read_ngrams(read);
    if (type == ONLY_EXPERTS || type == ONLY_MLP) {
        mr_read_ffn(layer, read, type == ONLY_EXPERTS);
        return;
    }
    if (type == LOCAL && family->layers.recurrence) {
        mr_read_recurrence(layer, read);
    } else {
        layer->mixer = family->attention.latent ? MR_MIXER_LATENT_ATTENTION : MR_MIXER_ATTENTION;
        layer->attention = mr_read_attention(read, type == LOCAL, last[type]);
    }
    if (family->layers.pattern != MR_ONE_BLOCK_A_LAYER)
        mr_read_ffn(layer, read, mr_has_experts(read));
    if (shares_kv) share_kv(layer, read->config, last[type]);
    last[type] = &layer->attention;
}

void mr_layers_read(mr_architecture *architecture, mr_config config, const mr_family *family,
                    mr_arena *arena)
{
    mr_layer_reader read = {architecture, config, family, arena, architecture->max_context, 0};
    int32_t n_layers = architecture->n_layers = count_layers(config, family), n_shared = 0;
    if (family->layers.shared_kv)
        n_shared = mr_config_integer(config, "num_kv_shared_layers", 0, 0, n_layers - 1);
    mr_layer *layers = mr_arena_alloc(arena, n_layers, sizeof *layers);
    if (!layers) {
        (void)mr_fail_memory(config.fault);
        return;
    }
    const mr_attention_shape *last[2] = {0};
    for (; read.index < n_layers && config.fault->status == MR_OK; read.index++) {
        mr_layer *layer = &layers[read.index];
        read_layer(layer, &read, last, read.index >= n_layers - n_shared);
        if (layer->experts.n_routed * n_layers > MAX_EXPERTS_IN_ALL)
            mr_config_refuse(config, "num_hidden_layers",
                             "layers times experts may be at most 131072");
    }
    /* The context is known only now: any layer's RoPE may have stretched it. */
    for (int32_t i = 0; i < n_layers; i++)
        if (layers[i].attention.window >= architecture->max_context) layers[i].attention.window = 0;
    architecture->layers = layers;
}
