/* ngram_embed: hashes each token with those before it, and gathers its rows of the table straight
 * from host memory. A sampled token is known only on the device, so the host cannot do either.
 *
 * Layout   The table is row-major. The conv state (state.cuh) has one channel: a token's id plus
 *          one, so that zeros are what lies before the start.
 * Bound    The bus: its latency in decode, and its bandwidth in prefill.
 * Block    (TOKENS of a run, sequence). Only the run's first block reads the old state, and so that
 *          block writes the new one too.
 * Defines  Those of state.cuh, where TAPS is the longest n-gram; HEADS; COLUMNS of the table, a
 *          multiple of 8; TABLE_TYPE; TOKENS; WARPS.
 * Check    The CPU back end's n-gram look-up. */
#include "backend/cuda/ngrams/arguments.h"
#include "backend/cuda/recurrent/state.cuh"

constexpr int PAST = TAPS - 1, THREADS = 32 * WARPS, ROW_VECS = COLUMNS / 8;
static_assert(TOKENS >= PAST, "a later block would read the state");
static_assert(THREADS >= RING_ROWS && THREADS >= PAST + TOKENS, "a thread for each token");

/* A token as the state holds it. `token` counts from the start of the run. */
INLINE float held_token(const mr_ngram_embed_arguments &a, const Run &run, int token)
{
    if (token < 0) return run.from ? run.from[run.conv_state(token)] : 0;
    int id = a.tokens[run.first_token + token];
    return (id < 0 ? a.slots[-1 - id] : id) + 1;
}

/* `ids` points to the token, with the earlier ones before it. */
INLINE u64 find_row(const mr_ngram_embed_arguments &a, const mr_hash_head &head, const int *ids)
{
    u64 hash = 0;
    bool ended = false;
#pragma unroll
    for (int back = 0; back < TAPS; back++) {
        int id = ended ? a.end_token : ids[-back];
        ended = back > 0 && id == a.end_token;
        hash ^= id * head.multipliers[back];
    }
    return (head.first_row + hash % head.n_rows) % a.held_rows;
}

INLINE void load_elements(float (&x)[8], const u8 *table, size_t index)
{
    if (TABLE_TYPE != E4M3) return load8<TABLE_TYPE>(x, table, index);
    const uint2 codes = *reinterpret_cast<const uint2 *>(table + index);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = widen<E4M3>((i < 4 ? codes.x : codes.y) >> i % 4 * 8 & 0xFF);
}

extern "C" __global__ void __launch_bounds__(THREADS) ngram_embed(const mr_ngram_embed_arguments a)
{
    __shared__ int ids[PAST + TOKENS];
    __shared__ u64 rows[TOKENS * HEADS];
    const Run run(a.runs, a.runs.first + blockIdx.y);
    const int thread = threadIdx.x, first = blockIdx.x * TOKENS;
    const int count = min(run.count - first, TOKENS);
    pdl_wait();
    if (count <= 0) return;

    if (thread < PAST + count) {
        float held = held_token(a, run, first - PAST + thread);
        ids[thread] = held >= 1 ? int(held) - 1 : a.end_token;
    }
    __syncthreads();
    const int kept = run.first_kept(a.runs) + thread;
    if (first == 0 && kept < run.count && (kept >= 0 || run.to != run.from))
        run.to[run.conv_state(kept)] = held_token(a, run, kept);
    for (int i = thread; i < count * HEADS; i += THREADS)
        rows[i] = find_row(a, a.heads[i % HEADS], ids + PAST + i / HEADS);
    __syncthreads();

    const size_t start = size_t(run.first_token + first) * HEADS * COLUMNS;
    for (int i = thread; i < count * HEADS * ROW_VECS; i += THREADS) {
        float x[8];
        load_elements(x, a.table, rows[i / ROW_VECS] * COLUMNS + i % ROW_VECS * 8);
#pragma unroll
        for (float &value : x) value *= a.scale;
        store8<ACTIVATION>(a.runs.output, start + 8 * i, x);
    }
}
