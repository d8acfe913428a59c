#include "program/operators/mamba.h"

size_t mr_mamba_gathered(const mr_mamba_op *op, const mr_step_shape *shape)
{
    return (void)op, (void)shape, 0;
}
