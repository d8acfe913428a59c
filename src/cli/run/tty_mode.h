/* Bracketed paste, and giving the terminal back as it was found: at the end, when a signal ends the
 * program, and while Ctrl-Z has it suspended. The terminal is standard input and standard error. */
#pragma once

#include <stdbool.h>

/* What the terminal sends around pasted text. */
#define CLI_PASTE_BEGIN "\033[200~"
#define CLI_PASTE_END "\033[201~"

/* Remembers the terminal's settings, which the caller may then change, and turns on bracketed
 * paste. Returns false, and does nothing, if there is no terminal. */
bool cli_tty_acquire(void);
void cli_tty_release(void);

/* Whether the window was resized, or the program resumed, since the last such call. */
bool cli_tty_was_resized(void);
bool cli_tty_was_resumed(void);
