/* A table that is too large for a GPU, and of which a token reads only a few rows. It stays in host
 * memory, whatever the device. */
#pragma once

#include "checkpoint/source.h"

/* value = element * scale. */
typedef struct mr_host_table {
    int64_t rows;
    int32_t columns;
    mr_float_type type; /* f32, bf16, f16 or E4M3 */
    float scale;
    const mr_span *pieces; /* the rows, in order; NULL if they are random */
    int32_t n_pieces;
    const void *held; /* the CPU back end's copy */
} mr_host_table;

static inline size_t mr_host_table_row_bytes(const mr_host_table *table)
{
    return table->columns * mr_float_size(table->type);
}

/* Row r is held as row r modulo this, so that a random table costs little. */
static inline int64_t mr_host_table_held_rows(const mr_host_table *table)
{
    enum { RANDOM_ROWS = 65521 };
    return table->pieces ? table->rows : MR_MIN(table->rows, (int64_t)RANDOM_ROWS);
}

static inline size_t mr_host_table_held_bytes(const mr_host_table *table)
{
    return mr_host_table_held_rows(table) * mr_host_table_row_bytes(table);
}

typedef struct mr_host_table_request {
    mr_name module;
    int64_t rows;
    int32_t columns;
    int64_t first_kept, n_kept; /* rows */
} mr_host_table_request;

/* Finds a table, which is stored whole or as the row ranges "shard_0", "shard_1" and so on, and
 * gives the kept rows. They count among the source's parameters, but not among its bytes. */
mr_status mr_source_host_table(mr_host_table *out, mr_source *source,
                               const mr_host_table_request *request);

/* Reads `count` held rows, from `first` on, to their place in `held`. `pool` may be NULL. */
mr_status mr_host_table_read(void *held, const mr_host_table *table, int64_t first, int64_t count,
                             mr_pool *pool, mr_error *err);
