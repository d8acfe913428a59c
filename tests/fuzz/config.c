/* The input is a config.json. The model is laid out and described, as `inspect` does it, with any
 * MTP head, and then as the drafter of another. Its own "config" and "generation" are the
 * overrides. */
#include "fuzz.h"

static void describe(mr_model *model, const mr_engine_options *options)
{
    char *report;
    mr_error err;
    if (succeeded(mr_model_describe(&report, model, options, &err), &err))
        require(!strstr(report, "_bytes\": -"));
    mr_free(report);
}

static char *print_member(const json_t *object, const char *key)
{
    const json_t *member = json_object_get(object, key);
    return member ? mr_json_print(member, JSON_ENCODE_ANY) : NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    write_scratch_file("config.json", data, size);
    mr_model *model;
    mr_error err;
    json_t *input = parse_object(data, size);
    char *config = print_member(input, "config"), *generation = print_member(input, "generation");
    mr_model_options opening = {sizeof opening, .without_weights = true, .config_overrides = config,
                                .generation_overrides = generation};
    bool opened = succeeded(mr_model_open(&model, scratch_folder(), &opening, &err), &err);
    mr_free(config);
    mr_free(generation);
    json_decref(input);
    if (!opened) return 0;

    mr_engine_options options = {sizeof options, .tuning = MR_TUNING_OFF, .kv_dtype = size % 2,
                                 .quantize = size % (MR_QUANTIZE_NF4 + 1),
                                 .speculate = MR_SPECULATE_AUTO};
    describe(model, &options);
    options.draft = model;
    describe(fuzz_model(), &options);
    mr_model_free(model);
    return 0;
}
