/* The weights that operators hold. Real ones are read where they lie; random ones are made here. */
#include "backend/cpu/cpu.h"
#include "base/error.h"
#include "base/memory.h"

typedef struct mr_cpu_weight {
    mr_weight weight;
    const mr_weight *original;
    void *random_elements;
    int n_holders;
    struct mr_cpu_weight *next;
} mr_cpu_weight;

/* ---- Random values --------------------------------------------------------------------------- */

enum { FILL_BLOCK = 4096 };

typedef struct fill_job {
    char *to;
    mr_float_type type;
    size_t count;
    float bound;
    uint64_t seed;
} fill_job;

static void fill_block(void *context, size_t index, int worker)
{
    (void)worker;
    const fill_job *job = context;
    size_t first = index * FILL_BLOCK;
    float values[FILL_BLOCK];
    for (size_t i = 0; i < FILL_BLOCK; i += 4) {
        uint64_t bits = mr_mix(job->seed + first + i);
        for (int j = 0; j < 4; j++)
            values[i + j] = (float)(int16_t)(bits >> 16 * j) * 0x1p-15f * job->bound;
    }
    mr_narrow(job->to + first * mr_float_size(job->type), job->type, values,
              MR_MIN(job->count - first, (size_t)FILL_BLOCK));
}

void mr_cpu_fill_random(mr_cpu *cpu, void *to, mr_float_type type, size_t count, float bound,
                        uint64_t seed)
{
    /* A sixteenth short of the bound, so that not even E4M3 rounds up to it. */
    fill_job job = {to, type, count, bound * 0.9375f, mr_mix(seed)};
    mr_pool_run(cpu->pool, MR_DIVIDE_UP(count, FILL_BLOCK), fill_block, &job);
}

/* The bound on elements that gives values a deviation of about 1 / sqrt(columns). */
static float element_bound(const mr_weight *weight)
{
    float scale = 1;
    if (weight->scales) mr_widen(&scale, weight->scales, weight->scale_type, 1);
    if (weight->row_factors) scale *= weight->row_factors[0];
    float bound = sqrtf(3.0f / (float)weight->columns);
    return scale == 0 ? bound : bound / fabsf(scale);
}

static void fill_elements(mr_cpu *cpu, uint8_t *elements, size_t size, const mr_weight *weight)
{
    static const mr_float_type TYPES[] = {[MR_CODE_F32] = MR_F32,
                                          [MR_CODE_BF16] = MR_BF16,
                                          [MR_CODE_F16] = MR_F16,
                                          [MR_CODE_E4M3] = MR_E4M3,
                                          [MR_CODE_E5M2] = MR_E5M2};
    uint64_t seed = weight->name ? mr_hash(0, weight->name, strlen(weight->name)) : 0;
    if (weight->code < MR_COUNT(TYPES)) {
        mr_float_type type = TYPES[weight->code];
        mr_cpu_fill_random(cpu, elements, type, size / mr_float_size(type), element_bound(weight),
                           seed);
        return;
    }
    /* Any bits are a value in the other codes, whose scales were chosen for their whole range. */
    for (size_t at = 0; at < size; at += sizeof seed) {
        uint64_t bits = mr_mix(seed + at);
        memcpy(elements + at, &bits, MR_MIN(sizeof bits, size - at));
    }
}

/* ---- Holding --------------------------------------------------------------------------------- */

static size_t borrowed_bytes(const mr_cpu_weight *held)
{
    size_t own = held->random_elements ? held->weight.elements.size : 0;
    return mr_weight_bytes(&held->weight) - own;
}

static mr_status add_weight(mr_cpu_weight **out, mr_cpu *cpu, const mr_weight *weight,
                            mr_error *err)
{
    void *elements = NULL;
    size_t size = weight->rows * mr_weight_row_bytes(weight);
    if (!weight->elements.data) MR_TRY(mr_cpu_allocate(&elements, &cpu->device, size, err));
    mr_cpu_weight *held = mr_alloc(1, sizeof *held);
    if (!held) {
        mr_cpu_release(&cpu->device, elements);
        return mr_fail_memory(err);
    }
    *held = (mr_cpu_weight){
        .weight = *weight, .original = weight, .random_elements = elements, .next = cpu->weights};
    if (elements) {
        fill_elements(cpu, elements, size, weight);
        held->weight.elements = (mr_span){.data = elements, .size = size};
    }
    cpu->borrowed += borrowed_bytes(held);
    *out = cpu->weights = held;
    return MR_OK;
}

mr_status mr_cpu_hold_weight(const mr_weight **weight, mr_cpu *cpu, mr_error *err)
{
    mr_cpu_weight *held = cpu->weights;
    while (held && held->original != *weight) held = held->next;
    if (!held) MR_TRY(add_weight(&held, cpu, *weight, err));
    held->n_holders++;
    *weight = &held->weight;
    return MR_OK;
}

void mr_cpu_drop_weight(mr_cpu *cpu, const mr_weight *held)
{
    mr_cpu_weight **link = &cpu->weights;
    while (&(*link)->weight != held) link = &(*link)->next;
    mr_cpu_weight *entry = *link;
    if (--entry->n_holders > 0) return;
    *link = entry->next;
    cpu->borrowed -= borrowed_bytes(entry);
    mr_cpu_release(&cpu->device, entry->random_elements);
    mr_free(entry);
}
