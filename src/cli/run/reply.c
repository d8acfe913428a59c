#include "cli/run/reply.h"

#include <stdio.h>

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/threads.h"

static void wake(void *interrupt)
{
    sem_post(&((cli_interrupt *)interrupt)->wake);
}

/* Waits on the semaphore rather than in the library, where a signal could not reach us. */
static mr_status next_event(mr_event *event, mr_request *request, cli_interrupt *interrupt,
                            mr_error *err)
{
    for (;;) {
        if (interrupt && atomic_exchange(&interrupt->asked, false)) mr_request_cancel(request);
        MR_TRY(mr_request_next(event, request, !interrupt, err));
        if (!interrupt || event->kind != MR_EVENT_NONE) return MR_OK;
        sem_wait(&interrupt->wake);
    }
}

static mr_status add_text(cli_reply *reply, const cli_generator *gen, const char *text,
                          size_t length, mr_error *err)
{
    bool ends_reasoning = length && !reply->text.length && reply->reasoning.length;
    mr_buffer_append(&reply->text, text, length);
    if (gen->quiet) return MR_OK;
    if (ends_reasoning) fputs("\n\n", stderr);
    if (fwrite(text, 1, length, stdout) == length && fflush(stdout) == 0) return MR_OK;
    return mr_fail_system(err, "write", "standard output");
}

/* The chat has no tools, so no part is a call. */
static mr_status add_parts(cli_reply *reply, const cli_generator *gen, mr_reply_parser *parser,
                           const mr_event *event, mr_error *err)
{
    bool last = event->kind == MR_EVENT_END;
    MR_TRY(mr_reply_parser_feed(parser, event->text, event->length, last, err));
    const char *text;
    size_t length;
    for (mr_part_kind kind;
         (kind = mr_reply_parser_next(&text, &length, parser)) != MR_PART_NONE;) {
        if (kind == MR_PART_STOP) {
            reply->finish = MR_FINISH_STOP;
            break;
        }
        if (kind == MR_PART_CONTENT) MR_TRY(add_text(reply, gen, text, length, err));
        if (kind != MR_PART_REASONING) continue;
        mr_buffer_append(&reply->reasoning, text, length);
        if (!gen->quiet) fwrite(text, 1, length, stderr);
    }
    return MR_OK;
}

/* `parser` is NULL for a raw prompt. */
static mr_status read_reply(cli_reply *reply, const cli_generator *gen, mr_request *request,
                            mr_reply_parser *parser, double start, mr_error *err)
{
    mr_buffer_append_string(&reply->text, "");
    mr_buffer_append_string(&reply->reasoning, "");
    while (reply->finish == MR_FINISH_NONE) {
        mr_event event = {.size = sizeof event};
        MR_TRY(next_event(&event, request, gen->interrupt, err));
        if (event.kind == MR_EVENT_END) reply->finish = event.finish;
        if (event.kind == MR_EVENT_TOKEN) {
            reply->last_seconds = mr_now() - start;
            if (reply->n_ids == 0) reply->first_seconds = reply->last_seconds;
            if (!mr_reserve(&reply->ids, &reply->capacity, reply->n_ids + 1))
                return mr_fail_memory(err);
            reply->ids[reply->n_ids++] = event.token;
        }
        MR_TRY(parser ? add_parts(reply, gen, parser, &event, err)
                      : add_text(reply, gen, event.text, event.length, err));
    }
    return reply->text.failed || reply->reasoning.failed ? mr_fail_memory(err) : MR_OK;
}

static void explain_cut(cli_reply *reply, const cli_generator *gen)
{
    fflush(stdout);
    bool at_limit = reply->n_ids == (size_t)gen->options.max_tokens;
    reply->ran_out_of_room = !at_limit;
    if (at_limit && gen->limit_is_given)
        fprintf(stderr, "millrace: the reply was cut at --max-tokens %zu\n", reply->n_ids);
    else if (at_limit)
        fprintf(stderr,
                "millrace: the reply was cut at the model's max_new_tokens of %zu; "
                "--max-tokens raises it\n",
                reply->n_ids);
    else if (reply->n_prompt + reply->n_ids == (size_t)gen->context)
        fprintf(stderr, "millrace: the reply was cut: the context of %d tokens is full\n",
                gen->context);
    else
        fprintf(stderr, "millrace: the reply was cut: the cache is full at %zu tokens\n",
                reply->n_prompt + reply->n_ids);
}

