/* Tile sizes for the warp-specialised GEMMs. While memory bounds a GEMM, the default spreads the
 * weights over all SMs. Beyond that, the candidates are ranked by an estimate of their time. */
#include <math.h>
#include <stdio.h>

#include "backend/cuda/tma/tma.h"

enum { TILE_ROWS = 64, MAX_TOKENS = 128, TOKEN_STEP = 16 };
/* The splits are one cluster, and clusters of more than four blocks are slower at batch 64. */
enum { MAX_SPLIT_K = 4, MIN_SPLIT_COLUMNS = 512 };
/* Each candidate costs the tuner a compile. */
enum { MAX_RANKED = 3 };

static void set_name(mr_gemm_config *config)
{
    snprintf(config->name, sizeof config->name, "%s-%dx%dx%d/%d%s",
             config->kind == MR_GEMM_TMA ? "tma" : "persistent", config->block_rows, config->tokens,
             config->tile_k, config->split_k, config->token_major ? "-token-major" : "");
}

/* A batch bucket has more than half of its tokens, and so needs no narrower wgmma than this. A
 * kernel has at most three widths, for the reason in mainloop.cuh. */
static int32_t narrowest_in_bucket(int32_t tokens)
{
    return MR_MIN(MR_MAX(tokens / 2 + TOKEN_STEP, tokens - 2 * TOKEN_STEP), tokens);
}

/* ---- One tile for each block ----------------------------------------------------------------- */

static int32_t max_split_k(const mr_gemm_config_list *l)
{
    return MR_MAX(1, MR_MIN(l->shape->matrix.columns / MIN_SPLIT_COLUMNS, MAX_SPLIT_K));
}

/* The fewest rows for each block with which the whole grid is resident at once. */
static int32_t rows_for_one_wave(const mr_gemm_config_list *l, int32_t split_k, int32_t token_tiles)
{
    int32_t blocks = MR_MAX(1, mr_max_active_clusters(l->gpu, split_k) / token_tiles);
    return MR_ROUND_UP(MR_DIVIDE_UP(l->shape->matrix.rows, blocks), 16);
}

/* --deterministic keeps to one main loop. */
static bool is_token_major(const mr_gemm_config_list *l, int32_t tokens)
{
    return tokens >= 64 && mr_tma_has_block_scales(l->shape) && !l->shape->deterministic;
}

/* As many warpgroups as have registers for their sums. */
static int32_t max_rows(const mr_gemm_config_list *l, int32_t tokens)
{
    if (is_token_major(l, tokens)) return tokens > 64 ? 128 : 272;
    bool dequantizes = mr_tma_mainloop_of(l->shape) == MR_TMA_DEQUANTIZES;
    return TILE_ROWS * (dequantizes ? (tokens > 64 ? 3 : 4) : tokens > 64 ? 4 : 5);
}

static mr_gemm_config one_tile(const mr_gemm_config_list *l, int32_t rows, int32_t tokens,
                               int32_t split_k)
{
    bool dequantizes = mr_tma_mainloop_of(l->shape) == MR_TMA_DEQUANTIZES;
    return (mr_gemm_config){.kind = MR_GEMM_TMA,
                            .tokens = tokens,
                            .min_tokens = dequantizes ? narrowest_in_bucket(tokens) : tokens,
                            .token_step = TOKEN_STEP,
                            .token_major = is_token_major(l, tokens),
                            .tiles = 1,
                            .block_rows = rows,
                            .split_k = split_k};
}

/* The widest stages of which enough fit. */
static bool fit_widest(mr_gemm_config *config, const mr_gemm_shape *shape, int32_t budget)
{
    for (int32_t row_bytes = 256; row_bytes >= 64; row_bytes /= 2)
        if (mr_tma_fit(config, shape, row_bytes, budget)) return true;
    return false;
}

/* A block takes over half of an SM's shared memory, so that no two blocks share an SM. A plain
 * store epilogue is usually followed by attention, which gains more from the rest of the SM than a
 * deeper pipeline would. */
static bool plan_one_wave(mr_gemm_config *config, const mr_gemm_config_list *l, int32_t tokens,
                          int32_t split_k)
{
    int32_t token_tiles = MR_DIVIDE_UP(l->tokens, tokens);
    int32_t rows = rows_for_one_wave(l, split_k, token_tiles);
    int32_t over_half = mr_exclusive_shared_bytes(l->gpu);
    if (rows > max_rows(l, tokens) || token_tiles > mr_max_active_clusters(l->gpu, split_k))
        return false;
    *config = one_tile(l, rows, tokens, split_k);
    /* A small grid is bound by latency, and had better fit beside whatever runs before it. */
    if (4 * MR_DIVIDE_UP(l->shape->matrix.rows, rows) * split_k * token_tiles <=
            l->gpu->card.n_sms &&
        fit_widest(config, l->shape, l->gpu->half_sm_shared_bytes - 4096))
        return true;
    bool shares = l->shape->epilogue == MR_EPILOGUE_STORE && token_tiles == 1;
    bool fits = (shares && mr_tma_fit(config, l->shape, 128, over_half)) ||
                fit_widest(config, l->shape, l->gpu->shared_bytes);
    config->shared_bytes = MR_MAX(config->shared_bytes, over_half);
    return fits;
}

