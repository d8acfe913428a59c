/* What `doctor` reports of NVIDIA's side of this machine. */
#include "backend/cuda/runtime/gpu.h"

static json_t *describe_library(const mr_library *library, mr_status status,
                                const mr_error *problem)
{
    if (status != MR_OK)
        return json_pack("{s:b, s:s}", "found", false, "problem", problem->message);
    return json_pack("{s:b, s:o, s:o?}", "found", true, "version",
                     json_sprintf("%d.%d", MR_MAJOR_MINOR(library->version)), "path",
                     json_string(library->path));
}

/* The ordinals of the cards whose memory this one can read and write. */
static json_t *describe_peers(const mr_driver *driver, const mr_card *card)
{
    json_t *peers = json_array();
    for (int i = 0; i < driver->n_devices; i++) {
        CUdevice other;
        int can_access = 0;
        if (driver->cuDeviceGet(&other, i) || other == card->handle) continue;
        if (!driver->cuDeviceCanAccessPeer(&can_access, card->handle, other) && can_access)
            json_array_append_new(peers, json_integer(i));
    }
    return peers;
}

/* What the cards offer to symmetric windows. */
typedef struct peer_access {
    int n_cards;
    bool some, all; /* pairs of cards have peer access */
    bool all_have_vmm;
} peer_access;

static json_t *describe_cards(peer_access *access, const mr_driver *driver)
{
    json_t *cards = json_array();
    mr_card card;
    *access = (peer_access){.all = true, .all_have_vmm = true};
    for (int i = 0; i < driver->n_devices && mr_card_query(&card, driver, i, NULL) == MR_OK; i++) {
        json_t *peers = describe_peers(driver, &card);
        int n_peers = (int)json_array_size(peers);
        access->n_cards++;
        access->some |= n_peers > 0;
        access->all &= n_peers == driver->n_devices - 1;
        access->all_have_vmm &= card.has_vmm != 0;
        json_array_append_new(cards, json_pack("{s:s, s:I, s:i, s:o}", "name", card.name, "memory",
                                               (json_int_t)card.memory, "arch", card.arch, "peers",
                                               peers));
    }
    return cards;
}

static const char *why_no_windows(const mr_nccl *nccl, const peer_access *access)
{
    if (access->n_cards < 2) return "they need two GPUs";
    if (!nccl->has_windows) return "they need NCCL 2.27 or later";
    if (!access->all_have_vmm) return "they need CUDA's virtual memory management";
    if (!access->some) return "no two GPUs have peer access";
    return access->all ? NULL
                       : "not all GPUs have peer access; a stage gets them if all of its own do";
}

/* NCCL is closed again, so that it cannot take the place of a copy that the program loads later,
 * such as PyTorch's. */
static json_t *describe_nccl(int driver_version, const peer_access *access)
{
    mr_nccl nccl;
    mr_error problem;
    mr_status status = mr_nccl_open(&nccl, driver_version, &problem);
    const char *obstacle = why_no_windows(&nccl, access);
    json_t *description =
        status != MR_OK ? describe_library(&nccl.library, status, &problem)
                        : json_pack("{s:b, s:o, s:o?, s:b, s:s*}", "found", true, "version",
                                    json_sprintf("%d.%d.%d", MR_NCCL_VERSION(nccl.library.version)),
                                    "path", json_string(nccl.library.path), "symmetric_windows",
                                    !obstacle, "no_windows_reason", obstacle);
    mr_nccl_close(&nccl);
    return description;
}

json_t *mr_cuda_describe(const mr_device_config *config)
{
    mr_driver driver;
    mr_nvrtc nvrtc;
    mr_cublaslt cublaslt;
    mr_error problems[3];
    mr_status has_driver = mr_driver_open(&driver, &problems[0]);
    int version = has_driver == MR_OK ? driver.library.version : INT32_MAX;
    mr_status has_nvrtc = mr_nvrtc_open(&nvrtc, version, &problems[1]);
    mr_status has_cublaslt = mr_cublaslt_open(&cublaslt, version, &problems[2]);

    peer_access access;
    json_t *cards = describe_cards(&access, &driver);
    char *cache_dir = mr_gpu_cache_dir(config);
    json_t *description =
        json_pack("{s:o, s:o, s:o, s:o, s:o, s:o?}", "driver",
                  describe_library(&driver.library, has_driver, &problems[0]), "nvrtc",
                  describe_library(&nvrtc.library, has_nvrtc, &problems[1]), "cublaslt",
                  describe_library(&cublaslt.library, has_cublaslt, &problems[2]), "nccl",
                  describe_nccl(version, &access), "gpus", cards, "cache_dir",
                  cache_dir ? json_string(cache_dir) : NULL);
    mr_free(cache_dir);
    return description;
}
