#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

/* Drops a partial UTF-8 character at the end of a truncated message. */
static void drop_cut_character(char *message, size_t capacity)
{
    size_t length = strlen(message);
    if (length + 1 == capacity) message[length - mr_utf8_unfinished(message, length)] = '\0';
}

void mr_error_set(mr_error *err, mr_status status, const char *format, ...)
{
    if (!err) return;
    mr_error fresh = {.status = status}; /* the arguments may point into `err` */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    drop_cut_character(fresh.message, sizeof fresh.message);
    *err = fresh;
}

void mr_error_prefix(mr_error *err, const char *format, ...)
{
    if (!err) return;
    char context[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    mr_error_set(err, err->status, "%s: %s", context, err->message);
}
