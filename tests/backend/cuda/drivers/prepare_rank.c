/* Prepares the operators that only a rank of several has, and so compiles their kernels into the
 * cache folder that is given. The shapes are those of Qwen3.5-35B-A3B on the last of 8 ranks. A
 * second MoE operator has the experts of Nemotron 3 Nano, and every other feature of routing. */
#include <stdio.h>

#include "backend/backend.h"
#include "base/error.h"

enum { RANKS = 8, WIDTH = 2048, IDS = 248320, ROUTED = 256, TOP_K = 8, EXPERT_WIDTH = 512 };
enum { HELD = ROUTED / RANKS, N_OPS = 3 };
enum { NANO_WIDTH = 2688, NANO_EXPERT_WIDTH = 1856, NANO_ROUTED = 128, NANO_TOP_K = 6 };

static mr_weight unfilled(int32_t rows, int32_t columns)
{
    return (mr_weight){.name = "weight", .rows = rows, .columns = columns, .code = MR_CODE_BF16};
}

static mr_status prepare(mr_prepared *prepared[N_OPS], mr_device *device, mr_error *err)
{
    static mr_weight table, weights[5][HELD + 1];
    static const float norm[NANO_WIDTH], choice_bias[NANO_ROUTED];
    table = unfilled(IDS / RANKS, WIDTH);
    for (int e = 0; e <= HELD; e++)
        weights[0][e] = weights[1][e] = unfilled(EXPERT_WIDTH, WIDTH),
        weights[2][e] = unfilled(WIDTH, EXPERT_WIDTH),
        weights[3][e] = unfilled(NANO_EXPERT_WIDTH, NANO_WIDTH),
        weights[4][e] = unfilled(NANO_WIDTH, NANO_EXPERT_WIDTH);
    static const mr_op ops[] = {
        {MR_OP_EMBED, "embed", MR_BF16, .dst = {WIDTH, MR_F32},
         .embed = {&table, 1, IDS - IDS / RANKS, IDS}},
        {MR_OP_MOE,
         "experts",
         MR_BF16,
         {{WIDTH, .type = MR_F32}, {ROUTED + 8, .type = MR_F32}},
         {WIDTH, .type = MR_F32},
         .moe = {ROUTED, TOP_K, .shared = 1, .shared_gate = true, .routing.renormalize = true,
                 .norm = {norm, 1e-6f}, .gates = weights[0], .ups = weights[1], .downs = weights[2],
                 .n_before = ROUTED - HELD}},
        {MR_OP_MOE,
         "experts",
         MR_BF16,
         {{NANO_WIDTH, .type = MR_F32}, {NANO_ROUTED, .type = MR_F32}},
         {NANO_WIDTH, .type = MR_F32},
         .moe = {NANO_ROUTED, NANO_TOP_K, .shared = 2,
                 .routing = {.sigmoid = true,
                             .n_groups = 8,
                             .top_groups = 4,
                             .renormalize = true,
                             .scales_input = true},
                 .norm = {norm, 1e-6f}, .choice_bias = choice_bias, .ups = weights[3],
                 .downs = weights[4], .glu = MR_GLU_RELU2,
                 .n_before = NANO_ROUTED - NANO_ROUTED / RANKS}},
    };
    const mr_limits limits = {64, 1, 1, 64};
    for (size_t i = 0; i < MR_COUNT(ops); i++)
        MR_TRY(device->backend->prepare(&prepared[i], device, &ops[i], &limits, err));
    return device->backend->finish_preparing(device, err);
}

int main(int argc, char **argv)
{
    mr_error err;
    mr_device *device;
    mr_prepared *prepared[N_OPS] = {0};
    mr_device_config config = {
        .name = "cuda", .cache_dir = argv[argc - 1], .tuning = MR_TUNING_OFF};
    mr_status status = mr_device_open(&device, &config, &err);
    if (status == MR_OK) status = prepare(prepared, device, &err);
    if (status != MR_OK) fprintf(stderr, "%s\n", err.message);
    for (size_t i = 0; i < MR_COUNT(prepared); i++)
        if (prepared[i]) device->backend->free_prepared(device, prepared[i]);
    if (device) device->backend->close(device);
    return status != MR_OK;
}
