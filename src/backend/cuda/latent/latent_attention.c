#include "backend/cuda/runtime/gpu.h"

mr_status mr_gpu_check_latent_attention(const mr_op *op, mr_error *err)
{
    return mr_fail(err, MR_ERR_UNSUPPORTED, "the GPU has no %s operator; use --device cpu",
                   op->name);
}

mr_status mr_gpu_prepare_latent_attention(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                          const mr_limits *limits, mr_error *err)
{
    return (void)out, (void)gpu, (void)limits, mr_gpu_check_latent_attention(op, err);
}