static mr_status generate(cli_reply *reply, const cli_generator *gen, const int32_t *prompt,
                          const mr_constraint *constraint, mr_reply_parser *parser, mr_error *err)
{
    mr_request_options options = gen->options;
    options.constraint = constraint;
    options.on_ready = gen->interrupt ? wake : NULL;
    options.user = gen->interrupt;
    if (parser) { /* which looks for stop strings in the answer alone */
        MR_TRY(mr_reply_parser_set_stops(parser, options.stop, options.n_stop, err));
        options.n_stop = 0;
        options.keep_special = options.keep_end_tokens = true;
    }

    mr_request *request;
    double start = mr_now();
    MR_TRY(mr_engine_submit(&request, gen->engine, prompt, reply->n_prompt, &options, err));
    mr_status status = read_reply(reply, gen, request, parser, start, err);
    mr_request_free(request); /* cancels it after a stop string */
    if (!gen->quiet && reply->reasoning.length && !reply->text.length) fputc('\n', stderr);
    if (!gen->quiet && (status == MR_OK || reply->text.length > 0)) putchar('\n');
    if (reply->finish == MR_FINISH_LENGTH) explain_cut(reply, gen);
    return status;
}

/* Rewords a too-long error from encoding a prompt, so that it names the context. */
static mr_status name_budget(mr_status status, const cli_generator *gen, mr_error *err)
{
    if (status != MR_ERR_TOO_LONG) return status;
    return mr_fail(err, status, "the prompt is longer than the context of %d tokens", gen->context);
}

mr_status cli_raw_constraint(mr_constraint **out, const cli_generator *gen, mr_error *err)
{
    *out = NULL;
    json_t *output = json_object_get(gen->fields, "structured_outputs");
    if (!output) return MR_OK;
    char *json;
    MR_TRY(mr_json_finish(&json, json_pack("{s:O}", "structured_outputs", output), err));
    mr_status status = mr_constraint_from_chat(out, gen->model, json, err);
    mr_free(json);
    return status;
}

mr_status cli_continue_text(cli_reply *reply, const cli_generator *gen, const char *text,
                            mr_error *err)
{
    int32_t *ids;
    mr_status status = mr_model_encode_within(&ids, &reply->n_prompt, gen->model, text,
                                              strlen(text), true, gen->context, err);
    MR_TRY(name_budget(status, gen, err));
    mr_constraint *constraint;
    status = cli_raw_constraint(&constraint, gen, err);
    if (status == MR_OK) status = generate(reply, gen, ids, constraint, NULL, err);
    mr_constraint_free(constraint);
    mr_free(ids);
    return status;
}

static mr_status answer_chat(cli_reply *reply, const cli_generator *gen, const mr_chat *chat,
                             mr_error *err)
{
    int32_t *ids;
    mr_status status = mr_chat_encode(&ids, &reply->n_prompt, chat, false, gen->context, err);
    MR_TRY(name_budget(status, gen, err));
    mr_constraint *constraint;
    mr_reply_parser *parser = NULL;
    status = mr_chat_create_constraint(&constraint, chat, err);
    if (status == MR_OK) status = mr_chat_create_parser(&parser, chat, err);
    if (status == MR_OK) status = generate(reply, gen, ids, constraint, parser, err);
    mr_reply_parser_free(parser);
    mr_constraint_free(constraint);
    mr_free(ids);
    return status;
}

static mr_status create_chat(mr_chat **out, const cli_generator *gen, json_t *messages,
                             mr_error *err)
{
    json_t *object = json_pack("{s:O}", "messages", messages);
    if (json_object_update(object, gen->fields) != 0) {
        json_decref(object);
        return mr_fail_memory(err);
    }
    char *json;
    MR_TRY(mr_json_finish(&json, object, err));
    mr_status status = mr_chat_create(out, gen->model, json, err);
    mr_free(json);
    if (status == MR_ERR_UNSUPPORTED)
        mr_error_set(err, status, "%s. With --raw no template is used.", err->message);
    return status;
}

mr_status cli_answer(cli_reply *reply, const cli_generator *gen, json_t *messages, mr_error *err)
{
    mr_chat *chat;
    MR_TRY(create_chat(&chat, gen, messages, err));
    mr_status status = answer_chat(reply, gen, chat, err);
    mr_chat_free(chat);
    return status;
}

mr_status cli_prompt_fits(bool *fits, const cli_generator *gen, json_t *messages, size_t limit,
                          mr_error *err)
{
    mr_chat *chat = NULL;
    int32_t *ids = NULL;
    size_t n_ids = 0;
    mr_status status = create_chat(&chat, gen, messages, err);
    if (status == MR_OK) status = mr_chat_encode(&ids, &n_ids, chat, false, limit, err);
    *fits = status == MR_OK && n_ids <= limit;
    mr_free(ids);
    mr_chat_free(chat);
    return status == MR_ERR_TOO_LONG ? MR_OK : status;
}

void cli_reply_release(cli_reply *reply)
{
    mr_buffer_release(&reply->text);
    mr_buffer_release(&reply->reasoning);
    mr_free(reply->ids);
    *reply = (cli_reply){0};
}

json_t *cli_message(const char *role, const char *text, size_t length)
{
    return json_pack("{s:s, s:s%}", "role", role, "content", text, length);
}

mr_status cli_add_message(json_t *messages, const char *role, const char *text, size_t length,
                          mr_error *err)
{
    json_t *message = cli_message(role, text, length);
    return json_array_append_new(messages, message) == 0 ? MR_OK : mr_fail_memory(err);
}
