/* Named tensors as a file stores them, and tables of them. */
#pragma once

#include "checkpoint/weight.h"

#define MR_MAX_RANK 8

/* The name of a tensor or module that a model asks for. It is made of our own strings, so it fits.
 */
typedef struct mr_name {
    char text[160];
} mr_name;

mr_name mr_make_name(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef struct mr_tensor {
    const char *name;
    const char *dtype; /* as safetensors spells it: "BF16", "F8_E4M3", "I32", ... */
    int rank;
    int64_t shape[MR_MAX_RANK];
    mr_span bytes;
} mr_tensor;

/* Tensors sorted by name. */
typedef struct mr_tensor_table {
    const mr_tensor *tensors;
    size_t count;
} mr_tensor_table;

/* Puts tensors in the order of a table. */
void mr_tensors_sort(mr_tensor *tensors, size_t count);

const mr_tensor *mr_tensor_find(const mr_tensor_table *table, const char *name); /* or NULL */

/* The tensors whose names start with `opening`; none if `table` is NULL. */
mr_tensor_table mr_tensors_under(const mr_tensor_table *table, const char *opening);

int64_t mr_tensor_count(const mr_tensor *tensor);
bool mr_tensor_is(const mr_tensor *tensor, const char *dtype); /* false for NULL */
bool mr_tensor_is_plain(const mr_tensor *tensor);              /* F32, BF16 or F16; likewise */
mr_float_type mr_tensor_type(const mr_tensor *tensor);         /* of floats; U8 counts as E8M0 */

/* Whether the tensor holds one of our floating-point types, and which. */
bool mr_tensor_float_type(mr_float_type *type, const mr_tensor *tensor);

/* Writes "[2, 3]". */
void mr_tensor_shape_text(char text[128], const mr_tensor *tensor);
