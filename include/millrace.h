/* Millrace: runs Hugging Face language models exactly as published.
 *
 *   mr_model    a checkpoint on disk with its tokenizer and chat template; uses no device
 *   mr_chat     one conversation, parsed and rendered: gives its ids, constraint and reply parsers
 *   mr_engine   one copy of a model's weights on a device, shared by all requests and sessions
 *   mr_request  one generation, which the engine batches with the others
 *   mr_session  one sequence that the caller drives: append tokens, read logits, rewind
 *
 * Outputs come first in a signature, and are NULL or zero after a failure. `err` may be NULL.
 * A struct that begins with `size` takes sizeof itself there, and zero in any other field means
 * the default; a NULL options pointer means all defaults. Every _free function accepts NULL.
 * Text is UTF-8. The library never prints and never exits.
 *
 * A program built against one release works with every later one. They add only functions, values
 * at the end of an enum, and fields at the end of a struct that begins with `size`. */
#ifndef MILLRACE_H
#define MILLRACE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MR_VERSION "0.1.0"
#define MR_API __attribute__((visibility("default")))

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum mr_status {
    MR_OK,
    MR_ERR_ARGUMENT,    /* the caller's input is wrong */
    MR_ERR_IO,          /* a file or the network */
    MR_ERR_FORMAT,      /* a model's file is damaged or contradicts itself */
    MR_ERR_UNSUPPORTED, /* valid, but not something that Millrace runs */
    MR_ERR_MEMORY,      /* on the host or on the device */
    MR_ERR_DEVICE,      /* no usable GPU, or a fault on it */
    MR_ERR_TOO_LONG,    /* more tokens than the context or the cache holds */
    MR_ERR_BUSY,        /* the queue is full; try again */
    MR_ERR_NUMERIC,     /* the model produced logits that are not finite */
} mr_status;

typedef struct mr_error {
    mr_status status;
    char message[1020]; /* names the cause and, where there is one, the remedy */
} mr_error;

/* The version of the library in use, which may be newer than MR_VERSION. */
MR_API const char *mr_version(void);

/* Releases an array or string that a function here gave to the caller. */
MR_API void mr_free(void *memory);

/* ---- Models ---------------------------------------------------------------------------------- */

typedef struct mr_model mr_model;

typedef struct mr_model_options {
    size_t size;
    bool without_weights;      /* neither download nor open them: for text, or random weights */
    const char *chat_template; /* Jinja source that replaces the model's own */
    /* Reports a download, on the calling thread. */
    void (*on_progress)(void *user, const char *file, uint64_t done, uint64_t total);
    void *user;
    /* JSON objects that are merged over config.json and over generation_config.json, or over what
     * a GGUF file's keys say in their place. */
    const char *config_overrides, *generation_overrides;
} mr_model_options;

/* Opens a folder, a GGUF file, or a hub name such as "HuggingFaceTB/SmolLM2-135M-Instruct" or
 * "owner/model[:tag][@revision]", which is downloaded into the Hugging Face cache unless it is
 * there. A tag, such as Q4_K_M, chooses a GGUF file. That holds the config and tokenizer too, so
 * `without_weights` fails if it is not yet downloaded. A missing tokenizer or an unsupported
 * family is reported by the first function that needs it. A model may be used from any thread. */
MR_API mr_status mr_model_open(mr_model **out, const char *name, const mr_model_options *options,
                               mr_error *err);
MR_API void mr_model_free(mr_model *model);

/* Brings the cached copy of a hub model up to date, and gives its folder, or the path of its GGUF
 * file (for mr_free). */
MR_API mr_status mr_model_pull(char **folder, const char *name, const mr_model_options *options,
                               mr_error *err);

/* Tells whether the model has a tokenizer and a chat template. Fails, with the cause, if either
 * is there but cannot be used. */
MR_API mr_status mr_model_check_text(bool *has_tokenizer, bool *has_template, mr_model *model,
                                     mr_error *err);

