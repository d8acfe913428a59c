#include "program/program.h"

#include "base/error.h"

mr_status mr_check_cut(const mr_cut_limits *limits, int32_t n_ranks, int32_t n_stages,
                       mr_error *err)
{
    int32_t most_stages = limits->n_layers - limits->last_layers + 1;
    if (n_ranks <= limits->most_ranks && n_stages <= most_stages) return MR_OK;
    bool ranks = n_ranks > limits->most_ranks;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "the model is too small for %d %s: it takes a --tensor-parallel-size from 1 to "
                   "%d, and a --pipeline-parallel-size from 1 to %d",
                   ranks ? n_ranks : n_stages, ranks ? "tensor-parallel ranks" : "pipeline stages",
                   limits->most_ranks, most_stages);
}

void mr_program_free(mr_program *program)
{
    if (program) mr_arena_release(&program->arena);
    mr_free(program);
}

bool mr_weights_are_used(const mr_weight *weights, const mr_op *ops, int32_t n_ops)
{
    mr_weight_field fields[MR_MAX_PARTS];
    for (const mr_op *op = ops; op < ops + n_ops; op++)
        for (int32_t i = 0, n = mr_op_weights(fields, op); i < n; i++)
            if (*fields[i].weights == weights) return true;
    return false;
}

mr_status mr_program_list_weights(mr_program *program, mr_error *err)
{
    size_t most = (size_t)program->n_ops * MR_MAX_PARTS, n_slots = 2 * most;
    const mr_weight **seen = mr_alloc(n_slots, sizeof *seen); /* a hash set */
    mr_weight_array *arrays = mr_arena_alloc(&program->arena, most, sizeof *arrays);
    if (!seen || !arrays) {
        mr_free(seen);
        return mr_fail_memory(err);
    }
    program->arrays = arrays, program->n_arrays = 0;
    mr_weight_field fields[MR_MAX_PARTS];
    for (const mr_op *op = program->ops; op < program->ops + program->n_ops; op++) {
        for (int32_t i = 0, n = mr_op_weights(fields, op); i < n; i++) {
            const mr_weight *weights = *fields[i].weights;
            size_t slot = mr_mix((uintptr_t)weights) % n_slots;
            while (seen[slot] && seen[slot] != weights) slot = (slot + 1) % n_slots;
            if (!seen[slot])
                arrays[program->n_arrays++] = (mr_weight_array){weights, fields[i].count};
            seen[slot] = weights;
        }
    }
    mr_free(seen);
    return MR_OK;
}

void mr_program_weights(const mr_program *program, mr_weight_visitor *visit, void *user)
{
    for (int32_t i = 0; i < program->n_arrays; i++)
        visit(user, program->arrays[i].weights, program->arrays[i].count);
}

static void add_bytes(void *bytes, const mr_weight *weights, int32_t count)
{
    for (int32_t i = 0; i < count; i++) *(size_t *)bytes += mr_weight_bytes(&weights[i]);
}

size_t mr_program_matrix_bytes(const mr_program *program)
{
    size_t bytes = 0;
    mr_program_weights(program, add_bytes, &bytes);
    return bytes;
}

mr_host_bytes mr_program_host_bytes(const mr_program *program)
{
    mr_host_bytes bytes = {0};
    for (const mr_op *op = program->ops; op < program->ops + program->n_ops; op++) {
        const mr_host_table *table = mr_op_host_table(op);
        if (!table) continue;
        bytes.stored += table->rows * mr_host_table_row_bytes(table);
        bytes.held += mr_host_table_held_bytes(table);
    }
    return bytes;
}
