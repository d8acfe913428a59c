/* delta_decode: one step of the gated delta rule in its recurrent form, for sequences with one new
 * token. It fuses the convolution, the L2 norms of q and k, the state update and the gated RMSNorm.
 * It also runs Mamba-2, as delta.cuh describes.
 *
 * Layout   See delta.cuh.
 * Bound    Latency for a few sequences; for many, memory: each S is read once, and written once in
 *          LOG_PERIOD steps. The other steps only append to the log.
 * Block    Takes every gridDim.x-th head of all sequences. It fetches the next head's state into
 *          shared memory while it works on the last in registers, and the first two before its PDL
 *          wait.
 * Warp     Owns 16 columns of S (delta_columns.cuh); lane (g, t) has its four in log entry g too.
 *          One pass over those gives S^T k and S^T q. With the update u = beta (v - decay S^T k),
 *          the output is decay S^T q + (k . q) u, so the new S is never needed.
 * Defines  Those of delta.cuh.
 * Check    The CPU back end's delta and Mamba operators. */
#include "backend/cuda/recurrent/delta_columns.cuh"

constexpr int PASSES = divide_up(OWN_CHANNELS, THREADS);

/* The dot products of a vector with q and with k, before those are normalised. */
struct Dots {
    float with_q, with_k;
};

/* As much of a log as this kernel ever leaves. */
using ShortLog = LogPrefix<LOG_PERIOD - 1>;
static_assert(LOG_PERIOD <= 8, "lanes (g, t) take entry g");

struct Shared {
    float4 matrix[ROWS][THREADS]; /* a thread fetches what it will read, and so needs no barrier */
    ShortLog logs[2];
    float convolved[OWN_CHANNELS], norm[VALUE_SIZE];
    Dots dots[LOG_PERIOD + 1]; /* of q, of k and of each logged key */
    float scratch[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* One value head of one sequence. */
struct Head {
    int index;
    Run run;

    INLINE Head(const mr_delta_arguments &a, u32 number)
        : index(number % VALUE_HEADS), run(a, number / VALUE_HEADS, number / VALUE_HEADS, 1)
    {
    }

    /* Only a round leaves more entries than the limit. */
    INLINE bool has_long_log(u32 base) const
    {
        return ROUND_TOKENS && run.count_entries(base, index) > run.log_limit(index);
    }
};

/* What a thread needs of a head's token: its channels of q | k | v with their convolution, and the
 * gates. Threads that the last pass does not need repeat the last channel. */
struct Token {
    float weights[PASSES][TAPS], x[PASSES][TAPS], channel_biases[PASSES], decay, bias, skip;
    u16 inputs[PASSES], z, a, b;

    static INLINE int channel(int pass)
    {
        return min(pass * THREADS + threadIdx.x, OWN_CHANNELS - 1);
    }
    static INLINE int column(int pass, int head)
    {
        return input_column(channel(pass), head);
    }

    /* What earlier steps have left, which may be read before the PDL wait. */
    INLINE void load_past(const mr_delta_arguments &in, const Head &head)
    {
        const Run &run = head.run;
        decay = in.decay[head.index], bias = in.a_bias[head.index], skip = skip_of(in, head.index);
#pragma unroll
        for (int i = 0; i < PASSES * TAPS; i++) {
            int pass = i / TAPS, tap = i % TAPS, at = column(pass, head.index);
            weights[pass][tap] = static_cast<const float *>(
                __builtin_assume_aligned(in.convolution, 16))[at * TAPS + tap];
            if (tap < TAPS - 1)
                x[pass][tap] = run.from ? run.from[run.conv_state(tap + 1 - TAPS) + at] : 0;
            if (tap == 0) channel_biases[pass] = MAMBA ? in.convolution_bias[at] : 0;
        }
    }

    INLINE void load_inputs(const mr_delta_arguments &in, const Head &head, int output)
    {
        const u16 *row = in.input + head.run.input(0);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) inputs[pass] = row[column(pass, head.index)];
        z = MAMBA ? 0 : row[Z_COLUMN + head.index * VALUE_SIZE + output];
        a = row[A_COLUMN + head.index], b = row[B_COLUMN + head.index];
    }

    /* Also stores the conv state. */
    INLINE void convolve(float *convolved, const Head &head)
    {
        const Run &run = head.run;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (pass * THREADS + threadIdx.x >= OWN_CHANNELS) break;
            float sum = channel_biases[pass];
            x[pass][TAPS - 1] = widen<ACTIVATION>(inputs[pass]);
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) sum += weights[pass][tap] * x[pass][tap];
            convolved[channel(pass)] = activate<SILU>(sum);
            if (!stores_channel(channel(pass), head.index)) continue;
#pragma unroll
            for (int tap = 1; tap < TAPS; tap++)
                if (tap == TAPS - 1 || run.to != run.from)
                    run.to[run.conv_state(tap + 1 - TAPS) + column(pass, head.index)] =
                        x[pass][tap];
        }
    }
};

