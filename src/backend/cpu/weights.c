/* The weights that operators hold. Stored ones are read into memory; random ones are made here. */
#include <assert.h>

#include "backend/cpu/cpu.h"
#include "base/error.h"
#include "base/memory.h"

typedef struct mr_cpu_weight {
    const mr_weight *original;
    uint8_t *random_elements; /* of all the weights, if they are random */
    size_t borrowed;          /* bytes */
    mr_arena arena;           /* what was read from files */
    int n_holders;
    struct mr_cpu_weight *next;
    mr_weight weights[];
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
    float scale = weight->scales.data ? mr_float_at(weight->scales.data, weight->scale_type, 0) : 1;
    if (weight->row_factors) scale *= weight->row_factors[0];
    float bound = sqrtf(3.0f / (float)weight->columns);
    return scale == 0 ? bound : bound / fabsf(scale);
}

/* The experts of an array may have one name, so their places go into the seed. */
static void fill_elements(mr_cpu *cpu, uint8_t *elements, size_t size, const mr_weight *weight,
                          int32_t place)
{
    uint64_t seed =
        weight->name ? mr_hash(place, weight->name, strlen(weight->name)) : (uint64_t)place << 40;
    if (mr_codes[weight->code].is_float) {
        mr_float_type type = mr_codes[weight->code].float_type;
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

static size_t element_bytes(const mr_weight *weight)
{
    return weight->rows * mr_weight_row_bytes(weight);
}

static mr_cpu_weight *entry_of(const mr_weight *held)
{
    return (mr_cpu_weight *)((const char *)held - offsetof(mr_cpu_weight, weights));
}

const mr_weight *mr_cpu_use_weight(mr_cpu *cpu, const mr_weight *held, int32_t index)
{
    mr_cpu_weight *entry = entry_of(held);
    mr_weight *weight = &entry->weights[index];
    if (weight->elements.data) return weight;
    assert(entry->random_elements); /* an array's weights are all stored or all random */
    size_t size = element_bytes(weight);
    uint8_t *elements = entry->random_elements + index * size;
    fill_elements(cpu, elements, size, weight, index);
    weight->elements = (mr_span){.data = elements, .size = size};
    return weight;
}

static void free_entry(mr_cpu *cpu, mr_cpu_weight *entry)
{
    mr_cpu_release(&cpu->device, entry->random_elements);
    mr_arena_release(&entry->arena);
    mr_free(entry);
}

static mr_status add_weights(mr_cpu_weight **out, mr_cpu *cpu, const mr_weight *weights,
                             int32_t count, mr_error *err)
{
    void *elements = NULL;
    size_t own = mr_span_exists(weights->elements) ? 0 : count * element_bytes(weights);
    if (own) MR_TRY(mr_cpu_allocate(&elements, &cpu->device, own, err));
    mr_cpu_weight *entry = mr_alloc(1, sizeof *entry + count * sizeof *weights);
    if (!entry) {
        mr_cpu_release(&cpu->device, elements);
        return mr_fail_memory(err);
    }
    *entry =
        (mr_cpu_weight){.original = weights, .random_elements = elements, .next = cpu->weights};
    for (int32_t i = 0; i < count; i++) {
        entry->weights[i] = weights[i];
        entry->borrowed += mr_weight_bytes(&weights[i]);
        mr_status status =
            mr_weight_make_resident(&entry->weights[i], &entry->arena, cpu->pool, err);
        if (status == MR_OK) continue;
        free_entry(cpu, entry);
        return status;
    }
    entry->borrowed -= own;
    cpu->borrowed += entry->borrowed;
    *out = cpu->weights = entry;
    return MR_OK;
}

mr_status mr_cpu_hold_weights(const mr_weight **weights, int32_t count, mr_cpu *cpu, mr_error *err)
{
    mr_cpu_weight *entry = cpu->weights;
    while (entry && entry->original != *weights) entry = entry->next;
    if (!entry) MR_TRY(add_weights(&entry, cpu, *weights, count, err));
    entry->n_holders++;
    *weights = mr_cpu_use_weight(cpu, entry->weights, 0);
    return MR_OK;
}

void mr_cpu_drop_weights(mr_cpu *cpu, const mr_weight *held)
{
    mr_cpu_weight *entry = entry_of(held), **link = &cpu->weights;
    if (--entry->n_holders > 0) return;
    while (*link != entry) link = &(*link)->next;
    *link = entry->next;
    cpu->borrowed -= entry->borrowed;
    free_entry(cpu, entry);
}