/* Encodes a raw prompt to token ids (for mr_free). The text of a control token, such as
 * "<|im_end|>", becomes that token, so encode a conversation with mr_chat_encode() instead.
 * `add_special` adds what the tokenizer puts around a text, such as BOS. */
MR_API mr_status mr_model_encode(int32_t **ids, size_t *n_ids, mr_model *model, const char *text,
                                 size_t length, bool add_special, mr_error *err);

/* The same, but a text of more than `max_tokens` tokens gives MR_ERR_TOO_LONG, without the cost of
 * encoding all of it. 0 is no limit. */
MR_API mr_status mr_model_encode_within(int32_t **ids, size_t *n_ids, mr_model *model,
                                        const char *text, size_t length, bool add_special,
                                        size_t max_tokens, mr_error *err);

/* Decodes token ids to NUL-terminated text (for mr_free). Invalid UTF-8 becomes U+FFFD. */
MR_API mr_status mr_model_decode(char **text, size_t *length, mr_model *model, const int32_t *ids,
                                 size_t n_ids, bool keep_special, mr_error *err);

/* The bytes that one token stands for in the middle of a text, which may be part of a character.
 * They live as long as the model. An id that the tokenizer does not define has none. */
MR_API mr_status mr_model_token_bytes(const char **bytes, size_t *length, mr_model *model,
                                      int32_t id, mr_error *err);

/* ---- Chats ----------------------------------------------------------------------------------- */

typedef struct mr_chat mr_chat;

/* Parses a conversation, and renders the prompt that asks for the next reply. `json` is an object
 * in OpenAI's form: "messages", and optionally "tools", "tool_choice", "parallel_tool_calls",
 * "response_format", "reasoning_effort" and "verbosity"; and vLLM's "structured_outputs",
 * "enable_thinking", "thinking_token_budget", "chat_template_kwargs", "continue_final_message" and
 * "add_generation_prompt" (default true).
 *
 * A message or a tool that the model's template would leave out gives MR_ERR_ARGUMENT, which names
 * it. The model must outlive the chat. A chat does not change, and may be used from any thread. */
MR_API mr_status mr_chat_create(mr_chat **out, mr_model *model, const char *json, mr_error *err);
MR_API void mr_chat_free(mr_chat *chat);

/* The prompt as terminated text, which lives as long as the chat. `length` may be NULL. */
MR_API const char *mr_chat_prompt(size_t *length, const mr_chat *chat);

/* The prompt as token ids (for mr_free). Only the template's own text is encoded as control tokens:
 * a message that contains "<|im_end|>" stays ordinary text. The last options are those of
 * mr_model_encode_within(); templates write their own BOS, so `add_special` is normally false. */
MR_API mr_status mr_chat_encode(int32_t **ids, size_t *n_ids, const mr_chat *chat, bool add_special,
                                size_t max_tokens, mr_error *err);

/* A copy (for mr_free) of the mr_chat_prompt() of the conversation `chat`, which is JSON text. */
MR_API mr_status mr_model_render_chat(char **prompt, size_t *length, mr_model *model,
                                      const char *chat, mr_error *err);

/* ---- Engines --------------------------------------------------------------------------------- */

typedef struct mr_engine mr_engine;

/* The GPU's decode attention kernel. */
typedef enum mr_attention_form {
    MR_ATTENTION_AUTO,
    MR_ATTENTION_DIRECT, /* one thread block reads a KV head's whole context */
    MR_ATTENTION_SPLIT,  /* split-KV: several blocks share it, merged in a fixed order */
} mr_attention_form;

/* The KV cache's dtype. MR_KV_AUTO never quantises. */
typedef enum mr_kv_dtype { MR_KV_AUTO, MR_KV_FP8 } mr_kv_dtype;

/* A format to which 16-bit weights are quantised as they load. */
typedef enum mr_quantize {
    MR_QUANTIZE_NONE,
    MR_QUANTIZE_FP8,
    MR_QUANTIZE_INT4,
    MR_QUANTIZE_NVFP4,
    MR_QUANTIZE_NF4,
} mr_quantize;

