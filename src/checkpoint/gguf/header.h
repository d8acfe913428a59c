/* The header of one GGUF file: its keys, and where its tensors lie. */
#pragma once

#include "checkpoint/tensor.h"

/* An integer is also taken where a real is wanted. */
typedef enum mr_gguf_kind {
    MR_GGUF_INTEGER,
    MR_GGUF_REAL,
    MR_GGUF_BOOL,
    MR_GGUF_STRING,
} mr_gguf_kind;

typedef struct mr_gguf_value {
    const char *key;
    mr_gguf_kind kind; /* of the value, or of an array's elements */
    bool is_array;
    size_t count;        /* 1 unless it is an array */
    uint32_t type;       /* the format's number for the elements' type */
    const uint8_t *data; /* the elements as stored, whose extent has been checked */
} mr_gguf_value;

/* Any bytes, with no terminator. */
typedef struct mr_gguf_string {
    const char *data;
    size_t length;
} mr_gguf_string;

/* An element of any kind but a string. */
double mr_gguf_number_at(const mr_gguf_value *value, size_t index);

/* Gives the string at `*cursor`, which starts as value->data, and moves on to the next. */
mr_gguf_string mr_gguf_next_string(const uint8_t **cursor);

typedef struct mr_gguf_header {
    mr_gguf_value *values; /* sorted by key */
    size_t n_values;
    mr_tensor *tensors; /* in no order */
    size_t n_tensors;
    uint8_t *bytes; /* which the values point into */
    mr_arena names;
} mr_gguf_header;

/* Reads the header alone, and checks that each tensor has bytes of its own inside the file. `path`
 * is for messages. The header is to be released after a failure too. */
mr_status mr_gguf_header_read(mr_gguf_header *header, mr_span file, const char *path,
                              mr_error *err);
void mr_gguf_header_release(mr_gguf_header *header);

const mr_gguf_value *mr_gguf_header_find(const mr_gguf_header *header, const char *key);