/* Two blocks share an SM where they can, so that one's epilogue overlaps the other's main loop. */
static bool plan_many_waves(mr_gemm_config *config, const mr_gemm_config_list *l, int32_t tokens,
                            int32_t split_k)
{
    *config = one_tile(l, 2 * TILE_ROWS, tokens, split_k);
    bool has_registers = mr_tma_mainloop_of(l->shape) == MR_TMA_16BIT || tokens <= 64;
    return (has_registers && mr_tma_fit(config, l->shape, 128, l->gpu->half_sm_shared_bytes)) ||
           fit_widest(config, l->shape, l->gpu->shared_bytes);
}

/* Raises split-K until a block has a full tile of 64 rows. That does not depend on the batch. */
static int32_t split_k_for_bandwidth(const mr_gemm_config_list *l)
{
    int32_t split_k = 1;
    while (2 * split_k <= max_split_k(l) && rows_for_one_wave(l, split_k, 1) < TILE_ROWS)
        split_k *= 2;
    return split_k;
}

/* ---- Persistent ------------------------------------------------------------------------------ */

static bool plan_persistent(mr_gemm_config *config, const mr_gemm_shape *shape, int32_t warpgroups,
                            int32_t tiles, int32_t tokens, int32_t budget)
{
    *config = (mr_gemm_config){.kind = MR_GEMM_PERSISTENT,
                               .tokens = tokens,
                               .min_tokens = narrowest_in_bucket(tokens),
                               .token_step = TOKEN_STEP,
                               .tiles = tiles,
                               .block_rows = warpgroups * tiles * TILE_ROWS,
                               .split_k = 1};
    /* A few tokens leave room for three small blocks (see persistent.cuh), which take 1 KB each. */
    return fit_widest(config, shape, tokens > 64 ? budget : budget - 3072);
}

static bool plan_fp8_blocks(mr_gemm_config *config, const mr_gemm_config_list *l)
{
    *config = (mr_gemm_config){.kind = MR_GEMM_PERSISTENT,
                               .tokens = MAX_TOKENS,
                               .min_tokens = MAX_TOKENS,
                               .token_step = TOKEN_STEP,
                               .tiles = 2,
                               .block_rows = 4 * TILE_ROWS,
                               .split_k = 1,
                               .token_major = true};
    return mr_tma_fit(config, l->shape, 128, l->gpu->shared_bytes);
}

bool mr_moe_persistent_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                              int32_t tokens, int32_t reserved)
{
    mr_tma_mainloop mainloop = mr_tma_mainloop_of(shape);
    /* TMA finds an expert by its first row group. */
    if (mainloop == MR_TMA_UNSUITED || shape->matrix.rows % 8) return false;
    /* Dequantising bounds small tiles of tokens. The smallest get 128 rows, which spread more
     * evenly over the SMs, and the others four warpgroups, which hide each other's waits. */
    bool slow = mainloop == MR_TMA_DEQUANTIZES && tokens <= 64;
    int32_t warpgroups = slow && tokens > 32 ? 4 : 2;
    if (!plan_persistent(config, shape, warpgroups, slow ? 1 : 2, tokens,
                         gpu->shared_bytes - reserved))
        return false;
    config->min_tokens = tokens / 2, config->token_step = MR_MAX(tokens / 4, TOKEN_STEP);
    config->gathers = true;
    config->shared_bytes += reserved;
    return true;
}

/* ---- Ranking --------------------------------------------------------------------------------- */

/* The cycles that a block's consumers take over 16 columns of a tile, fitted to an H200. */
static double compute_cycles(const mr_gemm_config *config, const mr_gemm_shape *shape,
                             mr_tma_tiling tiling)
{
    double tokens = tiling.tokens, tiles = ceil((double)tiling.rows / TILE_ROWS);
    if (config->token_major) return tokens / 64 * (tiling.rows * 0.27 + 4 * config->tiles);
    /* A lone warpgroup has no other to hide its waits. */
    tiles = fmax(tiles, 1.25);
    switch (mr_tma_mainloop_of(shape)) {
    case MR_TMA_DEQUANTIZES: return tiles * (33 + 0.32 * tokens);
    case MR_TMA_FP8: /* four warpgroups lack the registers to promote 128 tokens at once */
        return tiles * (10 + 0.35 * tokens) *
               (tiles > 3 && config->tiles == 1 && tokens > 64 ? 1.3 : 1);
    default: return tiles * fmax(0.55 * tokens, 22 + 0.28 * tokens);
    }
}

