#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/checkpoint.h"

static int compare_name(const void *name, const void *tensor)
{
    return strcmp(name, ((const mr_tensor *)tensor)->name);
}

const mr_tensor *mr_tensor_find(const mr_tensor_table *table, const char *name)
{
    if (table->count == 0) return NULL;
    return bsearch(name, table->tensors, table->count, sizeof(mr_tensor), compare_name);
}

bool mr_tensor_float_type(mr_float_type *type, const mr_tensor *tensor)
{
    static const char *const dtypes[] = {
        [MR_F32] = "F32",      [MR_BF16] = "BF16",    [MR_F16] = "F16",
        [MR_E4M3] = "F8_E4M3", [MR_E5M2] = "F8_E5M2", [MR_E8M0] = "F8_E8M0",
    };
    for (size_t i = 0; i < MR_COUNT(dtypes); i++) {
        if (strcmp(tensor->dtype, dtypes[i]) != 0) continue;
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
