/* Continues a text:  generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" */
#include <millrace.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: generate MODEL TEXT\n", stderr);
        return 2;
    }
    mr_model *model = NULL;
    mr_engine *engine = NULL;
    mr_request *request = NULL;
    int32_t *ids = NULL;
    size_t n_ids;
    mr_request_options options = {.size = sizeof options, .max_tokens = 32};
    mr_event event = {.size = sizeof event};
    mr_error err;

    bool failed = mr_model_open(&model, argv[1], NULL, &err) ||
                  mr_engine_create(&engine, model, NULL, &err) ||
                  mr_model_encode(&ids, &n_ids, model, argv[2], strlen(argv[2]), true, &err) ||
                  mr_engine_submit(&request, engine, ids, n_ids, &options, &err);
    while (!failed && event.kind != MR_EVENT_END) {
        failed = mr_request_next(&event, request, true, &err);
        fwrite(event.text, 1, event.length, stdout);
        fflush(stdout);
    }
    fprintf(failed ? stderr : stdout, "%s\n", failed ? err.message : "");

    mr_request_free(request);
    mr_free(ids);
    mr_engine_free(engine);
    mr_model_free(model);
    return failed;
}
