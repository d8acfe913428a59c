#include "program/operators/short_convolution.h"

size_t mr_short_convolution_gathered(const mr_short_convolution_op *op, const mr_step_shape *shape)
{
    return (void)op, (void)shape, 0;
}
