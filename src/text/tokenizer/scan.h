/* A fast scanner for the two large parts of tokenizer.json, "vocab" and "merges", which builds no
 * JSON tree. A general parser would spend most of the start-up time on their several hundred
 * thousand strings. */
#pragma once

#include "millrace.h"
#include "text/slice.h"

typedef struct mr_tokenizer_file {
    json_t *settings;       /* the whole document, with null in place of these two: */
    mr_slice vocab, merges; /* unparsed JSON; empty if absent */
} mr_tokenizer_file;

/* The caller releases `settings`. `path` is for messages. */
mr_status mr_tokenizer_file_parse(mr_tokenizer_file *out, mr_slice text, const char *path,
                                  mr_error *err);

/* Each of these skips white space, and takes a thing from the front of `json` if it is there. */
bool mr_scan_byte(mr_slice *json, char byte);
bool mr_scan_number(int32_t *out, mr_slice *json, int32_t limit); /* whole, and below `limit` */
bool mr_scan_string(mr_buffer *out, mr_slice *json);              /* appends it, unescaped */
