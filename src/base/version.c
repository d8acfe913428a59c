#include "millrace.h"

const char *mr_version(void)
{
    return MR_VERSION;
}
