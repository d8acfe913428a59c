#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/utf8.h"

/* Each of these removes one character from a text that is not empty. */
static int32_t take_first(mr_slice *text)
{
    int32_t code;
    *text = mr_slice_part(*text, mr_utf8_read(&code, text->data, text->length), text->length);
    return code;
}

static int32_t take_last(mr_slice *text)
{
    size_t end = text->length;
    while (--text->length && (text->data[text->length] & 0xC0) == 0x80) continue;
    mr_slice last = mr_slice_part(*text, text->length, end);
    return take_first(&last);
}

/* ---- Classes ---- */

static bool within(int32_t code, int32_t first, int32_t last)
{
    return code >= first && code <= last;
}

/* Unicode's White_Space. */
static bool is_space(int32_t code)
{
    return within(code, '\t', '\r') || code == 0x85 ||
           within(utf8proc_category(code), UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

/* \w as Unicode defines it: letters, marks, digits, connectors, joiners and enclosed letters. */
static bool is_word(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return within(category, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || within(code, 0x200C, 0x200D) ||
           within(code, 0x24B6, 0x24E9) || within(code, 0x1F130, 0x1F149) ||
           within(code, 0x1F150, 0x1F169) || within(code, 0x1F170, 0x1F189);
}

static size_t count_space(mr_slice text, int32_t (*take)(mr_slice *))
{
    size_t count = 0;
    for (mr_slice rest = text; rest.length && is_space(take(&rest));)
        count = text.length - rest.length;
    return count;
}

size_t mr_unicode_leading_space(mr_slice text)
{
    return count_space(text, take_first);
}

size_t mr_unicode_trailing_space(mr_slice text)
{
    return count_space(text, take_last);
}

bool mr_unicode_starts_in_word(mr_slice text)
{
    return text.length && is_word(take_first(&text));
}

bool mr_unicode_ends_in_word(mr_slice text)
{
    return text.length && is_word(take_last(&text));
}

void mr_unicode_lowercase(mr_buffer *out, mr_slice text)
{
    while (text.length) {
        int32_t code = take_first(&text);
        mr_utf8_append(out, utf8proc_tolower(code));
        if (code == 0x130) mr_utf8_append(out, 0x307); /* İ alone becomes two characters */
    }
}

/* ---- Normal forms ----
 * utf8proc gives the tables and composes. We order the marks, as its own sort is quadratic. */

enum {
    LONGEST_DECOMPOSITION = 18, /* U+FDFA */
    CODE_BITS = 21,
    HANGUL_O_YAE = 0x11A7, /* composes with nothing, but utf8proc drops it after a syllable */
};

typedef struct code_list {
    int32_t *codes;
    size_t count, capacity;
} code_list;

static bool decompose(code_list *list, mr_slice text, bool compatible)
{
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    for (list->count = 0; text.length;) {
        if (!mr_reserve(&list->codes, &list->capacity, list->count + LONGEST_DECOMPOSITION))
            return false;
        list->count += utf8proc_decompose_char(take_first(&text), list->codes + list->count,
                                               LONGEST_DECOMPOSITION, options, NULL);
    }
    return true;
}

static uint64_t combining_class(int32_t code)
{
    return utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *a, const void *b)
{
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

static bool sort_marks(int32_t *marks, size_t count)
{
    uint64_t *keys = mr_alloc(count, sizeof *keys); /* class, then position: a stable order */
    if (!keys) return false;
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << 56 | i << CODE_BITS | marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) marks[i] = keys[i] & ((1 << CODE_BITS) - 1);
    mr_free(keys);
    return true;
}

static bool order_marks(code_list *list)
{
    for (size_t start = 0, end; start < list->count; start = end + 1) {
        for (end = start; end < list->count && combining_class(list->codes[end]);) end++;
        if (end - start > 1 && !sort_marks(list->codes + start, end - start)) return false;
    }
    return true;
}

static void append_codes(mr_buffer *out, code_list *list, bool compose)
{
    for (size_t start = 0, end; start < list->count; start = end) {
        for (end = start + 1; end < list->count && list->codes[end] != HANGUL_O_YAE;) end++;
        int32_t *codes = list->codes + start;
        utf8proc_ssize_t count = end - start;
        if (compose)
            count = utf8proc_normalize_utf32(codes, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        for (utf8proc_ssize_t i = 0; i < count; i++) mr_utf8_append(out, codes[i]);
    }
}

void mr_unicode_normalize(mr_buffer *out, mr_slice text, bool compose, bool compatible)
{
    code_list list = {0};
    while (text.length && !out->failed) {
        /* ASCII is already normalised, and nothing composes across it, so it is copied. Its last
         * character is held back, since a combining mark may follow. */
        size_t start = 0;
        while (start < text.length && !(text.data[start] & 0x80)) start++;
        size_t end = start;
        while (end < text.length && text.data[end] & 0x80) end++;
        if (start) start--;
        mr_buffer_append(out, text.data, start);
        if (decompose(&list, mr_slice_part(text, start, end), compatible) && order_marks(&list))
            append_codes(out, &list, compose);
        else
            out->failed = true;
        text = mr_slice_part(text, end, text.length);
    }
    mr_free(list.codes);
}

/* ---- The byte-level alphabet ----
 * A printable byte is its Latin-1 self. The rest (0x00-0x20, 0x7F-0xA0, 0xAD) count up from 256. */

static int32_t letter_of_byte(uint8_t byte)
{
    if (byte <= 0x20) return 0x100 + byte;
    if (within(byte, 0x7F, 0xA0)) return 0x121 + (byte - 0x7F);
    return byte == 0xAD ? 0x143 : byte;
}

static int byte_of_letter(int32_t code)
{
    if (code < 0x100) return letter_of_byte(code) == code ? code : -1;
    if (code <= 0x120) return code - 0x100;
    if (code <= 0x142) return 0x7F + (code - 0x121);
    return code == 0x143 ? 0xAD : -1;
}

void mr_byte_level_encode(mr_buffer *out, mr_slice bytes)
{
    for (size_t at = 0; at < bytes.length;) {
        char batch[256];
        size_t n = 0;
        for (; at < bytes.length && n + 2 <= sizeof batch; at++) {
            int32_t code = letter_of_byte(bytes.data[at]);
            if (code >= 0x80) batch[n++] = 0xC0 | code >> 6;
            batch[n++] = code >= 0x80 ? 0x80 | (code & 0x3F) : code;
        }
        mr_buffer_append(out, batch, n);
    }
}

bool mr_byte_level_decode(mr_buffer *out, mr_slice text)
{
    size_t start = out->length;
    while (text.length) {
        int byte = byte_of_letter(take_first(&text));
        if (byte < 0) {
            mr_buffer_truncate(out, start);
            return false;
        }
        mr_buffer_append_byte(out, byte);
    }
    return true;
}
