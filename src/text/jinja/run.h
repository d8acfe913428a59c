/* The state of one compilation or rendering: its arena, its resource limits and its error handling.
 *
 * Nearly every operation on a dynamic value can fail, so a failure longjmps back to
 * mr_jinja_guard(), as an exception would unwind in Python. That is safe because all of a run's
 * memory is in its arena: code under src/text/jinja/ must hold nothing else that needs
 * releasing. */
#pragma once

#include <setjmp.h>
#include <string.h>

#include "base/memory.h"
#include "text/jinja/jinja.h"

typedef struct jinja_run {
    mr_arena arena;
    size_t bytes, steps;
    int depth;
    int line; /* of the template, for messages */
    mr_status status;
    mr_error *err;
    jmp_buf escape;
} jinja_run;

/* Calls `work` in the C locale, and gives the status that it ended with. */
mr_status mr_jinja_guard(jinja_run *run, void (*work)(jinja_run *, void *), void *context);

_Noreturn void mr_jinja_fail(jinja_run *run, mr_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define jinja_raise(run, ...) mr_jinja_fail((run), MR_ERR_ARGUMENT, __VA_ARGS__)
#define jinja_unsupported(run, ...) mr_jinja_fail((run), MR_ERR_UNSUPPORTED, __VA_ARGS__)
#define jinja_malformed(run, ...) mr_jinja_fail((run), MR_ERR_FORMAT, __VA_ARGS__)

__attribute__((returns_nonnull)) void *mr_jinja_alloc(jinja_run *run, size_t count, size_t size);

/* Gives `items`, or a larger copy of them, with room for one more than `count`. */
__attribute__((returns_nonnull)) void *mr_jinja_grow(jinja_run *run, void *items, size_t count,
                                                     size_t *capacity, size_t size);

/* Charges work to the run, and fails beyond MR_JINJA_MAX_STEPS. */
void mr_jinja_count_steps(jinja_run *run, size_t steps);

/* Every recursive function brackets itself with these, which bounds the stack. */
void mr_jinja_enter(jinja_run *run);
static inline void jinja_leave(jinja_run *run)
{
    run->depth--;
}

/* ---- Text ------------------------------------------------------------------------------------ */

/* Valid UTF-8, not terminated. `data` is never NULL. */
typedef struct py_text {
    const char *data;
    size_t length;
    const struct py_trusted_ranges *trusted; /* see trust.h; NULL if no byte is trusted */
} py_text;

/* The arguments of "%.*s". */
#define PY_SHOW(text) (int)(text).length, (text).data

static inline py_text py_text_of(const char *string)
{
    return (py_text){.data = string, .length = strlen(string)};
}

static inline py_text py_span(py_text text, size_t from, size_t to)
{
    return (py_text){text.data + from, to - from, text.trusted};
}

static inline bool py_same(py_text a, py_text b)
{
    return a.length == b.length && !memcmp(a.data, b.data, a.length);
}

static inline bool py_is(py_text text, const char *word)
{
    return py_same(text, py_text_of(word));
}

static inline bool py_starts(py_text text, py_text prefix)
{
    return text.length >= prefix.length && !memcmp(text.data, prefix.data, prefix.length);
}

static inline bool py_ends(py_text text, py_text suffix)
{
    return text.length >= suffix.length &&
           py_same(py_span(text, text.length - suffix.length, text.length), suffix);
}

/* A string builder (writer.c). Set `run` and zero the rest. A py_text of what has been written
 * stays valid, since the old buffer remains in the arena when the builder grows. */
typedef struct py_writer {
    jinja_run *run;
    char *data;
    size_t length, capacity;
    struct py_trusted_ranges *trusted;
} py_writer;

void mr_py_write(py_writer *out, py_text text);
void mr_py_write_code(py_writer *out, int32_t code);
void mr_py_write_repeated(py_writer *out, py_text text, int64_t times);
void mr_py_printf(py_writer *out, const char *format, ...) __attribute__((format(printf, 2, 3)));

static inline void py_put(py_writer *out, const char *string)
{
    mr_py_write(out, py_text_of(string));
}

static inline py_text py_written(const py_writer *out)
{
    return (py_text){out->data ? out->data : "", out->length, out->trusted};
}

/* A NUL-terminated copy. */
const char *mr_py_c_string(jinja_run *run, py_text text);
