#include "parallel/cluster/hello.h"

#include "base/error.h"
#include "parallel/ranks/identity.h"
#include "parallel/ranks/options.h"

/* The keys are words for the message that says what differs. */
static mr_status add_digests(json_t *digests, const char *whose, const mr_model *model,
                             bool random_weights, mr_error *err)
{
    mr_digest config = {0}, weights = {0};
    if (model) MR_TRY(mr_digest_config(&config, model, err));
    if (model && !random_weights) MR_TRY(mr_digest_weights(&weights, model, err));
    if (json_object_set_new(digests, mr_make_name("the %s's config", whose).text,
                            json_string(config.hex)) != 0 ||
        json_object_set_new(digests, mr_make_name("the %s's checkpoint", whose).text,
                            json_string(weights.hex)) != 0)
        return mr_fail_memory(err);
    return MR_OK;
}

static json_t *list_settings(const mr_engine_options *options, bool on_gpu)
{
    json_t *settings = mr_options_to_json(options, true), *layers = json_array();
    int failed = 0;
    for (int32_t i = 0; options->stage_layers && i < options->pipeline_parallel_size; i++)
        failed |= json_array_append_new(layers, json_integer(options->stage_layers[i]));
    failed |= json_object_set_new(settings, "stage_layers", layers);
    failed |= json_object_set_new(settings, "device", json_string(on_gpu ? "cuda" : "cpu"));
    failed |= json_object_set_new(settings, "draft", json_boolean(options->draft));
    if (!failed) return settings;
    json_decref(settings);
    return NULL;
}

mr_status mr_hello_create(json_t **out, const mr_model *model, const mr_engine_options *options,
                          bool on_gpu, mr_error *err)
{
    *out = json_pack("{sssisos{}}", "build", mr_build_id, "node_rank", options->node_rank,
                     "settings", list_settings(options, on_gpu), "digests");
    if (!*out) return mr_fail_memory(err);
    json_t *digests = json_object_get(*out, "digests");
    mr_status status = add_digests(digests, "model", model, options->random_weights, err);
    if (status == MR_OK)
        status = add_digests(digests, "drafter", options->draft, options->random_weights, err);
    if (status == MR_OK) return MR_OK;
    json_decref(*out);
    *out = NULL;
    return status;
}

static void note_values(mr_buffer *notes, const char *name, const json_t *own, const json_t *other)
{
    if (json_equal(own, other)) return;
    char *here = other ? mr_json_print(other, 0) : mr_copy_string("missing");
    char *there = mr_json_print(own, 0);
    if (here && there)
        mr_buffer_printf(notes, "%s%s is %.100s here, but %s there", notes->length ? "; " : "",
                         name, here, there);
    notes->failed |= !here || !there;
    mr_free(here);
    mr_free(there);
}

static void note_differences(mr_buffer *notes, json_t *ours, const json_t *theirs)
{
    const char *key;
    json_t *value;
    note_values(notes, "the build", json_object_get(ours, "build"),
                json_object_get(theirs, "build"));
    if (notes->length) return; /* the rest may mean something else to it */
    json_object_foreach(json_object_get(ours, "settings"), key, value)
    {
        note_values(notes, key, value, json_object_get(json_object_get(theirs, "settings"), key));
    }
    json_object_foreach(json_object_get(ours, "digests"), key, value)
    {
        if (!json_equal(value, json_object_get(json_object_get(theirs, "digests"), key)))
            mr_buffer_printf(notes, "%s%s is another", notes->length ? "; " : "", key);
    }
}

mr_status mr_hello_check(int32_t *node, json_t *ours, const char *text, size_t length,
                         mr_error *err)
{
    json_t *theirs;
    MR_TRY(mr_json_decode(&theirs, text, length, "the machine's greeting", 0, err));
    mr_buffer notes = {0};
    note_differences(&notes, ours, theirs);
    json_int_t number = json_integer_value(json_object_get(theirs, "node_rank"));
    json_int_t n_nodes =
        json_integer_value(json_object_get(json_object_get(ours, "settings"), "n_nodes"));
    json_decref(theirs);

    mr_status status = MR_OK;
    if (notes.failed)
        status = mr_fail_memory(err);
    else if (notes.length)
        status =
            mr_fail(err, MR_ERR_ARGUMENT, "this machine differs from machine 0: %s", notes.data);
    else if (number < 1 || number >= n_nodes)
        status = mr_fail(err, MR_ERR_ARGUMENT, "--node-rank is %lld, but must be from 1 to %lld",
                         number, n_nodes - 1);
    mr_buffer_release(&notes);
    *node = status == MR_OK ? (int32_t)number : 0;
    return status;
}
