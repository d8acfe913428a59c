/* Parses many replies to one chat. Standard input is {"folder", "source", "chat": JSON text,
 * "runs": [[text, [byte offsets to cut it at]]]}, and optionally "finish", an mr_finish, and
 * "stop", set once "stop_from" bytes are fed. Standard output is {"forced": the syntax's text,
 * "runs": for each, [[kind, text, bytes fed]]}. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "model/chat.h"
#include "text/reply/parser.h"

static mr_error err;

static void check(mr_status status)
{
    if (status == MR_OK) return;
    fprintf(stderr, "%s\n", err.message);
    exit(1);
}

static const char *field(const json_t *job, const char *name)
{
    return json_string_value(json_object_get(job, name));
}

static void set_stops(mr_reply_parser *parser, const json_t *list)
{
    const char *stop[8];
    size_t count = 0;
    for (; count < json_array_size(list) && count < MR_COUNT(stop); count++)
        stop[count] = json_string_value(json_array_get(list, count));
    check(mr_reply_parser_set_stops(parser, stop, count, &err));
}

static json_t *parse(const mr_chat *chat, const json_t *job, mr_slice reply, const json_t *cuts)
{
    mr_reply_parser *parser;
    check(mr_chat_create_parser(&parser, chat, &err));
    mr_finish finish = json_integer_value(json_object_get(job, "finish"));
    if (finish) mr_reply_parser_set_finish(parser, finish);
    json_t *parts = json_array();
    for (size_t i = 0, from = 0, to; i <= json_array_size(cuts); i++, from = to) {
        if (from == (size_t)json_integer_value(json_object_get(job, "stop_from")))
            set_stops(parser, json_object_get(job, "stop"));
        bool last = i == json_array_size(cuts);
        to = last ? reply.length : (size_t)json_integer_value(json_array_get(cuts, i));
        check(mr_reply_parser_feed(parser, reply.data + from, to - from, last, &err));
        const char *text;
        size_t length;
        for (mr_part_kind kind; (kind = mr_reply_parser_next(&text, &length, parser));)
            if (json_array_append_new(parts,
                                      json_pack("[i, s%, I]", kind, text, length, (json_int_t)to)))
                check(mr_fail(&err, MR_ERR_FORMAT, "a part is not whole characters"));
    }
    mr_reply_parser_free(parser);
    return parts;
}

static json_t *describe_forced(const mr_chat *chat)
{
    mr_reply_form form = chat->form;
    const mr_forced_text *text = &form.calls->forced;
    const mr_reasoning_syntax *reasoning = form.reasoning_state ? form.reasoning : NULL;
    return json_pack(
        "{s:s, s:s?, s:s?, s:s, s:s, s:s, s:s?, s:s, s:s, s:s}", "name", form.calls->name, "open",
        !reasoning                                  ? NULL
        : form.reasoning_state == MR_REASONING_OPEN ? ""
                                                    : reasoning->open,
        "close", reasoning ? reasoning->close : NULL, "before_content", text->before_content,
        "before_calls", text->before_calls, "after_calls", text->after_calls, "between_calls",
        text->between_calls, "before_name", text->before_name, "after_name", text->after_name,
        "after_arguments", text->after_arguments);
}

int main(void)
{
    json_t *job = json_loadf(stdin, JSON_ALLOW_NUL, NULL), *runs = json_array();
    mr_model_options options = {
        .size = sizeof options, .without_weights = true, .chat_template = field(job, "source")};
    mr_model *model;
    check(mr_model_open(&model, field(job, "folder"), &options, &err));
    mr_chat *chat;
    check(mr_chat_create(&chat, model, field(job, "chat"), &err));
    for (size_t i = 0; i < json_array_size(json_object_get(job, "runs")); i++) {
        const json_t *run = json_array_get(json_object_get(job, "runs"), i);
        json_array_append_new(
            runs, parse(chat, job, mr_json_slice(json_array_get(run, 0)), json_array_get(run, 1)));
    }
    json_t *result = json_pack("{s:o, s:o}", "forced", describe_forced(chat), "runs", runs);
    int failed = json_dumpf(result, stdout, 0);
    json_decref(result);
    json_decref(job);
    mr_chat_free(chat);
    mr_model_free(model);
    return failed;
}