struct Matrix : Columns<1> {
    INLINE explicit Matrix(const Shared &shared)
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++) set_row(i, shared.matrix[i][threadIdx.x]);
    }

    INLINE void scale(float factor)
    {
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++) rows[i / 4][i % 4] *= factor;
    }

    /* Adds factor * k u^T. */
    INLINE void add_outer(float factor, const float *k, float4 four)
    {
        const float u[] = {factor * four.x, factor * four.y, factor * four.z, factor * four.w};
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++) rows[i / 4][i % 4] += k[row(i / 4)] * u[i % 4];
    }
};

/* A warp's view of a log. The true state is total_decay * S, plus for each entry g its k u^T times
 * the decay since, which lanes (g, t) have as own_decay. */
struct Replay {
    const ShortLog &log;
    u32 count;
    float total_decay, own_decay;

    INLINE Replay(const ShortLog &log, u32 count) : log(log), count(count)
    {
        const u32 g = threadIdx.x % 32 / 4;
        float since = g < count ? log.decays[g] : 1; /* lane 31 has no entry, and so stays 1 */
#pragma unroll
        for (u32 distance = 4; distance < 32; distance *= 2)
            since *= __shfl_sync(ALL_LANES, since, min(threadIdx.x % 32 + distance, 31));
        total_decay = __shfl_sync(ALL_LANES, since, 0);
        own_decay = __shfl_down_sync(ALL_LANES, since, 4);
    }

    INLINE float4 update_of(u32 entry) const
    {
        return Matrix::own_columns(log.entries[entry].u);
    }
};

/* Fills in shared.dots, a vector for each warp. A barrier must follow. */
INLINE void multiply_keys(Shared &shared, const Replay &replay)
{
    const float *q = shared.convolved, *k = q + KEY_SIZE;
#pragma unroll 1
    for (u32 i = threadIdx.x / 32; i < replay.count + 2; i += WARPS) {
        const float *vector = i == 0 ? q : i == 1 ? k : replay.log.entries[i - 2].k;
        float with_q = 0, with_k = 0;
#pragma unroll
        for (int j = 0, at = threadIdx.x % 32; j < divide_up(KEY_SIZE, 32) && at < KEY_SIZE;
             j++, at += 32)
            with_q += vector[at] * q[at], with_k += vector[at] * k[at];
        with_q = warp_reduce(with_q, Sum()), with_k = warp_reduce(with_k, Sum());
        if (threadIdx.x % 32 == 0) shared.dots[i] = {with_q, with_k};
    }
}

