#include "checkpoint/dialects/groups.h"

#include "checkpoint/dialects/repack.h"

enum { BAND = 64 }; /* rows in a task */

/* Counts the inputs of each group g into sizes[g + 1]. */
static mr_status count_groups(int32_t *sizes, size_t n_groups, const mr_module *module,
                              const mr_tensor *index, const void *group_of)
{
    for (int32_t input = 0; input < module->weight->columns; input++) {
        uint32_t group = mr_word_at(group_of, input);
        if (group >= n_groups)
            return mr_fail(module->err, MR_ERR_FORMAT,
                           "tensor %s puts input %d in group %d, but there are %zu groups",
                           index->name, input, (int32_t)group, n_groups);
        sizes[group + 1]++;
    }
    return MR_OK;
}

mr_status mr_sort_groups(const int32_t **groups, mr_module *module, const char *suffix)
{
    mr_weight *weight = module->weight;
    mr_arena *arena = module->context->arena;
    const mr_tensor *index;
    *groups = NULL;
    if (!mr_module_peek(module, suffix)) return MR_OK;
    MR_TRY(mr_module_matrix(&index, module, suffix, "I32", weight->columns, 1));

    size_t n_groups = mr_weight_grid_columns(weight);
    int32_t *starts = mr_arena_alloc(arena, n_groups + 1, sizeof *starts);
    int32_t *order = mr_arena_alloc(arena, weight->columns, sizeof *order);
    if (!starts || !order) return mr_fail_memory(module->err);
    const void *group_of;
    MR_TRY(mr_module_view(&group_of, module, index->bytes));
    MR_TRY(count_groups(starts, n_groups, module, index, group_of));

    /* Quantisers normally fill every group but the last. If this one did not, use narrower scale
     * groups, whose width divides every boundary. */
    bool regular = true, sorted = true;
    size_t width = weight->group_columns;
    for (size_t group = 1; group < n_groups; group++) {
        starts[group] += starts[group - 1];
        regular &= (size_t)starts[group] == group * weight->group_columns;
        if (starts[group] < weight->columns) width = mr_gcd(width, starts[group]);
    }
    for (int32_t input = 0; input < weight->columns; input++) {
        int32_t column = starts[mr_word_at(group_of, input)]++;
        order[column] = input;
        sorted &= column == input;
    }
    if (!sorted) weight->permutation = order;
    if (regular) return MR_OK;

    weight->group_columns = width;
    int32_t *stored = mr_arena_alloc(arena, mr_weight_grid_columns(weight), sizeof *stored);
    if (!stored) return mr_fail_memory(module->err);
    for (size_t group = 0; group < mr_weight_grid_columns(weight); group++)
        stored[group] = mr_word_at(group_of, order[group * width]);
    *groups = stored;
    return MR_OK;
}

typedef struct regrid {
    size_t rows, columns; /* of the grid */
    const int32_t *groups;
    mr_packed_zeros from;
    const void *stored; /* the bytes of `from` */
    size_t size;        /* of a value: bytes when gathering, bits when unpacking */
    uint8_t *to;
} regrid;

static inline void copy_strided(uint8_t *to, size_t to_step, const uint8_t *from, size_t from_step,
                                size_t count, size_t size)
{
    for (size_t i = 0; i < count; i++)
        memcpy(to + i * to_step * size, from + i * from_step * size, size);
}

static void gather_band(void *context, size_t band, int worker)
{
    (void)worker;
    const regrid *job = context;
    const mr_group_array *array = &job->from.words;
    size_t first = band * BAND, count = MR_MIN(BAND, job->rows - first), size = job->size;
    for (size_t column = 0; column < job->columns; column++) {
        size_t group = job->groups ? (size_t)job->groups[column] : column;
        const uint8_t *from = (const uint8_t *)job->stored +
                              (first * array->row_step + group * array->group_step) * size;
        uint8_t *to = job->to + (first * job->columns + column) * size;
        if (size == 2) /* the usual size, as a constant */
            copy_strided(to, job->columns, from, array->row_step, count, 2);
        else
            copy_strided(to, job->columns, from, array->row_step, count, size);
    }
}

static void unpack_band(void *context, size_t band, int worker)
{
    (void)worker;
    const regrid *job = context;
    const mr_group_array *words = &job->from.words;
    size_t bits = job->size, fields = 32 / bits, end = MR_MIN((band + 1) * BAND, job->rows);
    for (size_t row = band * BAND; row < end; row++) {
        size_t shift = bits * (job->from.interleaved ? (size_t)mr_awq_nibble(row) : row % fields);
        size_t start = row / fields * words->row_step;
        uint8_t *to = job->to + row * job->columns;
        for (size_t column = 0; column < job->columns; column++) {
            size_t group = job->groups ? (size_t)job->groups[column] : column;
            uint32_t word = mr_word_at(job->stored, start + group * words->group_step);
            to[column] = (word + job->from.added) >> shift & ((1u << bits) - 1);
        }
    }
}

static mr_status run(mr_span *grid, const mr_module *module, mr_task *task, regrid job,
                     size_t value_bytes)
{
    MR_TRY(mr_module_view(&job.stored, module, job.from.words.bytes));
    job.rows = mr_weight_grid_rows(module->weight);
    job.columns = mr_weight_grid_columns(module->weight);
    job.to = mr_arena_alloc(module->context->arena, job.rows * job.columns, value_bytes);
    if (!job.to) return mr_fail_memory(module->err);
    mr_pool_run(module->context->pool, MR_DIVIDE_UP(job.rows, BAND), task, &job);
    *grid = (mr_span){.data = job.to, .size = job.rows * job.columns * value_bytes};
    return MR_OK;
}

mr_status mr_gather_grid(mr_span *grid, const mr_module *module, mr_group_array array, size_t size,
                         const int32_t *groups)
{
    regrid job = {.groups = groups, .from.words = array, .size = size};
    bool row_major = array.group_step == 1 && !groups &&
                     array.row_step == mr_weight_grid_columns(module->weight);
    *grid = array.bytes;
    if (row_major || module->context->sizes_only) return MR_OK;
    return run(grid, module, gather_band, job, size);
}

mr_status mr_unpack_zeros(mr_module *module, mr_packed_zeros zeros, const int32_t *groups)
{
    regrid job = {.groups = groups, .from = zeros, .size = mr_code_bits(module->weight->code)};
    mr_span grid;
    MR_TRY(run(&grid, module, unpack_band, job, 1));
    module->weight->zeros = grid.data;
    return MR_OK;
}
