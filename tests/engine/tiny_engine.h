/* An engine on a tiny model with random weights, used through the public header alone. */
#pragma once

#include <pthread.h>

#include "check.h"

enum {
    TINY_VOCABULARY = 97, /* token t is the character ' ' + t, but for the two end tokens */
    TINY_END = 95,
    TINY_OTHER_END = 96, /* which only generation_config.json names */
    TINY_CONTEXT = 128,
    TINY_WINDOW = 40,
};

typedef enum tiny_layers { NO_WINDOWS, ALL_WINDOWS, SOME_WINDOWS, RECURRENT, N_KINDS } tiny_layers;

typedef struct tiny_engine {
    mr_model *model;
    mr_engine *engine;
} tiny_engine;

/* The device is the CPU unless `options` names one. */
tiny_engine open_tiny_engine(tiny_layers layers, mr_engine_options options);
mr_model *open_tiny_model(tiny_layers layers);
/* `changes` is a JSON object of keys to replace in its config. */
mr_model *open_changed_model(tiny_layers layers, const char *changes);
void close_tiny_engine(tiny_engine *tiny);
/* The device that trial.h describes. Skips the test if it is absent. */
mr_engine_options tested_device(void);
mr_engine_stats stats_of(const tiny_engine *tiny);

typedef struct tiny_prompt {
    int32_t ids[TINY_CONTEXT];
    size_t length;
} tiny_prompt;

/* Prompts with one seed agree as far as both go. */
tiny_prompt random_prompt(uint64_t seed, size_t length);

typedef struct tiny_reply {
    int32_t tokens[TINY_CONTEXT]; /* those of a scored prompt come first */
    float logprobs[TINY_CONTEXT];
    int32_t n_tokens, n_scored, cached_tokens;
    char text[TINY_CONTEXT + 1];
    mr_finish finish;
} tiny_reply;

mr_request *submit_prompt(const tiny_engine *tiny, tiny_prompt prompt, mr_request_options options);

/* Reads a request to its end, and frees it. */
tiny_reply read_reply(mr_request *request);
tiny_reply generate(const tiny_engine *tiny, tiny_prompt prompt, mr_request_options options);

/* For options so hot that the noise alone picks the tokens: a prompt that holds its own reply of
 * max_tokens, but for three tokens. Drafts from it are mostly right on any device. */
tiny_prompt foretelling_prompt(const tiny_engine *tiny, mr_request_options options);

/* Holds an idle engine's thread in a callback, so that whatever is submitted or cancelled before
 * the gate opens reaches it at once. It costs one step, and one token of prompt. */
typedef struct tiny_gate {
    pthread_barrier_t barrier;
    mr_request *request;
    bool passed;
} tiny_gate;

void close_gate(tiny_gate *gate, const tiny_engine *tiny);
void open_gate(tiny_gate *gate);

/* The ways in which a request can be run, none of which may change its reply. */
enum { ALONE, IN_A_BATCH, FROM_THE_CACHE, AFTER_PREEMPTION, N_WAYS, N_RIVALS = 4 };

/* Runs N_RIVALS requests in each way, and asserts that each way really came about. */
void run_in_every_way(tiny_reply replies[N_WAYS][N_RIVALS], tiny_layers layers,
                      mr_engine_options engine_options, mr_request_options options);

/* The first two ways, under a constraint. Steps are so short here that in a batch, where nobody
 * waits long for a mask, many runs are undone. */
void run_constrained(tiny_reply replies[2][N_RIVALS], tiny_layers layers,
                     mr_engine_options engine_options, mr_request_options options);
