#include "text/tokenizer/stages/stage.h"

#include "base/error.h"
#include "base/memory.h"

typedef struct walk {
    void *stage;
    mr_stage_reader *read;
    const char *list;
    int n_steps; /* a Sequence counts too, which bounds the recursion */
} walk;

static mr_status read_step(walk *w, const json_t *step, mr_error *err)
{
    const char *type = json_string_value(json_object_get(step, "type"));
    if (!type) return mr_fail(err, MR_ERR_FORMAT, "a step has no \"type\"");
    if (++w->n_steps > MR_MAX_STAGE_STEPS)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "more than %d steps", MR_MAX_STAGE_STEPS);
    if (!mr_stage_is(step, "Sequence")) {
        mr_status status = w->read(w->stage, step, err);
        if (status != MR_OK) mr_error_prefix(err, "%s", type);
        return status;
    }
    const json_t *steps = json_object_get(step, w->list);
    if (!json_is_array(steps))
        return mr_fail(err, MR_ERR_FORMAT, "a Sequence has no list of \"%s\"", w->list);
    for (size_t i = 0; i < json_array_size(steps); i++)
        MR_TRY(read_step(w, json_array_get(steps, i), err));
    return MR_OK;
}

mr_status mr_stage_read(void *stage, mr_stage_reader *read, const json_t *settings,
                        const char *list, mr_error *err)
{
    if (!settings || json_is_null(settings)) return MR_OK;
    return read_step(&(walk){.stage = stage, .read = read, .list = list}, settings, err);
}

bool mr_stage_is(const json_t *step, const char *type)
{
    return mr_slice_is(mr_stage_text(step, "type"), type);
}

bool mr_stage_flag(const json_t *step, const char *key, bool fallback)
{
    const json_t *value = json_object_get(step, key);
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

mr_slice mr_stage_text(const json_t *step, const char *key)
{
    return mr_json_slice(json_object_get(step, key));
}

mr_status mr_stage_require(mr_slice *out, const json_t *step, const char *key, mr_error *err)
{
    *out = mr_stage_text(step, key);
    return out->length ? MR_OK : mr_fail(err, MR_ERR_FORMAT, "\"%s\" is missing or empty", key);
}

mr_status mr_stage_choice(int *out, const json_t *step, const char *key, const char *const *names,
                          int n_names, mr_error *err)
{
    if (!json_object_get(step, key)) return MR_OK;
    mr_slice given = mr_stage_text(step, key);
    for (*out = 0; *out < n_names; ++*out)
        if (mr_slice_is(given, names[*out])) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED, "%s \"%s\" is not supported", key, given.data);
}

mr_status mr_stage_metaspace(mr_slice *replacement, mr_prepend *prepend, const json_t *step,
                             mr_error *err)
{
    static const char *const SCHEMES[] = {"always", "first", "never"};
    /* Older files have only the flag. */
    int scheme =
        mr_stage_flag(step, "add_prefix_space", true) ? MR_PREPEND_ALWAYS : MR_PREPEND_NEVER;
    MR_TRY(mr_stage_choice(&scheme, step, "prepend_scheme", SCHEMES, MR_COUNT(SCHEMES), err));
    *prepend = scheme;
    return mr_stage_require(replacement, step, "replacement", err);
}
