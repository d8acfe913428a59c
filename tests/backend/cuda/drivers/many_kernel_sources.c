/* Opens a GPU with 200 kernel sources in place of the library's own. */
#include <stdio.h>

#include "backend/backend.h"
#include "backend/cuda/runtime/sources.h"

/* clang-format off */
#define ONE(name) {name ".cuh", ""}
#define TEN(name) ONE(name "0"), ONE(name "1"), ONE(name "2"), ONE(name "3"), ONE(name "4"), \
                  ONE(name "5"), ONE(name "6"), ONE(name "7"), ONE(name "8"), ONE(name "9")
#define HUNDRED(name) TEN(name "0"), TEN(name "1"), TEN(name "2"), TEN(name "3"), TEN(name "4"), \
                      TEN(name "5"), TEN(name "6"), TEN(name "7"), TEN(name "8"), TEN(name "9")
/* clang-format on */

const mr_kernel_source mr_kernel_sources[] = {
    HUNDRED("0"), HUNDRED("1"), {"/copy_words.cu", ""}, {"/fill_random.cu", ""}, {0}};

int main(int argc, char **argv)
{
    mr_error err;
    mr_device *device;
    mr_device_config config = {.name = "cuda", .cache_dir = argv[argc - 1]};
    mr_status status = mr_device_open(&device, &config, &err);
    if (status == MR_OK) status = device->backend->finish_preparing(device, &err);
    if (status != MR_OK) fprintf(stderr, "%s\n", err.message);
    if (device) device->backend->close(device);
    return status != MR_OK;
}
