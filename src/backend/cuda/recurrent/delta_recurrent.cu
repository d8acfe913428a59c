/* delta_recurrent: the gated delta rule in its recurrent form, for runs of several tokens. It takes
 * the rounds of speculation, and under --deterministic every run. All its arithmetic has one order,
 * with explicit FMAs, and replaying a log's entry is the very update that its token made. So no bit
 * depends on how the tokens were cut into runs. It also runs Mamba-2, as delta.cuh describes.
 *
 * Layout   See delta.cuh.
 * Bound    Latency for a few sequences. For many, memory and FMAs about equally: each S is read
 *          once, and written at most once.
 * Block    (value head, sequence). It loads S and replays the log before its PDL wait. It then
 *          takes the run by tiles of WARPS tokens, with two barriers for each tile.
 * Warp     Convolves one token of the tile; takes its 16 columns of S (delta_columns.cuh) through
 *          all of them; and applies the gated RMSNorm to its one token.
 * Defines  Those of delta.cuh.
 * Check    The CPU back end's delta and Mamba operators. */
#include "backend/cuda/recurrent/delta_columns.cuh"

constexpr int TILE = WARPS, PAST = TAPS - 1;
constexpr int PIECES = OWN_CHANNELS / 8; /* of 16 bytes, in a row of a head's inputs */
constexpr int KEY_PASSES = divide_up(KEY_SIZE, 32), VALUE_PASSES = divide_up(VALUE_SIZE, 32);

/* A token after its convolution, with q and k normalised. */
struct alignas(16) Token {
    float q[KEY_SIZE], k[KEY_SIZE], v[VALUE_SIZE];
    float decay, beta, q_dot_k;
};

struct Shared {
    alignas(16) Log log;
    alignas(16) float weights[OWN_CHANNELS][TAPS];
    alignas(16) u16 inputs[PAST + TILE][OWN_CHANNELS]; /* the tile's, after those before it */
    Token tokens[TILE];
    alignas(16) float outputs[TILE][VALUE_SIZE];
    union {
        alignas(16) float norm[VALUE_SIZE];
        alignas(16) float biases[MAMBA ? OWN_CHANNELS : 1]; /* of the convolution */
    };
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* A value head of a sequence, and what becomes of its state. A run that is in place, and fits, only
 * appends to the log. Otherwise a round writes S as it was at the round's start, and logs the rest;
 * and any other run writes S at its end. */
struct Head {
    int index;
    Run run;
    int n_old;  /* the entries of the old log that come before the run */
    int n_kept; /* the last so many of those are in the new log too */
    bool appends, logs, stores_conv_state;

    INLINE explicit Head(const mr_delta_arguments &a) : index(blockIdx.x), run(a, blockIdx.y)
    {
        n_old = run.from ? run.count_entries(Log::of(run.from, index).bases[0], index) : 0;
        /* A longer log would cost more to replay than S does to write. */
        appends = run.to == run.from && n_old < LOG_PERIOD && n_old + run.count <= LOG_CAPACITY;
        logs = appends || a.in_round;
        n_kept = appends ? n_old : min(n_old, int(a.first_draft));
        stores_conv_state = a.in_round || blockIdx.y < a.n_single; /* else delta_history does */
    }

    INLINE Log &new_log() const
    {
        return Log::of(run.to, index);
    }
};

constexpr int ADJACENT_ROWS = ROWS < 4 ? ROWS : 4; /* so that k and q come in vector loads */

struct Matrix : Columns<ADJACENT_ROWS> {
    /* The elements of a q or k that go with this lane's rows. */
    struct Vector {
        struct alignas(4 * ADJACENT_ROWS) Piece {
            float values[ADJACENT_ROWS];
        } pieces[ROWS / ADJACENT_ROWS];

        INLINE explicit Vector(const float *from)
        {
#pragma unroll
            for (int i = 0; i < ROWS; i += ADJACENT_ROWS)
                pieces[i / ADJACENT_ROWS] = *reinterpret_cast<const Piece *>(from + row(i));
        }
        INLINE float operator[](int i) const
        {
            return pieces[i / ADJACENT_ROWS].values[i % ADJACENT_ROWS];
        }
    };