/* An estimate of a config's time, in clock cycles of an SM. */
static double estimate(const mr_gemm_config *config, const mr_gemm_config_list *l)
{
    const double L2_BYTES_PER_CYCLE = 44;
    const mr_gemm_shape *shape = l->shape;
    int32_t n_sms = l->gpu->card.n_sms;
    mr_tma_tiling tiling = mr_tma_tile(config, shape, l->tokens, n_sms);
    double x_bytes = mr_tma_mainloop_of(shape) == MR_TMA_FP8 ? 16 : 32;
    double bytes = tiling.rows * 2.0 * mr_code_bits(shape->matrix.code) + tiling.tokens * x_bytes;
    double steps = shape->matrix.columns / 16.0 / config->split_k;
    double epilogue = 500 + tiling.rows * tiling.tokens / 12.0;
    if (config->kind == MR_GEMM_TMA) epilogue *= config->split_k > 1 ? 2.5 : 1.5;
    int64_t waves = config->kind == MR_GEMM_TMA ? 1 : MR_DIVIDE_UP(tiling.count, n_sms);
    return (double)waves *
           (steps * fmax(compute_cycles(config, shape, tiling), bytes / L2_BYTES_PER_CYCLE) +
            epilogue);
}

typedef struct ranking {
    mr_gemm_config configs[MAX_RANKED + 1];
    double cycles[MAX_RANKED + 1];
    int count;
} ranking;

static void rank(ranking *r, const mr_gemm_config_list *l, const mr_gemm_config *config)
{
    double cycles = estimate(config, l);
    int place = r->count;
    for (; place > 0 && cycles < r->cycles[place - 1]; place--)
        r->configs[place] = r->configs[place - 1], r->cycles[place] = r->cycles[place - 1];
    r->configs[place] = *config, r->cycles[place] = cycles;
    r->count = MR_MIN(r->count + 1, MAX_RANKED);
}

static void add(mr_gemm_config_list *l, mr_gemm_config *config)
{
    set_name(config);
    mr_add_gemm_config(l, config);
}

static void add_ranked(mr_gemm_config_list *l, int32_t tokens)
{
    static const struct {
        int32_t warpgroups, tiles, min_tokens, max_tokens;
    } STYLES[] = {{4, 1, 0, 64},
                  {2, 2, MAX_TOKENS, MAX_TOKENS},
                  {3, 1, 0, MAX_TOKENS},
                  {2, 1, 0, MAX_TOKENS}};
    ranking r = {0};
    mr_gemm_config config;
    for (int32_t narrow = tokens; narrow >= MR_MIN(tokens, 64); narrow /= 2)
        for (int32_t split_k = 1; split_k <= max_split_k(l); split_k++)
            /* The last bucket has no end, and so is no one wave. */
            if (l->tokens < 1 << (MR_GEMM_BUCKETS - 1) &&
                plan_one_wave(&config, l, narrow, split_k))
                rank(&r, l, &config);
    for (size_t i = 0; i < MR_COUNT(STYLES); i++)
        if (tokens >= STYLES[i].min_tokens && tokens <= STYLES[i].max_tokens &&
            plan_persistent(&config, l->shape, STYLES[i].warpgroups, STYLES[i].tiles,
                            MR_MAX(tokens, 32), l->gpu->shared_bytes))
            rank(&r, l, &config);
    if (tokens == MAX_TOKENS && is_token_major(l, tokens) && l->shape->output_aligned &&
        plan_fp8_blocks(&config, l))
        rank(&r, l, &config);
    for (int i = 0; i < r.count; i++) add(l, &r.configs[i]);
}

void mr_add_tma_configs(mr_gemm_config_list *l)
{
    int32_t tokens = MR_MIN(MR_MAX(l->tokens, 8), MAX_TOKENS), split_k = split_k_for_bandwidth(l);
    mr_tma_mainloop mainloop = mr_tma_mainloop_of(l->shape);
    /* A matrix of a few rows has so few blocks that it gains from narrower tiles of tokens. */
    bool memory_bound = mainloop != MR_TMA_DEQUANTIZES &&
                        l->tokens <= (l->shape->matrix.rows <= MR_FEW_ROWS ? 64 : MAX_TOKENS);
    mr_gemm_config config;
    /* Under --deterministic, all buckets must have the same split-K. */
    if (memory_bound || l->shape->deterministic) {
        if ((l->tokens <= MAX_TOKENS && plan_one_wave(&config, l, tokens, split_k)) ||
            ((mainloop == MR_TMA_16BIT || l->shape->deterministic) &&
             plan_many_waves(&config, l, tokens, split_k)))
            add(l, &config);
    }
    if (!l->shape->deterministic) add_ranked(l, tokens);
}