/* Multiplies the lane's four columns of the true state by q and k. It contains a barrier. */
INLINE void multiply_state(Dots (&sums)[4], Shared &shared, const Matrix &matrix,
                           const Replay &replay)
{
    multiply_keys(shared, replay);
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        float q = shared.convolved[Matrix::row(i)], k = shared.convolved[KEY_SIZE + Matrix::row(i)];
#pragma unroll
        for (int c = 0; c < 4; c++)
            sums[c].with_q += matrix.rows[i][c] * q, sums[c].with_k += matrix.rows[i][c] * k;
    }
    __syncthreads();
    const u32 g = threadIdx.x % 32 / 4;
    const Dots logged = g < replay.count ? shared.dots[2 + g] : Dots{};
    const float4 four = g < replay.count ? replay.update_of(g) : float4{};
    const float u[] = {four.x, four.y, four.z, four.w};
    auto total = [&](float of_matrix, float of_entry) {
        return warp_reduce<4>(replay.total_decay * of_matrix + replay.own_decay * of_entry, Sum());
    };
#pragma unroll
    for (int c = 0; c < 4; c++)
        sums[c] = {total(sums[c].with_q, logged.with_q * u[c]),
                   MAMBA ? 0 : total(sums[c].with_k, logged.with_k * u[c])};
}

/* Starts fetching a head's S, and as much of its log as this kernel can have left. A state of zeros
 * reads as such. */
INLINE void fetch_state(Shared &shared, ShortLog &log, const Head &head)
{
    const Run &run = head.run;
    const float *state = run.from ? run.from : run.to;
#pragma unroll
    for (int i = 0; i < ROWS; i++)
        cp_async_evict_first<true>(
            &shared.matrix[i][threadIdx.x],
            state + matrix_element(head.index, Matrix::row(i), Matrix::first_column()), run.from);
    u32 bytes = Log::bytes_before(run.log_limit(head.index));
#pragma unroll 1
    for (u32 at = 16 * threadIdx.x; at < bytes; at += 16 * THREADS)
        cp_async(reinterpret_cast<u8 *>(&log) + at,
                 reinterpret_cast<const u8 *>(&Log::of(state, head.index)) + at, run.from);
    cp_async_commit();
}

/* Applies a log, straight from global memory, to the S that has been fetched. That is slow, but
 * only the first step after a round can find more entries than fetch_state() brings. */
INLINE void apply_long_log(Shared &shared, const Head &head, u32 count)
{
    const Log &log = Log::of(head.run.from, head.index);
#pragma unroll 1
    for (u32 at = 64 * threadIdx.x; at < Log::bytes_before(count); at += 64 * THREADS)
        prefetch_l2(reinterpret_cast<const u8 *>(&log) + at);
#pragma unroll 1
    for (u32 entry = 0; entry < count; entry++) {
        const float4 u = Matrix::own_columns(log.entries[entry].u);
        const float decay = log.decays[entry];
#pragma unroll 8 /* more would spill */
        for (int i = 0; i < ROWS; i++) {
            float4 &s = shared.matrix[i][threadIdx.x];
            float k = log.entries[entry].k[Matrix::row(i)];
            s = {decay * s.x + k * u.x, decay * s.y + k * u.y, decay * s.z + k * u.z,
                 decay * s.w + k * u.w};
        }
    }
}

/* Records a step: in the log, or with the whole log in S when it is the head's turn, the state is
 * a new one or the log was long. */
INLINE void record(const Head &head, Matrix &matrix, const Replay &replay, float decay,
                   const float *k, float4 u)
{
    const Run &run = head.run;
    Log &log = Log::of(run.to, head.index);
    const bool was_long = head.has_long_log(replay.log.bases[threadIdx.x / 32]);
    const bool appends =
        run.to == run.from && run.log_limit(head.index) < LOG_PERIOD - 1 && !was_long;
    if (threadIdx.x % 32 == 0)
        log.bases[threadIdx.x / 32] = appends ? run.start - replay.count : run.start + 1;
    if (appends) {
        Log::Entry &entry = log.entries[replay.count];
        for (int i = threadIdx.x; i < KEY_SIZE; i += THREADS) entry.k[i] = k[i];
        if (threadIdx.x % 32 < 4) *reinterpret_cast<float4 *>(&entry.u[Matrix::first_column()]) = u;
        if (threadIdx.x == 0) log.decays[replay.count] = decay;
        return;
    }
    matrix.scale(decay * replay.total_decay);
#pragma unroll 1
    for (u32 i = 0; i < replay.count; i++)
        matrix.add_outer(decay * __shfl_sync(ALL_LANES, replay.own_decay, 4 * i),
                         replay.log.entries[i].k, replay.update_of(i));
    matrix.add_outer(1, k, u);
    matrix.store(run.to, head.index);
}

