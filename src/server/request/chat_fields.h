/* The fields of a request that the library reads as a chat. */
#pragma once

#include "millrace.h"

extern const char *const API_CHAT_FIELDS[]; /* ends with NULL */

/* The "param" for an error of mr_chat_create() or mr_chat_create_constraint(), whose message begins
 * with the field at fault if there is one. */
const char *api_refused_field(const mr_error *err, const char *otherwise);
