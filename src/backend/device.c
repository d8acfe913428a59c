/* What spans the back ends: choosing a device by its name, and a program's size on each. */
#include <stdlib.h>

#include "backend/backend.h"
#include "base/error.h"

mr_device_config mr_device_config_from(const mr_engine_options *options)
{
    return (mr_device_config){
        .name = options->device,
        .cache_dir = options->cache_dir,
        .threads = options->threads,
        .cuda_arch = options->cuda_arch,
        .attention = options->attention,
        .attention_partition = options->attention_partition,
        .attention_threshold = options->attention_threshold,
        .tuning = options->tuning,
        .deterministic = options->deterministic,
    };
}

/* The N of "cuda:N", 0 for "cuda", and -1 for any other name. */
static int cuda_ordinal(const char *name)
{
    if (strcmp(name, "cuda") == 0) return 0;
    if (strncmp(name, "cuda:", strlen("cuda:")) != 0) return -1;
    const char *number = name + strlen("cuda:");
    size_t n_digits = strspn(number, "0123456789");
    if (n_digits == 0 || n_digits > 9 || number[n_digits]) return -1;
    return (int)strtol(number, NULL, 10);
}

bool mr_device_is_auto(const char *name)
{
    return !name || strcmp(name, "auto") == 0;
}

/* An option that no GPU here can obey is the caller's mistake, and no reason to take the CPU. */
static mr_status open_auto(mr_device **out, const mr_device_config *config, mr_error *err)
{
    mr_error why_not = {0};
    mr_status status = mr_cuda_open_any(out, config, &why_not);
    if (status == MR_OK) return MR_OK;
    if (status == MR_ERR_ARGUMENT) return mr_fail_again(err, &why_not);
    MR_TRY(mr_cpu_open(out, config, err));
    (*out)->no_gpu = why_not;
    return MR_OK;
}

mr_status mr_device_open(mr_device **out, const mr_device_config *config, mr_error *err)
{
    *out = NULL;
    const char *name = config->name;
    if (mr_device_is_auto(name)) return open_auto(out, config, err);
    if (strcmp(name, "cpu") == 0) return mr_cpu_open(out, config, err);

    int ordinal = cuda_ordinal(name);
    if (ordinal < 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "there is no device \"%s\"; choose auto, cpu, cuda or cuda:N", name);
    return mr_cuda_open(out, ordinal, config, err);
}

static void add_held_on_gpu(void *bytes, const mr_weight *weights, int32_t count)
{
    for (int32_t i = 0; i < count; i++) *(size_t *)bytes += mr_cuda_weight_bytes(&weights[i]);
}

size_t mr_held_matrix_bytes(const mr_program *program, bool on_gpu)
{
    if (!on_gpu) return mr_program_matrix_bytes(program);
    size_t bytes = 0;
    mr_program_weights(program, add_held_on_gpu, &bytes);
    return bytes;
}

size_t mr_held_weight_bytes(const mr_program *program, bool on_gpu)
{
    size_t vectors = program->stored_bytes + program->drafter.stored_bytes -
                     mr_held_matrix_bytes(program, false);
    return vectors + mr_held_matrix_bytes(program, on_gpu);
}
