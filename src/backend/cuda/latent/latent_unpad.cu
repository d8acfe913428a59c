/* latent_unpad: drops the padding of the expanded form's results, where values are smaller than
 * keys.
 *
 * Bound    Memory.
 * Block    One for each token.
 * Defines  Those of latent.cuh; EXPANDED_SIZE.
 * Check    The CPU back end's latent attention. */
#include "backend/cuda/latent/latent.cuh"

constexpr int THREADS = 256, CHUNKS = VALUE_SIZE / 8;

extern "C" __global__ void __launch_bounds__(THREADS) latent_unpad(const mr_latent_arguments a)
{
    size_t first = size_t(a.n_absorbed_tokens + blockIdx.x) * HEADS;
    pdl_wait();
    for (u32 i = threadIdx.x; i < HEADS * CHUNKS; i += THREADS)
        chunk_at(a.output + first * VALUE_SIZE + 8 * i) =
            chunk_at(a.padded_output + (first + i / CHUNKS) * EXPANDED_SIZE + i % CHUNKS * 8);
}
