/* Reading the value of one option into its destination. */
#pragma once

#include "cli/cli.h"

/* Returns false if `text` is no value of the option. */
bool cli_read_value(const cli_option *option, const char *text);

/* The same for `--option.a.b VALUE`, which stands for `--option '{"a": {"b": VALUE}}'`. `keys` is
 * the first `length` bytes of "a.b". A VALUE that is not JSON is a string. */
bool cli_read_member(const cli_option *option, const char *keys, size_t length, const char *text);

/* What the option takes, for a message: "a whole number from 1 to 8". */
void cli_describe_value(char *words, size_t size, const cli_option *option);

/* Whether `text` is one of the `words`, such as "off|cached". Gives its place among them. */
bool cli_read_choice(int *choice, const char *words, const char *text);

/* Reads whole numbers from `min` to `max` with commas between them. Gives their count, or 0 if
 * `text` is anything else or has more than `capacity`. */
int32_t cli_read_numbers(int32_t *numbers, int32_t capacity, const char *text, int32_t min,
                         int32_t max);

/* Exits unless `succeeded`. A command line is read before there is anything to clean up. */
void cli_require_memory(bool succeeded);
