/* Reads the JSON settings of a pipeline stage, such as "normalizer". A stage is null, one step, or
 * a Sequence of steps. Slices point into the JSON, which the tokenizer keeps. */
#pragma once

#include "millrace.h"
#include "text/slice.h"

enum { MR_MAX_STAGE_STEPS = 32 }; /* published tokenizers have fewer than ten */

typedef mr_status mr_stage_reader(void *stage, const json_t *step, mr_error *err);

/* Calls `read` for at most MR_MAX_STAGE_STEPS steps, in order. A Sequence has its steps under
 * `list`. */
mr_status mr_stage_read(void *stage, mr_stage_reader *read, const json_t *settings,
                        const char *list, mr_error *err);

bool mr_stage_is(const json_t *step, const char *type);
bool mr_stage_flag(const json_t *step, const char *key, bool fallback);
mr_slice mr_stage_text(const json_t *step, const char *key); /* empty if absent */

/* A string that must be there and must not be empty. */
mr_status mr_stage_require(mr_slice *out, const json_t *step, const char *key, mr_error *err);

/* The index in `names` of the string under `key`. `*out` keeps its value if the key is absent. */
mr_status mr_stage_choice(int *out, const json_t *step, const char *key, const char *const *names,
                          int n_names, mr_error *err);

/* Metaspace's settings, which its pre-tokeniser and its decoder share. */
typedef enum mr_prepend { MR_PREPEND_ALWAYS, MR_PREPEND_FIRST, MR_PREPEND_NEVER } mr_prepend;
mr_status mr_stage_metaspace(mr_slice *replacement, mr_prepend *prepend, const json_t *step,
                             mr_error *err);

/* For a step that no reader knows; mr_stage_read() puts its type before the message. */
#define mr_stage_refuse(err) mr_fail((err), MR_ERR_UNSUPPORTED, "this type is not supported")