/* Whether the inputs of GEMMs are quantised too (W8A8), or only the weights (W8A16). */
typedef enum mr_activations {
    MR_ACTIVATIONS_AUTO,       /* the checkpoint's FP8 scheme on a card with FP8, else 16-bit */
    MR_ACTIVATIONS_16BIT,      /* never quantised */
    MR_ACTIVATIONS_CHECKPOINT, /* the checkpoint's scheme on any device */
} mr_activations;

/* Autotuning: the tuner times a GPU's candidate kernels, and stores its choices in `cache_dir`. */
typedef enum mr_tuning {
    MR_TUNING_STARTUP, /* measure what is not stored, within 4 s */
    MR_TUNING_CACHED,  /* use what is stored, and measure nothing */
    MR_TUNING_OFF,     /* use the default kernels */
    MR_TUNING_FULL,    /* measure what is not stored, however long it takes */
} mr_tuning;

/* Speculative decoding: where the drafts come from, unless mr_engine_options.draft gives a model.
 */
typedef enum mr_speculate {
    MR_SPECULATE_OFF,
    MR_SPECULATE_NGRAM, /* n-gram prompt lookup */
    MR_SPECULATE_AUTO,  /* the checkpoint's MTP head, if it has one and that fits; else none */
    MR_SPECULATE_MTP,   /* the checkpoint's MTP head, which it must have */
} mr_speculate;

typedef struct mr_engine_options {
    size_t size;
    const char *device;    /* "auto" (the default), "cpu", "cuda", "cuda:N" or "cuda:N,N,..." */
    uint64_t memory;       /* bytes for weights, buffers and KV cache together */
    float memory_share;    /* or that as a share of the device's memory */
    int32_t context;       /* most tokens in one sequence; default: the model's */
    int32_t block_size;    /* tokens in a KV cache page (block); default 16 */
    int32_t prefill_chunk; /* most tokens in one step; longer prefills are chunked */
    int32_t max_batch;     /* most sequences in one step; default 8, and more with `preallocate` */
    int32_t max_queue;     /* most requests waiting for their turn */
    int32_t threads;       /* for the CPU back end; default: the cores that we may use */
    int32_t cuda_arch;     /* compile for an older architecture, such as 80 */
    mr_attention_form attention;
    int32_t attention_partition; /* MR_ATTENTION_SPLIT: tokens in a partition */
    int32_t attention_threshold; /* shortest context that is split; default partition + 1 */
    mr_kv_dtype kv_dtype;
    mr_quantize quantize;
    mr_activations activations;
    mr_tuning tuning;
    mr_speculate speculate;
    bool random_weights;   /* needs only the config */
    bool preallocate;      /* allocate all the KV cache and prepare every batch size at start-up */
    bool no_prefix_cache;  /* compute every prompt in full */
    bool deterministic;    /* bit-identical logits whatever the batch, chunks, cache or tuning */
    const char *cache_dir; /* compiled kernels and tuning; default $XDG_CACHE_HOME/millrace */
    /* The most drafts in a round, up to 15; default 7, or a DFlash drafter's own number. The engine
     * chooses how many pay, down to none, unless `fixed_drafts` makes it always take the most. */
    int32_t draft_tokens;
    bool fixed_drafts;
    /* A drafter for the model, which must outlive the engine: a smaller model with the same tokens,
     * or a DFlash, EAGLE-3 or Gemma assistant checkpoint. It turns speculation on, and excludes
     * MR_SPECULATE_NGRAM and MR_SPECULATE_MTP. */
    mr_model *draft;

    /* Several GPUs. The model runs on tensor_parallel_size * pipeline_parallel_size *ranks*, each a
     * process with one device. `memory` and `threads` are then those of each rank. */
    int32_t tensor_parallel_size, pipeline_parallel_size;
    bool expert_parallel; /* each rank holds whole experts, rather than a part of every expert */
    /* For timing, with random_weights: runs only rank 0's share, and leaves out the collectives. */
    bool one_rank;
    /* Several machines, which take equal numbers of ranks. The one with node_rank 0 has the engine,
     * and listens at master_addr until the others have joined with mr_node_run(). */
    int32_t n_nodes, node_rank;
    int32_t master_port;        /* default 29501 */
    const char *master_addr;    /* default 127.0.0.1 */
    const char *cluster_secret; /* which all machines must know; at least 16 bytes */
    /* [pipeline_parallel_size] the layers of each stage; default: by the stages' memory. */
    const int32_t *stage_layers;
    const char *rank_program; /* the program `millrace` that runs a rank; default: found on PATH */
} mr_engine_options;

