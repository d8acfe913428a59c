#include "text/tokenizer/regex.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/tokenizer/oniguruma.h"
#include "text/tokenizer/stages/stage.h"

enum { FREE_STEPS = 1024, MAX_HEAP_KIB = 256 << 10 }; /* of one search */

static mr_status fail_with(int problem, mr_status status, const char *what, mr_error *err)
{
    if (problem == PCRE2_ERROR_HEAP_FAILED || problem == PCRE2_ERROR_NOMEMORY)
        return mr_fail_memory(err);
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(problem, reason, sizeof reason);
    return mr_fail(err, status, "%s: %s", what, (const char *)reason);
}

static mr_status compile(mr_regex *regex, mr_slice source, uint32_t options, mr_error *err)
{
    int problem;
    PCRE2_SIZE offset;
    regex->code = pcre2_compile((PCRE2_SPTR)source.data, source.length, options | PCRE2_UTF,
                                &problem, &offset, NULL);
    if (!regex->code) return fail_with(problem, MR_ERR_UNSUPPORTED, "cannot compile it", err);
    pcre2_jit_compile(regex->code, PCRE2_JIT_COMPLETE); /* if this fails, it is interpreted */
    return MR_OK;
}

mr_status mr_regex_literal(mr_regex *regex, mr_slice text, mr_error *err)
{
    return compile(regex, text, PCRE2_LITERAL, err);
}

mr_status mr_regex_compile(mr_regex *regex, mr_slice oniguruma, mr_error *err)
{
    mr_buffer source = {0};
    mr_status status = mr_oniguruma_translate(&source, oniguruma, err);
    if (status == MR_OK)
        status = compile(regex, mr_slice_buffer(&source), PCRE2_UCP | PCRE2_MULTILINE, err);
    if (status != MR_OK) mr_error_prefix(err, "pattern");
    mr_buffer_release(&source);
    return status;
}

mr_status mr_regex_from_step(mr_regex *regex, const json_t *step, mr_error *err)
{
    const json_t *pattern = json_object_get(step, "pattern");
    if (json_is_string(json_object_get(pattern, "String")))
        return mr_regex_literal(regex, mr_stage_text(pattern, "String"), err);
    if (json_is_string(json_object_get(pattern, "Regex")))
        return mr_regex_compile(regex, mr_stage_text(pattern, "Regex"), err);
    return mr_fail(err, MR_ERR_FORMAT, "\"pattern\" should hold a \"String\" or a \"Regex\"");
}

void mr_regex_release(mr_regex *regex)
{
    pcre2_code_free(regex->code);
}

mr_status mr_match_scratch_finish(mr_match_scratch *scratch, mr_error *err)
{
    pcre2_match_data_free(scratch->data);
    pcre2_match_context_free(scratch->limits);
    if (!scratch->problem) return MR_OK;
    if (scratch->problem == PCRE2_ERROR_MATCHLIMIT)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the tokenizer takes more than the limit of %d steps for each byte of text",
                       MR_TOKENIZER_STEPS_PER_BYTE);
    return fail_with(scratch->problem, MR_ERR_UNSUPPORTED,
                     "a pattern of the tokenizer failed on this text", err);
}

static bool spend(mr_match_scratch *scratch, uint64_t steps)
{
    scratch->steps += steps;
    if (scratch->steps > MR_TOKENIZER_BASE_STEPS + MR_TOKENIZER_STEPS_PER_BYTE * scratch->job_bytes)
        scratch->problem = PCRE2_ERROR_MATCHLIMIT;
    return !scratch->problem;
}

bool mr_match_charge(mr_match_scratch *scratch, mr_slice text, mr_slice inserted)
{
    return spend(scratch, (text.length + 1) * (inserted.length + 1));
}

/* PCRE2 does not report its step count, so a long search is retried with a growing match limit, and
 * charged for each limit that it exceeds. */
static int run(const mr_segments *s, size_t from, uint32_t options)
{
    mr_match_scratch *scratch = s->scratch;
    pcre2_set_heap_limit(scratch->limits, MAX_HEAP_KIB);
    for (uint64_t limit = FREE_STEPS;; limit *= 4) {
        pcre2_set_match_limit(scratch->limits, MR_MIN(limit, UINT32_MAX));
        /* The text was checked once; checking it at every match would be quadratic. */
        int result = pcre2_match(s->regex->code, (PCRE2_SPTR)s->text.data, s->text.length, from,
                                 options | PCRE2_NO_UTF_CHECK, scratch->data, scratch->limits);
        if (result != PCRE2_ERROR_MATCHLIMIT || !spend(scratch, limit)) return result;
    }
}

/* The start and end of the first match at or after `from`, or NULL. */
static const PCRE2_SIZE *search(const mr_segments *s, size_t from)
{
    mr_match_scratch *scratch = s->scratch;
    if (!scratch->data) scratch->data = pcre2_match_data_create(1, NULL);
    if (!scratch->limits) scratch->limits = pcre2_match_context_create(NULL);
    int result = scratch->data && scratch->limits ? run(s, from, 0) : PCRE2_ERROR_NOMEMORY;
    /* The interpreter backtracks on the heap, where compiled code has 32 KB of stack. */
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = run(s, from, PCRE2_NO_JIT);
    if (result >= 0) return pcre2_get_ovector_pointer(scratch->data);
    if (result != PCRE2_ERROR_NOMATCH) scratch->problem = result;
    return NULL;
}

/* An empty match right after another match does not count; the search moves on a character. */
static const PCRE2_SIZE *next_match(const mr_segments *s)
{
    const PCRE2_SIZE *match = search(s, s->end);
    if (!match || !s->is_match || match[1] > s->end) return match;
    size_t from = s->end + 1;
    while (from < s->text.length && (s->text.data[from] & 0xC0) == 0x80) from++;
    return search(s, from);
}

bool mr_segments_next(mr_segments *s)
{
    s->start = s->end;
    if (!s->match_follows) {
        if (s->end == s->text.length || s->scratch->problem) return false;
        const PCRE2_SIZE *match = next_match(s);
        s->match_follows = match != NULL;
        s->match_end = match ? match[1] : 0;
        s->end = match ? match[0] : s->text.length;
        s->is_match = false;
        if (s->end > s->start) return true;
    }
    s->end = s->match_end;
    s->is_match = true;
    s->match_follows = false;
    return true;
}

void mr_regex_replace(mr_buffer *out, const mr_regex *regex, mr_match_scratch *scratch,
                      mr_slice text, mr_slice content)
{
    mr_segments s = {.regex = regex, .scratch = scratch, .text = text};
    while (mr_segments_next(&s))
        mr_slice_append(out, s.is_match ? content : mr_slice_part(text, s.start, s.end));
}
