/* Load time depends on these loops, so they move whole words rather than single elements. The loops
 * of fixed length over local arrays are written so that compilers vectorise them. */
#include "checkpoint/dialects/repack.h"

enum {
    BAND = 256, /* rows in a task: it reads at least two cache lines of each stored line */
    DEPTH = 16, /* words of each row that are gathered before any is written: one cache line */
};

typedef struct repack repack;

/* Gives word `index` of each of `count` rows, from row `first`. */
typedef void gather_words(uint32_t words[BAND], const repack *job, size_t index, size_t first,
                          size_t count);

/* It sees only the part of the matrix that is kept. */
struct repack {
    const mr_weight *weight;
    const uint8_t *from;
    size_t from_bytes;
    uint8_t *to;
    size_t row_bytes, pitch;
    gather_words *gather;
    uint8_t flip;
};

/* How a tensor is stored: as lines that each hold some rows, or some columns, of the matrix. */
typedef struct lines {
    bool of_columns;
    size_t each; /* rows or columns in a line */
    size_t bits; /* that a line has for each element along it; 0 if it can only be read whole */
} lines;

/* Widens an interval to whole words of 4-bit elements. */
static mr_interval in_words(mr_interval kept, int32_t size)
{
    if (!kept.count) return (mr_interval){0, size};
    int32_t first = kept.first / 8 * 8;
    return (mr_interval){first, MR_MIN(MR_ROUND_UP(kept.first + kept.count, 8), size) - first};
}

static mr_span stored_part(mr_span all, lines layout, const mr_weight *whole, mr_interval rows,
                           mr_interval columns)
{
    if (rows.count == whole->rows && columns.count == whole->columns) return all;
    mr_interval down = layout.of_columns ? columns : rows,
                along = layout.of_columns ? rows : columns;
    size_t height = layout.of_columns ? whole->columns : whole->rows;
    size_t line_bytes = all.size / MR_DIVIDE_UP(height, layout.each);
    mr_span part = mr_span_part(all, down.first / layout.each * line_bytes,
                                MR_DIVIDE_UP((size_t)down.count, layout.each) * line_bytes);
    size_t start = along.first * layout.bits / 8;
    size_t size = MR_ROUND_UP((size_t)along.count, 8) * layout.bits / 8;
    return mr_span_columns(part, line_bytes, start, MR_MIN(size, line_bytes - start));
}

static mr_status run(mr_module *module, const mr_tensor *tensor, lines layout, mr_task *task,
                     repack job)
{
    const mr_load_context *context = module->context;
    mr_weight *weight = module->weight, part = *weight;
    if (context->sizes_only) return MR_OK;
    /* A permuted matrix whose columns would be cut is cut by rows instead. */
    bool in_part =
        layout.bits && tensor->bytes.file && !(weight->permutation && context->kept_columns.count);
    mr_interval rows = in_words(in_part ? context->kept_rows : (mr_interval){0}, weight->rows);
    mr_interval columns =
        in_words(in_part ? context->kept_columns : (mr_interval){0}, weight->columns);
    part.rows = rows.count, part.columns = columns.count;

    const void *stored;
    mr_span span = stored_part(tensor->bytes, layout, weight, rows, columns);
    MR_TRY(mr_module_view(&stored, module, span));
    job.weight = &part;
    job.from = stored, job.from_bytes = span.size;
    job.row_bytes = mr_weight_row_bytes(&part), job.pitch = mr_weight_row_bytes(weight);
    uint8_t *elements = mr_arena_alloc(context->arena, weight->rows, job.pitch);
    if (!elements) return mr_fail_memory(module->err);
    job.to =
        elements + rows.first * job.pitch + columns.first / 8 * (size_t)mr_code_bits(part.code);
    mr_pool_run(context->pool, MR_DIVIDE_UP((size_t)part.rows, BAND), task, &job);
    weight->elements = (mr_span){.data = elements, .size = weight->rows * job.pitch};
    return MR_OK;
}

