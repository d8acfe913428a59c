/* Cutting weights, and dividing a model's dimensions, on seeded random shapes. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check.h"
#include "model/partition.h"

typedef struct world {
    uint64_t random;
    mr_arena arena;
    mr_buffer scratch, stored; /* the second becomes a file */
} world;

static int32_t between(world *w, int32_t low, int32_t high)
{
    return low + (int32_t)random_below(&w->random, high - low + 1);
}

static mr_span random_bytes(world *w, size_t size)
{
    uint8_t *bytes = mr_arena_alloc(&w->arena, size, 1);
    for (size_t i = 0; i < size; i++) bytes[i] = between(w, 0, 0x5F); /* finite in any type */
    return (mr_span){.data = bytes, .size = size};
}

static mr_weight random_weight(world *w, int32_t most_columns)
{
    static const mr_code CODES[] = {MR_CODE_BF16, MR_CODE_E4M3, MR_CODE_UINT8, MR_CODE_UINT4};
    mr_weight weight = {"matrix", between(w, 1, 40), between(w, 1, most_columns),
                        .code = CODES[between(w, 0, 3)]};
    weight.elements = random_bytes(w, weight.rows * mr_weight_row_bytes(&weight));
    if (between(w, 0, 1)) weight.row_factors = random_bytes(w, weight.rows * sizeof(float)).data;
    if (between(w, 0, 3) == 0) return weight;
    weight.group_rows = between(w, 0, 1) ? 1 : between(w, 2, 16);
    weight.group_columns = between(w, 1, 64);
    weight.scale_type = between(w, 0, 1) ? MR_F16 : MR_F32;
    size_t size = mr_weight_grid_bytes(&weight);
    weight.scales = random_bytes(w, size);
    if (between(w, 0, 1)) weight.offsets = random_bytes(w, size);
    if (between(w, 0, 1)) weight.zeros = random_bytes(w, size).data;
    return weight;
}

static void move_to_file(mr_span *span, world *w, const mr_file *file)
{
    if (!span->data) return;
    size_t offset = w->stored.length;
    mr_buffer_append(&w->stored, span->data, span->size);
    *span = (mr_span){.size = span->size, .file = file, .offset = offset};
}

/* A strided span is read in pieces, as an upload does. */
static void check_pieces(world *w, mr_span span, const void *expected)
{
    size_t start = between(w, 0, (int32_t)span.size - 1);
    size_t size = between(w, 0, (int32_t)(span.size - start));
    char *piece = mr_arena_alloc(&w->arena, size + 1, 1);
    assert_ok(mr_span_read(piece, mr_span_part(span, start, size), NULL, &err));
    assert_memory_equal(piece, (const char *)expected + start, size);
}

static void check_cut(world *w, const mr_weight *whole, const mr_weight *source)
{
    mr_interval rows = {.first = between(w, 0, whole->rows - 1)};
    mr_interval columns = {.first = between(w, 0, whole->columns - 1) & ~1};
    rows.count = between(w, 1, whole->rows - rows.first);
    columns.count = between(w, 1, whole->columns - columns.first);
    mr_weight part, sized;
    mr_load_context context = {.arena = &w->arena, .scratch = &w->scratch};
    assert_ok(mr_weight_cut(&part, source, rows, columns, &context, &err));
    context.sizes_only = true;
    assert_ok(mr_weight_cut(&sized, source, rows, columns, &context, &err));
    assert_int_equal(mr_weight_bytes(&sized), mr_weight_bytes(&part));

    mr_span elements = part.elements;
    assert_ptr_equal(elements.file, source->elements.file);
    assert_ok(mr_weight_make_resident(&part, &w->arena, NULL, &err));
    check_pieces(w, elements, part.elements.data);
    float *ours = mr_arena_alloc(&w->arena, 2 * (size_t)whole->columns, sizeof *ours);
    float *all = ours + whole->columns;
    for (int32_t row = 0; row < rows.count; row++) {
        mr_weight_read_row(ours, &part, row);
        mr_weight_read_row(all, whole, rows.first + row);
        assert_memory_equal(ours, all + columns.first, columns.count * sizeof *ours);
    }
}

