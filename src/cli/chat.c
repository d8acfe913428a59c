/* A chat on the terminal, with line editing. */
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/utf8.h"
#include "cli/reply.h"
#include "cli/terminal.h"

#define QUOTE "\"\"\""
enum { QUOTE_LENGTH = 3, HISTORY_LINES = 1000 };

/* At file scope because a signal handler can reach nothing else. */
static cli_interrupt interrupt;

static void on_interrupt(int signal_number)
{
    (void)signal_number;
    interrupt.asked = true;
    sem_post(&interrupt.wake);
}

/* ---- Reading messages ------------------------------------------------------------------------ */

typedef struct terminal {
    EditLine *editor;
    History *history;
    bool quoting; /* within a message of several lines */
} terminal;

static char *prompt_text(EditLine *editor)
{
    terminal *input;
    el_get(editor, EL_CLIENTDATA, &input);
    return input->quoting ? "... " : "> ";
}

static bool open_terminal(terminal *input)
{
    /* In any other locale libedit drops what is not ASCII. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
    input->editor = el_init("millrace", stdin, cli_unguarded_stderr(), cli_unguarded_stderr());
    input->history = history_init();
    if (!input->editor || !input->history) return false;
    history(input->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(input->editor, EL_CLIENTDATA, input);
    el_set(input->editor, EL_PROMPT, prompt_text);
    el_set(input->editor, EL_EDITOR, "emacs");
    el_set(input->editor, EL_SIGNAL, 1);
    el_set(input->editor, EL_HIST, history, input->history);
    return true;
}

static void close_terminal(terminal *input)
{
    if (input->editor) el_end(input->editor);
    if (input->history) history_end(input->history);
}

/* Adds a line to the message, and returns whether that is then complete. */
static bool add_line(mr_buffer *message, terminal *input, const char *line)
{
    bool opens = !input->quoting && strncmp(line, QUOTE, QUOTE_LENGTH) == 0;
    if (opens) line += QUOTE_LENGTH;
    input->quoting |= opens;
    size_t length = strcspn(line, "\r\n");
    bool closes = input->quoting && length >= QUOTE_LENGTH &&
                  strncmp(line + length - QUOTE_LENGTH, QUOTE, QUOTE_LENGTH) == 0;
    if (closes) length -= QUOTE_LENGTH;
    input->quoting &= !closes;

    /* A quote mark on a line of its own adds no line. */
    if (message->length > 0 && (length > 0 || !closes)) mr_buffer_append_byte(message, '\n');
    mr_utf8_append_repaired(message, line, length);
    return !input->quoting && message->length > 0;
}

/* Returns false at the end of the input. Ctrl-C drops what was typed. */
static bool read_message(mr_buffer *message, terminal *input)
{
    mr_buffer_truncate(message, 0);
    while (!message->failed) {
        int count;
        interrupt.asked = false;
        /* el_gets() would show the prompt first, and lose a Ctrl-D typed at that moment. */
        el_set(input->editor, EL_PREP_TERM, 1);
        const char *line = el_gets(input->editor, &count);
        if (!line) {
            fputc('\n', stderr);
            if (!interrupt.asked) return false;
            mr_buffer_truncate(message, 0);
            input->quoting = false;
            continue;
        }
        if (count > 1) history(input->history, &(HistEvent){0}, H_ENTER, line);
        if (add_line(message, input, line)) return true;
    }
    return false;
}

/* ---- Chatting -------------------------------------------------------------------------------- */

static void keep_first(json_t *messages, size_t count)
{
    while (json_array_size(messages) > count)
        json_array_remove(messages, json_array_size(messages) - 1);
}

static mr_status take_turn(const cli_generator *gen, json_t *messages, const mr_buffer *message,
                           mr_error *err)
{
    size_t n_before = json_array_size(messages);
    MR_TRY(cli_add_message(messages, "user", message->data, message->length, err));
    cli_reply reply = {0};
    mr_status status = cli_answer(&reply, gen, messages, err);
    if (status == MR_OK) {
        status = cli_add_message(messages, "assistant", reply.text.data, reply.text.length, err);
    } else if (status == MR_ERR_TOO_LONG) {
        fprintf(stderr, "millrace: %s. /clear starts a new chat.\n", err->message);
        keep_first(messages, n_before);
        status = MR_OK;
    }
    cli_reply_release(&reply);
    return status;
}

mr_status cli_chat(const cli_generator *gen, json_t *messages, mr_error *err)
{
    cli_generator stoppable = *gen;
    stoppable.interrupt = &interrupt;
    sem_init(&interrupt.wake, 0, 0);
    struct sigaction previous;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
              &previous);
    fputs("Put " QUOTE " around several lines. Ctrl-C stops a reply, /clear starts again, and "
          "Ctrl-D leaves.\n",
          stderr);

    terminal input = {0};
    mr_buffer message = {0};
    size_t n_system = json_array_size(messages);
    mr_status status = open_terminal(&input) ? MR_OK : mr_fail_memory(err);
    while (status == MR_OK && read_message(&message, &input) && !message.failed) {
        if (strcmp(message.data, "/exit") == 0) break;
        if (strcmp(message.data, "/clear") == 0)
            keep_first(messages, n_system);
        else
            status = take_turn(&stoppable, messages, &message, err);
        fflush(stdout);
    }
    if (message.failed) status = mr_fail_memory(err);
    mr_buffer_release(&message);
    close_terminal(&input);
    sigaction(SIGINT, &previous, NULL);
    return status;
}