    INLINE void load(const float *state, int head)
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            set_row(i, state ? own_columns(state + matrix_element(head, row(i), 0)) : float4{});
    }

    /* The lane's four columns of S^T x. */
    INLINE float4 multiply(const Vector &x) const
    {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++)
            sums[i % 4] = fmaf(rows[i / 4][i % 4], x[i / 4], sums[i % 4]);
#pragma unroll
        for (float &sum : sums) sum = warp_reduce<4>(sum, Sum());
        return {sums[0], sums[1], sums[2], sums[3]};
    }

    /* S = decay S + k u^T. */
    INLINE void update(float decay, const Vector &k, float4 four)
    {
        const float u[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++)
            rows[i / 4][i % 4] = fmaf(k[i / 4], u[i % 4], decay * rows[i / 4][i % 4]);
    }

    INLINE void replay(const Log &log, int first, int end)
    {
#pragma unroll 1
        for (int i = first; i < end; i++)
            update(log.decays[i], Vector(log.entries[i].k), own_columns(log.entries[i].u));
    }
};

/* ---- Fetching -------------------------------------------------------------------------------- */

INLINE void fetch_weights(Shared &shared, const mr_delta_arguments &a, int head)
{
#pragma unroll
    for (int pass = 0; pass < divide_up(PIECES * 2 * TAPS, THREADS); pass++) {
        int at = 4 * (pass * THREADS + threadIdx.x), own = at / (8 * TAPS) * 8;
        if (own < OWN_CHANNELS)
            cp_async(&shared.weights[0][0] + at,
                     a.convolution + input_column(own, head) * TAPS + at % (8 * TAPS));
    }
    if (MAMBA) {
        for (int own = 4 * threadIdx.x; own < OWN_CHANNELS; own += 4 * THREADS)
            cp_async(&shared.biases[own], a.convolution_bias + input_column(own, head));
    } else if (threadIdx.x < VALUE_SIZE / 4) {
        cp_async(&shared.norm[4 * threadIdx.x], a.norm + 4 * threadIdx.x);
    }
}

INLINE void fetch_log(Shared &shared, const Head &head)
{
    if (head.n_old == 0) return;
    const u8 *from = reinterpret_cast<const u8 *>(&Log::of(head.run.from, head.index));
#pragma unroll 1
    for (u32 at = 16 * threadIdx.x; at < Log::bytes_before(head.n_old); at += 16 * THREADS)
        cp_async(reinterpret_cast<u8 *>(&shared.log) + at, from + at);
}

/* Those inputs for the tile at token `first` that come before the run. The conv state holds only
 * values of the activation type, so narrowing them loses nothing. */
INLINE void fetch_conv_state(Shared &shared, const Head &head, int first)
{
    const Run &run = head.run;
#pragma unroll 1
    for (int i = threadIdx.x; i < (PAST - first) * PIECES; i += THREADS) {
        int row = i / PIECES, own = i % PIECES * 8;
        float x[8] = {};
        if (run.from)
            load8<F32>(x, run.from,
                       run.conv_state(first + row - PAST) + input_column(own, head.index));
        store8<ACTIVATION>(shared.inputs[row], own, x);
    }
}

/* Starts fetching the others. */
INLINE void fetch_inputs(Shared &shared, const mr_delta_arguments &a, const Head &head, int first)
{
    const u32 n_rows = PAST + min(TILE, head.run.count - first);
#pragma unroll 1
    for (u32 i = max(PAST - first, 0) * PIECES + threadIdx.x; i < n_rows * PIECES; i += THREADS) {
        int row = i / PIECES, own = i % PIECES * 8, token = first + row - PAST;
        const u16 *from = a.input + head.run.input(token) + input_column(own, head.index);
        if constexpr (INPUT_PITCH % 8 == 0)
            cp_async(&shared.inputs[row][own], from);
        else
            for (int c = 0; c < 8; c++) shared.inputs[row][own + c] = from[c];
    }
}

/* The inputs a and b of a warp's token. Warps past the run's end repeat its last token. */
struct GateInputs {
    u16 a, b;

    INLINE GateInputs(const mr_delta_arguments &in, const Head &head, int token)
    {
        const u16 *row = in.input + head.run.input(min(token, head.run.count - 1));
        a = row[A_COLUMN + head.index], b = row[B_COLUMN + head.index];
    }
};

