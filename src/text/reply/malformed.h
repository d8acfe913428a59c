/* Ends the arguments of a call that proved unreadable after some of them had been sent.
 *
 * What was sent cannot be taken back, and may be wrong: half of a command, say. So the object is
 * completed with each of its keys once more, with a value that no tool accepts, and then with the
 * model's own text. JSON parsers keep the last value of a key, or refuse the object:
 *
 *   {"command": "echo ", "command": {"malformed": true}, "malformed_arguments": "{\"command..."} */
#pragma once

#include "text/slice.h"

/* `json` is the start of an object, which lacks only closing quotes and brackets. `parameters` is
 * the tool's schema or NULL; its keys stand in if `json` has none. */
void mr_end_malformed(mr_buffer *json, const json_t *parameters, mr_slice written);
