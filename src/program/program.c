#include "program/program.h"

void mr_program_free(mr_program *program)
{
    if (program) mr_arena_release(&program->arena);
    mr_free(program);
}

static bool is_used(const mr_weight *weights, const mr_op *ops, int32_t n_ops)
{
    mr_weight_field fields[MR_MAX_PARTS];
    for (const mr_op *op = ops; op < ops + n_ops; op++)
        for (int32_t i = 0, n = mr_op_weights(fields, op); i < n; i++)
            if (*fields[i].weights == weights) return true;
    return false;
}

void mr_program_weights(const mr_program *program, mr_weight_visitor *visit, void *user)
{
    mr_weight_field fields[MR_MAX_PARTS];
    for (const mr_pass *pass = program->passes; pass < program->passes + MR_N_PASSES; pass++)
        for (int32_t op = pass->first; op < pass->end; op++)
            for (int32_t i = 0, n = mr_op_weights(fields, &program->ops[op]); i < n; i++)
                if (!is_used(*fields[i].weights, program->ops, pass->first))
                    visit(user, *fields[i].weights, fields[i].count);
}
