/* Renders a conversation without losing any of it, or fails and names the message or tool that the
 * template rejects or drops. */
#pragma once

#include "text/chat/variant.h"

/* Fills the empty `out`, which the caller releases even after a failure. */
mr_status mr_render_lossless(mr_marked_text *out, mr_rendering *rendering, const json_t *chat,
                             mr_error *err);
