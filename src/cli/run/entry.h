/* What the user enters at the terminal chat's prompt: a message or a command, of one line or of
 * several between triple quotes. */
#pragma once

#include "base/buffer.h"
#include "cli/run/editor.h"

#define CLI_QUOTE "\"\"\""

/* Starts zeroed, and may be used again. */
typedef struct cli_entry {
    mr_buffer command; /* such as "/system"; empty for a message */
    mr_buffer text;    /* the message, or what follows the command */
    bool abandoned;    /* by an interrupt, or at the end of the input */
} cli_entry;

/* A command is a typed slash and a word of letters. So "/usr/bin" and a C comment are messages,
 * and so is whatever was pasted or quoted. */
mr_status cli_entry_read(cli_entry *entry, cli_editor *editor, mr_error *err);
void cli_entry_release(cli_entry *entry);