INLINE void finish_fetching()
{
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
}

/* Prefetches a head's S, and the likely part of its log, into L2. */
INLINE void prefetch_head(const float *state, int head)
{
    if (!state || threadIdx.x % 32) return;
    constexpr int SHARE = KEY_SIZE * VALUE_SIZE / WARPS;
    prefetch_l2_range(state + matrix_element(head, 0, 0) + threadIdx.x / 32 * SHARE, 4 * SHARE);
    if (threadIdx.x == 0) prefetch_l2_range(&Log::of(state, head), Log::bytes_before(4));
}

/* Blocks start in order, so the one that is a.n_resident later starts about when this one ends. */
INLINE void prefetch_successor(const mr_delta_arguments &a)
{
    u32 block = blockIdx.y * VALUE_HEADS + blockIdx.x + a.n_resident;
    if (block / VALUE_HEADS < gridDim.y)
        prefetch_head(old_state(a, block / VALUE_HEADS), block % VALUE_HEADS);
}

/* A small grid leaves DRAM idle, whereas the next layer's would have to fetch its state while a
 * GEMM keeps DRAM busy. On an H200 this saves 2.5 us a layer. */
INLINE void prefetch_next_layer(const mr_delta_arguments &a, const Head &head)
{
    if (!a.next_layer || !head.run.from) return;
    const float *state = head.run.from + a.next_layer;
    prefetch_head(state, head.index);
    if (threadIdx.x == 0 && head.index < RING_ROWS)
        prefetch_l2_range(state + MATRIX_FLOATS + head.index * CHANNELS, 4 * CHANNELS);
}

/* ---- A tile ---------------------------------------------------------------------------------- */

/* The convolution and SiLU of one channel of the warp's token. */
INLINE float convolve(const Shared &shared, int own)
{
    float sum = MAMBA ? shared.biases[own] : 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++)
        sum = fmaf(shared.weights[own][tap],
                   widen<ACTIVATION>(shared.inputs[threadIdx.x / 32 + tap][own]), sum);
    return activate<SILU>(sum);
}

/* A warp does all for its token that does not depend on S, and logs its k and decay. */
INLINE void prepare_token(Shared &shared, const Head &head, int token, Gates gates)
{
    const int lane = threadIdx.x % 32;
    Token &out = shared.tokens[threadIdx.x / 32];
    float q[KEY_PASSES] = {}, k[KEY_PASSES] = {}, q_q = 0, k_k = 0, q_k = 0;
#pragma unroll
    for (int i = 0, at = lane; i < KEY_PASSES; i++, at += 32) {
        if (at < KEY_SIZE) q[i] = convolve(shared, at), k[i] = convolve(shared, KEY_SIZE + at);
        q_q = fmaf(q[i], q[i], q_q), k_k = fmaf(k[i], k[i], k_k), q_k = fmaf(q[i], k[i], q_k);
    }
#pragma unroll
    for (int i = 0, at = lane; i < VALUE_PASSES; i++, at += 32)
        if (at < VALUE_SIZE) out.v[at] = convolve(shared, 2 * KEY_SIZE + at);
    const float q_scale = MAMBA ? 1 : rsqrtf((warp_reduce(q_q, Sum()) + L2NORM_EPSILON) * KEY_SIZE);
    const float k_scale = MAMBA ? 1 : rsqrtf(warp_reduce(k_k, Sum()) + L2NORM_EPSILON);
    const float q_dot_k = warp_reduce(q_k, Sum()) * q_scale * k_scale;
    const float decay = fast_exp2(gates.log_decay);
#pragma unroll
    for (int i = 0, at = lane; i < KEY_PASSES; i++, at += 32) {
        if (at >= KEY_SIZE) continue;
        out.q[at] = q[i] * q_scale, out.k[at] = k[i] *= k_scale;
        if (head.logs) head.new_log().entries[head.n_kept + token].k[at] = k[i];
    }
    if (lane > 0) return;
    out.decay = decay, out.beta = gates.beta, out.q_dot_k = q_dot_k;
    if (head.logs) head.new_log().decays[head.n_kept + token] = decay;
}

