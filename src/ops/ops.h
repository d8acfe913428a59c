/* The handles of millrace_ops.h. This layer checks what callers give it, and turns that into the
 * operators of program/op.h, which the back ends trust. */
#pragma once

#include "backend/backend.h"
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/sized.h"
#include "millrace_ops.h"

struct mr_context {
    mr_device *device;
    char *cache_dir;
    struct mr_shared_file *files; /* a list of those that are open */
    bool preparing;               /* finish_preparing() is due */
    bool timing;                  /* inside the work of mr_context_time() */
    mr_error failure;             /* of finish_preparing(), after which nothing may run */
};

/* Fails if the context has failed, or may now only run operators. */
mr_status mr_context_check(const mr_context *context, mr_error *err);
mr_status mr_context_finish_preparing(mr_context *context, mr_error *err);

mr_status mr_dtype_type(mr_float_type *type, mr_dtype dtype, mr_error *err);

/* A file is opened once, however many matrices lie in it. */
typedef struct mr_shared_file mr_shared_file;

/* Gives a range of a file, valid until `*file` is dropped. */
mr_status mr_context_hold_range(mr_span *span, mr_shared_file **file, mr_context *context,
                                const char *path, uint64_t offset, uint64_t length, mr_error *err);
void mr_context_drop_file(mr_context *context, mr_shared_file *file); /* accepts NULL */

struct mr_matrix {
    mr_context *context;
    mr_weight weight;
    const float *bias; /* [weight.rows], or NULL */
    char format[64];
    mr_arena arena;
    mr_shared_file **files;
    size_t n_files;
};

/* The public name of a scheme, which is MR_QUANTIZER_NONE if it has no stand-alone form. */
mr_quantizer mr_scheme_quantizer(mr_input_scheme scheme);

struct mr_plan {
    mr_context *context;
    int32_t n_pages, block_size;
    mr_batch batch;   /* empty until a step is set */
    int32_t longest;  /* sequence, in tokens */
    int64_t conflict; /* a cache slot that two tokens share, or -1: readers may, writers may not */
    void *memory;     /* the step, on the device */
    size_t capacity;  /* bytes */
};

struct mr_operator {
    mr_context *context;
    mr_op op;
    mr_limits limits;
    mr_prepared *prepared;
    mr_arena arena; /* what `op` points to */
};

/* Fills in an operator's `op` and `limits` from a caller's options. */
typedef mr_status mr_describe(mr_operator *self, const void *options, mr_error *err);
mr_status mr_operator_prepare(mr_operator **out, mr_context *context, mr_describe *describe,
                              const void *options, mr_error *err);

/* Parts of a description. Arrays are copied into the operator. */
mr_status mr_describe_types(mr_operator *self, mr_dtype dtype, mr_error *err);
mr_status mr_describe_floats(const float **out, mr_operator *self, const float *values,
                             int32_t count, mr_error *err);
mr_status mr_describe_norm(mr_rmsnorm *out, mr_operator *self, const mr_rms_norm *norm,
                           int32_t width, mr_error *err);
mr_status mr_describe_gate(mr_glu *out, mr_gating gating, mr_error *err);

/* Gives `value`, or `fallback` if that is 0, having checked that it lies in 1 to 2^24. */
mr_status mr_read_count(int32_t *out, int32_t value, int32_t fallback, const char *name,
                        mr_error *err);
