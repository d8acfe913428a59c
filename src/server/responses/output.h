/* The items of a response's "output", and the events with which a stream builds them. One item is
 * open at a time. A whole response is made by the same calls, so it cannot differ from a stream. */
#pragma once

#include "server/generation.h"
#include "server/responses/custom_input.h"
#include "server/responses/tools.h"

typedef struct responses_item_type responses_item_type;

/* A zeroed struct, with `gen` set, is an empty output. */
typedef struct responses_output {
    api_generation *gen;
    int64_t n_events;
    size_t n_items;  /* that have been closed, and so the open item's index */
    mr_buffer items; /* their JSON */
    bool has_answer; /* a message or a call */

    /* The open item: */
    const responses_item_type *type; /* NULL if there is none */
    char id[32];
    mr_buffer fields; /* a call's fields that do not change, as JSON */
    mr_buffer text;   /* its text, arguments or input so far */
    responses_custom_input custom;
} responses_output;

/* Begins a stream's next event, with its sequence number. api_end_event() ends it. */
void responses_begin_event(responses_output *output, const char *type);

/* Each opens an item if it needs one, and closes the one before. */
void responses_output_add_content(responses_output *output, const char *text, size_t length);
void responses_output_add_reasoning(responses_output *output, const char *text, size_t length);
/* `name` is the model's, which counts only if `tool` has none. */
void responses_output_add_call(responses_output *output, responses_tool tool, const char *name,
                               size_t length);

void responses_output_add_arguments(responses_output *output, const char *text, size_t length);

/* Closes the last item, as incomplete if the reply was cut off. */
void responses_output_finish(responses_output *output, bool is_cut);

bool responses_output_has_failed(const responses_output *output); /* to allocate memory */

/* Writes "output". An item that an error has left open is in it, as incomplete. */
void responses_output_write(mr_buffer *out, const responses_output *output);

void responses_output_release(responses_output *output);
