/* millrace tokenize: text to ids, ids to text, or a conversation to its prompt. */
#include <stdio.h>

#include "base/error.h"
#include "cli/cli.h"
#include "cli/input.h"

/* Every byte counts here, a byte-order mark and carriage returns too, as for the library. */
static mr_status encode(mr_model *model, bool add_special, mr_error *err)
{
    char *text;
    int32_t *ids;
    size_t length, count;
    MR_TRY(cli_read_bytes(&text, &length, "-", err));
    mr_status status = mr_model_encode(&ids, &count, model, text, length, add_special, err);
    mr_free(text);
    MR_TRY(status);
    putchar('[');
    for (size_t i = 0; i < count; i++) printf(i ? ", %d" : "%d", ids[i]);
    puts("]");
    mr_free(ids);
    return MR_OK;
}

static mr_status decode(mr_model *model, bool keep_special, mr_error *err)
{
    int32_t *ids;
    char *text;
    size_t count, length;
    MR_TRY(cli_read_ids(&ids, &count, "-", err));
    mr_status status = mr_model_decode(&text, &length, model, ids, count, keep_special, err);
    if (status == MR_OK) fwrite(text, 1, length, stdout);
    mr_free(text);
    mr_free(ids);
    return status;
}

static mr_status render(mr_model *model, mr_error *err)
{
    char *chat, *prompt;
    size_t length;
    MR_TRY(cli_read_text(&chat, &length, "-", err));
    mr_status status = mr_model_render_chat(&prompt, &length, model, chat, err);
    if (status == MR_OK) fwrite(prompt, 1, length, stdout);
    mr_free(prompt);
    mr_free(chat);
    return status;
}

int cli_tokenize(int argc, char **argv)
{
    cli_source source = {.without_weights = true};
    bool no_special = false, decoding = false, chat = false;
    const cli_option own[] = {
        {"--no-special", NULL, "add no tokens such as BOS; with --decode, drop special tokens",
         .flag = &no_special},
        {"--decode", NULL, "read a JSON array of ids, and print their text", .flag = &decoding},
        {"--chat", NULL, "read {messages, tools, chat_template_kwargs}, and print the prompt",
         .flag = &chat},
        {"--template", "FILE", "a chat template in place of the model's",
         .text = &source.template_path},
        {0},
    };
    const cli_syntax syntax = {
        .summary = "Turns standard input into a JSON array of token ids. Needs no weights.",
        .operands = {{.name = "MODEL", .text = &source.name}},
        .options = own,
    };
    cli_parse(&syntax, argc, argv);
    if (decoding && chat) cli_usage_error(argv[0], "give either --decode or --chat");
    if (source.template_path && !chat) cli_usage_error(argv[0], "--template needs --chat");

    mr_error err;
    mr_model *model;
    mr_status status = cli_open_model(&model, source, &err);
    if (status == MR_OK)
        status = chat       ? render(model, &err)
                 : decoding ? decode(model, !no_special, &err)
                            : encode(model, !no_special, &err);
    mr_model_free(model);
    return cli_finish(status, &err);
}