/* A warp adds its token's inputs to the conv state. */
INLINE void store_inputs(const Shared &shared, const Head &head, int token)
{
    float *row = head.run.to + head.run.conv_state(token);
    const u16 *inputs = shared.inputs[PAST + threadIdx.x / 32];
#pragma unroll
    for (int pass = 0; pass < divide_up(OWN_CHANNELS, 128); pass++) {
        int own = 4 * (pass * 32 + threadIdx.x % 32);
        if (own >= OWN_CHANNELS || !stores_channel(own, head.index)) continue;
        uint2 pairs = *reinterpret_cast<const uint2 *>(inputs + own);
        float2 low = unpair<ACTIVATION>(pairs.x), high = unpair<ACTIVATION>(pairs.y);
        *reinterpret_cast<float4 *>(row + input_column(own, head.index)) = {low.x, low.y, high.x,
                                                                            high.y};
    }
}

template <class Function> INLINE float4 zip(float4 a, float4 b, Function f)
{
    return {f(a.x, b.x), f(a.y, b.y), f(a.z, b.z), f(a.w, b.w)};
}

/* Takes S through the tile at token `first`. With the update u = beta (v - decay S^T k), the output
 * is decay S^T q + (k . q) u, so both products come from the old S, and their shuffles overlap. */
INLINE void take_tile(Matrix &matrix, Shared &shared, const Head &head, int first)
{
    const int column = Matrix::first_column();
#pragma unroll 1
    for (int i = 0; i < min(TILE, head.run.count - first); i++) {
        const Token &token = shared.tokens[i];
        const float decay = token.decay, beta = token.beta, q_dot_k = token.q_dot_k;
        const Matrix::Vector k(token.k);
        const float4 with_k = MAMBA ? float4{} : matrix.multiply(k);
        const float4 with_q = matrix.multiply(Matrix::Vector(token.q));
        const float4 u = zip(with_k, Matrix::own_columns(token.v), [&](float sum, float v) {
            return beta * (MAMBA ? v : fmaf(-decay, sum, v));
        });
        if (threadIdx.x % 32 < 4) {
            *reinterpret_cast<float4 *>(&shared.outputs[i][column]) = zip(
                with_q, u, [&](float sum, float own) { return fmaf(q_dot_k, own, decay * sum); });
            if (head.logs)
                *reinterpret_cast<float4 *>(
                    &head.new_log().entries[head.n_kept + first + i].u[column]) = u;
        }
        if (head.logs && first + i + 1 == head.run.count) break; /* S is not needed again */
        matrix.update(decay, k, u);
    }
}

#if MAMBA
/* The y of a warp's token. */
struct Output {
    float skip;

    INLINE Output(const mr_delta_arguments &a, const Head &head, int) : skip(skip_of(a, head.index))
    {
    }

    INLINE void write(const Shared &shared, const mr_delta_arguments &a, const Head &head,
                      int token) const
    {
        const size_t row =
            size_t(head.run.first_token + token) * OUTPUT_PITCH + head.index * VALUE_SIZE;
        const float *v = shared.tokens[threadIdx.x / 32].v,
                    *sums = shared.outputs[threadIdx.x / 32];
#pragma unroll
        for (int i = 0, at = threadIdx.x % 32; i < VALUE_PASSES; i++, at += 32)
            if (at < VALUE_SIZE) store<F32>(a.output, row + at, fmaf(skip, v[at], sums[at]));
    }
};
#else
/* The gated RMSNorm of a warp's token. Its z is loaded a tile ahead. */
struct Output {
    u16 z[VALUE_PASSES] = {};

    INLINE Output(const mr_delta_arguments &a, const Head &head, int token)
    {
        const u16 *row = a.input + head.run.input(min(token, head.run.count - 1));
#pragma unroll
        for (int i = 0, at = threadIdx.x % 32; i < VALUE_PASSES; i++, at += 32)
            if (at < VALUE_SIZE) z[i] = row[Z_COLUMN + head.index * VALUE_SIZE + at];
    }

