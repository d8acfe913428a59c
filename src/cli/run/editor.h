/* The terminal chat's line editor: libedit, with history and bracketed paste. Until it is freed the
 * terminal echoes nothing by itself, so what is typed or pasted during a reply waits intact. */
#pragma once

#include <stdatomic.h>

#include "millrace.h"

typedef struct cli_editor cli_editor;

typedef struct cli_line {
    /* Valid UTF-8 without the Enter that ended it; a paste may have put line breaks in it. NULL at
     * the end of the input, and after an interrupt. It lives until the next read. */
    const char *text;
    size_t length;
    bool begins_pasted, ends_pasted; /* so a slash or a quote mark there was not typed */
} cli_line;

/* A signal handler sets `*interrupted` to abandon the line. */
mr_status cli_editor_create(cli_editor **out, atomic_bool *interrupted, mr_error *err);
void cli_editor_free(cli_editor *editor);

mr_status cli_editor_read(cli_line *line, cli_editor *editor, const char *prompt, mr_error *err);