static void any_part_of_a_weight_has_its_values(void **state)
{
    (void)state;
    char path[] = "/tmp/millrace-cut-XXXXXX";
    close(mkstemp(path));
    for (uint64_t seed = 1; seed <= 400; seed++) {
        world w = {.random = mr_mix(seed)};
        mr_file file;
        mr_weight whole = random_weight(&w, seed % 40 ? 200 : 20000), stored = whole;
        move_to_file(&stored.elements, &w, &file);
        move_to_file(&stored.scales, &w, &file);
        move_to_file(&stored.offsets, &w, &file);
        FILE *out = fopen(path, "w");
        assert_true(out && fwrite(w.stored.data, w.stored.length, 1, out) == 1 && !fclose(out));
        assert_ok(mr_file_open(&file, path, &err));
        for (int i = 0; i < 6; i++) check_cut(&w, &whole, i % 2 ? &whole : &stored);
        mr_file_close(&file);
        mr_arena_release(&w.arena);
        mr_buffer_release(&w.scratch);
        mr_buffer_release(&w.stored);
    }
    unlink(path);
}

static void a_byte_is_not_cut(void **state)
{
    (void)state;
    mr_weight whole = {"down", 2, 6, .code = MR_CODE_UINT4}, part;
    assert_fails(mr_weight_cut(&part, &whole, (mr_interval){0, 2}, (mr_interval){3, 3},
                               &(mr_load_context){0}, &err),
                 MR_ERR_UNSUPPORTED, "down cannot be cut at its input 3");
}

static void every_rank_gets_whole_groups_or_part_of_one(void **state)
{
    (void)state;
    for (int32_t n_groups = 1; n_groups <= 16; n_groups++)
        for (int32_t each = 1, n_heads = n_groups; n_heads <= 64; each++, n_heads += n_groups)
            for (int32_t n_ranks = 1; n_ranks <= n_heads; n_ranks++) {
                mr_partition heads = mr_partition_heads(n_heads, n_groups, n_ranks);
                assert_true(heads.starts[0] == 0 && mr_partition_size(&heads) == n_heads);
                for (int32_t rank = 0; rank < n_ranks; rank++) {
                    mr_interval own = mr_part(&heads, rank);
                    mr_interval groups = mr_groups_of(own, n_heads, n_groups);
                    assert_true(own.count > 0 && own.count % groups.count == 0);
                    for (int32_t i = 0; i < own.count; i++)
                        assert_int_equal((own.first + i) / each,
                                         groups.first + i / (own.count / groups.count));
                }
            }
}

static void a_width_is_cut_between_scale_groups_where_it_can_be(void **state)
{
    (void)state;
    mr_partition parts = mr_partition_evenly(768, 128, 4);
    assert_memory_equal(parts.starts, ((int32_t[]){0, 256, 384, 640, 768}), 5 * sizeof(int32_t));
    for (int32_t size = 2; size < 3000; size += 7)
        for (int32_t n_ranks = 1; n_ranks <= MR_MIN(size / 2, MR_MAX_RANKS); n_ranks++) {
            parts = mr_partition_evenly(size, 128, n_ranks);
            assert_int_equal(mr_partition_size(&parts), size);
            for (int32_t rank = 0; rank < n_ranks; rank++) {
                assert_true(mr_part(&parts, rank).count > 0);
                assert_int_equal(parts.starts[rank] % (size >= 128 * n_ranks ? 128 : 2), 0);
            }
        }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_part_of_a_weight_has_its_values),
        cmocka_unit_test(a_byte_is_not_cut),
        cmocka_unit_test(every_rank_gets_whole_groups_or_part_of_one),
        cmocka_unit_test(a_width_is_cut_between_scale_groups_where_it_can_be),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
