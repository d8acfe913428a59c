/* The tuning report of `inspect`: the entries of each stored profile that apply to a program. An
 * entry's key can only be computed with an open device, so entries are matched by their readable
 * fields instead. */
#include <dirent.h>
#include <fnmatch.h>

#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/profile.h"

typedef struct query {
    const mr_program *program;
    const mr_device_config *config;
    mr_activations activations;
    bool has_fp8; /* whether the current profile's card has FP8 */
} query;

static json_int_t number(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static bool says(const json_t *object, const char *key, const char *text)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, text) == 0;
}

/* Whether the entry is for a GEMM of these parts. A GEMM covers a run of parts with the same
 * storage, usually all of them. */
static bool is_of_parts(const json_t *entry, const query *q, const mr_weight *const *parts,
                        int32_t n_parts)
{
    for (int32_t first = 0; first < n_parts; first++) {
        const mr_weight *weight = parts[first];
        bool quantized = mr_input_is_quantized(&weight->input, q->activations, q->has_fp8);
        mr_profile_format format;
        mr_profile_name_format(format, weight, quantized ? weight->input.scheme : MR_INPUT_16BIT);
        if (!says(entry, "format", format) || number(entry, "columns") != weight->columns) continue;
        json_int_t rows = 0;
        for (int32_t last = first; last < n_parts; last++) {
            rows += parts[last]->rows;
            if (rows == number(entry, "rows")) return true;
        }
    }
    return false;
}

static bool is_of_attention(const json_t *entry, const query *q, const mr_attention_op *op)
{
    return q->config->attention == MR_ATTENTION_AUTO && says(entry, "operator", "attention") &&
           says(entry, "format", mr_float_name(op->cache.type)) &&
           number(entry, "heads") == op->n_heads && number(entry, "kv_heads") == op->n_kv_heads &&
           number(entry, "head_size") == op->head_size && number(entry, "window") == op->window &&
           number(entry, "block_size") == op->cache.block_size;
}

static bool is_of(const json_t *entry, const query *q, const mr_op *op)
{
    bool deterministic =
        q->config->deterministic || (op->kind == MR_OP_LINEAR && op->linear.repeatable);
    if (json_is_true(json_object_get(entry, "deterministic")) != deterministic) return false;
    if (op->kind == MR_OP_ATTENTION) return is_of_attention(entry, q, &op->attention);
    return op->kind == MR_OP_LINEAR && says(entry, "operator", op->name) &&
           is_of_parts(entry, q, op->linear.parts, op->linear.n_parts);
}

typedef struct placed {
    json_t *entry;
    int32_t op; /* the first operator that the entry applies to */
} placed;

static int compare_places(const void *left, const void *right)
{
    const placed *a = left, *b = right;
    if (a->op != b->op) return a->op - b->op;
    json_int_t ours = number(a->entry, "tokens"), theirs = number(b->entry, "tokens");
    return (ours > theirs) - (ours < theirs);
}

/* The entries that apply to the program, sorted by operator and then by tokens. */
static json_t *select_entries(const json_t *entries, const query *q)
{
    placed *found = mr_alloc(json_array_size(entries) + 1, sizeof *found);
    if (!found) return NULL;
    size_t i, count = 0;
    json_t *entry, *selected = json_array();
    json_array_foreach(entries, i, entry)
    {
        int32_t op = 0;
        while (op < q->program->n_ops && !is_of(entry, q, &q->program->ops[op])) op++;
        if (op < q->program->n_ops && mr_profile_entry_is_whole(entry))
            found[count++] = (placed){entry, op};
    }
    qsort(found, count, sizeof *found, compare_places);
    for (i = 0; i < count; i++) json_array_append(selected, found[i].entry);
    mr_free(found);
    return selected;
}

/* Appends a profile's entries that apply. Skips a profile that is damaged, or was made for other
 * kernels than this build's. */
static void add_profile(json_t *profiles, const char *folder, const char *name, query q)
{
    json_t *profile = NULL;
    mr_json_load_optional(&profile, folder, name, NULL);
    json_int_t arch = number(profile, "arch");
    q.has_fp8 = arch >= MR_FIRST_FP8_ARCH;
    if (mr_profile_is_current(profile) && (!q.config->cuda_arch || q.config->cuda_arch == arch)) {
        json_t *entries = select_entries(json_object_get(profile, "entries"), &q);
        json_object_set_new(profile, "file", json_string(name));
        if (json_array_size(entries) && json_object_set(profile, "entries", entries) == 0)
            json_array_append(profiles, profile);
        json_decref(entries);
    }
    json_decref(profile);
}

static int is_profile(const struct dirent *file)
{
    return fnmatch("tuning-*.json", file->d_name, 0) == 0;
}

json_t *mr_cuda_describe_tuning(const mr_device_config *config, const mr_program *program,
                                mr_activations activations)
{
    json_t *profiles = json_array();
    char *folder = config->tuning == MR_TUNING_OFF ? NULL : mr_gpu_cache_dir(config);
    struct dirent **files = NULL;
    int count = folder ? scandir(folder, &files, is_profile, alphasort) : 0;
    for (int i = 0; i < count; i++) {
        add_profile(profiles, folder, files[i]->d_name,
                    (query){program, config, .activations = activations});
        free(files[i]);
    }
    free(files);
    mr_free(folder);
    return profiles;
}
