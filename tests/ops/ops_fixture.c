#include "ops_fixture.h"

#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct owned {
    struct owned *next;
    void *host, *device;
    mr_matrix *matrix;
    mr_plan *plan;
    mr_operator *op;
} owned;

int make_fixture(void **state)
{
    fixture *f = malloc(sizeof *f);
    if (!f) return -1;
    *f = (fixture){.device = *state, .folder = "/tmp/millrace-ops-XXXXXX", .seed = 1};
    *state = f;
    return mkdtemp(f->folder) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int free_fixture(void **state)
{
    fixture *f = *state;
    end(f);
    int result = nftw(f->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(f);
    return result;
}

fixture *begin(void **state, mr_tuning tuning)
{
    fixture *f = *state;
    const char *arch = getenv("MILLRACE_TEST_CUDA_ARCH");
    mr_context_options options = {.size = sizeof options,
                                  .device = f->device,
                                  /* A test of tuning starts without a profile. */
                                  .cache_dir = tuning == MR_TUNING_OFF ? NULL : f->folder,
                                  .cuda_arch = arch ? (int32_t)strtol(arch, NULL, 10) : 0,
                                  .tuning = tuning};
    mr_error why = {0};
    if (mr_context_create(&f->context, &options, &why) == MR_OK) return f;
    if (strcmp(f->device, "cuda") != 0 || access("/dev/nvidiactl", F_OK) == 0)
        fail_test(f->device, why.message);
    print_message("no GPU\n");
    skip();
    abort(); /* not reached */
}

void end(fixture *f)
{
    while (f->owned) {
        owned *o = f->owned;
        f->owned = o->next;
        mr_operator_free(o->op);
        mr_plan_free(o->plan);
        mr_matrix_free(o->matrix);
        mr_context_release(f->context, o->device);
        free(o->host);
        free(o);
    }
    mr_context_free(f->context);
    f->context = NULL;
}

static owned *own(fixture *f)
{
    owned *o = calloc(1, sizeof *o);
    if (!o) abort();
    o->next = f->owned;
    return f->owned = o;
}

void *scratch(fixture *f, size_t size)
{
    void *memory = own(f)->host = calloc(size + 1, 1);
    if (!memory) abort();
    return memory;
}

void *to_device(fixture *f, const void *data, size_t size)
{
    if (!data) data = memset(scratch(f, size), 0xFF, size);
    owned *o = own(f);
    assert_ok(mr_context_allocate(&o->device, f->context, size, &err));
    assert_ok(mr_context_copy_in(f->context, o->device, data, size, &err));
    return o->device;
}

void *to_host(fixture *f, const void *memory, size_t size)
{
    void *copy = scratch(f, size);
    assert_ok(mr_context_copy_out(f->context, copy, memory, size, &err));
    return copy;
}

void *bf16_to_device(fixture *f, float *values, size_t count)
{
    uint16_t *codes = scratch(f, count * sizeof *codes);
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits = (bits + 0x8000) & 0xFFFF0000;
        memcpy(&values[i], &bits, sizeof bits);
        codes[i] = bits >> 16;
    }
    return to_device(f, codes, count * sizeof *codes);
}

float *bf16_to_host(fixture *f, const void *memory, size_t count)
{
    const uint16_t *codes = to_host(f, memory, count * sizeof *codes);
    float *values = scratch(f, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        memcpy(&values[i], &(uint32_t){(uint32_t)codes[i] << 16}, sizeof *values);
    return values;
}

float *normal_values(fixture *f, size_t count, float mean, float deviation)
{
    float *values = scratch(f, count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = mean + deviation * random_normal(&f->seed);
    return values;
}

float e4m3_value(uint8_t code)
{
    int exponent = code >> 3 & 15, fraction = code & 7;
    float size = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
    return code & 0x80 ? -size : size;
}

mr_matrix *make_matrix(fixture *f, mr_matrix_options options)
{
    options.size = sizeof options;
    assert_ok(mr_matrix_create(&own(f)->matrix, f->context, &options, &err));
    return f->owned->matrix;
}

mr_plan *make_plan(fixture *f, int32_t n_pages, int32_t block_size)
{
    assert_ok(mr_plan_create(&own(f)->plan, f->context, n_pages, block_size, &err));
    return f->owned->plan;
}

mr_operator *make_linear(fixture *f, mr_linear_options options)
{
    options.size = sizeof options;
    assert_ok(mr_linear_prepare(&own(f)->op, f->context, &options, &err));
    return f->owned->op;
}

mr_operator *make_rows(fixture *f, mr_rows_options options)
{
    options.size = sizeof options;
    assert_ok(mr_rows_prepare(&own(f)->op, f->context, &options, &err));
    return f->owned->op;
}

mr_operator *make_cache_write(fixture *f, mr_attention_options options)
{
    options.size = sizeof options;
    assert_ok(mr_cache_write_prepare(&own(f)->op, f->context, &options, &err));
    return f->owned->op;
}

mr_operator *make_attention(fixture *f, mr_attention_options options)
{
    options.size = sizeof options;
    assert_ok(mr_attention_prepare(&own(f)->op, f->context, &options, &err));
    return f->owned->op;
}

mr_status try_run(mr_operator *op, mr_operator_arguments arguments, mr_error *err)
{
    arguments.size = sizeof arguments;
    return mr_operator_run(op, &arguments, err);
}

float *multiply(fixture *f, mr_operator *linear, float *input, int32_t n_tokens, int32_t columns,
                int32_t rows)
{
    void *x = bf16_to_device(f, input, (size_t)n_tokens * columns);
    void *y = to_device(f, NULL, sizeof(uint16_t) * n_tokens * rows);
    must_run(linear, .n_tokens = n_tokens, .input = x, .output = y);
    return bf16_to_host(f, y, (size_t)n_tokens * rows);
}

void assert_close(const float *ours, const float *reference, size_t count, double limit)
{
    double error = relative_error(ours, reference, count);
    if (error > limit) fail_msg("the relative error is %g, over the limit of %g", error, limit);
}

void apply_name_filter(void)
{
    const char *filter = getenv("MILLRACE_TEST_FILTER");
    if (filter && *filter) cmocka_set_test_filter(filter);
}
