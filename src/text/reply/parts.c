#include "text/reply/parts.h"

#include "base/memory.h"

static void enqueue(mr_parts *parts, mr_part_kind kind, mr_slice text)
{
    if (parts->stopped || mr_parts_failed(parts)) return;
    if (parts->taken == parts->count) {
        parts->taken = parts->count = 0;
        mr_buffer_truncate(&parts->text, 0);
    }
    if (!parts->count || parts->queue[parts->count - 1].kind != kind) {
        parts->failed = !mr_reserve(&parts->queue, &parts->capacity, parts->count + 1);
        if (parts->failed) return;
        mr_buffer_append_byte(&parts->text, '\0');
        parts->queue[parts->count++] = (mr_queued_part){kind, parts->text.length, 0};
    }
    mr_slice_append(&parts->text, text);
    parts->queue[parts->count - 1].length += text.length;
}

/* ---- Stop strings ---------------------------------------------------------------------------- */

static void enqueue_filtered(mr_parts *parts)
{
    if (mr_parts_failed(parts)) return;
    mr_slice text = mr_slice_buffer(&parts->filtered);
    for (size_t from = 0, to; from < text.length; from = to + 1) {
        for (to = from; to < text.length && !parts->hidden.data[to];) to++;
        if (to > from) enqueue(parts, MR_PART_CONTENT, mr_slice_part(text, from, to));
    }
    mr_buffer_drop_front(&parts->hidden, text.length);
    mr_buffer_truncate(&parts->filtered, 0);
}

static void flush_content(mr_parts *parts)
{
    mr_stops_flush(&parts->filtered, &parts->stops);
    enqueue_filtered(parts);
}

static void stop(mr_parts *parts, mr_slice string)
{
    flush_content(parts);
    enqueue(parts, MR_PART_STOP, string);
    parts->stopped = true;
}

static void filter_content(mr_parts *parts, mr_slice text, bool hidden)
{
    if (parts->stopped) return;
    mr_slice_append(&parts->filtered, text);
    for (size_t i = 0; i < text.length; i++) mr_buffer_append_byte(&parts->hidden, hidden);
    bool found = mr_stops_filter(&parts->filtered, &parts->stops, true);
    enqueue_filtered(parts);
    if (found) stop(parts, parts->stops.match);
}

void mr_parts_close(mr_parts *parts, mr_slice marker, bool may_call)
{
    if (!parts->pending.length) parts->pending = mr_stops_find(&parts->stops, marker);
    if (parts->pending.length && !may_call) stop(parts, parts->pending);
}

void mr_parts_drop_stops(mr_parts *parts)
{
    flush_content(parts);
    mr_stops_release(&parts->stops);
    parts->pending.length = 0;
}

/* ---- Parts and whitespace -------------------------------------------------------------------- */

static void push(mr_parts *parts, mr_part_kind kind, mr_slice text)
{
    if (!text.length) return;
    bool is_text = kind == MR_PART_CONTENT || kind == MR_PART_REASONING;
    if (is_text && parts->pending.length) stop(parts, parts->pending);
    if (kind == MR_PART_CONTENT) {
        filter_content(parts, text, false);
    } else {
        flush_content(parts);
        enqueue(parts, kind, text);
    }
}

static void release_space(mr_parts *parts, mr_part_kind kind)
{
    push(parts, kind, (mr_slice){parts->space.data, parts->space.length});
    mr_buffer_truncate(&parts->space, 0);
    parts->gap = 0;
}

static void hold_space(mr_parts *parts, const char *from, const char *to)
{
    for (; from < to; from++) {
        if (parts->after_marker && *from == '\n')
            mr_buffer_truncate(&parts->space, parts->gap);
        else
            mr_buffer_append_byte(&parts->space, *from);
    }
}

void mr_parts_add_text(mr_parts *parts, mr_part_kind kind, mr_slice text)
{
    mr_slice core = mr_slice_trim(text);
    hold_space(parts, text.data, core.data);
    if (!core.length) return;
    release_space(parts, kind);
    push(parts, kind, core);
    parts->after_marker = false;
    parts->has_content |= kind == MR_PART_CONTENT;
    hold_space(parts, core.data + core.length, text.data + text.length);
}

void mr_parts_add_call(mr_parts *parts, mr_slice name)
{
    if (parts->has_content && !parts->after_marker) parts->gap = parts->space.length;
    mr_buffer_truncate(&parts->space, parts->gap);
    parts->after_marker = true;
    push(parts, MR_PART_CALL, name);
}

void mr_parts_add_arguments(mr_parts *parts, mr_slice json)
{
    push(parts, MR_PART_ARGUMENTS, json);
}

void mr_parts_break(mr_parts *parts)
{
    mr_buffer_truncate(&parts->space, 0);
    parts->gap = 0;
    parts->after_marker = true;
}

void mr_parts_resume(mr_parts *parts)
{
    parts->after_marker = false;
}

void mr_parts_keep_space(mr_parts *parts)
{
    if (!parts->after_marker) release_space(parts, MR_PART_CONTENT);
}

void mr_parts_add_special(mr_parts *parts, mr_slice token)
{
    if (!mr_stops_mention(&parts->stops, token)) return;
    mr_parts_keep_space(parts);
    filter_content(parts, token, true);
}

mr_part_kind mr_parts_take(mr_slice *text, mr_parts *parts)
{
    *text = mr_slice_of("");
    if (parts->taken == parts->count || mr_parts_failed(parts)) return MR_PART_NONE;
    const mr_queued_part *part = &parts->queue[parts->taken++];
    *text = (mr_slice){parts->text.data + part->offset, part->length};
    return part->kind;
}

bool mr_parts_failed(const mr_parts *parts)
{
    return parts->failed || parts->text.failed || parts->space.failed || parts->filtered.failed ||
           parts->hidden.failed;
}

void mr_parts_release(mr_parts *parts)
{
    mr_free(parts->queue);
    mr_buffer_release(&parts->text);
    mr_buffer_release(&parts->space);
    mr_stops_release(&parts->stops);
    mr_buffer_release(&parts->filtered);
    mr_buffer_release(&parts->hidden);
}
