/* millrace pull: downloads a model into the Hugging Face cache. */
#include <stdio.h>

#include "cli/cli.h"

int cli_pull(int argc, char **argv)
{
    const char *name = NULL;
    cli_progress progress = {0};
    mr_model_options options = {
        .size = sizeof options, .on_progress = cli_show_progress, .user = &progress};
    const cli_option own[] = {
        {"--no-weights", NULL, "only the configs, tokenizer and template",
         .flag = &options.without_weights},
        {0},
    };
    const cli_syntax syntax = {
        .summary = "Downloads or updates a model in the Hugging Face cache, and prints its path.",
        .operands = {{.name = "MODEL", .text = &name}},
        .options = own,
    };
    cli_parse(&syntax, argc, argv);

    mr_error err;
    char *folder;
    mr_status status = mr_model_pull(&folder, name, &options, &err);
    if (status == MR_OK) puts(folder);
    mr_free(folder);
    return cli_finish(status, &err);
}
