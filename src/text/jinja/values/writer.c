/* py_writer, the string builder. Every write also records which of its bytes are trusted. */
#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "text/jinja/values/trust.h"

#define MAX_TEXT ((size_t)MR_JINJA_MAX_TEXT_MIB << 20)

/* Makes room for `count` pieces of `size` bytes, and a terminator. */
static void reserve(py_writer *out, size_t count, size_t size)
{
    if (size && count > (MAX_TEXT - out->length) / size)
        jinja_raise(out->run, "a text is longer than the limit of %d MiB", MR_JINJA_MAX_TEXT_MIB);
    size_t needed = out->length + count * size + 1;
    if (out->data && needed <= out->capacity) return;
    out->capacity = MR_MAX(MR_MAX(2 * out->capacity, 32), needed);
    char *larger = mr_jinja_alloc(out->run, out->capacity, 1);
    if (out->data) memcpy(larger, out->data, out->length);
    out->data = larger;
    mr_py_rebase_trusted_ranges(out);
}

void mr_py_write(py_writer *out, py_text text)
{
    mr_py_write_repeated(out, text, 1);
}

void mr_py_write_repeated(py_writer *out, py_text text, int64_t times)
{
    if (times <= 0 || !text.length) return;
    reserve(out, times, text.length);
    mr_py_copy_trusted_ranges(out, text, times);
    for (; times; times--, out->length += text.length)
        memcpy(out->data + out->length, text.data, text.length);
}

void mr_py_write_code(py_writer *out, int32_t code)
{
    if (!utf8proc_codepoint_valid(code))
        jinja_raise(out->run, "U+%04X is not a character", (unsigned)code);
    utf8proc_uint8_t bytes[4];
    mr_jinja_count_steps(out->run, 1);
    size_t length = utf8proc_encode_char(code, bytes);
    mr_py_write(out, (py_text){.data = (const char *)bytes, .length = length});
}

void mr_py_printf(py_writer *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    mr_jinja_count_steps(out->run, 16 + length / 4);
    reserve(out, length, 1);
    va_start(arguments, format);
    vsnprintf(out->data + out->length, length + 1, format, arguments);
    va_end(arguments);
    out->length += length;
}

const char *mr_py_c_string(jinja_run *run, py_text text)
{
    return memcpy(mr_jinja_alloc(run, text.length + 1, 1), text.data, text.length);
}
