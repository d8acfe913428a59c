#include "base/sized.h"

#include "base/error.h"
#include "base/numbers.h"

enum { LARGEST_PUBLIC_STRUCT = 4096 };

static mr_status read_size(size_t *size, const void *theirs, mr_error *err)
{
    memcpy(size, theirs, sizeof *size);
    if (*size >= sizeof *size && *size <= LARGEST_PUBLIC_STRUCT) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "a struct's size field is %zu; set it to sizeof the struct", *size);
}

mr_status mr_read_options(void *ours, size_t size, const void *theirs, mr_error *err)
{
    memset(ours, 0, size);
    if (theirs) {
        size_t given;
        MR_TRY(read_size(&given, theirs, err));
        for (size_t i = size; i < given; i++)
            if (((const char *)theirs)[i])
                return mr_fail(err, MR_ERR_UNSUPPORTED,
                               "an option is set that needs a newer Millrace than " MR_VERSION);
        memcpy(ours, theirs, MR_MIN(size, given));
    }
    memcpy(ours, &size, sizeof size);
    return MR_OK;
}

mr_status mr_write_sized(void *theirs, const void *ours, size_t size, mr_error *err)
{
    size_t given;
    MR_TRY(read_size(&given, theirs, err));
    memset(theirs, 0, given);
    memcpy(theirs, ours, MR_MIN(size, given));
    memcpy(theirs, &given, sizeof given);
    return MR_OK;
}
