#include "cli/run/entry.h"

#include <ctype.h>
#include <string.h>

#include "base/error.h"

enum { QUOTE_LENGTH = sizeof CLI_QUOTE - 1 };

static void skip(cli_line *line, size_t count)
{
    line->text += count;
    line->length -= count;
}

static void take_command(mr_buffer *command, cli_line *line)
{
    if (line->begins_pasted || line->text[0] != '/') return;
    size_t length = 1;
    while (isalpha((unsigned char)line->text[length])) length++;
    if (length == 1 || (line->text[length] && line->text[length] != ' ')) return;
    mr_buffer_append(command, line->text, length);
    skip(line, length + strspn(line->text + length, " "));
}

static bool take_opening_quote(cli_line *line)
{
    if (line->begins_pasted || strncmp(line->text, CLI_QUOTE, QUOTE_LENGTH) != 0) return false;
    skip(line, QUOTE_LENGTH);
    return true;
}

static bool take_closing_quote(cli_line *line)
{
    if (line->ends_pasted || line->length < QUOTE_LENGTH ||
        strcmp(line->text + line->length - QUOTE_LENGTH, CLI_QUOTE) != 0)
        return false;
    line->length -= QUOTE_LENGTH;
    return true;
}

mr_status cli_entry_read(cli_entry *entry, cli_editor *editor, mr_error *err)
{
    mr_buffer *text = &entry->text;
    mr_buffer_truncate(&entry->command, 0);
    mr_buffer_truncate(text, 0);
    cli_line line;
    MR_TRY(cli_editor_read(&line, editor, "> ", err));
    if (line.text) take_command(&entry->command, &line);
    bool quoted = line.text && take_opening_quote(&line);
    while (line.text) {
        bool is_last = !quoted || take_closing_quote(&line);
        /* A quote mark on a line of its own adds no line. */
        if (text->length > 0 && (line.length > 0 || !is_last)) mr_buffer_append_byte(text, '\n');
        mr_buffer_append(text, line.text, line.length);
        if (is_last) break;
        MR_TRY(cli_editor_read(&line, editor, "... ", err));
    }
    entry->abandoned = !line.text;
    return entry->command.failed || text->failed ? mr_fail_memory(err) : MR_OK;
}

void cli_entry_release(cli_entry *entry)
{
    mr_buffer_release(&entry->command);
    mr_buffer_release(&entry->text);
}
