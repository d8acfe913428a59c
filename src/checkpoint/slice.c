#include "checkpoint/slice.h"

#include <assert.h>
#include <stdio.h>

#include "checkpoint/dialects/module.h"

enum { BAND = 64 }; /* rows in a task */

/* ---- Rows ------------------------------------------------------------------------------------ */

/* Row r of half h is row (h * second + r * step) / group of an array. */
typedef struct halving {
    size_t second, step, group, rows;
    size_t bytes; /* in a row */
    const void *from;
    char *to; /* both halves, one after the other */
} halving;

static void copy_band(void *context, size_t band, int worker)
{
    (void)worker;
    const halving *job = context;
    for (size_t at = band * BAND; at < MR_MIN((band + 1) * BAND, 2 * job->rows); at++) {
        size_t row = (at / job->rows * job->second + at % job->rows * job->step) / job->group;
        memcpy(job->to + at * job->bytes, (const char *)job->from + row * job->bytes, job->bytes);
    }
}

/* `*first` comes as the whole array. One that does not exist is left alone. */
static mr_status halve(mr_span *first, mr_span *second, halving job, size_t row_bytes,
                       const mr_load_context *context, mr_error *err)
{
    mr_span whole = *first;
    size_t size = job.rows * row_bytes, start = job.second * row_bytes;
    if (!mr_span_exists(whole)) return MR_OK;
    if (job.step > 1 || job.group > 1) {
        MR_TRY(mr_load_view(&job.from, context, whole, err));
        job.bytes = row_bytes;
        job.to = mr_arena_alloc(context->arena, 2, size);
        if (!job.to) return mr_fail_memory(err);
        mr_pool_run(context->pool, MR_DIVIDE_UP(2 * job.rows, BAND), copy_band, &job);
        whole = (mr_span){.data = job.to, .size = 2 * size};
        start = size;
    }
    *first = mr_span_part(whole, 0, size);
    *second = mr_span_part(whole, start, size);
    return MR_OK;
}

mr_status mr_weight_split(mr_weight *first, mr_weight *second, const mr_weight *whole,
                          bool interleaved, const mr_load_context *context, mr_error *err)
{
    size_t rows = whole->rows / 2, row_bytes = mr_weight_row_bytes(whole);
    halving own = {interleaved ? 1 : rows, interleaved ? 2 : 1, 1, .rows = rows}, grid = own;
    *first = *whole;
    first->rows = (int32_t)rows;
    if (whole->group_rows > 1 && (interleaved || rows % whole->group_rows != 0)) {
        grid.group =
            whole->group_rows; /* blocks straddle the halves: each row gets its own scales */
        first->group_rows = 1;
    } else if (whole->group_rows > 1) {
        grid.second = grid.rows = rows / whole->group_rows;
    }
    *second = *first;
    if (whole->deferred) {
        assert(!interleaved);
        second->deferred_row += (int32_t)rows;
        return MR_OK;
    }
    bool stored = mr_span_exists(whole->elements);
    if (!stored) { /* a random weight's values come from its name */
        mr_name name = mr_make_name("%s.up", whole->name);
        second->name = mr_arena_copy(context->arena, name.text, strlen(name.text));
        if (!second->name) return mr_fail_memory(err);
    }
    if (context->sizes_only || !stored)
        first->elements.size = second->elements.size = rows * row_bytes;
    /* Both halves of a random weight can use the start of its arrays, unless they need more. */
    if (context->sizes_only || (!stored && grid.group == 1)) return MR_OK;

    size_t across = mr_weight_grid_columns(whole), size = mr_float_size(whole->scale_type);
    mr_span zeros[2] = {{whole->zeros, .size = mr_weight_grid_rows(whole) * across}};
    mr_span factors[2] = {{whole->row_factors, .size = whole->rows * sizeof(float)}};
    size_t pitch = mr_weight_subscale_pitch(whole);
    mr_span subscales[2] = {{whole->subscales, .size = whole->rows * pitch}};
    MR_TRY(halve(&first->elements, &second->elements, own, row_bytes, context, err));
    MR_TRY(halve(&first->scales, &second->scales, grid, across * size, context, err));
    MR_TRY(halve(&first->offsets, &second->offsets, grid, across * size, context, err));
    MR_TRY(halve(&zeros[0], &zeros[1], grid, across, context, err));
    MR_TRY(halve(&factors[0], &factors[1], own, sizeof(float), context, err));
    MR_TRY(halve(&subscales[0], &subscales[1], own, pitch, context, err));
    first->subscales = subscales[0].data;
    second->subscales = subscales[1].data;
    first->zeros = zeros[0].data;
    second->zeros = zeros[1].data;
    first->row_factors = factors[0].data;
    second->row_factors = factors[1].data;
    return MR_OK;
}

/* ---- Columns --------------------------------------------------------------------------------- */

typedef struct transposition {
    size_t rows, columns, size; /* of the result, and an element's bytes */
    size_t step;                /* 2 to take the even columns first, and then the odd */
    const void *from;
    char *to;
} transposition;

