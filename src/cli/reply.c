#include "cli/reply.h"

#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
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

static mr_status read_reply(cli_reply *reply, const cli_speaker *speaker, mr_request *request,
                            double start, mr_error *err)
{
    mr_event event = {.size = sizeof event};
    while (event.kind != MR_EVENT_END) {
        MR_TRY(next_event(&event, request, speaker->interrupt, err));
        if (event.kind == MR_EVENT_TOKEN) {
            reply->last_seconds = mr_now() - start;
            if (reply->n_ids == 0) reply->first_seconds = reply->last_seconds;
            if (!mr_reserve(&reply->ids, &reply->capacity, reply->n_ids + 1))
                return mr_fail_memory(err);
            reply->ids[reply->n_ids++] = event.token;
        }
        mr_buffer_append(&reply->text, event.text, event.length);
        if (speaker->quiet) continue;
        if (fwrite(event.text, 1, event.length, stdout) < event.length || fflush(stdout) != 0)
            return mr_fail(err, MR_ERR_IO, "cannot write standard output: %s", strerror(errno));
    }
    reply->finish = event.finish;
    return reply->text.failed ? mr_fail_memory(err) : MR_OK;
}

static void explain_cut(const cli_reply *reply, const cli_speaker *speaker)
{
    mr_engine_stats stats = {.size = sizeof stats};
    mr_engine_read_stats(&stats, speaker->engine, NULL);
    fflush(stdout);
    if (reply->n_ids == (size_t)speaker->options.max_tokens)
        fprintf(stderr, "millrace: the reply was cut at --max-tokens %zu\n", reply->n_ids);
    else if (reply->n_prompt + reply->n_ids == (size_t)stats.context)
        fprintf(stderr, "millrace: the reply was cut: the context of %d tokens is full\n",
                stats.context);
    else
        fprintf(stderr, "millrace: the reply was cut: the cache is full at %zu tokens\n",
                reply->n_prompt + reply->n_ids);
}

static mr_status generate(cli_reply *reply, const cli_speaker *speaker, const char *prompt,
                          size_t length, bool add_special, mr_error *err)
{
    int32_t *ids;
    MR_TRY(
        mr_model_encode(&ids, &reply->n_prompt, speaker->model, prompt, length, add_special, err));
    mr_request_options options = speaker->options;
    options.on_ready = speaker->interrupt ? wake : NULL;
    options.user = speaker->interrupt;

    mr_request *request;
    double start = mr_now();
    mr_status status =
        mr_engine_submit(&request, speaker->engine, ids, reply->n_prompt, &options, err);
    mr_free(ids);
    MR_TRY(status);
    status = read_reply(reply, speaker, request, start, err);
    mr_request_free(request);
    if (!speaker->quiet && (status == MR_OK || reply->text.length > 0)) putchar('\n');
    if (reply->finish == MR_FINISH_LENGTH) explain_cut(reply, speaker);
    return status;
}

mr_status cli_continue_text(cli_reply *reply, const cli_speaker *speaker, const char *text,
                            mr_error *err)
{
    return generate(reply, speaker, text, strlen(text), true, err);
}

mr_status cli_answer(cli_reply *reply, const cli_speaker *speaker, json_t *messages, mr_error *err)
{
    char *chat, *prompt;
    size_t length;
    MR_TRY(mr_json_finish(&chat, json_pack("{s:O}", "messages", messages), err));
    mr_status status = mr_model_render_chat(&prompt, &length, speaker->model, chat, err);
    mr_free(chat);
    if (status == MR_ERR_UNSUPPORTED)
        mr_error_set(err, status, "%s. With --raw no template is used.", err->message);
    MR_TRY(status);
    status = generate(reply, speaker, prompt, length, false, err);
    mr_free(prompt);
    return status;
}

void cli_reply_release(cli_reply *reply)
{
    mr_buffer_release(&reply->text);
    mr_free(reply->ids);
    *reply = (cli_reply){0};
}

mr_status cli_add_message(json_t *messages, const char *role, const char *text, size_t length,
                          mr_error *err)
{
    json_t *message = json_pack("{s:s, s:s%}", "role", role, "content", text, length);
    return json_array_append_new(messages, message) == 0 ? MR_OK : mr_fail_memory(err);
}
