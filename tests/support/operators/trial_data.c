/* A case's arrays, on the host and on its devices, and their comparison. */
#include "trial.h"

#include <stdlib.h>

/* Wide enough to catch a row too many, and 16 bytes off the alignment that allocators give, since
 * operands are promised no more. */
enum { GUARD_BYTES = 4096 + 16 };

typedef struct holding {
    struct holding *next;
    void *memory;
    mr_region region;
    mr_prepared *prepared;
    mr_sampler *sampler;
} holding;

void *host_array(trial *t, size_t count, size_t size)
{
    void *array = mr_arena_alloc(&t->arena, count, size);
    if (!array) fail_test(t->name, "out of host memory");
    return array;
}

float *random_floats(trial *t, size_t count, float mean, float deviation)
{
    float *values = host_array(t, count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = mean + deviation * random_normal(&t->seed);
    return values;
}

float random_between(trial *t, float low, float high)
{
    return low + (high - low) * (float)random_below(&t->seed, 1 << 24) / (1 << 24);
}

int32_t *random_order(trial *t, int32_t count)
{
    int32_t *order = host_array(t, count, sizeof *order);
    for (int32_t i = 0; i < count; i++) {
        uint32_t other = random_below(&t->seed, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

void *narrowed(trial *t, const float *values, size_t count, mr_float_type type)
{
    void *narrow = host_array(t, count, mr_float_size(type));
    mr_narrow(narrow, type, values, count);
    return narrow;
}

float *widened(trial *t, const void *values, size_t count, mr_float_type type)
{
    float *wide = host_array(t, count, sizeof *wide);
    mr_widen(wide, values, type, count);
    return wide;
}

static holding *hold(side *s)
{
    holding *h = host_array(s->trial, 1, sizeof *h);
    h->next = s->holdings;
    return s->holdings = h;
}

void release_holdings(side *s)
{
    const mr_backend *backend = s->device->backend;
    for (holding *h = s->holdings; h; h = h->next) {
        if (h->memory) backend->release(s->device, h->memory);
        if (h->region.base) backend->release_region(&h->region, s->device);
        if (h->prepared) backend->free_prepared(s->device, h->prepared);
        if (h->sampler) backend->free_sampler(s->device, h->sampler);
    }
    s->holdings = NULL;
}

static mr_error *first_refusal(side *s)
{
    return s->trial->refusal.status == MR_OK ? &s->trial->refusal : NULL;
}

mr_prepared *prepare_op(side *s, const mr_op *op, const mr_limits *limits)
{
    holding *h = hold(s);
    s->device->backend->prepare(&h->prepared, s->device, op, limits, first_refusal(s));
    return h->prepared;
}

mr_sampler *prepare_sampler(side *s, int32_t vocabulary, int32_t max_samples)
{
    holding *h = hold(s);
    s->device->backend->prepare_sampler(&h->sampler, s->device, vocabulary, max_samples,
                                        first_refusal(s));
    return h->sampler;
}

static void *fill_guarded(side *s, char *memory, const void *data, size_t size)
{
    char *image = host_array(s->trial, size + 2 * GUARD_BYTES, 1);
    memset(image, POISON, size + 2 * GUARD_BYTES);
    if (data) memcpy(image + GUARD_BYTES, data, size);
    ON(s, copy_in(s->device, memory, image, size + 2 * GUARD_BYTES, &err));
    return memory + GUARD_BYTES;
}

void *put(side *s, const void *data, size_t size)
{
    holding *h = hold(s);
    ON(s, allocate(&h->memory, s->device, size + 2 * GUARD_BYTES, &err));
    return fill_guarded(s, h->memory, data, size);
}

void *put_far(side *s, size_t distance, const void *data, size_t size)
{
    mr_region *region = &hold(s)->region;
    size_t end = distance + size + GUARD_BYTES;
    ON(s, reserve_region(region, s->device, end, &err));
    mr_error why = {0};
    mr_status status = s->device->backend->grow_region(region, s->device, end, &why);
    if (status == MR_ERR_MEMORY) return NULL;
    if (status != MR_OK) abandon(s, "grow_region", &why);
    return fill_guarded(s, region->base + distance - GUARD_BYTES, data, size);
}

void *fetch(side *s, const void *memory, size_t size, const char *what)
{
    uint8_t *image = host_array(s->trial, size + 2 * GUARD_BYTES, 1);
    const char *start = (const char *)memory - GUARD_BYTES;
    ON(s, copy_out(s->device, image, start, size + 2 * GUARD_BYTES, &err));
    for (size_t i = 0; i < GUARD_BYTES; i++) {
        bool before = image[GUARD_BYTES - 1 - i] != POISON;
        if (!before && image[GUARD_BYTES + size + i] == POISON) continue;
        complain(s->trial, "%s: %s: a write %zu bytes %s", s->name, what, i + 1,
                 before ? "before the start" : "past the end");
        break;
    }
    return image + GUARD_BYTES;
}

float *fetch_floats(side *s, const void *memory, size_t count, mr_float_type type, const char *what)
{
    return widened(s->trial, fetch(s, memory, count * mr_float_size(type), what), count, type);
}

double roundoff(mr_float_type type)
{
    return type == MR_F32 ? 0x1p-24 : type == MR_F16 ? 0x1p-11 : type == MR_BF16 ? 0x1p-8 : 0x1p-4;
}

static double root_mean_square(const float *values, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += (double)values[i] * values[i];
    return sqrt(sum / (double)count);
}

void compare_rows(side *s, const char *what, const float *ours, const float *reference, size_t rows,
                  size_t width, tolerance allowed)
{
    if (!rows || !width) fail_test(what, "there is nothing to compare");
    double row_limit = roundoff(allowed.type) + allowed.noise, worst_row = 0, worst_excess = 0;
    size_t bad_rows = 0, bad = 0, not_finite = 0, first = 0, last = 0, worst = 0;
    for (size_t start = 0; start < rows * width; start += width) {
        double error = relative_error(ours + start, reference + start, width);
        double spread = 8 * allowed.noise * root_mean_square(reference + start, width);
        worst_row = fmax(worst_row, error);
        bad_rows += error > row_limit;
        for (size_t i = start; i < start + width; i++) {
            double difference = fabs((double)ours[i] - reference[i]);
            double limit = (2 * roundoff(allowed.type) + allowed.noise) * fabsf(reference[i]);
            double excess = difference == 0 ? 0 : difference / (limit + spread);
            if (isnan(excess)) excess = INFINITY;
            if (excess > worst_excess) worst_excess = excess, worst = i;
            if (excess <= 1) continue;
            not_finite += !isfinite(ours[i]);
            if (bad++ == 0) first = i;
            last = i;
        }
    }
    if (!bad && !bad_rows) return;
    complain(s->trial,
             "%s: %s: error %.3g (limit %.3g) and %zu of %zu rows over it; %zu of %zu elements "
             "off, %zu not finite, from [%zu][%zu] to [%zu][%zu]; worst [%zu][%zu] is %g, not %g",
             s->name, what, worst_row, row_limit, bad_rows, rows, bad, rows * width, not_finite,
             first / width, first % width, last / width, last % width, worst / width, worst % width,
             ours[worst], reference[worst]);
}

void compare_bytes(side *s, const char *what, const void *ours, const void *reference, size_t size)
{
    const uint8_t *a = ours, *b = reference;
    size_t bad = 0, first = 0;
    for (size_t i = 0; i < size; i++)
        if (a[i] != b[i] && bad++ == 0) first = i;
    if (bad)
        complain(s->trial, "%s: %s: %zu of %zu bytes differ; byte %zu is 0x%02x, not 0x%02x",
                 s->name, what, bad, size, first, a[first], b[first]);
}
