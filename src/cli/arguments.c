#include "cli/arguments.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "cli/values.h"

enum { HELP_COLUMN = 28 };

void cli_usage_error(const char *command, const char *format, ...)
{
    fprintf(stderr, "millrace %s: ", command);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fprintf(stderr, " (see 'millrace %s --help')\n", command);
    exit(CLI_USAGE);
}

/* ---- Help ------------------------------------------------------------------------------------ */

static void print_option(const cli_option *option)
{
    int width = printf("  %s%s%s", option->name, option->value ? " " : "",
                       option->value ? option->value : "");
    if (width + 2 > HELP_COLUMN) {
        putchar('\n');
        width = 0;
    }
    printf("%*s%s", HELP_COLUMN - width, "", option->help);
    if (option->alias) printf(" (or %s)", option->alias);
    putchar('\n');
}

static _Noreturn void print_help(const char *command, const cli_syntax *syntax,
                                 const cli_section *sections, int n_sections)
{
    printf("Usage: millrace %s", command);
    for (size_t i = 0; i < MR_COUNT(syntax->operands) && syntax->operands[i].name; i++)
        printf(syntax->operands[i].optional ? " [%s]" : " %s", syntax->operands[i].name);
    printf("%s\n\n%s\n", n_sections ? " [OPTIONS]" : "", syntax->summary);
    for (int i = 0; i < n_sections; i++) {
        if (!sections[i].title) continue;
        printf("\n%s:\n", sections[i].title);
        for (const cli_option *option = sections[i].options; option->name; option++)
            print_option(option);
    }
    exit(CLI_SUCCESS);
}

/* ---- The command line ------------------------------------------------------------------------ */

/* A prompt such as "-5 squared is" or "- a list" is not taken for an option. */
static bool looks_like_option(const char *word)
{
    if (word[0] != '-' || !isalpha((unsigned char)word[word[1] == '-' ? 2 : 1])) return false;
    return strcspn(word, " \n") >= strcspn(word, "=");
}

/* As in vLLM, `_` may stand for `-`. */
static bool spells(const char *word, size_t length, const char *name)
{
    if (!name || strlen(name) != length) return false;
    for (size_t i = 0; i < length; i++)
        if (word[i] != name[i] && !(word[i] == '_' && name[i] == '-')) return false;
    return true;
}

typedef struct command_line {
    const char *command;
    const cli_section *sections;
    int n_sections;
    char **words, **end; /* those still unread */
    /* The last value that followed another after one option. It may turn out to be MODEL. */
    cli_list *spare_list;
    size_t spare_index;
} command_line;

static const cli_option *find_option(const command_line *line, const char *word, size_t length)
{
    for (int i = 0; i < line->n_sections; i++)
        for (const cli_option *option = line->sections[i].options; option->name; option++)
            if (spells(word, length, option->name) || spells(word, length, option->alias))
                return option;
    return NULL;
}

/* vLLM's switches have a form with "no-". That of one which we ignore or refuse asks for nothing.
 */
static bool is_negated_switch(const command_line *line, const char *word)
{
    char name[80];
    if (!spells(word, strnlen(word, strlen("--no-")), "--no-")) return false;
    snprintf(name, sizeof name, "--%s", word + strlen("--no-"));
    const cli_option *option = find_option(line, name, strlen(name));
    return option && !option->value && !option->flag;
}

static void read_more_values(command_line *line, const cli_option *option)
{
    while (line->words < line->end && **line->words != '-') {
        line->spare_list = option->list;
        line->spare_index = option->list->count;
        cli_read_value(option, *line->words++);
    }
}

static const char *take_spare_value(const command_line *line)
{
    cli_list *list = line->spare_list;
    if (!list) return NULL;
    const char **item = list->items + line->spare_index, *text = *item;
    memmove(item, item + 1, (--list->count - line->spare_index) * sizeof *item);
    return text;
}

static void check_refusal(const char *command, const cli_option *option, const char *text)
{
    if (option->refusal && !option->only)
        cli_usage_error(command, "%s is not supported: %s", option->name, option->refusal);
    if (option->refusal && !cli_read_choice(&(int){0}, option->only, text))
        cli_usage_error(command, "%s %s is not supported: %s", option->name, text, option->refusal);
}

/* `word` is NAME[.KEYS][=VALUE]. */
static void read_option(command_line *line, const char *word)
{
    const char *command = line->command;
    int length = (int)strcspn(word, "="), name_length = (int)strcspn(word, ".=");
    const char *attached = word[length] ? word + length + 1 : NULL;
    const cli_option *option = find_option(line, word, name_length);
    if (!option && is_negated_switch(line, word)) return;
    bool has_keys = name_length < length;
    if (!option ||
        (has_keys && (!option->value || strcmp(option->value, "JSON") != 0 || option->member)))
        cli_usage_error(command, "there is no option %.*s", length, word);
    if (option->given) *option->given = true;
    if (!option->value) {
        if (attached) cli_usage_error(command, "%.*s takes no value", length, word);
        check_refusal(command, option, "");
        if (option->flag) *option->flag = true;
        return;
    }

    if (!attached && line->words == line->end)
        cli_usage_error(command, "%s needs a value: %s", word, option->value);
    const char *text = attached ? attached : *line->words++;
    check_refusal(command, option, text);
    if (option->once && *option->text) cli_usage_error(command, "give %s only once", option->name);
    if (has_keys && option->json) {
        if (!cli_read_member(option, word + name_length + 1, length - name_length - 1, text))
            cli_usage_error(command,
                            "%.*s needs keys between its dots and a JSON value or a word, not '%s'",
                            length, word, text);
    } else if (!cli_read_value(option, text)) {
        char expected[200];
        cli_describe_value(expected, sizeof expected, option);
        cli_usage_error(command, "%.*s takes %s, not '%s'", length, word, expected, text);
    }
    if (option->several && !attached) read_more_values(line, option);
}

/* An option may have given an operand already, as --model does. */
static bool is_given(const cli_operand *operand)
{
    return operand->name && !operand->optional && *operand->text;
}

void cli_read_arguments(const cli_syntax *syntax, const cli_section *sections, int n_sections,
                        int argc, char **argv)
{
    command_line line = {argv[0], sections, n_sections, .words = argv + 1, .end = argv + argc};
    const cli_operand *operand = syntax->operands, *end = operand + MR_COUNT(syntax->operands);
    bool options_ended = false;
    while (line.words < line.end) {
        const char *word = *line.words++;
        if (!options_ended && !strcmp(word, "--")) {
            options_ended = true;
        } else if (options_ended || !looks_like_option(word)) {
            if (operand == end || !operand->name || is_given(operand))
                cli_usage_error(line.command,
                                "'%s' is one argument too many; quote text with spaces", word);
            *operand++->text = word;
        } else if (!strcmp(word, "--help") || !strcmp(word, "-h")) {
            print_help(line.command, syntax, sections, n_sections);
        } else {
            read_option(&line, word);
        }
    }
    for (; operand < end && operand->name && !operand->optional; operand++) {
        if (!is_given(operand)) *operand->text = take_spare_value(&line);
        line.spare_list = NULL;
        if (!is_given(operand)) cli_usage_error(line.command, "%s is missing", operand->name);
    }
}
