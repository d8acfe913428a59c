/* Regex matching on PCRE2. It splits valid UTF-8 into matches and the gaps between them. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "millrace.h"
#include "text/slice.h"

/* Threads may share one. It starts zeroed, and is released even after a failure. */
typedef struct mr_regex {
    pcre2_code *code;
} mr_regex;

mr_status mr_regex_literal(mr_regex *regex, mr_slice text, mr_error *err);
mr_status mr_regex_compile(mr_regex *regex, mr_slice oniguruma, mr_error *err);
mr_status mr_regex_from_step(mr_regex *regex, const json_t *step, mr_error *err);
void mr_regex_release(mr_regex *regex);

/* A downloaded tokenizer could backtrack or expand its text without limit. So each job, such as
 * encoding one text, has a step budget proportional to its size. Long searches are charged their
 * PCRE2 match steps, and rewriting is charged one step for each byte. */
enum { MR_TOKENIZER_BASE_STEPS = 1 << 22, MR_TOKENIZER_STEPS_PER_BYTE = 256 };

/* One thread's working memory, for any number of searches. Set the first field, and zero the rest.
 * A search that fails ends early, and mr_match_scratch_finish() reports it. */
typedef struct mr_match_scratch {
    size_t job_bytes;
    uint64_t steps;
    pcre2_match_data *data;
    pcre2_match_context *limits;
    int problem;
} mr_match_scratch;

/* Charges for rewriting `text` with up to `inserted` added at each position. Returns false if that
 * exceeds the budget. */
bool mr_match_charge(mr_match_scratch *scratch, mr_slice text, mr_slice inserted);

mr_status mr_match_scratch_finish(mr_match_scratch *scratch, mr_error *err);

/* Set the first three fields, and zero the rest. */
typedef struct mr_segments {
    const mr_regex *regex;
    mr_match_scratch *scratch;
    mr_slice text;
    size_t start, end; /* the current segment; only a match can be empty */
    bool is_match;
    bool match_follows; /* the current gap ends at a match, which ends here: */
    size_t match_end;
} mr_segments;

bool mr_segments_next(mr_segments *segments);

/* Appends `text` with `content` in place of each match. */
void mr_regex_replace(mr_buffer *out, const mr_regex *regex, mr_match_scratch *scratch,
                      mr_slice text, mr_slice content);
