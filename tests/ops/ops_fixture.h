/* For tests of millrace_ops.h, which see nothing but the public headers. Each runs on the CPU and
 * on a GPU, and whatever it takes through these functions is released when it ends. */
#pragma once

#include "check.h"
#include "millrace_ops.h"

typedef struct fixture {
    const char *device;
    char folder[64]; /* empty at the start */
    mr_context *context;
    uint64_t seed;
    struct owned *owned;
} fixture;

/* Entries for a cmocka list. */
#define ON_DEVICE(test, device)                                                                    \
    {                                                                                              \
#test "_on_" device, test, make_fixture, free_fixture, device                              \
    }
#define ON_BOTH(test) ON_DEVICE(test, "cpu"), ON_DEVICE(test, "cuda")
int make_fixture(void **state);
int free_fixture(void **state);

/* Opens the context, or skips the test if its device is missing. */
fixture *begin(void **state, mr_tuning tuning);
/* Releases the context and all that was made. */
void end(fixture *f);

void *scratch(fixture *f, size_t size);                     /* zeroed host memory */
void *to_device(fixture *f, const void *data, size_t size); /* NaN bytes if `data` is NULL */
void *to_host(fixture *f, const void *memory, size_t size);

/* Values are rounded to bf16 in place. */
void *bf16_to_device(fixture *f, float *values, size_t count);
float *bf16_to_host(fixture *f, const void *memory, size_t count);
float *normal_values(fixture *f, size_t count, float mean, float deviation);
float e4m3_value(uint8_t code);

/* These fill in the size of their options. */
mr_matrix *make_matrix(fixture *f, mr_matrix_options options);
mr_plan *make_plan(fixture *f, int32_t n_pages, int32_t block_size);
mr_operator *make_linear(fixture *f, mr_linear_options options);
mr_operator *make_rows(fixture *f, mr_rows_options options);
mr_operator *make_cache_write(fixture *f, mr_attention_options options);
mr_operator *make_attention(fixture *f, mr_attention_options options);
mr_status try_run(mr_operator *op, mr_operator_arguments arguments, mr_error *err);
#define must_run(op, ...) assert_ok(try_run((op), (mr_operator_arguments){__VA_ARGS__}, &err))

/* Runs a linear on bf16 rows. */
float *multiply(fixture *f, mr_operator *linear, float *input, int32_t n_tokens, int32_t columns,
                int32_t rows);

/* Fails, with the figure, unless the relative error is at most `limit`. */
void assert_close(const float *ours, const float *reference, size_t count, double limit);

/* Has cmocka run only the tests that MILLRACE_TEST_FILTER names, if it is set. */
void apply_name_filter(void);
