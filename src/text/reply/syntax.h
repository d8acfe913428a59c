/* The reasoning and tool-call syntaxes of each model family, as data, and detection of the one that
 * a chat uses. One description serves both the reply parser (the counterpart of vLLM's reasoning
 * and tool-call parsers) and constrained decoding.
 *
 * Under a constraint, a reply is this text, followed by an end token:
 *
 *   reply     = reasoning answer
 *   reasoning = ANY close gap                  under MR_REASONING_OPEN
 *             | [open ANY close gap]           under MR_REASONING_OPTIONAL
 *             | nothing                        under MR_REASONING_NONE
 *   answer    = before_content JSON            for "response_format"
 *             | [before_content ANY] [calls]
 *   calls     = before_calls call {between_calls call} after_calls
 *   call      = before_name NAME after_name ARGUMENTS [before_id ID after_id] after_arguments
 *
 * ANY is free text, and NAME is a tool's name, verbatim. ARGUMENTS are in the syntax's style.
 * constraint/reply.c has the details.
 *
 * A marker is a delimiter such as <think> or <tool_call>. Markers are written as in text decoded
 * with special tokens kept, and may be or contain special tokens. */
#pragma once

#include "text/chat.h"
#include "text/reply/prose.h"

/* In both kinds of syntax, `signature` is a substring that identifies it in a template's source. */
typedef struct mr_reasoning_syntax {
    const char *signature;
    const char *open, *close;
    const char *gap; /* the whitespace that the model was taught to write after `close` */
    const char *answer_open, *answer_close; /* may be around the answer that follows; or NULL */
    /* Where any message may be reasoning, as much of `open` as tells it from other headers. NULL if
     * reasoning can only precede the answer. */
    const char *channel;
} mr_reasoning_syntax;

/* The literal pieces of the grammar above. An absent one is "", unless it says otherwise. */
typedef struct mr_forced_text {
    const char *before_content;
    const char *before_calls, *after_calls;
    const char *between_calls; /* NULL if a reply holds one call at most */
    const char *before_name, *after_name, *after_arguments;
    const char *before_id, *after_id; /* NULL if no id follows the arguments */
} mr_forced_text;

/* One way to write what surrounds a name, in a syntax that has several. */
typedef struct mr_call_header {
    const char *before_name, *after_name;
} mr_call_header;

/* What a reply that is a series of messages has beside `forced`: harmony's, and Muse Glimmer's. */
typedef struct mr_message_syntax {
    mr_call_header headers[2]; /* each goes on with one of `content_types`, and `body_open` */
    const char *content_types[4];
    const char *body_open;
    const char *preamble;   /* the header of text that comes before a call */
    const char *end, *next; /* these end a message, and lead to the header of the next */
    /* The other markers that end a message, and those that begin a header. NULL is no marker. */
    const char *last_ends[2], *starts[2];
} mr_message_syntax;

typedef enum mr_call_style {
    MR_CALL_OBJECT,  /* {"name": ..., "arguments": {...}}, or a JSON array of those */
    MR_CALL_JSON,    /* a name, then {"key": value} */
    MR_CALL_TAGS,    /* a name, then each key and value between tags; the schema gives the types */
    MR_CALL_GEMMA,   /* a name, then {key:value} with <|"|> around strings */
    MR_CALL_PYTHON,  /* a list of calls with keyword arguments: [f(key="value"), g()] */
    MR_CALL_HARMONY, /* a message whose header names the function, and whose body is JSON */
} mr_call_style;

typedef struct mr_call_syntax {
    const char *name;
    const char *signature;
    mr_forced_text forced;
    const mr_message_syntax *messages; /* NULL unless a reply is a series of messages */

    /* The markers that the parser accepts, with any whitespace around each. NULL is no marker. */
    const char *open, *close;             /* around one call, or one array of them */
    const char *group_open, *group_close; /* around all calls */
    const char *name_open, *name_close;
    const char *id_open; /* after the name, before an id that is dropped */
    const char *method;  /* after the name, before the keyword arguments of a Python call */
    const char *arguments_close;
    const char *key_open, *key_close, *value_open, *value_close; /* MR_CALL_TAGS */
    mr_call_style style;
    bool padded_values;     /* a newline on each side of a value belongs to its tags */
    bool optional_newlines; /* some templates write none between the tags */
    bool python_constants;  /* some templates print a value as True, False or None */
    bool text_follows;      /* templates put a message's content after its calls */
    bool bare;              /* a reply may begin with a call that has no `open` */
} mr_call_syntax;

typedef enum mr_reasoning_state {
    MR_REASONING_NONE,     /* the template has none, or the prompt has closed it */
    MR_REASONING_OPTIONAL, /* the reply may begin by opening it */
    MR_REASONING_OPEN,     /* the prompt ends inside it */
} mr_reasoning_state;

typedef enum mr_answer_kind {
    MR_ANSWER_FREE,
    MR_ANSWER_JSON,  /* a constrained value, in which nothing is a marker or a stop string */
    MR_ANSWER_EXACT, /* the same for a regex, a grammar and the like, where all whitespace counts */
} mr_answer_kind;

/* The expected format of the reply to one chat. Its pointers are to static data. */
typedef struct mr_reply_form {
    const mr_call_syntax *calls;          /* Hermes JSON if the template shows no other */
    const mr_reasoning_syntax *reasoning; /* NULL if the template has none */
    mr_reasoning_state reasoning_state;
    mr_answer_kind answer;
    bool may_call;     /* there are tools, and "tool_choice" is not "none" */
    bool limits_tools; /* "tool_choice" names one, or allows only some */
    bool masks_calls;  /* a tool is "strict", or "tool_choice" is "required" */
    bool continues;    /* the prompt ends inside the message, by "continue_final_message" */
    mr_prose prose;    /* the text that it continues */
} mr_reply_form;

/* Where `before_name` would begin without its opener, if a mask looks for that in free text, as it
 * does for "<function=NAME>"; else NULL. */
const char *mr_masked_head_without_opener(const mr_reply_form *form);

/* Whether a mask takes `before_name` in the reasoning for the start of a call. */
bool mr_masks_calls_in_reasoning(const mr_reply_form *form);

/* The text with which a call begins in a syntax that lets it go without an opener. */
static inline const char *mr_bare_head(const mr_call_syntax *syntax)
{
    return *syntax->forced.before_calls ? syntax->forced.before_calls : syntax->forced.before_name;
}

/* `prompt` is the rendering of `chat`. */
void mr_reply_form_detect(mr_reply_form *form, const mr_prompt *prompt, const json_t *chat);
