/* The options of `millrace run` that constrain a reply, as the fields of a chat. */
#pragma once

#include "cli/cli.h"

typedef struct cli_structured {
    const char *schema_path, *regex, *grammar_path;
    cli_list choices;
    int32_t thinking_budget; /* negative for none */
} cli_structured;

/* An object with any "structured_outputs" and "thinking_token_budget". At most one of the four
 * forms of output may be given. */
mr_status cli_structured_fields(json_t **out, const cli_structured *given, mr_error *err);
