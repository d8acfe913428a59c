#include "program/program.h"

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

/* No two operators of the body share a weight, which spares a deep model a quadratic search. */
void mr_program_weights(const mr_program *program, mr_weight_visitor *visit, void *user)
{
    mr_weight_field fields[MR_MAX_PARTS];
    int32_t body_end = program->passes[MR_PASS_BODY].end;
    for (int32_t op = 0; op < program->n_ops; op++)
        for (int32_t i = 0, n = mr_op_weights(fields, &program->ops[op]); i < n; i++)
            if (op < body_end || !mr_weights_are_used(*fields[i].weights, program->ops, op))
                visit(user, *fields[i].weights, fields[i].count);
}
