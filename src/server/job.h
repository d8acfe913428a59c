/* A POST, from its body to its last byte. A worker has it to itself while its endpoint prepares
 * it; from then on it belongs to the event loop. */
#pragma once

#include <stdatomic.h>

#include "server/fields.h"
#include "server/logprobs.h"
#include "server/service.h"

enum { API_MAX_CHOICES = 128 };

typedef struct api_job api_job;

/* One reply. The buffers hold what has not been written yet: a stream empties them after each
 * token, and a whole answer once at the end, so the two cannot differ. */
typedef struct api_choice {
    mr_request *request;
    int32_t n_prompt, n_cached, n_generated;
    bool repeats_prompt;      /* of the choice before it, so usage does not count it again */
    double first_at, last_at; /* of its tokens, in seconds since it was submitted */
    bool stopped;             /* by its reply parser, before the request's own end */
    const char *finish_reason;

    mr_buffer text, token_ids;
    api_logprobs logprobs;

    /* Chat only: */
    mr_reply_parser *parser;
    bool introduced; /* the role has been sent */
    mr_buffer reasoning;
    mr_buffer calls; /* JSON items; if `call_open`, the last lacks its arguments and its end */
    mr_buffer arguments;
    bool call_open;
    int n_calls;
} api_choice;

/* The model's stop strings and the request's. */
typedef struct api_stops {
    const char **strings;
    size_t count;
    json_t *field; /* keeps the request's strings alive */
} api_stops;

typedef struct api_endpoint {
    /* On a worker. It submits choices, or writes the job's `output`, or records a problem. */
    void (*prepare)(api_job *job, api_fields fields);

    /* For those that generate: */
    const char *id_prefix, *object, *chunk_object;
    void (*absorb)(api_job *job, api_choice *choice, const mr_event *event);
    void (*write)(mr_buffer *out, api_job *job, api_choice *choice); /* its fields, emptying it */
} api_endpoint;

extern const api_endpoint API_CHAT, API_COMPLETIONS, API_TOKENIZE, API_DETOKENIZE;

struct api_job {
    api_service *service;
    const api_endpoint *endpoint;
    http_client *client;
    atomic_bool abandoned; /* the client has gone */
    api_alarm prepared, ready;
    bool running; /* no longer with a worker */
    double arrived_at, submitted_at;
    uint64_t entropy; /* for ids, its requests' group, and seeds that are not given */

    mr_buffer body;
    api_problem problem;
    bool stream, include_usage, continuous_usage;
    bool logprobs, token_ids, single_call, include_reasoning;
    api_stops stops;
    int32_t min_tokens;
    api_choice *choices;
    size_t n_choices, n_finished, capacity;
    size_t n_released;  /* the first so many choices are written, and hold no memory */
    size_t next_choice; /* whose events are taken first in the job's next turn */
    mr_buffer head;     /* how the answer, or each chunk, begins */
    mr_buffer output;   /* about to be sent */
};

void api_job_start(api_service *service, http_client *client, const api_endpoint *endpoint);

/* For `prepare`, before each costly step: whether there is no problem, and the client still waits.
 */
bool api_job_goes_on(api_job *job);

/* For `prepare`: refuses more choices, in all, than the server could ever take at once. */
void api_job_check_choices(api_job *job, size_t count, const char *param);

/* For `prepare`: adds `count` choices for one prompt. Returns whether there is no problem. */
bool api_job_submit(api_job *job, const int32_t *prompt, size_t n_prompt,
                    mr_request_options options, size_t count, const char *param);
