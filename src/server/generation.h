/* The generation core: the life of a POST request, whichever API it belongs to. The core submits
 * engine requests, splits their output into content, reasoning and tool calls, applies
 * back-pressure, cancels on a disconnect, and counts usage and metrics. It writes no JSON: an
 * adapter (api_adapter) reads the request's fields and turns the core's events into the response.
 *
 * A generation belongs to a worker thread while its adapter parses it, because templates,
 * tokenising and schemas are too slow for the event loop. Then it belongs to the event loop. */
#pragma once

#include <stdatomic.h>

#include "server/fields.h"
#include "server/state.h"

enum { API_MAX_CHOICES = 128 };

typedef struct api_generation api_generation;

/* What an adapter is told, in the order in which it comes; events of different choices interleave.
 * An error skips ahead to API_EVENT_END. After a disconnect there are no more events, and if
 * parse() fails or submits nothing there are none at all. */
typedef enum api_event_kind {
    API_EVENT_START,           /* the choices have been submitted, and the response begins */
    API_EVENT_CHOICE_START,    /* the engine has its first result for a choice */
    API_EVENT_PROMPT_LOGPROBS, /* of a prompt token, under mr_request_options.score_prompt */

    /* Each generated token brings its logprobs, any number of the next four, and API_EVENT_TOKEN.
     * Text that was held back, in case it became a stop string, may follow the last token. */
    API_EVENT_LOGPROBS, /* only if they were requested */
    API_EVENT_CONTENT,
    API_EVENT_REASONING,
    API_EVENT_CALL,      /* a tool call begins; the text is the function's whole name */
    API_EVENT_ARGUMENTS, /* more of that call's arguments; see MR_PART_ARGUMENTS */
    API_EVENT_TOKEN,     /* the token is now counted in the usage; a stream should send its delta */

    /* A stream has been silent for some seconds, as in a long queue or prefill. */
    API_EVENT_IDLE,

    API_EVENT_FINISH, /* the choice has its `finish` reason */
    /* This choice and all before it have finished, so these events come in index order: the time to
     * add the choice to a response that is not streamed, and to free its buffers. */
    API_EVENT_CHOICE_END,
    API_EVENT_END, /* complete the response; a stream must report the generation's `error` itself */
} api_event_kind;

/* Its pointers are valid only during on_event(). */
typedef struct api_event {
    api_event_kind kind;
    size_t index;          /* of the choice; 0 for START, IDLE and END */
    const mr_event *token; /* the id and any logprobs, for TOKEN and both LOGPROBS events */
    const char *text;      /* for CONTENT, REASONING, CALL and ARGUMENTS; whole characters */
    size_t length;
} api_event;

/* One endpoint of one API. */
typedef struct api_adapter {
    /* On a worker thread. Reads the body's fields, and then does one of three things: submits
     * choices; records an `error`; or, as /tokenize does, writes a whole response to `output`. */
    void (*parse)(api_generation *gen, api_fields fields);
    /* Formats every error on the endpoint's path, including those of access control. */
    void (*write_error)(mr_buffer *out, const http_error *error);

    /* The rest is only for adapters that submit choices. Both functions run on the event loop. */
    void (*on_event)(api_generation *gen, const api_event *event); /* appends to `output` */
    void (*release)(api_generation *gen); /* frees what `state` holds, however the request ends */
    size_t state_size;
    const char *id_prefix; /* of response ids, such as "chatcmpl-" */
} api_adapter;

/* Where a response goes: to an HTTP connection (exchange.h), or to a batch's results (batch/). */
typedef struct api_transport {
    /* Delivers `error`, or else `output`; or the end of a stream. The generation is then freed. */
    void (*respond)(api_generation *gen);

    /* The rest is only for transports that take streams. */
    void (*begin_stream)(api_generation *gen);
    void (*write_stream)(api_generation *gen); /* sends `output`, and empties it */
    size_t (*unsent)(const api_generation *gen);
} api_transport;

typedef enum api_finish {
    API_UNFINISHED,
    API_FINISH_STOP,
    API_FINISH_LENGTH,
    API_FINISH_TOOL_CALLS,
} api_finish;

