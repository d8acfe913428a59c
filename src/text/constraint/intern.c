#include "text/constraint/intern.h"

#include "base/numbers.h"

static bool grow_slots(mr_interner *table)
{
    size_t n_slots = MR_MAX(2 * table->n_slots, (size_t)64);
    uint32_t *slots = mr_alloc(n_slots, sizeof *slots);
    if (!slots) return false;
    for (size_t i = 0; i < table->count; i++) {
        size_t slot = table->items[i].hash & (n_slots - 1);
        while (slots[slot]) slot = (slot + 1) & (n_slots - 1);
        slots[slot] = i + 1;
    }
    mr_free(table->slots);
    table->slots = slots;
    table->n_slots = n_slots;
    return true;
}

/* mr_hash() is one chain of multiplications, which is slow for a token mask. So
 * a long key is first folded in independent lanes. */
static uint32_t hash_of(const char *key, size_t size)
{
    uint64_t lanes[8] = {0}, word;
    if (size < sizeof lanes) return mr_hash(0, key, size);
    for (; size >= sizeof lanes; size -= sizeof lanes) {
        for (size_t i = 0; i < MR_COUNT(lanes); i++, key += sizeof word) {
            memcpy(&word, key, sizeof word);
            word = (lanes[i] ^ word) * 0x9E3779B97F4A7C15u;
            lanes[i] = word << 31 | word >> 33;
        }
    }
    return mr_hash(mr_hash(0, lanes, sizeof lanes), key, size);
}

int32_t mr_intern(mr_interner *table, const void *key, size_t size)
{
    if (2 * table->count >= table->n_slots && !grow_slots(table)) return -1;
    uint32_t hash = hash_of(key, size);
    size_t slot = hash & (table->n_slots - 1);
    for (; table->slots[slot]; slot = (slot + 1) & (table->n_slots - 1)) {
        const mr_interned *item = &table->items[table->slots[slot] - 1];
        if (item->hash == hash && item->size == size && (!size || !memcmp(item->key, key, size)))
            return table->slots[slot] - 1;
    }

    const void *copy = mr_arena_copy(&table->keys, key, size);
    if (!copy || !mr_reserve(&table->items, &table->capacity, table->count + 1)) return -1;
    table->items[table->count] = (mr_interned){copy, size, hash, -1};
    table->bytes += size + 2 * sizeof(mr_interned);
    table->slots[slot] = ++table->count;
    return table->count - 1;
}

void mr_interner_release(mr_interner *table)
{
    mr_free(table->items);
    mr_free(table->slots);
    mr_arena_release(&table->keys);
    *table = (mr_interner){0};
}
