/* The arguments of one call, in whichever form the model writes them, as a growing JSON object.
 * Its closing brace is held back until the whole call has been read, since what follows the
 * arguments can still show that they were misread. */
#pragma once

#include "text/reply/converter.h"
#include "text/reply/tags.h"

typedef enum mr_arguments_form {
    MR_ARGUMENTS_NONE,
    MR_ARGUMENTS_OBJECT,   /* in JSON, or in the syntax's own notation */
    MR_ARGUMENTS_KEYWORDS, /* of a Python call */
    MR_ARGUMENTS_TAGS,
    MR_ARGUMENTS_STRING, /* that holds an object, as in OpenAI's wire form */
} mr_arguments_form;

typedef struct mr_arguments {
    const mr_call_syntax *syntax;
    mr_arguments_form form;
    bool is_object; /* `json` is the start of the object, and may be sent */
    mr_buffer json;
    mr_converter converter;
    mr_tag_reader tags;
} mr_arguments;

/* Forgets the last call. */
void mr_arguments_clear(mr_arguments *arguments);
void mr_arguments_release(mr_arguments *arguments);

/* `parameters` is the tool's schema, or NULL. MR_ARGUMENTS_NONE is whole at once. */
void mr_arguments_begin(mr_arguments *arguments, mr_arguments_form form, const json_t *parameters);

/* Running out of memory sets json.failed. */
mr_progress mr_arguments_step(mr_arguments *arguments, mr_cursor *in);
