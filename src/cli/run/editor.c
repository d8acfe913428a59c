#include "cli/run/editor.h"

#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "cli/input.h"
#include "cli/run/tty_mode.h"
#include "cli/terminal.h"

enum { HISTORY_LINES = 1000, MAX_PASTE_BYTES = CLI_MAX_TEXT_MIB << 20 };

struct cli_editor {
    EditLine *libedit;
    History *history;
    atomic_bool *interrupted;
    const char *prompt;
    char input[4096]; /* read from the terminal; the bytes from `next` to `end` are unused */
    size_t next, end;
    /* The first word of a paste at the line's start, and the last word of one at its end. They tell
     * whether the line still begins and ends so after editing. */
    mr_buffer first_pasted, last_pasted;
    mr_buffer line;
    bool out_of_memory; /* in a paste */
};

static cli_editor *editor_of(EditLine *libedit)
{
    cli_editor *editor;
    el_get(libedit, EL_CLIENTDATA, &editor);
    return editor;
}

static char *get_prompt(EditLine *libedit)
{
    return (char *)editor_of(libedit)->prompt;
}

/* ---- Keys ----
 * We read for libedit, whose own signal handlers pass each signal on to the whole process group,
 * and whose reader makes a system call for each byte of a paste. */

/* Returns false at the end of the input, or after an interrupt. */
static bool read_more(cli_editor *editor)
{
    editor->end -= editor->next;
    memmove(editor->input, editor->input + editor->next, editor->end);
    editor->next = 0;
    while (!*editor->interrupted) {
        if (cli_tty_was_resized()) el_resize(editor->libedit);
        if (cli_tty_was_resumed()) el_set(editor->libedit, EL_REFRESH);
        /* Unlike read(), poll() returns after a signal in spite of SA_RESTART. */
        if (poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, -1) < 0 && errno == EINTR) continue;
        ssize_t count =
            read(STDIN_FILENO, editor->input + editor->end, sizeof editor->input - editor->end);
        if (count > 0) editor->end += (size_t)count;
        return count > 0;
    }
    editor->end = 0;
    return false;
}

/* The next character, with U+FFFD for a broken one; or -1 if there is none. */
static int32_t read_character(cli_editor *editor)
{
    do {
        if (editor->next == editor->end) continue;
        int32_t code;
        size_t used = mr_utf8_read(&code, editor->input + editor->next, editor->end - editor->next);
        if (code == MR_UTF8_UNFINISHED) continue;
        editor->next += used;
        return code == MR_UTF8_INVALID ? 0xFFFD : code;
    } while (read_more(editor));
    return -1;
}

static int get_key(EditLine *libedit, wchar_t *key)
{
    int32_t code = read_character(editor_of(libedit));
    *key = code < 0 ? 0 : code;
    return code >= 0;
}

/* ---- Pastes ---- */

static bool ends_with(const mr_buffer *text, const char *end, size_t length)
{
    return text->length >= length && memcmp(text->data + text->length - length, end, length) == 0;
}

/* Reads up to the paste's end, with CR and CRLF as LF. Past the limit, `text` stops growing.
 * Returns false if the input ended first. */
static bool read_paste(mr_buffer *text, cli_editor *editor)
{
    const size_t marker_length = strlen(CLI_PASTE_END);
    size_t matched = 0; /* characters of the end marker */
    for (int32_t previous = 0, code; matched < marker_length; previous = code) {
        if ((code = read_character(editor)) < 0) return false;
        matched = code == CLI_PASTE_END[matched] ? matched + 1 : code == CLI_PASTE_END[0];
        if (text->length > MAX_PASTE_BYTES + marker_length || (previous == '\r' && code == '\n'))
            continue;
        mr_utf8_append(text, code == '\r' ? '\n' : code ? code : 0xFFFD);
    }
    if (!text->failed) mr_buffer_truncate(text, text->length - marker_length);
    return true;
}

static void remember_words(cli_editor *editor, const mr_buffer *paste)
{
    const LineInfoW *line = el_wline(editor->libedit);
    if (line->cursor == line->buffer) {
        mr_buffer_truncate(&editor->first_pasted, 0);
        mr_buffer_append(&editor->first_pasted, paste->data, strcspn(paste->data, " \n"));
    }
    if (line->cursor == line->lastchar) {
        size_t end = paste->length - ends_with(paste, "\n", 1), start = end;
        while (start > 0 && !strchr(" \n", paste->data[start - 1])) start--;
        mr_buffer_truncate(&editor->last_pasted, 0);
        mr_buffer_append(&editor->last_pasted, paste->data + start, end - start);
    }
}

