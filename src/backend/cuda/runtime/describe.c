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

static json_t *describe_cards(const mr_driver *driver)
{
    json_t *cards = json_array();
    mr_card card;
    for (int i = 0; i < driver->n_devices && mr_card_query(&card, driver, i, NULL) == MR_OK; i++)
        json_array_append_new(cards, json_pack("{s:s, s:I, s:i}", "name", card.name, "memory",
                                               (json_int_t)card.memory, "arch", card.arch));
    return cards;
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

    char *cache_dir = mr_gpu_cache_dir(config);
    json_t *description =
        json_pack("{s:o, s:o, s:o, s:o, s:o?}", "driver",
                  describe_library(&driver.library, has_driver, &problems[0]), "nvrtc",
                  describe_library(&nvrtc.library, has_nvrtc, &problems[1]), "cublaslt",
                  describe_library(&cublaslt.library, has_cublaslt, &problems[2]), "gpus",
                  describe_cards(&driver), "cache_dir", cache_dir ? json_string(cache_dir) : NULL);
    mr_free(cache_dir);
    return description;
}