/* It goes by tiles, whose lines of both arrays stay in the cache. */
static void transpose_band(void *context, size_t band, int worker)
{
    enum { TILE_COLUMNS = 32 };
    (void)worker;
    const transposition job = *(const transposition *)context;
    size_t run = job.rows / job.step, end = MR_MIN((band + 1) * BAND, job.rows);
    for (size_t first = 0; first < job.columns; first += TILE_COLUMNS) {
        for (size_t row = band * BAND; row < end; row++) {
            const char *from =
                (const char *)job.from + (row % run * job.step + row / run) * job.size;
            for (size_t column = first; column < MR_MIN(first + TILE_COLUMNS, job.columns);
                 column++)
                mr_copy_usually(job.to + (row * job.columns + column) * job.size,
                                from + column * job.rows * job.size, job.size, 2);
        }
    }
}

/* Leaves alone a tensor that is no matrix, such as a bias or a lone scale. */
static mr_status transpose(mr_tensor *tensor, bool interleaved, const mr_load_context *context,
                           mr_error *err)
{
    if (tensor->rank != 2 || !tensor->bytes.size) return MR_OK;
    transposition job = {tensor->shape[1], tensor->shape[0],
                         tensor->bytes.size / mr_tensor_count(tensor),
                         .step = interleaved && tensor->shape[1] % 2 == 0 ? 2 : 1};
    tensor->shape[0] = (int64_t)job.rows, tensor->shape[1] = (int64_t)job.columns;
    if (context->sizes_only) return MR_OK;
    job.to = mr_arena_alloc(context->arena, tensor->bytes.size, 1);
    if (!job.to) return mr_fail_memory(err);
    MR_TRY(mr_load_view(&job.from, context, tensor->bytes, err));
    mr_pool_run(context->pool, MR_DIVIDE_UP(job.rows, BAND), transpose_band, &job);
    tensor->bytes = (mr_span){.data = job.to, .size = tensor->bytes.size};
    return MR_OK;
}

/* ---- Stacks ---------------------------------------------------------------------------------- */

/* Gives a tensor the name that it would have in a module: "_bias" becomes ".bias". MXFP4 has
 * these two names in either case. */
static const char *module_spelling(const char *name, size_t stem, mr_arena *arena)
{
    const char *suffix = name + stem;
    if (strcmp(suffix, "_blocks") == 0 || strcmp(suffix, "_scales") == 0) return name;
    bool weights = !*suffix || strcmp(suffix, "_scale") == 0 || strcmp(suffix, "_scale_inv") == 0;
    char spelt[MR_MAX_TENSOR_NAME];
    snprintf(spelt, sizeof spelt, "%.*s.%s%s", (int)stem, name, weights ? "weight" : "",
             weights ? suffix : suffix + 1);
    return mr_arena_copy(arena, spelt, strlen(spelt));
}

/* A lone number, such as a scale, serves every member. */
static bool is_shared(const mr_tensor *stack, int32_t count)
{
    return mr_tensor_count(stack) == 1 && (count > 1 || stack->rank == 0);
}

static mr_tensor member_of(const mr_tensor *stack, int32_t index, int32_t count)
{
    mr_tensor member = *stack;
    if (is_shared(stack, count)) return member;
    memmove(member.shape, member.shape + 1, --member.rank * sizeof *member.shape);
    size_t size = stack->bytes.size / count;
    member.bytes = mr_span_part(stack->bytes, index * size, size);
    return member;
}

mr_status mr_weight_load_stack(mr_weight *weights, int32_t count, const mr_load_context *context,
                               const char *module, int32_t rows, int32_t columns,
                               mr_stack_order order, mr_error *err)
{
    mr_tensor_table found = mr_tensors_under(context->tensors, module);
    mr_tensor *stacks = mr_arena_alloc(context->arena, 2 * found.count + 1, sizeof *stacks);
    if (!stacks) return mr_fail_memory(err);
    for (size_t i = 0; i < found.count; i++) {
        const mr_tensor *stack = &found.tensors[i];
        if (!is_shared(stack, count) && stack->shape[0] != count) {
            char shape[128];
            mr_tensor_shape_text(shape, stack);
            return mr_fail(err, MR_ERR_FORMAT, "tensor %s has shape %s; expected a stack of %d",
                           stack->name, shape, count);
        }
        stacks[i] = *stack;
        stacks[i].name = module_spelling(stack->name, strlen(module), context->arena);
        if (!stacks[i].name) return mr_fail_memory(err);
    }
    mr_tensors_sort(stacks, found.count);

    mr_tensor *members = stacks + found.count;
    mr_load_context one = *context;
    one.tensors = &(mr_tensor_table){members, found.count};
    for (int32_t index = 0; index < count; index++) {
        for (size_t i = 0; i < found.count; i++) {
            members[i] = member_of(&stacks[i], index, count);
            if (order != MR_STACK_OUTPUT_MAJOR)
                MR_TRY(transpose(&members[i], order == MR_STACK_INPUT_MAJOR_INTERLEAVED, context,
                                 err));
        }
        mr_status status =
            mr_weight_load(&weights[index], &one, module, MR_ROLE_LAYER, rows, columns, err);
        if (status == MR_OK) continue;
        mr_error_prefix(err, "%smatrix %d of a stack of %d",
                        order == MR_STACK_OUTPUT_MAJOR ? "" : "the transpose of ", index, count);
        return status;
    }
    return MR_OK;
}