static size_t band_rows(const repack *job, size_t band)
{
    return MR_MIN(BAND, job->weight->rows - band * BAND);
}

static void transpose_band(void *context, size_t band, int worker)
{
    (void)worker;
    const repack *job = context;
    size_t first = band * BAND, count = band_rows(job, band);
    uint32_t tile[DEPTH][BAND] = {0}, line[DEPTH];
    for (size_t at = 0; at < job->row_bytes; at += sizeof line) {
        size_t bytes = MR_MIN(sizeof line, job->row_bytes - at);
        for (size_t i = 0; i * 4 < bytes; i++) job->gather(tile[i], job, at / 4 + i, first, count);
        for (size_t row = 0; row < count; row++) {
            uint8_t *to = job->to + (first + row) * job->pitch + at;
            for (size_t i = 0; i < DEPTH; i++) line[i] = tile[i][row];
            mr_copy_usually(to, line, bytes, sizeof line);
        }
    }
}

static void gather_gptq(uint32_t words[BAND], const repack *job, size_t index, size_t first,
                        size_t count)
{
    memcpy(words, job->from + (index * job->weight->rows + first) * 4, count * 4);
}

/* An input lies in the same field of every row's word, so one shift serves the whole band. */
static void gather_gptq_permuted(uint32_t words[BAND], const repack *job, size_t index,
                                 size_t first, size_t count)
{
    const mr_weight *weight = job->weight;
    uint32_t bits = weight->code == MR_CODE_UINT4 ? 4 : 8, fields = 32 / bits;
    uint32_t mask = (1u << bits) - 1;
    uint32_t stored[BAND], built[BAND] = {0};
    memset(stored + count, 0, (BAND - count) * 4);
    for (size_t field = 0; field < MR_MIN(fields, weight->columns - index * fields); field++) {
        uint32_t input = weight->permutation[index * fields + field];
        uint32_t down = input % fields * bits, up = field * bits;
        gather_gptq(stored, job, input / fields, first, count);
        for (size_t i = 0; i < BAND; i++) built[i] |= (stored[i] >> down & mask) << up;
    }
    memcpy(words, built, sizeof built);
}

/* Exchanges the fields of `a` that are `distance` bits above `mask` with those of `b` in it. */
static inline void exchange(uint32_t *restrict a, uint32_t *restrict b, int distance, uint32_t mask)
{
    for (size_t i = 0; i < BAND / 8; i++) {
        uint32_t difference = (a[i] >> distance ^ b[i]) & mask;
        a[i] ^= difference << distance;
        b[i] ^= difference;
    }
}

/* Eight inputs by eight outputs are a square of nibbles in eight words. Exchanging its halves,
 * then quarters, then eighths across the diagonal transposes it. */
static void gather_awq(uint32_t words[BAND], const repack *job, size_t index, size_t first,
                       size_t count)
{
    size_t columns = job->weight->columns, line_bytes = job->from_bytes / columns;
    uint32_t squares[8][BAND / 8] = {0};
    for (size_t i = 0; i < MR_MIN(8, columns - index * 8); i++)
        mr_copy_usually(squares[i], job->from + (index * 8 + i) * line_bytes + first / 2,
                        MR_DIVIDE_UP(count, 8) * 4, sizeof squares[i]);

    for (int i = 0; i < 4; i++) exchange(squares[i], squares[i + 4], 16, 0x0000FFFF);
    for (int i = 0; i < 8; i += i % 2 ? 3 : 1) exchange(squares[i], squares[i + 2], 8, 0x00FF00FF);
    for (int i = 0; i < 8; i += 2) exchange(squares[i], squares[i + 1], 4, 0x0F0F0F0F);

    for (size_t output = 0; output < 8; output++)
        for (size_t i = 0; i < BAND / 8; i++)
            words[i * 8 + output] = squares[mr_awq_nibble(output)][i];
}

