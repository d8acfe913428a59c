#include "text/reply/parts.h"

#include "base/memory.h"

static void push(mr_parts *parts, mr_part_kind kind, mr_slice text)
{
    if (!text.length || mr_parts_failed(parts)) return;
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

void mr_parts_add_call(mr_parts *parts, mr_slice name, mr_slice arguments)
{
    if (parts->has_content && !parts->after_marker) parts->gap = parts->space.length;
    mr_buffer_truncate(&parts->space, parts->gap);
    parts->after_marker = true;
    push(parts, MR_PART_CALL, name);
    push(parts, MR_PART_ARGUMENTS, arguments);
}

void mr_parts_break(mr_parts *parts)
{
    mr_buffer_truncate(&parts->space, 0);
    parts->gap = 0;
    parts->after_marker = true;
}

void mr_parts_finish(mr_parts *parts)
{
    if (!parts->after_marker) release_space(parts, MR_PART_CONTENT);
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
    return parts->failed || parts->text.failed || parts->space.failed;
}

void mr_parts_release(mr_parts *parts)
{
    mr_free(parts->queue);
    mr_buffer_release(&parts->text);
    mr_buffer_release(&parts->space);
}
