/* Reading a command line against tables of options. Commands use cli_parse() instead. */
#pragma once

#include "cli/cli.h"

typedef struct cli_section {
    const char *title; /* in the help; NULL leaves the section out of it */
    const cli_option *options;
} cli_section;

/* As cli_parse(), with the options taken from `sections` alone. */
void cli_read_arguments(const cli_syntax *syntax, const cli_section *sections, int n_sections,
                        int argc, char **argv);
