#include "parallel/ranks/placement.h"

#include <stdlib.h>

#include "backend/backend.h"
#include "base/error.h"
#include "model/options.h"

static mr_status refuse_name(const char *name, mr_error *err)
{
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "there is no device \"%s\"; choose auto, cpu, cuda, or a card for each rank as "
                   "in cuda:0,1",
                   name);
}

static mr_status read_cards(mr_placement *placement, const char *name, mr_error *err)
{
    if (strncmp(name, "cuda:", strlen("cuda:")) != 0) return refuse_name(name, err);
    size_t n_cards = 0;
    for (const char *at = name + strlen("cuda"); *at; n_cards++) {
        at += 1 + strspn(at + 1, " ");
        size_t n_digits = strspn(at, "0123456789");
        if (n_digits == 0 || n_digits > 9 || (at[n_digits] && at[n_digits] != ','))
            return refuse_name(name, err);
        if (n_cards < MR_MAX_RANKS) placement->cards[n_cards] = (int)strtol(at, NULL, 10);
        at += n_digits;
    }
    placement->on_gpu = true;
    if (n_cards == (size_t)placement->count) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "--device %s names %zu card%s, but this machine runs %d rank%s; give one number "
                   "for each rank",
                   name, n_cards, n_cards == 1 ? "" : "s", placement->count,
                   placement->count == 1 ? "" : "s");
}

static mr_status take_first_cards(mr_placement *placement, mr_error *err)
{
    int n_cards;
    MR_TRY(mr_cuda_count(&n_cards, err));
    if (n_cards < placement->count)
        return mr_fail(err, MR_ERR_DEVICE,
                       "this machine runs %d ranks, which need a GPU each, but it has %d; lower "
                       "--tensor-parallel-size or --pipeline-parallel-size, or add machines with "
                       "--nnodes",
                       placement->count, n_cards);
    placement->on_gpu = true;
    for (int i = 0; i < placement->count; i++) placement->cards[i] = i;
    return MR_OK;
}

mr_status mr_place_ranks(mr_placement *placement, mr_error *no_gpu,
                         const mr_engine_options *options, mr_error *err)
{
    int32_t count = mr_count_ranks(options) / options->n_nodes;
    *placement = (mr_placement){.first = options->node_rank * count, .count = count};
    if (no_gpu) *no_gpu = (mr_error){0};
    const char *name = options->device;
    bool is_auto = mr_device_is_auto(name);
    if (!is_auto && strcmp(name, "cpu") == 0) return MR_OK;
    if (!is_auto && strcmp(name, "cuda") != 0) return read_cards(placement, name, err);

    mr_device_config config = mr_device_config_from(options);
    mr_error why_not = {0};
    mr_status status = mr_cuda_find(&(int){0}, &config, &why_not);
    if (status == MR_OK) return take_first_cards(placement, err);
    /* An option that no GPU here can obey is the caller's mistake, and no reason to take the CPU.
     */
    if (!is_auto || status == MR_ERR_ARGUMENT) return mr_fail(err, status, "%s", why_not.message);
    if (no_gpu) *no_gpu = why_not;
    return MR_OK;
}

mr_name mr_placement_device(const mr_placement *placement, int32_t rank)
{
    return placement->on_gpu ? mr_make_name("cuda:%d", placement->cards[rank - placement->first])
                             : mr_make_name("cpu");
}

int32_t mr_placement_sharing(const mr_placement *placement, int32_t rank)
{
    int32_t n_sharing = 0;
    for (int32_t i = 0; i < placement->count; i++)
        n_sharing += placement->cards[i] == placement->cards[rank - placement->first];
    return n_sharing;
}

bool mr_placement_shares_a_card(const mr_placement *placement)
{
    for (int32_t i = 0; placement->on_gpu && i < placement->count; i++)
        if (mr_placement_sharing(placement, placement->first + i) > 1) return true;
    return false;
}
