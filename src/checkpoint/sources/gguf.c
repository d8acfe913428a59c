/* The source of weights in a GGUF file. */
#include "checkpoint/source.h"

mr_status mr_source_open_gguf(mr_source *source, const mr_gguf *gguf)
{
    return mr_fail(source->err, MR_ERR_UNSUPPORTED,
                   "%s: its architecture is not one that Millrace runs", mr_gguf_path(gguf));
}
