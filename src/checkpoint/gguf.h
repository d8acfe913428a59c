/* A GGUF file, or a split set of them: typed keys, and one table of tensors. */
#pragma once

#include "checkpoint/gguf/header.h"

typedef struct mr_gguf mr_gguf;

/* Opens the file and any other parts of its set, and checks their headers. */
mr_status mr_gguf_open(mr_gguf **out, const char *path, mr_error *err);
void mr_gguf_free(mr_gguf *gguf);

const char *mr_gguf_path(const mr_gguf *gguf); /* of the first part, for messages */

/* Under GGUF's names. A shape is listed slowest first, as in safetensors, and a dtype is the name
 * of the tensor's type: "F16", "Q4_K", ... */
const mr_tensor_table *mr_gguf_tensors(const mr_gguf *gguf);

/* All keys, sorted. */
const mr_gguf_value *mr_gguf_values(const mr_gguf *gguf, size_t *count);
const mr_gguf_value *mr_gguf_find(const mr_gguf *gguf, const char *key); /* or NULL */

/* These leave `*out` as it is if the key is absent, and fail if it has another kind of value. */
mr_status mr_gguf_integer(int64_t *out, const mr_gguf *gguf, const char *key, mr_error *err);
mr_status mr_gguf_real(double *out, const mr_gguf *gguf, const char *key, mr_error *err);
mr_status mr_gguf_bool(bool *out, const mr_gguf *gguf, const char *key, mr_error *err);
mr_status mr_gguf_text(mr_gguf_string *out, const mr_gguf *gguf, const char *key, mr_error *err);
mr_status mr_gguf_array(const mr_gguf_value **out, const mr_gguf *gguf, const char *key,
                        mr_gguf_kind kind, mr_error *err);
