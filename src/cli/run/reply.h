/* Generates and prints one reply for `millrace run`, alone or as a turn of a chat. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

#include "base/buffer.h"
#include "base/json.h"

/* Lets a signal handler stop a reply: it sets `asked`, and posts to `wake`. */
typedef struct cli_interrupt {
    atomic_bool asked;
    sem_t wake;
} cli_interrupt;

typedef struct cli_generator {
    mr_model *model;
    mr_engine *engine;
    mr_request_options options;
    json_t *fields;                    /* of every chat, beside its "messages" */
    int32_t context, longest_sequence; /* the second is less if the KV cache holds less */
    bool limit_is_given;      /* options.max_tokens is the user's, and not the model's default */
    bool quiet;               /* do not print the text as it comes */
    cli_interrupt *interrupt; /* or NULL */
} cli_generator;

/* Starts zeroed, and is released even after a failure. */
typedef struct cli_reply {
    mr_buffer text, reasoning; /* their `data` is not NULL after a success */
    int32_t *ids;
    size_t n_ids, capacity, n_prompt;
    mr_finish finish;
    bool ran_out_of_room;               /* it was cut because the context or the KV cache is full */
    double first_seconds, last_seconds; /* from submission until those tokens were read */
} cli_reply;

/* Both print the text on standard output. Standard error gets any reasoning, and a note if a limit
 * cut the reply short. */
mr_status cli_continue_text(cli_reply *reply, const cli_generator *gen, const char *text,
                            mr_error *err);
mr_status cli_answer(cli_reply *reply, const cli_generator *gen, json_t *messages, mr_error *err);
void cli_reply_release(cli_reply *reply);

/* Whether the prompt for `messages` has at most `limit` tokens. */
mr_status cli_prompt_fits(bool *fits, const cli_generator *gen, json_t *messages, size_t limit,
                          mr_error *err);

/* The constraint that `gen->fields` put on a raw prompt's reply, or NULL. */
mr_status cli_raw_constraint(mr_constraint **out, const cli_generator *gen, mr_error *err);

json_t *cli_message(const char *role, const char *text, size_t length); /* NULL if out of memory */
mr_status cli_add_message(json_t *messages, const char *role, const char *text, size_t length,
                          mr_error *err);
