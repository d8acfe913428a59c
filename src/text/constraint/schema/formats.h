/* The values of "format" that can be enforced, as regular expressions. */
#pragma once

typedef struct mr_string_format {
    const char *name;
    /* Matches only valid values, but may leave out rare forms, such as quoted email addresses and
     * leap seconds. NULL for a format that allows any string. */
    const char *subset;
    const char *superset; /* matches every valid value */
} mr_string_format;

/* NULL if there is no such format. */
const mr_string_format *mr_string_format_find(const char *name);
