#include "text/tokenizer/control.h"

#include "base/numbers.h"

mr_slice mr_text_marks_find(mr_text_marks marks, mr_slice part)
{
    mr_slice none = mr_slice_part(part, part.length, part.length);
    if (!marks.count) return none;
    size_t offset = part.data - marks.base;
    size_t low = mr_first_range_after(marks.ranges, marks.count, offset);
    if (low == marks.count || marks.ranges[low].start >= offset + part.length) return none;
    size_t start = MR_MAX(marks.ranges[low].start, offset) - offset;
    size_t end = marks.ranges[low].end - offset;
    return mr_slice_part(part, start, MR_MIN(end, part.length));
}
