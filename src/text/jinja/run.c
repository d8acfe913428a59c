#include "text/jinja/run.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/utf8.h"

#define MAX_MEMORY ((size_t)MR_JINJA_MAX_MEMORY_MIB << 20)

mr_status mr_jinja_guard(jinja_run *run, void (*work)(jinja_run *, void *), void *context)
{
    /* The host program's locale may use a decimal comma, or other names for the months. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return mr_fail_memory(run->err);
    locale_t theirs = uselocale(plain);
    if (!setjmp(run->escape)) work(run, context);
    uselocale(theirs);
    freelocale(plain);
    return run->status;
}

void mr_jinja_fail(jinja_run *run, mr_status status, const char *format, ...)
{
    char message[900];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    message[mr_utf8_valid_length(message, strlen(message))] = '\0';
    run->status = mr_fail(run->err, status, "line %d: %s", run->line, message);
    longjmp(run->escape, 1);
}

void *mr_jinja_alloc(jinja_run *run, size_t count, size_t size)
{
    if (count > (MAX_MEMORY - run->bytes) / size)
        jinja_raise(run, "rendering needs more than the limit of %d MiB of memory",
                    MR_JINJA_MAX_MEMORY_MIB);
    run->bytes += count * size;
    void *memory = mr_arena_alloc(&run->arena, count, size);
    if (!memory) mr_jinja_fail(run, MR_ERR_MEMORY, "out of host memory");
    return memory;
}

void *mr_jinja_grow(jinja_run *run, void *items, size_t count, size_t *capacity, size_t size)
{
    if (count < *capacity) return items;
    *capacity = MR_MAX(2 * count, 2);
    void *larger = mr_jinja_alloc(run, *capacity, size);
    if (count) memcpy(larger, items, count * size);
    return larger;
}

void mr_jinja_count_steps(jinja_run *run, size_t steps)
{
    run->steps += steps;
    if (run->steps > MR_JINJA_MAX_STEPS)
        jinja_raise(run, "rendering takes more than the limit of %d steps", MR_JINJA_MAX_STEPS);
}

void mr_jinja_enter(jinja_run *run)
{
    mr_jinja_count_steps(run, 1);
    if (++run->depth > MR_JINJA_MAX_DEPTH)
        jinja_raise(run, "nesting is deeper than the limit of %d levels", MR_JINJA_MAX_DEPTH);
}
