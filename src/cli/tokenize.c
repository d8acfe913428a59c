/* millrace tokenize: text to ids, ids to text, or a conversation to its prompt. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "cli/cli.h"

static mr_status read_input(mr_buffer *input, mr_error *err)
{
    char piece[32 << 10];
    do {
        mr_buffer_append(input, piece, fread(piece, 1, sizeof piece, stdin));
        if (ferror(stdin))
            return mr_fail(err, MR_ERR_IO, "cannot read standard input: %s", strerror(errno));
    } while (!feof(stdin) && !input->failed);
    return input->failed ? mr_fail_memory(err) : MR_OK;
}

/* The library takes a conversation and a template as terminated strings. */
static mr_status as_string(const char **out, const char *data, size_t size, const char *name,
                           mr_error *err)
{
    if (strlen(data) < size)
        return mr_fail(err, MR_ERR_ARGUMENT, "%s has a zero byte at offset %zu; save it as UTF-8",
                       name, strlen(data));
    *out = strncmp(data, "\xEF\xBB\xBF", 3) == 0 ? data + 3 : data;
    return MR_OK;
}

static mr_status encode(mr_model *model, const mr_buffer *input, bool add_special, mr_error *err)
{
    int32_t *ids;
    size_t count;
    MR_TRY(mr_model_encode(&ids, &count, model, input->data, input->length, add_special, err));
    putchar('[');
    for (size_t i = 0; i < count; i++) printf(i ? ", %d" : "%d", ids[i]);
    puts("]");
    mr_free(ids);
    return MR_OK;
}

static mr_status copy_ids(int32_t *ids, const json_t *list, mr_error *err)
{
    if (!json_is_array(list))
        return mr_fail(err, MR_ERR_ARGUMENT, "standard input should be a JSON array of token ids");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *id = json_array_get(list, i);
        if (!json_is_integer(id) || json_integer_value(id) != (int32_t)json_integer_value(id))
            return mr_fail(err, MR_ERR_ARGUMENT, "item %zu of standard input is not a token id",
                           i + 1);
        ids[i] = json_integer_value(id);
    }
    return MR_OK;
}

static mr_status decode(mr_model *model, const mr_buffer *input, bool keep_special, mr_error *err)
{
    json_t *list;
    MR_TRY(
        mr_json_parse(&list, input->data, input->length, "standard input", JSON_DECODE_ANY, err));
    size_t count = json_array_size(list), length;
    int32_t *ids = mr_alloc(count, sizeof *ids);
    char *text = NULL;
    mr_status status = ids ? copy_ids(ids, list, err) : mr_fail_memory(err);
    if (status == MR_OK)
        status = mr_model_decode(&text, &length, model, ids, count, keep_special, err);
    if (status == MR_OK) fwrite(text, 1, length, stdout);
    mr_free(text);
    mr_free(ids);
    json_decref(list);
    return status;
}

static mr_status render(mr_model *model, const mr_buffer *input, mr_error *err)
{
    const char *chat;
    char *prompt;
    size_t length;
    MR_TRY(as_string(&chat, input->data, input->length, "standard input", err));
    MR_TRY(mr_model_render_chat(&prompt, &length, model, chat, err));
    fwrite(prompt, 1, length, stdout);
    mr_free(prompt);
    return MR_OK;
}

static mr_status open_model(mr_model **out, const char *name, const char *template_path,
                            mr_error *err)
{
    mr_model_options options = {.size = sizeof options, .without_weights = true};
    if (!template_path) return cli_open_model(out, name, &options, err);
    char *source;
    size_t size;
    MR_TRY(mr_file_read(&source, &size, template_path, err));
    mr_status status = as_string(&options.chat_template, source, size, template_path, err);
    if (status == MR_OK) status = cli_open_model(out, name, &options, err);
    mr_free(source);
    return status;
}

int cli_tokenize(int argc, char **argv)
{
    const char *name = NULL, *template_path = NULL;
    bool no_special = false, decoding = false, chat = false;
    const cli_option own[] = {
        {"--no-special", NULL, "add no tokens such as BOS; with --decode, drop special tokens",
         .flag = &no_special},
        {"--decode", NULL, "read a JSON array of ids, and print their text", .flag = &decoding},
        {"--chat", NULL, "read {messages, tools, chat_template_kwargs}, and print the prompt",
         .flag = &chat},
        {"--template", "FILE", "a chat template in place of the model's", .text = &template_path},
        {0},
    };
    const cli_syntax syntax = {
        .summary = "Turns standard input into a JSON array of token ids. Needs no weights.",
        .operands = {{.name = "MODEL", .text = &name}},
        .options = own,
    };
    cli_parse(&syntax, argc, argv);
    if (decoding && chat) cli_usage_error(argv[0], "give either --decode or --chat");
    if (template_path && !chat) cli_usage_error(argv[0], "--template needs --chat");

    mr_error err;
    mr_model *model = NULL;
    mr_buffer input = {0};
    mr_status status = open_model(&model, name, template_path, &err);
    if (status == MR_OK) status = read_input(&input, &err);
    if (status == MR_OK)
        status = chat       ? render(model, &input, &err)
                 : decoding ? decode(model, &input, !no_special, &err)
                            : encode(model, &input, !no_special, &err);
    mr_buffer_release(&input);
    mr_model_free(model);
    return cli_finish(status, &err);
}