/* Describes a model, as it would be run with `options`, in a JSON object (for mr_free). Needs only
 * the config. A model that cannot run is not a failure: see "supported" and "reason". */
MR_API mr_status mr_model_describe(char **json, mr_model *model, const mr_engine_options *options,
                                   mr_error *err);

/* Describes this machine (processor, driver, GPUs, libraries, caches) in a JSON object (for
 * mr_free). */
MR_API mr_status mr_system_describe(char **json, const mr_engine_options *options, mr_error *err);

/* Checks the kernels against the CPU back end, on small random models. Gives a JSON object (for
 * mr_free) whose "passed" is the verdict, or MR_ERR_DEVICE if there is no usable GPU. Of `options`
 * it takes `device`, `threads`, `cuda_arch`, `cache_dir` and those for attention. */
MR_API mr_status mr_system_self_test(char **json, const mr_engine_options *options, mr_error *err);

/* Loads the weights. The model must outlive the engine, and the engine its requests and sessions.
 * An engine may be used from any thread, but not by the child of a fork(). */
MR_API mr_status mr_engine_create(mr_engine **out, mr_model *model,
                                  const mr_engine_options *options, mr_error *err);
MR_API void mr_engine_free(mr_engine *engine);

/* Runs the ranks of a machine whose node_rank is not 0, with the model and options that machine 0
 * has. Returns when the engine there is freed, or with the cause when any rank has failed. */
MR_API mr_status mr_node_run(mr_model *model, const mr_engine_options *options, mr_error *err);

/* What `rank_program` does when it is started as `millrace rank`. It must end when this returns. */
MR_API mr_status mr_rank_run(mr_error *err);

typedef struct mr_engine_stats {
    size_t size;
    /* Fixed: */
    const char *device; /* such as "NVIDIA H200"; lives as long as the engine */
    int32_t vocabulary; /* the width of a row of logits */
    int32_t context, max_batch, prefill_chunk; /* those options, as they took effect */
    int32_t longest_sequence; /* the most tokens that the context and KV cache allow */
    uint64_t weight_bytes;    /* on the device */
    uint64_t cache_bytes;     /* the most that the KV cache may grow to */
    /* Now: */
    int32_t running, waiting; /* requests */
    double cache_use;         /* the share of the KV cache that sequences hold */
    /* Since the start: */
    uint64_t steps, prompt_tokens, cached_tokens, generated_tokens, preemptions;
    /* Speculation: drafts verified, the tokens in them, and those accepted. */
    uint64_t drafts, drafted_tokens, accepted_tokens;
    /* Fixed: */
    const char *cpu_reason;      /* why the device "auto" fell back to the CPU; else NULL */
    uint64_t max_requests;       /* running and waiting; one more gives MR_ERR_BUSY */
    const char *kernel_fallback; /* why a slower GPU kernel replaced the first choice; else NULL */
    const char *drafter; /* such as "MTP" or "n-gram"; NULL if the engine does not speculate */
    const char
        *drafter_reason;  /* why MR_SPECULATE_AUTO left the checkpoint's head out; else NULL */
    int64_t draft_tokens; /* that option, as it took effect */
} mr_engine_stats;

/* Fills `stats`, whose size the caller sets. Fails, with the cause, once the device has failed. */
MR_API mr_status mr_engine_read_stats(mr_engine_stats *stats, mr_engine *engine, mr_error *err);

