/* The input is a config.json. The model is laid out and described, as `inspect` does it. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    write_scratch_file("config.json", data, size);
    mr_model *model;
    mr_error err;
    mr_model_options opening = {sizeof opening, .without_weights = true};
    if (!succeeded(mr_model_open(&model, scratch_folder(), &opening, &err), &err)) return 0;

    char *report;
    mr_engine_options options = {sizeof options, .tuning = MR_TUNING_OFF, .kv_dtype = size % 2,
                                 .quantize = size % (MR_QUANTIZE_NF4 + 1)};
    if (succeeded(mr_model_describe(&report, model, &options, &err), &err))
        require(!strstr(report, "_bytes\": -"));
    mr_free(report);
    mr_model_free(model);
    return 0;
}
