/* Prevents terminal escape injection. Replies, a model's files and arguments can all hold escape
 * sequences, so the standard streams themselves are filtered and no command has to take care. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

/* Replaces `stdout` and `stderr`, where they are terminals, with streams that show control
 * characters but tab and new line as \u001b, and broken UTF-8 as U+FFFD. JSON keeps its meaning
 * through them. Call it before any output. False if memory ran out. */
bool cli_guard_terminal(void);

/* Standard error without the guard, for escape sequences of our own. */
FILE *cli_unguarded_stderr(void);
