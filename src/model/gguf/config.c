#include "model/gguf/config.h"

#include "base/error.h"

mr_status mr_gguf_config(json_t **out, const mr_gguf *gguf, mr_error *err)
{
    *out = NULL;
    return mr_fail(err, MR_ERR_UNSUPPORTED, "%s: its architecture is not one that Millrace runs",
                   mr_gguf_path(gguf));
}