mr_status mr_repack_gptq(mr_module *module, const mr_tensor *words)
{
    gather_words *gather = module->weight->permutation ? gather_gptq_permuted : gather_gptq;
    lines layout = {.of_columns = true, 32 / mr_code_bits(module->weight->code), 32};
    return run(module, words, layout, transpose_band, (repack){.gather = gather});
}

mr_status mr_repack_awq(mr_module *module, const mr_tensor *words)
{
    return run(module, words, (lines){.of_columns = true, 1, 4}, transpose_band,
               (repack){.gather = gather_awq});
}

static void permute_row(uint8_t *restrict to, const uint8_t *restrict from, const mr_weight *weight)
{
    const int32_t *order = weight->permutation;
    size_t columns = weight->columns;
    if (mr_code_bits(weight->code) == 8) {
        for (size_t i = 0; i < columns; i++) to[i] = from[order[i]];
        return;
    }
    for (size_t i = 0; i < columns / 2; i++)
        to[i] = mr_nibble(from, order[2 * i]) | mr_nibble(from, order[2 * i + 1]) << 4;
    if (columns % 2) to[columns / 2] = mr_nibble(from, order[columns - 1]);
}

/* Swaps nibbles and XORs `flip` in `count` bytes, eight at a time. */
static inline void map_bytes(uint8_t *to, const uint8_t *from, size_t count, bool swap_nibbles,
                             uint8_t flip)
{
    const uint64_t low = 0x0F0F0F0F0F0F0F0F, flips = flip * UINT64_C(0x0101010101010101);
    size_t at = 0;
    for (uint64_t word; at + sizeof word <= count; at += sizeof word) {
        memcpy(&word, from + at, sizeof word);
        word = (swap_nibbles ? (word & low) << 4 | (word >> 4 & low) : word) ^ flips;
        memcpy(to + at, &word, sizeof word);
    }
    for (; at < count; at++)
        to[at] = (swap_nibbles ? from[at] << 4 | from[at] >> 4 : from[at]) ^ flip;
}

static void copy_band(void *context, size_t band, int worker)
{
    (void)worker;
    const repack *job = context;
    size_t stride = job->from_bytes / job->weight->rows;
    for (size_t row = band * BAND; row < band * BAND + band_rows(job, band); row++) {
        const uint8_t *from = job->from + row * stride;
        uint8_t *to = job->to + row * job->pitch;
        if (job->weight->permutation) {
            permute_row(to, from, job->weight);
            from = to;
        }
        map_bytes(to, from, job->row_bytes, false, job->flip);
    }
}

mr_status mr_repack_rows(mr_module *module, const mr_tensor *rows, uint8_t flip)
{
    mr_weight *weight = module->weight;
    if (flip || weight->permutation ||
        rows->bytes.size != weight->rows * mr_weight_row_bytes(weight))
        return run(module, rows, (lines){.each = 1, mr_code_bits(weight->code)}, copy_band,
                   (repack){.flip = flip});
    weight->elements = rows->bytes;
    return MR_OK;
}

static void swap_band(void *context, size_t band, int worker)
{
    (void)worker;
    const repack *job = context;
    size_t columns = job->weight->columns;
    for (size_t row = band * BAND; row < band * BAND + band_rows(job, band); row++) {
        uint8_t *to = job->to + row * job->pitch;
        if (columns % 2 == 0)
            map_bytes(to, job->from + row * job->row_bytes, job->row_bytes, true, 0);
        else /* every other row starts in the middle of a byte */
            for (size_t i = 0; i < columns; i++)
                to[i / 2] |= mr_nibble(job->from, (row * columns + i) ^ 1) << i % 2 * 4;
    }
}

mr_status mr_repack_high_first(mr_module *module, const mr_tensor *codes)
{
    lines layout = {.each = 1, .bits = module->weight->columns % 2 ? 0 : 4};
    return run(module, codes, layout, swap_band, (repack){0});
}
