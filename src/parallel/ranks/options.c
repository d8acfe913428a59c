#include "parallel/ranks/options.h"

#include <assert.h>

#include "base/error.h"
#include "base/memory.h"

static_assert(offsetof(mr_engine_options, rank_program) + sizeof(char *) ==
                  sizeof(mr_engine_options),
              "a new option needs a row in FIELDS");

/* An option is shared if it bears on the answer, or on what the ranks say to each other. */
#define SHARED(name)                                                                               \
    {                                                                                              \
#name, offsetof(mr_engine_options, name), SIZE(name), true                                 \
    }
#define OWN(name)                                                                                  \
    {                                                                                              \
#name, offsetof(mr_engine_options, name), SIZE(name), false                                \
    }
#define SIZE(name) sizeof((mr_engine_options){0}.name)

/* A value is the integer that has the field's bytes, so that even a float arrives exactly. */
static const struct {
    const char *name;
    size_t offset, size;
    bool shared;
} FIELDS[] = {
    SHARED(tensor_parallel_size),
    SHARED(pipeline_parallel_size),
    SHARED(expert_parallel),
    SHARED(n_nodes),
    SHARED(context),
    SHARED(block_size),
    SHARED(prefill_chunk),
    SHARED(max_batch),
    SHARED(cuda_arch),
    SHARED(attention),
    SHARED(attention_partition),
    SHARED(attention_threshold),
    SHARED(kv_dtype),
    SHARED(quantize),
    SHARED(activations),
    SHARED(speculate),
    SHARED(random_weights),
    SHARED(preallocate),
    SHARED(no_prefix_cache),
    SHARED(deterministic),
    SHARED(draft_tokens),
    SHARED(fixed_drafts),
    OWN(node_rank),
    OWN(memory),
    OWN(memory_share),
    OWN(max_queue),
    OWN(threads),
    OWN(tuning),
};

json_t *mr_options_to_json(const mr_engine_options *options, bool shared_only)
{
    json_t *object = json_object();
    for (size_t i = 0; i < MR_COUNT(FIELDS); i++) {
        if (shared_only && !FIELDS[i].shared) continue;
        json_int_t value = 0;
        memcpy(&value, (const char *)options + FIELDS[i].offset, FIELDS[i].size);
        json_t *member = FIELDS[i].size == sizeof(bool) ? json_boolean(value) : json_integer(value);
        if (json_object_set_new(object, FIELDS[i].name, member) == 0) continue;
        json_decref(object);
        return NULL;
    }
    return object;
}

mr_status mr_options_from_json(mr_engine_options *options, const json_t *object, mr_error *err)
{
    for (size_t i = 0; i < MR_COUNT(FIELDS); i++) {
        const json_t *member = json_object_get(object, FIELDS[i].name);
        bool is_switch = FIELDS[i].size == sizeof(bool);
        if (is_switch ? !json_is_boolean(member) : !json_is_integer(member))
            return mr_fail(err, MR_ERR_FORMAT, "the option %s is missing", FIELDS[i].name);
        json_int_t value = is_switch ? json_is_true(member) : json_integer_value(member);
        memcpy((char *)options + FIELDS[i].offset, &value, FIELDS[i].size);
    }
    return MR_OK;
}
