/* The calls that an engine makes of its ranks, as messages. Both ends are the same build, so
 * numbers travel as they lie in memory. Reading checks only that what it gives lies within the
 * message: the runner then checks a step as it does a local one. */
#pragma once

#include "executor/executor.h"

/* A message's kind. A reply has the kind of its call. */
typedef enum mr_call {
    /*                       takes            gives */
    MR_CALL_HELLO,       /*                  mr_hello, unasked */
    MR_CALL_LOAD,        /* mr_load_call     mr_load_reply; no rank waits for another */
    MR_CALL_START,       /*                  nothing; follows a load that all have completed */
    MR_CALL_UNLOAD,      /*                  nothing */
    MR_CALL_GROW,        /* pool, wanted     pages */
    MR_CALL_FORWARD,     /* a step */
    MR_CALL_READ_DRAFTS, /*                  drafts, from the rank that samples */
    MR_CALL_SAMPLE,      /* samples */
    MR_CALL_COLLECT,     /*                  results */
    MR_CALL_READ_LOGITS, /* first row, rows  logits, from the rank that samples */
    MR_CALL_PROFILE,     /* a step           JSON */
    MR_CALL_ROUTING,     /* a step           a double */
    MR_CALL_BANDWIDTH,   /*                  a double */
    MR_CALL_MARK,        /* collect */
    MR_CALL_PART,        /* the start of a call that is too long for one message */
} mr_call;

typedef struct mr_hello {
    char name[128];
    int32_t is_gpu, has_fp8;
    uint64_t arithmetic;
    uint64_t memory; /* that the rank may use */
} mr_hello;

typedef struct mr_load_call {
    mr_limits limits;
    int32_t first_layer, end_layer;
    int32_t speculates; /* as its options say; if not, the MTP head is left out */
} mr_load_call;

typedef struct mr_load_reply {
    mr_error failure, fallback;
    mr_loaded_sizes sizes;
} mr_load_reply;

/* Copies a message that must be exactly one such struct or array. */
mr_status mr_wire_read(void *out, size_t size, const mr_buffer *message, mr_error *err);

/* The arguments of mr_runner_forward_round(). */
typedef struct mr_wire_step {
    const mr_step_sequence *sequences;
    int32_t n_sequences, n_drafts;
} mr_wire_step;

/* These append to `out`. The readers fill the caller's array, of limits->sequences or of
 * limits->logit_rows entries, with pointers into the message. */
void mr_wire_write_step(mr_buffer *out, const mr_program *program, mr_wire_step step);
mr_status mr_wire_read_step(mr_wire_step *out, mr_step_sequence *sequences,
                            const mr_buffer *message, const mr_program *program,
                            const mr_limits *limits, mr_error *err);

void mr_wire_write_samples(mr_buffer *out, const mr_sample *samples, int32_t n_samples,
                           int32_t vocabulary);
mr_status mr_wire_read_samples(int32_t *n_samples, mr_sample *samples, const mr_buffer *message,
                               int32_t vocabulary, const mr_limits *limits, mr_error *err);
