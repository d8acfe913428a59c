#include "cli/run/chat.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "cli/run/entry.h"

typedef struct chat {
    cli_generator gen;
    json_t *messages; /* any system message, and then the turns: a user's message and its reply */
    /* The last message, if the context had no room for it or for all of its reply; else NULL. */
    json_t *unanswered;
    size_t n_earlier; /* the turns before `unanswered`; a reply that was cut makes one more */
    bool has_ended;
} chat;

/* At file scope because a signal handler can reach nothing else. */
static cli_interrupt interrupt;

static void on_interrupt(int signal_number)
{
    (void)signal_number;
    interrupt.asked = true;
    sem_post(&interrupt.wake);
}

/* ---- The history ----------------------------------------------------------------------------- */

static bool has_system_message(const chat *c)
{
    return json_array_size(c->messages) % 2;
}

static size_t count_turns(const chat *c)
{
    return json_array_size(c->messages) / 2;
}

/* The messages with only the turns from `first` up to `end`, and then any `question`. */
static mr_status select_turns(json_t **out, const chat *c, size_t first, size_t end,
                              json_t *question, mr_error *err)
{
    size_t n_system = has_system_message(c);
    json_t *kept = json_array();
    int failed = n_system ? json_array_append(kept, json_array_get(c->messages, 0)) : !kept;
    for (size_t i = 2 * first; i < 2 * end; i++)
        failed |= json_array_append(kept, json_array_get(c->messages, n_system + i));
    if (question) failed |= json_array_append(kept, question);
    if (failed) json_decref(kept);
    *out = failed ? NULL : kept;
    return failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status keep_turns(chat *c, size_t first, size_t end, mr_error *err)
{
    json_t *kept;
    MR_TRY(select_turns(&kept, c, first, end, NULL, err));
    json_decref(c->messages);
    c->messages = kept;
    return MR_OK;
}

static void set_unanswered(chat *c, json_t *question)
{
    json_incref(question);
    json_decref(c->unanswered);
    c->unanswered = question;
    c->n_earlier = count_turns(c);
}

/* Whether the unanswered message, after the turns from `first` on, is at most `limit` tokens. */
static mr_status check_fit(bool *fits, const chat *c, size_t first, size_t limit, mr_error *err)
{
    json_t *messages;
    MR_TRY(select_turns(&messages, c, first, c->n_earlier, c->unanswered, err));
    mr_status status = cli_prompt_fits(fits, &c->gen, messages, limit, err);
    json_decref(messages);
    return status;
}

/* ---- Turns ----------------------------------------------------------------------------------- */

/* Says what can be done about the unanswered message. */
static mr_status offer_a_way_on(chat *c, mr_error *err)
{
    bool fits_alone;
    MR_TRY(check_fit(&fits_alone, c, c->n_earlier, c->gen.longest_sequence - 1, err));
    if (fits_alone && c->n_earlier > 0) {
        fputs("The conversation is full. /trim forgets its oldest turns and answers this message; "
              "/clear starts again.\n",
              stderr);
        return MR_OK;
    }
    set_unanswered(c, NULL);
    fprintf(stderr, "%s The Up key brings the message back.\n",
            fits_alone              ? "/clear starts again."
            : has_system_message(c) ? "Shorten this message, or the system message."
                                    : "Even a new chat has no room for so long a message.");
    return MR_OK;
}

static mr_status add_turn(chat *c, json_t *question, const mr_buffer *answer, mr_error *err)
{
    if (json_array_append(c->messages, question) != 0) return mr_fail_memory(err);
    return cli_add_message(c->messages, "assistant", answer->data, answer->length, err);
}

static mr_status take_turn(chat *c, json_t *question, mr_error *err)
{
    json_t *messages;
    MR_TRY(select_turns(&messages, c, 0, count_turns(c), question, err));
    cli_reply reply = {0};
    mr_status status = cli_answer(&reply, &c->gen, messages, err);
    set_unanswered(c, status == MR_ERR_TOO_LONG || reply.ran_out_of_room ? question : NULL);
    if (status == MR_OK) {
        status = add_turn(c, question, &reply.text, err);
    } else if (status == MR_ERR_TOO_LONG || status == MR_ERR_ARGUMENT) {
        fprintf(stderr, "millrace: %s\n", err->message); /* other messages may yet be taken */
        status = MR_OK;
    }
    cli_reply_release(&reply);
    json_decref(messages);
    return status == MR_OK && c->unanswered ? offer_a_way_on(c, err) : status;
}

static mr_status send_message(chat *c, const mr_buffer *text, mr_error *err)
{
    json_t *question = cli_message("user", text->data, text->length);
    mr_status status = question ? take_turn(c, question, err) : mr_fail_memory(err);
    json_decref(question);
    return status;
}

/* ---- Commands -------------------------------------------------------------------------------- */

typedef mr_status command_function(chat *c, const char *argument, mr_error *err);
static command_function set_system, clear, trim, help, leave;

static const struct {
    const char *name, *argument, *summary;
    command_function *run;
} COMMANDS[] = {
    {"/system", "TEXT", "set the system message; alone, show it; '/system off' removes it",
     set_system},
    {"/clear", "", "forget the conversation, but for the system message", clear},
    {"/trim", "", "when the context is full: forget the oldest turns, and answer", trim},
    {"/help", "", "show this", help},
    {"/exit", "", "leave, as Ctrl-D does", leave},
};

static mr_status set_system(chat *c, const char *text, mr_error *err)
{
    bool had_one = has_system_message(c);
    if (!*text) {
        const json_t *content = json_object_get(json_array_get(c->messages, 0), "content");
        fprintf(stderr, "%s\n",
                had_one ? json_string_value(content) : "There is no system message.");
        return MR_OK;
    }
    if (had_one) json_array_remove(c->messages, 0);
    bool removes = strcmp(text, "off") == 0;
    if (!removes &&
        json_array_insert_new(c->messages, 0, cli_message("system", text, strlen(text))))
        return mr_fail_memory(err);
    fprintf(stderr, "The system message is %s.\n", removes ? "removed" : "set");
    return MR_OK;
}

static mr_status clear(chat *c, const char *argument, mr_error *err)
{
    (void)argument;
    MR_TRY(keep_turns(c, 0, 0, err));
    fprintf(stderr, "The conversation is forgotten.%s\n",
            c->unanswered ? " The Up key brings your message back." : "");
    set_unanswered(c, NULL);
    return MR_OK;
}

/* Frees half of the context, and not just enough: the reply needs room, and after each trim the
 * whole prompt is computed anew. */
static mr_status trim(chat *c, const char *argument, mr_error *err)
{
    (void)argument;
    if (!c->unanswered) {
        fputs("No message is waiting for room.\n", stderr);
        return MR_OK;
    }
    size_t low = 1, high = c->n_earlier; /* the turns to forget are within these bounds */
    while (low < high) {
        size_t middle = (low + high) / 2;
        bool fits;
        MR_TRY(check_fit(&fits, c, middle, c->gen.longest_sequence / 2, err));
        if (fits)
            high = middle;
        else
            low = middle + 1;
    }
    MR_TRY(keep_turns(c, low, c->n_earlier, err));
    fprintf(stderr, "Forgot the oldest %zu of %zu turns.\n", low, c->n_earlier);
    return take_turn(c, c->unanswered, err);
}

static mr_status help(chat *c, const char *argument, mr_error *err)
{
    (void)c, (void)argument, (void)err;
    for (size_t i = 0; i < MR_COUNT(COMMANDS); i++)
        fprintf(stderr, "  %-7s %-5s %s\n", COMMANDS[i].name, COMMANDS[i].argument,
                COMMANDS[i].summary);
    fputs("Enter sends a message, and a paste is part of one. Put " CLI_QUOTE " around several\n"
          "typed lines, or around text that looks like a command. Ctrl-C stops a reply.\n",
          stderr);
    return MR_OK;
}

static mr_status leave(chat *c, const char *argument, mr_error *err)
{
    (void)argument, (void)err;
    c->has_ended = true;
    return MR_OK;
}

static mr_status run_command(chat *c, const char *name, const char *argument, mr_error *err)
{
    size_t i = 0;
    while (i < MR_COUNT(COMMANDS) && strcmp(name, COMMANDS[i].name) != 0) i++;
    bool is_known = i < MR_COUNT(COMMANDS);
    if (is_known && (*COMMANDS[i].argument || !*argument)) return COMMANDS[i].run(c, argument, err);
    fprintf(stderr, "millrace: %s %s. To send it as a message, put " CLI_QUOTE " around it.\n",
            name, is_known ? "takes no text" : "is not a command (see /help)");
    return MR_OK;
}

/* ---- The chat -------------------------------------------------------------------------------- */

static mr_status take_entry(chat *c, cli_entry *entry, cli_editor *editor, mr_error *err)
{
    interrupt.asked = false;
    MR_TRY(cli_entry_read(entry, editor, err));
    if (entry->abandoned) { /* Ctrl-C drops what was typed, and Ctrl-D leaves */
        fputc('\n', stderr);
        c->has_ended = !interrupt.asked;
        return MR_OK;
    }
    if (entry->command.length) return run_command(c, entry->command.data, entry->text.data, err);
    return entry->text.length ? send_message(c, &entry->text, err) : MR_OK;
}

mr_status cli_chat(const cli_generator *gen, json_t *messages, mr_error *err)
{
    chat c = {.gen = *gen, .messages = json_incref(messages)};
    c.gen.interrupt = &interrupt;
    sem_init(&interrupt.wake, 0, 0);
    struct sigaction previous;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
              &previous);
    fputs("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.\n", stderr);

    cli_editor *editor;
    cli_entry entry = {0};
    mr_status status = cli_editor_create(&editor, &interrupt.asked, err);
    while (status == MR_OK && !c.has_ended) {
        status = take_entry(&c, &entry, editor, err);
        fflush(stdout);
    }
    cli_editor_free(editor);
    cli_entry_release(&entry);
    json_decref(c.unanswered);
    json_decref(c.messages);
    sigaction(SIGINT, &previous, NULL);
    return status;
}
