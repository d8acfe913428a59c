/* Results go to standard output, and failures to standard error. */
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "cli/cli.h"

mr_status cli_take_json(json_t **out, char *text, mr_error *err)
{
    mr_status status = mr_json_parse(out, text, strlen(text), "the library's report", 0, err);
    mr_free(text);
    return status;
}

mr_status cli_describe_system(json_t **out, const mr_engine_options *options, mr_error *err)
{
    *out = NULL;
    char *text;
    MR_TRY(mr_system_describe(&text, options, err));
    return cli_take_json(out, text, err);
}

mr_status cli_describe_config(json_t **out, mr_model *model, mr_error *err)
{
    *out = NULL;
    char *text;
    const mr_engine_options from_config = {.size = sizeof from_config, .random_weights = true};
    MR_TRY(mr_model_describe(&text, model, &from_config, err));
    return cli_take_json(out, text, err);
}

mr_status cli_print_json(json_t *value, mr_error *err)
{
    char *text;
    MR_TRY(mr_json_finish(&text, value, err));
    puts(text);
    mr_free(text);
    return MR_OK;
}

int cli_finish(mr_status status, const mr_error *err)
{
    if (status == MR_OK) return CLI_SUCCESS;
    fflush(stdout);
    fprintf(stderr, "millrace: %s\n", err->message);
    return CLI_FAILURE;
}