/* ---- Requests -------------------------------------------------------------------------------- */

typedef struct mr_request mr_request;
typedef struct mr_constraint mr_constraint;

#define MR_MAX_TOP_LOGPROBS 20
#define MR_MAX_STOP_TOKENS 256

typedef struct mr_token_value {
    int32_t token;
    float value;
} mr_token_value;

typedef struct mr_request_options {
    size_t size;
    int32_t max_tokens; /* default: until the context is full */
    int32_t min_tokens; /* end tokens and stop strings are held off until then */
    float temperature;  /* 0 is greedy */
    int32_t top_k;      /* filters apply in the order top_k, top_p, min_p; 0 turns one off */
    float top_p, min_p;
    uint64_t seed;            /* 0 is a seed like any other */
    float repetition_penalty; /* divides the logits of tokens in the prompt or the reply */
    float presence_penalty, frequency_penalty; /* subtract from those of tokens in the reply */
    const mr_token_value *logit_bias;          /* added to those tokens' logits */
    size_t n_logit_bias;
    /* Stop strings, which end the reply and are left out of it. They never cut a constrained value.
     * For a chat, give them to mr_reply_parser_set_stops() instead, which does not match inside
     * reasoning or tool calls. */
    const char *const *stop;
    size_t n_stop;
    const mr_constraint *constraint; /* the request keeps its own reference */
    bool ignore_eos;                 /* go on after an end token */
    bool keep_special;               /* special tokens, except end tokens, appear in the text */
    bool ids_only;                   /* no text, so no tokenizer is needed */
    bool logprobs;                   /* report raw logprobs, before penalties and filters */
    bool score_prompt;    /* first report each prompt token after the first, with logprobs */
    bool prompt_only;     /* generate nothing */
    bool no_speculation;  /* even on an engine that speculates */
    int32_t top_logprobs; /* alternatives reported with each, up to MR_MAX_TOP_LOGPROBS */
    /* For timing speculation: drafts this many random tokens, up to 15, at each decode step. */
    int32_t random_drafts;
    /* Called on the engine's thread when events become ready, and never after mr_request_free()
     * has returned. It must be quick, and must neither call into the library nor wait for a
     * thread that does. */
    void (*on_ready)(void *user);
    void *user;
    /* With ignore_eos and keep_special, end tokens appear in the text too, so that a reply parser's
     * stop strings can match them. */
    bool keep_end_tokens;
    bool reserved[7]; /* leave false */
    /* Only requests with the same salt share cached prefixes. NULL counts as one more salt. */
    const char *cache_salt;
    /* Requests with the same nonzero group, such as the choices of one prompt, are scheduled as one
     * client. With 0 the request is a client by itself. */
    uint64_t group;
    /* Up to MR_MAX_STOP_TOKENS more end tokens, which apply even under ignore_eos. Like stop
     * strings, they never cut a constrained value. */
    const int32_t *stop_tokens;
    size_t n_stop_tokens;
} mr_request_options;

/* Sets the sampling fields of `options`, whose size the caller sets, to the model's own from
 * generation_config.json. Where the caller has set none, it also sets `max_tokens`, the presence
 * and frequency penalties, `logit_bias` (the tokens that the model suppresses) and `stop`; those
 * arrays live as long as the model. */
MR_API void mr_model_default_sampling(mr_request_options *options, const mr_model *model);

typedef enum mr_event_kind {
    MR_EVENT_NONE,   /* nothing is ready, and the caller did not wait */
    MR_EVENT_PROMPT, /* a prompt token, under score_prompt */
    MR_EVENT_TOKEN,  /* a generated token; an end token is reported too, without text */
    MR_EVENT_END,    /* the last event; repeats if asked again */
} mr_event_kind;

typedef enum mr_finish {
    MR_FINISH_NONE,
    MR_FINISH_STOP,   /* an end token or a stop string */
    MR_FINISH_LENGTH, /* max_tokens, or the context or the cache is full */
    MR_FINISH_CANCELLED,
} mr_finish;

