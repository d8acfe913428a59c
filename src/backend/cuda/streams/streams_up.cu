/* streams_up: the second half of a hyper-connection in decode. It fuses the activation of
 * streams_down's sums, the second GEMV and the mix, and writes the injected streams.
 *
 * Layout   The matrix is row-major, in the activation type.
 * Bound    Latency, as in streams_down.
 * Block    WARPS * COLUMNS columns of the output, and about one block for each SM. Each sums
 *          and activates the products for itself. One more block writes the next weights.
 * Warp     COLUMNS columns of every stream, so that the mix is only shuffles. LANES lanes share a
 *          stream's row of the matrix.
 * Defines  Those of streams.cuh; COLUMNS; LANES, a power of two.
 * Check    The CPU back end's hyper-connection. */
#include "backend/cuda/streams/streams.cuh"

constexpr int VECS = divide_up(RANK / 8, LANES);
static_assert(STREAMS * LANES <= 32, "a warp has every stream");

/* A lane's part of the work. Indices past the end repeat the last, and their results are dropped.
 */
struct Share {
    int part = threadIdx.x % LANES, first = (blockIdx.x * WARPS + threadIdx.x / 32) * COLUMNS;
    int stream = min(threadIdx.x % 32 / LANES, STREAMS - 1u);
    bool has_stream = threadIdx.x % 32 / LANES < STREAMS;

    INLINE int column(int c) const
    {
        return min(first + c, WIDTH - 1);
    }
    INLINE bool has_vec(int vec) const
    {
        return vec * LANES + part < RANK / 8;
    }
    INLINE int input(int vec) const
    {
        return has_vec(vec) ? 8 * (vec * LANES + part) : 0;
    }
};

/* A token's values in the lane's columns. */
struct Token {
    float x[COLUMNS], y[COLUMNS], weight, factor;

    INLINE Token(const mr_streams_arguments &a, const Share &share, int token)
    {
        const Partial &partial = partials_of(a, token)[share.stream];
        weight = partial.weight, factor = partial.norm_factor;
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            x[c] = stream_of(a, token, share.stream)[share.column(c)];
            y[c] = a.branch[token * WIDTH + share.column(c)];
        }
    }
};

/* Calls visit(token, i, product) for this thread's share of `count` rows of the first matrix. */
template <class F>
INLINE void sum_products(const mr_streams_arguments &a, int first_row, int count, F visit)
{
#pragma unroll 1
    for (int at = threadIdx.x; at < a.n_tokens * count; at += THREADS) {
        const int token = at / count, i = at % count;
        float product = 0;
#pragma unroll
        for (int s = 0; s < STREAMS; s++)
            product += partials_of(a, token)[s].products[first_row + i];
        visit(token, i, product);
    }
}

INLINE void write_next_weights(const mr_streams_arguments &a)
{
    pdl_wait();
    sum_products(a, RANK, a.down_rows - RANK, [&](int token, int stream, float product) {
        weight_of(a, token, stream) = injection_weight(product);
    });
}

extern "C" __global__ void __launch_bounds__(FUSED_BOUND, 1)
    streams_up(const mr_streams_arguments a)
{
    __shared__ __align__(16) float inputs[MR_FUSED_STREAM_TOKENS][RANK];
    if (a.early_pdl) pdl_launch_dependents();
    if (blockIdx.x == gridDim.x - 1) return write_next_weights(a);
    const Share share;
    uint4 weights[COLUMNS][VECS];
    float norm[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
        const size_t row = share.stream * WIDTH + share.column(c);
        norm[c] = a.norm.weight[row];
#pragma unroll
        for (int vec = 0; vec < VECS; vec++)
            weights[c][vec] =
                *reinterpret_cast<const uint4 *>(a.up + row * RANK + share.input(vec));
    }
    pdl_wait();

    Token now(a, share, 0);
    sum_products(a, 0, RANK, [&](int token, int i, float product) {
        inputs[token][i] = low_activation(product);
    });
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < a.n_tokens; token++) {
        if (token > 0) now = Token(a, share, token);
        float gates[COLUMNS] = {};
#pragma unroll
        for (int vec = 0; vec < VECS; vec++) {
            float low[8];
            load8<F32>(low, inputs[token], share.input(vec));
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                if (share.has_vec(vec)) gates[c] = dot8(gates[c], weights[c][vec], low);
        }
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            const float x = inject(a, now.x[c], now.weight, now.y[c]);
            const float gate = fast_sigmoid(warp_reduce<1, LANES / 2>(gates[c], Sum{}));
            const float term = share.has_stream ? gate * x * now.factor * norm[c] : 0;
            const float mean = warp_reduce<LANES>(term, Sum{}) * (1.0f / STREAMS);
            if (share.first + c >= WIDTH || share.part != 0 || !share.has_stream) continue;
            stream_of(a, token, share.stream)[share.first + c] = x;
            if (share.stream != 0) continue;
            if (a.output_in_f32)
                store<F32>(a.output, token * WIDTH + share.first + c, mean);
            else
                store<ACTIVATION>(a.output, token * WIDTH + share.first + c, mean);
        }
    }
}
