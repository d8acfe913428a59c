#include "text/jinja/values/trust.h"

#include "base/numbers.h"

py_text mr_py_trust_text(py_text text)
{
    static mr_byte_range all_addresses = {0, SIZE_MAX};
    static const py_trusted_ranges everything = {.ranges = &all_addresses, .count = 1};
    text.trusted = &everything;
    return text;
}

/* The text's position, in the offsets that its trusted ranges use. */
static mr_byte_range extent_of(py_text text)
{
    size_t start = (uintptr_t)text.data - text.trusted->base;
    return (mr_byte_range){start, start + text.length};
}

bool mr_py_text_is_trusted(py_text text)
{
    if (!text.length || !text.trusted) return !text.length;
    mr_byte_range extent = extent_of(text);
    size_t i = mr_first_range_after(text.trusted->ranges, text.trusted->count, extent.start);
    return i < text.trusted->count && text.trusted->ranges[i].start <= extent.start &&
           text.trusted->ranges[i].end >= extent.end;
}

static void add_range(py_writer *out, size_t start, size_t end)
{
    if (!out->trusted) {
        out->trusted = mr_jinja_alloc(out->run, 1, sizeof *out->trusted);
        out->trusted->base = (uintptr_t)out->data;
    }
    py_trusted_ranges *trusted = out->trusted;
    if (trusted->count && trusted->ranges[trusted->count - 1].end == start) {
        trusted->ranges[trusted->count - 1].end = end;
        return;
    }
    trusted->ranges = mr_jinja_grow(out->run, trusted->ranges, trusted->count, &trusted->capacity,
                                    sizeof *trusted->ranges);
    trusted->ranges[trusted->count++] = (mr_byte_range){start, end};
}

void mr_py_copy_trusted_ranges(py_writer *out, py_text text, size_t times)
{
    if (!text.trusted) return;
    size_t end = out->length + times * text.length;
    if (mr_py_text_is_trusted(text)) {
        add_range(out, out->length, end);
        return;
    }
    /* The text may lie in `out` itself, whose ranges then grow while they are read. */
    const py_trusted_ranges *trusted = text.trusted;
    mr_byte_range extent = extent_of(text);
    size_t first = mr_first_range_after(trusted->ranges, trusted->count, extent.start);
    for (size_t at = out->length; at < end; at += text.length)
        for (size_t i = first; i < trusted->count && trusted->ranges[i].start < extent.end; i++) {
            mr_jinja_count_steps(out->run, 1);
            add_range(out, at + MR_MAX(trusted->ranges[i].start, extent.start) - extent.start,
                      at + MR_MIN(trusted->ranges[i].end, extent.end) - extent.start);
        }
}

/* Texts that point into the old buffer keep the old base. They can share the array of ranges, since
 * ranges added from now on lie beyond their ends. */
void mr_py_rebase_trusted_ranges(py_writer *out)
{
    if (!out->trusted) return;
    py_trusted_ranges *moved = mr_jinja_alloc(out->run, 1, sizeof *moved);
    *moved = *out->trusted;
    moved->base = (uintptr_t)out->data;
    out->trusted = moved;
}

bool mr_py_export_marked(mr_marked_text *out, const py_writer *written)
{
    size_t n_trusted = written->trusted ? written->trusted->count : 0;
    mr_buffer_append(&out->text, written->data, written->length);
    if (out->text.failed || !mr_reserve(&out->marks, &out->capacity, n_trusted + 1)) return false;
    for (size_t i = 0; i <= n_trusted; i++) {
        mr_byte_range gap = {i ? written->trusted->ranges[i - 1].end : 0,
                             i < n_trusted ? written->trusted->ranges[i].start : written->length};
        if (gap.start < gap.end) out->marks[out->n_marks++] = gap;
    }
    return true;
}