/* Pointers in an event are valid until the next call on its request. */
typedef struct mr_event {
    size_t size;
    mr_event_kind kind;
    int32_t token;
    /* New text, terminated: whole characters only, and nothing that may yet become a stop string.
     * MR_EVENT_END brings whatever was held back. */
    const char *text;
    size_t length;
    float logprob;             /* if the request asked for logprobs */
    const mr_token_value *top; /* its top_logprobs, likeliest first */
    int32_t n_top;
    mr_finish finish;      /* MR_EVENT_END */
    int32_t cached_tokens; /* of the prompt, found in the prefix cache */
    double queue_seconds;  /* from submission until the request first ran */
    double seconds;        /* from submission until the engine produced this event */
    int64_t rank;          /* with `logprob`: 1, plus the number of tokens that were likelier */
} mr_event;

/* Queues a request and returns at once. The prompt and the options are copied.
 * Returns MR_ERR_TOO_LONG if the prompt exceeds the cache or leaves no room in the context for a
 * reply, and MR_ERR_BUSY if the queue is full. */
MR_API mr_status mr_engine_submit(mr_request **out, mr_engine *engine, const int32_t *prompt,
                                  size_t n_prompt, const mr_request_options *options,
                                  mr_error *err);

/* Takes the request's next event, whose size the caller sets. One thread reads a request at a
 * time. If the request failed, its error follows its last good event. */
MR_API mr_status mr_request_next(mr_event *event, mr_request *request, bool wait, mr_error *err);

/* Ends the request soon, with MR_FINISH_CANCELLED. May be called from any thread. */
MR_API void mr_request_cancel(mr_request *request);

/* Cancels the request if it has not ended, and releases it. */
MR_API void mr_request_free(mr_request *request);

/* ---- Sessions -------------------------------------------------------------------------------- */

typedef struct mr_session mr_session;

/* A session is used by one thread at a time. It keeps its KV cache pages until it is rewound or
 * freed. If other work cannot go on without them, it is preempted, and its next append recomputes
 * them. */
MR_API mr_status mr_session_create(mr_session **out, mr_engine *engine, mr_error *err);
MR_API void mr_session_free(mr_session *session);

/* Runs `tokens` after those already in the session, and writes the logits that follow each of the
 * last `n_logits` of them to logits[n_logits][vocabulary]. A failure appends nothing. */
MR_API mr_status mr_session_append(float *logits, size_t n_logits, mr_session *session,
                                   const int32_t *tokens, size_t n_tokens, mr_error *err);

/* Forgets all but the first `length` tokens. */
MR_API mr_status mr_session_rewind(mr_session *session, size_t length, mr_error *err);
MR_API size_t mr_session_length(const mr_session *session);

/* ---- Replies with reasoning and tool calls --------------------------------------------------- */

/* A streaming parser that splits a reply into content, reasoning and tool calls, in the syntax of
 * the model's chat template. The result does not depend on how the text is split into chunks. */
typedef struct mr_reply_parser mr_reply_parser;

typedef enum mr_part_kind {
    MR_PART_NONE, /* nothing more until more text is fed */
    MR_PART_CONTENT,
    MR_PART_REASONING,
    MR_PART_CALL, /* a call begins; the text is the function's whole name */
    /* More of that call's arguments, as the model writes them. They join into a JSON object, unless
     * the reply is cut off inside the call. */
    MR_PART_ARGUMENTS,
    /* The text is a stop string, which has ended the answer: cancel the request. Nothing follows.
     */
    MR_PART_STOP,
} mr_part_kind;

/* A parser for one reply to `chat`. It may outlive the chat, but not the model. */
MR_API mr_status mr_chat_create_parser(mr_reply_parser **out, const mr_chat *chat, mr_error *err);

/* The same for a conversation as JSON text. */
MR_API mr_status mr_reply_parser_create(mr_reply_parser **out, mr_model *model, const char *chat,
                                        mr_error *err);
