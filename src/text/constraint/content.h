/* What a chat's "response_format" or "structured_outputs" asks of a reply that is not a call. */
#pragma once

#include "text/constraint/schema/schema.h"

typedef enum mr_content_kind {
    MR_CONTENT_JSON,
    MR_CONTENT_REGEX,
    MR_CONTENT_CHOICE,
    MR_CONTENT_GRAMMAR,
    MR_CONTENT_STRUCTURAL_TAG,
} mr_content_kind;

typedef struct mr_content {
    mr_content_kind kind;
    json_t *source;    /* a reference to the schema, regex and so on; NULL for free text */
    const char *field; /* of the chat, for messages; or NULL */
    bool is_compact;   /* JSON has no white space between its tokens */
} mr_content;

/* Release `out->source` even after a failure. */
mr_status mr_content_read(mr_content *out, const json_t *chat, mr_error *err);

/* Builds the grammar of content that is not free, up to the end of the reply. */
int32_t mr_content_write(mr_schema_compiler *compiler, const mr_content *content);

/* As mr_schema_compile(), within the limit on a schema's length. */
int32_t mr_content_write_json(mr_schema_compiler *compiler, const json_t *schema,
                              const mr_call_syntax *syntax, int32_t next);