/* The libedit command that CLI_PASTE_BEGIN is bound to. */
static unsigned char insert_paste(EditLine *libedit, wint_t key)
{
    (void)key;
    cli_editor *editor = editor_of(libedit);
    mr_buffer paste = {0};
    unsigned char action = CC_REFRESH;
    if (!read_paste(&paste, editor)) {
        action = CC_EOF;
    } else if (paste.failed) {
        editor->out_of_memory = true;
    } else if (paste.length > MAX_PASTE_BYTES) {
        fprintf(stderr, "\nmillrace: the paste is larger than the limit of %d MiB\n",
                CLI_MAX_TEXT_MIB);
        action = CC_REDISPLAY;
    } else if (paste.length > 0) {
        remember_words(editor, &paste);
        editor->out_of_memory = el_insertstr(libedit, paste.data) != 0;
    }
    mr_buffer_release(&paste);
    return editor->out_of_memory ? CC_EOF : action;
}

/* ---- The editor ---- */

static void configure(cli_editor *editor, bool has_terminal)
{
    EditLine *libedit = editor->libedit;
    history(editor->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(libedit, EL_CLIENTDATA, editor);
    el_set(libedit, EL_PROMPT, get_prompt);
    el_set(libedit, EL_EDITOR, "emacs");
    el_set(libedit, EL_HIST, history, editor->history);
    el_set(libedit, EL_GETCFN, get_key);
    if (!has_terminal) return;
    /* el_set() would leak its wide copies of these names. */
    el_wset(libedit, EL_ADDFN, L"insert-paste", L"Insert pasted text", insert_paste);
    el_set(libedit, EL_BIND, CLI_PASTE_BEGIN, "insert-paste", NULL);
    /* The kernel must not swap CR and LF while we edit (-d), nor cut lines between edits (-x). */
    el_set(libedit, EL_SETTY, "-d", "-icrnl", "-inlcr", NULL);
    el_set(libedit, EL_SETTY, "-x", "-icrnl", "-icanon", "-echo", NULL);
}

mr_status cli_editor_create(cli_editor **out, atomic_bool *interrupted, mr_error *err)
{
    cli_editor *editor = *out = mr_alloc(1, sizeof *editor);
    if (!editor) return mr_fail_memory(err);
    *editor = (cli_editor){.interrupted = interrupted};
    /* In any other locale libedit drops what is not ASCII. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
    bool has_terminal = cli_tty_acquire();
    editor->libedit = el_init("millrace", stdin, cli_unguarded_stderr(), cli_unguarded_stderr());
    editor->history = history_init();
    if (editor->libedit && editor->history) {
        configure(editor, has_terminal);
        return MR_OK;
    }
    cli_editor_free(editor);
    *out = NULL;
    return mr_fail_memory(err);
}

void cli_editor_free(cli_editor *editor)
{
    if (!editor) return;
    if (editor->libedit) el_end(editor->libedit);
    if (editor->history) history_end(editor->history);
    cli_tty_release();
    mr_buffer_release(&editor->first_pasted);
    mr_buffer_release(&editor->last_pasted);
    mr_buffer_release(&editor->line);
    mr_free(editor);
}

mr_status cli_editor_read(cli_line *line, cli_editor *editor, const char *prompt, mr_error *err)
{
    *line = (cli_line){0};
    mr_buffer *text = &editor->line, *first = &editor->first_pasted, *last = &editor->last_pasted;
    mr_buffer_truncate(text, 0);
    mr_buffer_truncate(first, 0);
    mr_buffer_truncate(last, 0);
    editor->prompt = prompt;
    int count;
    const char *entered = el_gets(editor->libedit, &count);
    if (entered) mr_buffer_append_string(text, entered);
    if (editor->out_of_memory || text->failed || first->failed || last->failed)
        return mr_fail_memory(err);
    if (!entered) return MR_OK;

    /* Enter goes, and so does the line end that closes a paste, as that of a piped prompt does. */
    for (int i = 0; i < 2; i++) mr_buffer_truncate(text, text->length - ends_with(text, "\n", 1));
    if (text->length > 0) history(editor->history, &(HistEvent){0}, H_ENTER, text->data);
    *line = (cli_line){
        .text = text->data,
        .length = text->length,
        .begins_pasted = first->length && strncmp(text->data, first->data, first->length) == 0,
        .ends_pasted = last->length && ends_with(text, last->data, last->length),
    };
    return MR_OK;
}
