/* The state of making a Hugging Face config from a GGUF file's keys, for the files of this folder.
 * Keys get the usual names of model/families/, and the family's own spelling at the end. */
#pragma once

#include "base/error.h"
#include "model/gguf/config_keys.h"

/* The groups of keys that only some architectures have. */
typedef enum trait {
    EXPERTS = 1 << 0,
    EXPERT_WIDTH = 1 << 1,
    SHARED_EXPERT = 1 << 2,
    WINDOW = 1 << 3,
    LOCAL_ROPE = 1 << 4, /* windowed layers have a base of their own */
    PARTIAL_ROPE = 1 << 5,
    SCORE_CAP = 1 << 6,
    LOGIT_CAP = 1 << 7,
    DELTA = 1 << 8,         /* gated DeltaNet layers */
    UNLIKE_LAYERS = 1 << 9, /* Gemma 4's heads, shared KV and per-layer inputs */
    EXACT_YARN = 1 << 10,   /* its ramp is not truncated to whole pairs */
    MTP = 1 << 11,          /* the last blocks may be MTP layers */
    HYBRID = 1 << 12,       /* a size of 0 says that a layer lacks attention, or an FFN */
    NO_ROPE = 1 << 13,
    LATENT = 1 << 14, /* MLA */
    HEADS_BY_LAYER = 1 << 15,
    ROUTING = 1 << 16, /* leading dense layers, and whether routers renormalise and scale */
    SIGMOID = 1 << 17, /* routers always take one */
    GROUPS = 1 << 18,  /* of experts; and a count of shared experts */
} trait;

typedef struct translation translation;

typedef struct gguf_architecture {
    const char *name, *model_type;
    uint32_t traits;
    int32_t period;        /* the last of so many layers has no window; 0 if none differ */
    int32_t window;        /* where the file gives none */
    bool full_first;       /* it is the first of each period that has none */
    int32_t layers_of_27b; /* that Gemma scales its scores by width / heads, not by a head's size */
    void (*finish)(translation *t); /* or NULL */
} gguf_architecture;

struct translation {
    mr_gguf_keys keys;
    const gguf_architecture *architecture;
    json_t *config;
    int32_t n_layers; /* without those for MTP */
    int32_t head_size;
};

/* Ends with a row that has no name. */
extern const gguf_architecture mr_gguf_architectures[];

/* ---- What every architecture has, as its traits direct --------------------------------------- */

void mr_gguf_count_layers(translation *t);
void mr_gguf_add_layers(translation *t); /* their heads, RoPE, FFN and windows */

enum { MR_GGUF_SOFTMAX = 1, MR_GGUF_SIGMOID }; /* the values of expert_gating_func */

#define PATTERN_KEY "attention.sliding_window_pattern"
#define KV_HEADS_KEY "attention.head_count_kv"

/* Whether a layer attends to all tokens. `list_key` flags the layers that do not, or else
 * `period_key` says how often one does. */
bool mr_gguf_is_full(translation *t, int32_t layer, const char *list_key, const char *period_key);
bool mr_gguf_has_window(translation *t, int32_t layer);

/* The share of a head that RoPE rotates, from a count of elements in `key`. */
double mr_gguf_rotated_share(translation *t, const char *key);

/* ---- Shorthand ------------------------------------------------------------------------------- */

static inline bool has(const translation *t, uint32_t traits)
{
    return (t->architecture->traits & traits) == traits;
}

static inline void set(translation *t, const char *name, json_t *value)
{
    mr_keys_set(&t->keys, t->config, name, value);
}

static inline int32_t size_of(const translation *t, const char *name)
{
    return (int32_t)json_integer_value(json_object_get(t->config, name));
}

static inline const mr_tensor *find(const translation *t, const char *name)
{
    return mr_tensor_find(mr_gguf_tensors(t->keys.gguf), name);
}

static inline bool any_tensor_ends_with(const translation *t, const char *ending)
{
    const mr_tensor_table *table = mr_gguf_tensors(t->keys.gguf);
    for (size_t i = 0; i < table->count; i++)
        if (mr_ends_with(table->tensors[i].name, ending)) return true;
    return false;
}

static inline void set_vocabulary(translation *t, const char *name, const char *table)
{
    const mr_tensor *tensor = find(t, table);
    if (tensor && tensor->rank == 2)
        set(t, name, json_integer(tensor->shape[0]));
    else if (t->keys.fault.status == MR_OK)
        mr_error_set(&t->keys.fault, MR_ERR_FORMAT, "it lacks the matrix %s", table);
}

static inline void copy_size(translation *t, const char *name, const char *key, int32_t fallback)
{
    set(t, name, json_integer(mr_keys_size(&t->keys, key, fallback, 0)));
}