/* One reply, and so one engine request. Adapters may read the fields up to `stop`. */
typedef struct api_choice {
    int32_t n_prompt, n_cached, n_generated, n_calls; /* three counts of tokens; tool calls */
    int32_t n_reasoning; /* of the generated tokens, those up to the reasoning's last text */
    api_finish finish;
    const char *stop; /* the stop string that ended a chat's reply, or NULL */

    mr_request *request;
    mr_reply_parser *parser; /* NULL unless the prompt is a chat */
    bool counts_prompt;      /* it is its prompt's first choice; usage counts a prompt only once */
    bool started;
    bool stopped; /* by a stop string in a chat or by `single_call`, not by the engine */
    double first_token_at, last_token_at; /* in seconds since submission */
} api_choice;

struct api_generation {
    /* The adapter writes these: */
    void *state;      /* `state_size` bytes of its own, which start zeroed */
    mr_buffer output; /* the response's body, or a stream's next SSE events */
    http_error error; /* one that is recorded ends the request */
    bool stream;      /* set by parse() */
    bool single_call; /* set by parse(): end a choice where its second tool call would begin */

    /* It may read these: */
    api_server *server;
    char id[48];     /* of the response */
    uint64_t random; /* for ids, the default seed and the scheduler's group */
    uint64_t number; /* in the order of arrival, or of a batch's input */
    bool logprobs;   /* were requested */
    struct {
        int64_t prompt, cached, generated;
    } usage; /* tokens so far, over all choices */
    api_choice *choices;
    size_t n_choices;

    /* The transport may read these too: */
    void *client; /* its own */
    const api_adapter *adapter;
    bool started; /* API_EVENT_START has come, and so a stream has begun */

    /* These are the core's own: */
    const api_transport *transport;
    mr_buffer body;
    atomic_bool disconnected;
    http_wakeup on_parsed, resume;    /* `resume` is posted when there may be more to do */
    double arrived_at, parse_seconds; /* `parse_seconds` ends at the last prompt's submission */
    const char **stop;                /* the model's stop strings and the request's */
    json_t *stop_field;               /* keeps the request's strings alive */
    size_t n_stop;                    /* those for the reply parser, from `min_tokens` on */
    int32_t min_tokens;
    size_t n_finished;
    size_t n_ended;     /* the first so many choices have had API_EVENT_CHOICE_END */
    size_t next_choice; /* round-robin: the next time slice starts here, modulo `n_choices` */
};

/* ---- For a transport, on the event loop ------------------------------------------------------ */

/* Takes over `body`. The response comes in a later iteration of the event loop. Returns NULL if the
 * server has no room for the request. */
api_generation *api_generation_start(api_server *server, const api_adapter *adapter, mr_buffer body,
                                     const api_transport *transport, void *client);

/* Cancels a generation whose client has gone. The transport hears no more of it. */
void api_generation_abandon(api_generation *gen);

/* For a stream that has no unsent output left, and for one that has had none for some seconds. */
void api_generation_resume(void *user);
void api_generation_idle(void *user);

/* ---- For an adapter's parse() ---------------------------------------------------------------- */

/* Its owner frees `ids` and `chat`; the core keeps neither. */
typedef struct api_prompt {
    int32_t *ids;
    size_t n_ids;
    mr_chat *chat;     /* NULL for a raw prompt */
    const char *param; /* the request field to blame if the prompt is too long */
} api_prompt;

/* Whether there is no error and the client is still connected. Ask before each slow step. */
bool api_should_continue(api_generation *gen);

/* Makes room for all the request's choices; call it once, before api_submit(). More than the server
 * could ever take at once are a 400 that blames `param`. Returns false on an error. */
bool api_reserve_choices(api_generation *gen, size_t count, const char *param);

/* Submits `count` choices for one prompt, with consecutive seeds. Returns false on an error.
 *
 * The replies to a raw prompt are all content. A chat must be the request's only prompt. Its
 * replies obey its tool_choice and response_format, and are split into content, reasoning and tool
 * calls. `options.stop` then applies to the content only. */
bool api_submit(api_generation *gen, const api_prompt *prompt, mr_request_options options,
                size_t count);