    INLINE void write(const Shared &shared, const mr_delta_arguments &a, const Head &head,
                      int token) const
    {
        const size_t row =
            size_t(head.run.first_token + token) * OUTPUT_PITCH + head.index * VALUE_SIZE;
        float y[VALUE_PASSES] = {}, squares = 0;
#pragma unroll
        for (int i = 0, at = threadIdx.x % 32; i < VALUE_PASSES; i++, at += 32) {
            if (at < VALUE_SIZE) y[i] = shared.outputs[threadIdx.x / 32][at];
            squares = fmaf(y[i], y[i], squares);
        }
        const float scale = rsqrtf(fmaf(warp_reduce(squares, Sum()), 1.0f / VALUE_SIZE, a.epsilon));
#pragma unroll
        for (int i = 0, at = threadIdx.x % 32; i < VALUE_PASSES; i++, at += 32)
            if (at < VALUE_SIZE)
                store<ACTIVATION>(a.output, row + at,
                                  gated(widen<ACTIVATION>(z[i]), y[i] * scale * shared.norm[at]));
    }
};
#endif

/* ---- What the new state takes from the old --------------------------------------------------- */

INLINE void move_kept_entries(const Shared &shared, const Head &head)
{
    const int first = head.n_old - head.n_kept;
    const float *from = shared.log.entries[0].k + first * (KEY_SIZE + VALUE_SIZE);
    float *to = head.new_log().entries[0].k;
#pragma unroll 1
    for (int i = threadIdx.x; i < head.n_kept * (KEY_SIZE + VALUE_SIZE); i += THREADS)
        to[i] = from[i];
    if (threadIdx.x < head.n_kept)
        head.new_log().decays[threadIdx.x] = shared.log.decays[first + threadIdx.x];
}

/* Copies the inputs before the run that the new state's earliest position looks back on. */
INLINE void copy_conv_state(const mr_delta_arguments &a, const Head &head)
{
    const Run &run = head.run;
    const int first = (a.in_round ? -a.first_draft : run.count) - PAST;
#pragma unroll 1
    for (int i = threadIdx.x; i < -first * OWN_CHANNELS; i += THREADS) {
        int own = i % OWN_CHANNELS;
        int at = run.conv_state(first + i / OWN_CHANNELS) + input_column(own, head.index);
        if (stores_channel(own, head.index)) run.to[at] = run.from ? run.from[at] : 0;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    delta_recurrent(const mr_delta_arguments a)
{
    extern __shared__ __align__(16) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int warp = threadIdx.x / 32;
    Matrix matrix;
    fetch_weights(shared, a, blockIdx.x);
    matrix.load(old_state(a, blockIdx.y), blockIdx.x);
    const Head head(a);
    const Run &run = head.run;
    const float decay = a.decay[head.index], a_bias = a.a_bias[head.index];
    fetch_log(shared, head);
    fetch_conv_state(shared, head, 0);
    finish_fetching();
    prefetch_successor(a);
    matrix.replay(shared.log, 0, head.appends ? head.n_old : head.n_old - head.n_kept);

    pdl_wait();
    fetch_inputs(shared, a, head, 0);
    GateInputs gates(a, head, warp);
    if (threadIdx.x < WARPS)
        head.new_log().bases[threadIdx.x] =
            head.logs ? run.start - head.n_kept : run.start + run.count;
    if (head.logs && !head.appends) {
        matrix.store(run.to, head.index);
        move_kept_entries(shared, head);
        matrix.replay(shared.log, head.n_old - head.n_kept, head.n_old);
    }
    if (head.stores_conv_state && run.to != run.from) copy_conv_state(a, head);
    finish_fetching();
    prefetch_next_layer(a, head);

#pragma unroll 1
    for (int first = 0, token = warp; first < run.count; first += TILE, token += TILE) {
        const Output output(a, head, token);
        if (token < run.count) {
            prepare_token(shared, head, token,
                          {widen<ACTIVATION>(gates.a), widen<ACTIVATION>(gates.b), decay, a_bias});
            if (head.stores_conv_state) store_inputs(shared, head, token);
        }
        __syncthreads();
        if (first + TILE < run.count) {
            fetch_conv_state(shared, head, first + TILE);
            fetch_inputs(shared, a, head, first + TILE);
            gates = {a, head, token + TILE};
        }
        take_tile(matrix, shared, head, first);
        finish_fetching();
        if (token < run.count) output.write(shared, a, head, token);
    }
    if (!head.logs) matrix.store(run.to, head.index);
}
