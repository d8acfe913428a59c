/* Runs a list of cases on the device under test and on the CPU, with the same seeded inputs.
 *
 *   MILLRACE_TEST_DEVICE     the device under test: "cuda" unless set; "cpu" debugs the cases
 *   MILLRACE_TEST_CUDA_ARCH  as --cuda-arch
 *   MILLRACE_TEST_FILTER     names to run, with * and ?; several patterns are joined by commas
 *
 * Every case is prepared before any runs, so that the kernels compile side by side. */
#pragma once

#include "backend/backend.h"
#include "base/memory.h"
#include "check.h"

/* Any byte of it, repeated, is a NaN in each of our floating-point types. */
#define POISON 0xFF

/* Devices, by their place in trial.sides. The last two force a form of attention. */
enum { REFERENCE, TESTED, TESTED_DIRECT, TESTED_SPLIT, MAX_SIDES };
enum { SPLIT_PARTITION = 64 };

typedef struct trial trial;

typedef struct side {
    trial *trial;
    mr_device *device;
    const char *name;
    struct holding *holdings; /* what the case has on the device */
} side;

/* One case. Whatever it takes through the functions below is released when it ends. */
struct trial {
    const char *name;
    const void *spec; /* its entry in the list */
    void *state;      /* the case's own */
    uint64_t seed;    /* from the name, so that a filter changes no inputs */
    side sides[MAX_SIDES];
    int n_sides;
    mr_arena arena;
    mr_error refusal; /* the first failure to prepare */
    int n_complaints;
};

typedef struct case_list {
    const void *specs; /* each begins with its name, a const char * */
    size_t count, stride;
    void (*prepare)(trial *t);
    void (*check)(trial *t);
    bool every_form; /* run on all sides rather than the first two */
} case_list;

#define CASES(array) .specs = (array), .count = MR_COUNT(array), .stride = sizeof *(array)

/* The whole of main(). A fault that spoils the device restarts the program at the next case. */
int run_trials(char **argv, const case_list *lists, size_t n_lists);

/* Prints a failure at once, under the case's name. The case goes on, and fails at its end. */
void complain(trial *t, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Calls the side's back end, whose arguments may use `&err`. A failure ends the case. */
#define ON(s, call)                                                                                \
    do {                                                                                           \
        mr_error err = {0};                                                                        \
        if ((s)->device->backend->call != MR_OK) abandon((s), #call, &err);                        \
    } while (0)
_Noreturn void abandon(side *s, const char *call, const mr_error *err);

void *host_array(trial *t, size_t count, size_t size); /* zeroed */
float *random_floats(trial *t, size_t count, float mean, float deviation);
float random_between(trial *t, float low, float high);
int32_t *random_order(trial *t, int32_t count);
void *narrowed(trial *t, const float *values, size_t count, mr_float_type type);
float *widened(trial *t, const void *values, size_t count, mr_float_type type);

mr_prepared *prepare_op(side *s, const mr_op *op, const mr_limits *limits);
mr_sampler *prepare_sampler(side *s, int32_t vocabulary, int32_t max_samples);

/* Device memory between guards of poison. It holds `data`, or poison if that is NULL. */
void *put(side *s, const void *data, size_t size);
/* The same, at the end of `distance` bytes of mapped memory. NULL if the device has too little. */
void *put_far(side *s, size_t distance, const void *data, size_t size);
/* Reads what put() gave, and complains if its guards have changed. */
void *fetch(side *s, const void *memory, size_t size, const char *what);
float *fetch_floats(side *s, const void *memory, size_t count, mr_float_type type,
                    const char *what);
void release_holdings(side *s);

/* The largest relative error of one rounding. */
double roundoff(mr_float_type type);

/* How far two correct results may lie apart. */
typedef struct tolerance {
    /* The type of the result: each side rounds to it, so they may differ by one step. */
    mr_float_type type;
    /* What earlier roundings add, as a share of a row's root mean square. They are many and
     * independent, so a single element is allowed eight times as much. */
    double noise;
} tolerance;

/* Complains, with the worst element, unless every row and every element agree. A NaN never does. */
void compare_rows(side *s, const char *what, const float *ours, const float *reference, size_t rows,
                  size_t width, tolerance allowed);
void compare_bytes(side *s, const char *what, const void *ours, const void *reference, size_t size);
