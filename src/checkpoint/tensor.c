#include "checkpoint/tensor.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

static int compare_name(const void *name, const void *tensor)
{
    return strcmp(name, ((const mr_tensor *)tensor)->name);
}

static int compare_tensors(const void *left, const void *right)
{
    return compare_name(((const mr_tensor *)left)->name, right);
}

void mr_tensors_sort(mr_tensor *tensors, size_t count)
{
    qsort(tensors, count, sizeof *tensors, compare_tensors);
}

const mr_tensor *mr_tensor_find(const mr_tensor_table *table, const char *name)
{
    if (table->count == 0) return NULL;
    return bsearch(name, table->tensors, table->count, sizeof(mr_tensor), compare_name);
}

/* How many names come before those that start with `opening`, or with `past` are not after them. */
static size_t count_before(const mr_tensor_table *table, const char *opening, bool past)
{
    size_t first = 0, length = strlen(opening);
    for (size_t end = table->count; first < end;) {
        size_t middle = first + (end - first) / 2;
        int order = strncmp(table->tensors[middle].name, opening, length);
        if (order < 0 || (past && order == 0))
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

mr_tensor_table mr_tensors_under(const mr_tensor_table *table, const char *opening)
{
    if (!table || table->count == 0) return (mr_tensor_table){0};
    size_t first = count_before(table, opening, false);
    return (mr_tensor_table){table->tensors + first, count_before(table, opening, true) - first};
}

int64_t mr_tensor_count(const mr_tensor *tensor)
{
    uint64_t count = 1;
    for (int i = 0; i < tensor->rank; i++) count *= tensor->shape[i];
    return count;
}

bool mr_tensor_is(const mr_tensor *tensor, const char *dtype)
{
    return tensor && strcmp(tensor->dtype, dtype) == 0;
}

bool mr_tensor_is_plain(const mr_tensor *tensor)
{
    return mr_tensor_is(tensor, "BF16") || mr_tensor_is(tensor, "F16") ||
           mr_tensor_is(tensor, "F32");
}

mr_float_type mr_tensor_type(const mr_tensor *tensor)
{
    mr_float_type type;
    return mr_tensor_float_type(&type, tensor) ? type : MR_E8M0;
}

bool mr_tensor_float_type(mr_float_type *type, const mr_tensor *tensor)
{
    static const char *const DTYPES[] = {
        [MR_F32] = "F32",      [MR_BF16] = "BF16",    [MR_F16] = "F16",
        [MR_E4M3] = "F8_E4M3", [MR_E5M2] = "F8_E5M2", [MR_E8M0] = "F8_E8M0",
    };
    for (size_t i = 0; i < MR_COUNT(DTYPES); i++) {
        if (strcmp(tensor->dtype, DTYPES[i]) != 0) continue;
        *type = (mr_float_type)i;
        return true;
    }
    return false;
}

void mr_tensor_shape_text(char text[128], const mr_tensor *tensor)
{
    enum { ROOM = 127 }; /* and one for the closing bracket */
    int used = snprintf(text, ROOM, "[");
    for (int i = 0; i < tensor->rank && used < ROOM; i++)
        used += snprintf(text + used, ROOM - used, "%s%" PRId64, i ? ", " : "", tensor->shape[i]);
    memcpy(text + strlen(text), "]", 2);
}

mr_name mr_make_name(const char *format, ...)
{
    mr_name made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}