/* From sm_86 to sm_89, an SM's shared memory holds only one block of the delta rule, which may
 * have all registers. */
constexpr int BLOCKS_PER_SM =
    __CUDA_ARCH__ > 800 && __CUDA_ARCH__ < 900 && !MAMBA ? 1 : RESIDENT_BLOCKS;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    delta_decode(const mr_delta_arguments a)
{
    extern __shared__ __align__(16) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const float *k = shared.convolved + KEY_SIZE, *v = k + KEY_SIZE + Matrix::first_column();
    const u32 g = threadIdx.x % 32 / 4, n_heads = a.n_single * VALUE_HEADS;
    const int column = Matrix::first_column() + g % 4; /* this thread's output, if g < 4 */
    const Head first(a, blockIdx.x);
    fetch_state(shared, shared.logs[0], first);
    if (!MAMBA && g < 4) shared.norm[column] = a.norm[column];
    Token token;
    token.load_past(a, first);

#pragma unroll 1
    for (u32 number = blockIdx.x, turn = 0; number < n_heads; number += gridDim.x, turn ^= 1) {
        const bool more = number + gridDim.x < n_heads;
        const Head head(a, number), next(a, more ? number + gridDim.x : number);
        cp_async_wait<0>();
        __syncthreads();
        const ShortLog &log = shared.logs[turn];
        const u32 base = log.bases[threadIdx.x / 32];
        const bool is_long = head.has_long_log(base);
        if (is_long && head.run.from) apply_long_log(shared, head, head.run.start - base);
        Matrix matrix(shared);
        if (more) fetch_state(shared, shared.logs[turn ^ 1], next);
        const Replay replay(
            log, is_long ? 0 : min(head.run.start - base, head.run.log_limit(head.index)));
        if (number == blockIdx.x) pdl_wait(), token.load_inputs(a, head, column);

        token.convolve(shared.convolved, head);
        const Gates gates(widen<ACTIVATION>(token.a), widen<ACTIVATION>(token.b), token.decay,
                          token.bias);
        const float gate = gated(widen<ACTIVATION>(token.z), 1), skip = token.skip;
        if (more) token.load_past(a, next), token.load_inputs(a, next, column);
        __syncthreads();

        Dots sums[4] = {};
        multiply_state(sums, shared, matrix, replay);
        const Dots of_q = shared.dots[0], of_k = shared.dots[1];
        float decay = fast_exp2(gates.log_decay), k_scale = rsqrtf(of_k.with_k + L2NORM_EPSILON);
        float q_scale = rsqrtf((of_q.with_q + L2NORM_EPSILON) * KEY_SIZE), u[4], y = 0;
#pragma unroll
        for (int c = 0; c < 4; c++) {
            u[c] = MAMBA ? gates.beta * v[c]
                         : k_scale * gates.beta * (v[c] - decay * k_scale * sums[c].with_k);
            if (c != g) continue;
            y = decay * sums[c].with_q + of_q.with_k * u[c];
            y = MAMBA ? y + skip * v[c] : q_scale * y;
        }
        record(head, matrix, replay, decay, k, {u[0], u[1], u[2], u[3]});
        if (MAMBA) {
            if (g < 4) store<F32>(a.output, size_t(number) * VALUE_SIZE + column, y);
            continue;
        }

        y *= rsqrtf(block_reduce<WARPS>(y * y, Sum(), shared.scratch) / VALUE_SIZE + a.epsilon);
        if (g < 4)
            store<ACTIVATION>(a.output, size_t(number) * VALUE_SIZE + column,
                              y * shared.norm[column] * gate);
    }
}