MR_API void mr_reply_parser_free(mr_reply_parser *parser);

/* Sets stop strings, which are copied. From now on they end the content and are left out of it.
 * They are not matched in reasoning, in tool calls, or in a constrained value. */
MR_API mr_status mr_reply_parser_set_stops(mr_reply_parser *parser, const char *const *stop,
                                           size_t n_stop, mr_error *err);

/* Says why the reply ends; call it before the last feed. After MR_FINISH_STOP, a call that lacks
 * its end is mended or marked as malformed. After any other reason it stays unfinished. A parser
 * that is not told takes a call as finished only if it ends with its closing marker. */
MR_API void mr_reply_parser_set_finish(mr_reply_parser *parser, mr_finish finish);

/* Feeds the text of a request made with keep_special. `last` says that no more will come. */
MR_API mr_status mr_reply_parser_feed(mr_reply_parser *parser, const char *text, size_t length,
                                      bool last, mr_error *err);

/* Takes the next part. Its text is whole characters, valid until the next call on the parser. */
MR_API mr_part_kind mr_reply_parser_next(const char **text, size_t *length,
                                         mr_reply_parser *parser);

/* ---- Constraints ----------------------------------------------------------------------------- */

/* Constrained decoding (structured output): a constraint is a compiled grammar that masks the
 * tokens a request may generate. It serves any number of requests on its model, from any thread. A
 * schema keyword that cannot be enforced gives MR_ERR_UNSUPPORTED. */

/* The reply is one JSON value that satisfies the JSON Schema. */
MR_API mr_status mr_constraint_from_schema(mr_constraint **out, mr_model *model, const char *schema,
                                           mr_error *err);

/* The reply obeys the "thinking_token_budget" of `chat`; after any reasoning, its
 * "response_format", "structured_outputs" (a schema, a regex, choices or a GBNF grammar),
 * "tool_choice" and "parallel_tool_calls"; and the parameters of tools that are "strict". `*out` is
 * NULL if those leave the reply free. */
MR_API mr_status mr_chat_create_constraint(mr_constraint **out, const mr_chat *chat, mr_error *err);

/* The same for a conversation as JSON text. Without "messages" the reply is to a raw prompt, and
 * has no reasoning. */
MR_API mr_status mr_constraint_from_chat(mr_constraint **out, mr_model *model, const char *chat,
                                         mr_error *err);
MR_API void mr_constraint_free(mr_constraint *constraint);

/* ---- Measuring, as `millrace bench` does ----------------------------------------------------- */

/* Measures how fast the engine's device can read its memory, in bytes a second. */
MR_API mr_status mr_engine_measure_bandwidth(double *bytes_per_second, mr_engine *engine,
                                             mr_error *err);

/* The bytes of weights and KV cache that a decode step of `batch` sequences at `context` reads.
 * Experts count as even routing would reach them, and recurrent state twice: read and written. */
MR_API uint64_t mr_engine_step_bytes(const mr_engine *engine, int32_t batch, int32_t context);

/* Times each operator in a step of `batch` sequences that each add `tokens` to reach `context`.
 * Gives a JSON array (for mr_free) of {"operator", "count", "seconds", "bytes"}. The engine must
 * have no requests or sessions. */
MR_API mr_status mr_engine_profile(char **json, mr_engine *engine, int32_t batch, int32_t tokens,
                                   int32_t context, mr_error *err);

/* Measures MoE load imbalance. Prefills `tokens` random tokens in one step, and gives the busiest
 * expert's load divided by the mean, in the layer where that is highest; 0 for a dense model. The
 * engine must have no requests or sessions. */
MR_API mr_status mr_engine_measure_routing(double *busiest, mr_engine *engine, int32_t tokens,
                                           mr_error *err);

/* Tells an attached NVIDIA profiler to start or to stop collecting. */
MR_API void mr_engine_mark_profiler(mr_engine *engine, bool collect);

#ifdef __cplusplus
}
#endif
#endif
