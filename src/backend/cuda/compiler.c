#include "backend/cuda/compiler.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

#include "backend/cuda/kernel_cache.h"
#include "backend/cuda/sources.h"

enum { OLDEST_ARCH = 80, PORTABLE_SHARED_BYTES = 99 << 10, MOST_SOURCES = 64 };

struct mr_kernel {
    mr_kernel *next;
    mr_gpu *gpu;
    const char *name;
    char *recipe; /* a translation unit that names all that the image depends on */
    int warps, shared_bytes;
    bool spread;
    CUmodule module;
    CUfunction function;
    atomic_bool ready;
};

const char *mr_type_define(mr_float_type type)
{
    static const char *const NAMES[] = {"F32", "BF16", "F16", "E4M3", "E5M2", "E8M0"};
    return NAMES[type];
}

uint64_t mr_kernel_sources_hash(void)
{
    uint64_t hash = 0;
    for (const mr_kernel_source *source = mr_kernel_sources; source->name; source++)
        hash = mr_hash(hash, source->text, strlen(source->text));
    return hash;
}

/* The newest architecture up to `wanted` that this NVRTC knows. */
static int known_arch(const mr_nvrtc *nvrtc, int wanted)
{
    int archs[128], count = 0, best = 0;
    if (nvrtc->nvrtcGetNumSupportedArchs(&count) || count > (int)MR_COUNT(archs) ||
        nvrtc->nvrtcGetSupportedArchs(archs))
        return wanted;
    for (int i = 0; i < count; i++)
        if (archs[i] <= wanted) best = MR_MAX(best, archs[i]);
    return best;
}

mr_status mr_compiler_open(mr_gpu *gpu, mr_error *err)
{
    const mr_card *card = &gpu->card;
    int wanted = gpu->config.cuda_arch ? gpu->config.cuda_arch : card->arch;
    if (card->arch < OLDEST_ARCH)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s is sm_%d, and Millrace needs sm_%d (Ampere) or later; use --device cpu",
                       card->name, card->arch, OLDEST_ARCH);
    if (wanted < OLDEST_ARCH || wanted > card->arch)
        return mr_fail(err, MR_ERR_ARGUMENT, "--cuda-arch is %d, but %s runs %d to %d", wanted,
                       card->name, OLDEST_ARCH, card->arch);
    MR_TRY(mr_nvrtc_open(&gpu->nvrtc, gpu->driver.library.version, err));

    gpu->arch = known_arch(&gpu->nvrtc, wanted);
    gpu->shared_bytes = card->shared_bytes;
    if (wanted < card->arch) gpu->shared_bytes = MR_MIN(card->shared_bytes, PORTABLE_SHARED_BYTES);
    /* Each block costs 1 KB more than it asks for, and a partner may take just over half. */
    int half = (gpu->shared_bytes + 1024) / 2 - 2048;
    gpu->paired_shared_bytes = gpu->arch >= 90 && half >= PORTABLE_SHARED_BYTES
                                   ? half
                                   : MR_MIN(gpu->shared_bytes, PORTABLE_SHARED_BYTES);
    gpu->device.has_fp8 = gpu->arch >= MR_FIRST_FP8_ARCH;
    gpu->sources_hash = mr_kernel_sources_hash();
    return MR_OK;
}

void mr_compiler_close(mr_gpu *gpu)
{
    while (gpu->kernels) {
        mr_kernel *kernel = gpu->kernels;
        gpu->kernels = kernel->next;
        if (kernel->module) gpu->driver.cuModuleUnload(kernel->module);
        mr_free(kernel->recipe);
        mr_free(kernel);
    }
}

/* For another architecture than the card's we stop at PTX, and the driver takes it from there. */
static bool stops_at_ptx(const mr_gpu *gpu)
{
    return gpu->arch != gpu->card.arch;
}

static void write_arch_option(char option[32], const mr_gpu *gpu)
{
    bool specific = gpu->arch == 90 || gpu->arch == 100 || gpu->arch == 120;
    if (stops_at_ptx(gpu))
        snprintf(option, 32, "-arch=compute_%d", gpu->arch);
    else
        snprintf(option, 32, "-arch=sm_%d%s", gpu->arch, specific ? "a" : "");
}

static nvrtcResult take_output(mr_buffer *out, nvrtcProgram program,
                               nvrtcResult (*get_size)(nvrtcProgram, size_t *),
                               nvrtcResult (*get)(nvrtcProgram, char *))
{
    size_t size = 0;
    nvrtcResult result = get_size(program, &size);
    if (result) return result;
    char *bytes = mr_alloc(size + 1, 1);
    out->failed |= !bytes;
    if (bytes) result = get(program, bytes);
    if (bytes && !result) mr_buffer_append(out, bytes, size);
    mr_free(bytes);
    return result;
}

static mr_status compile(mr_buffer *image, mr_buffer *report, const mr_kernel *kernel,
                         mr_error *err)
{
    const mr_nvrtc *nvrtc = &kernel->gpu->nvrtc;
    const char *names[MOST_SOURCES], *texts[MOST_SOURCES];
    int n_sources = 0;
    for (; n_sources < MOST_SOURCES && mr_kernel_sources[n_sources].name; n_sources++) {
        names[n_sources] = mr_kernel_sources[n_sources].name;
        texts[n_sources] = mr_kernel_sources[n_sources].text;
    }
    char arch[32];
    write_arch_option(arch, kernel->gpu);
    /* Warnings are off because a shape's constants leave much of a kernel unused, by design. */
    const char *options[] = {arch, "-std=c++17",         "-default-device",
                             "-w", "--ptxas-options=-v", "--no-cache"};
    /* The last came with 12.9, along with a cache of NVRTC's own that would only double ours. */
    int n_options = (int)MR_COUNT(options) - (nvrtc->library.version < 12090);

    nvrtcProgram program = NULL;
    nvrtcResult result =
        nvrtc->nvrtcCreateProgram(&program, kernel->recipe, "recipe", n_sources, texts, names);
    if (!result) {
        result = nvrtc->nvrtcCompileProgram(program, n_options, options);
        nvrtcResult logged =
            take_output(report, program, nvrtc->nvrtcGetProgramLogSize, nvrtc->nvrtcGetProgramLog);
        if (!result) result = logged;
        bool ptx = stops_at_ptx(kernel->gpu);
        if (!result)
            result =
                take_output(image, program, ptx ? nvrtc->nvrtcGetPTXSize : nvrtc->nvrtcGetCUBINSize,
                            ptx ? nvrtc->nvrtcGetPTX : nvrtc->nvrtcGetCUBIN);
        nvrtc->nvrtcDestroyProgram(&program);
    }
    if (result)
        return mr_fail(err, MR_ERR_DEVICE, "%s cannot compile the kernel %s: %s\n%s",
                       nvrtc->library.path, kernel->name, nvrtc->nvrtcGetErrorString(result),
                       report->data ? report->data : "");
    return image->failed || report->failed ? mr_fail_memory(err) : MR_OK;
}

int mr_lone_shared_bytes(const mr_gpu *gpu)
{
    return gpu->arch >= 90 && gpu->paired_shared_bytes < gpu->shared_bytes / 2
               ? gpu->paired_shared_bytes + 2048
               : 0;
}

/* A cluster lies within one of the card's groups of multiprocessors, and larger ones leave
 * some over: an H200 has room for 30 clusters of four, not 33. */
int mr_lone_clusters(const mr_gpu *gpu, int size)
{
    return MR_MAX(1, gpu->card.multiprocessors * (size > 2 ? 7 : 8) / 8 / size);
}

static mr_status load(mr_kernel *kernel, const mr_buffer *image, mr_error *err)
{
    if (image->failed) return mr_fail_memory(err);
    mr_gpu *gpu = mr_gpu_enter(&kernel->gpu->device);
    MR_TRY(MR_CU(gpu, err, cuModuleLoadData, &kernel->module, image->data));
    MR_TRY(MR_CU(gpu, err, cuModuleGetFunction, &kernel->function, kernel->module, kernel->name));
    MR_TRY(MR_CU(gpu, err, cuFuncSetAttribute, kernel->function,
                 CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 MR_MAX(kernel->shared_bytes, mr_lone_shared_bytes(gpu))));
    /* Kernels can share a multiprocessor only if they divide L1 and shared memory alike. */
    MR_TRY(MR_CU(gpu, err, cuFuncSetAttribute, kernel->function,
                 CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100));
    atomic_store(&kernel->ready, true);
    return MR_OK;
}

static mr_status build(void *payload, int worker, mr_error *err)
{
    (void)worker;
    mr_kernel *kernel = *(mr_kernel **)payload;
    const char *folder = kernel->gpu->cache_dir;
    mr_buffer image = {0}, report = {0};
    mr_status status = MR_OK;
    if (!mr_kernel_cache_read(&image, folder, kernel->name, kernel->recipe)) {
        status = compile(&image, &report, kernel, err);
        if (status == MR_OK)
            mr_kernel_cache_write(folder, kernel->name, kernel->recipe, report.data, &image);
    }
    if (status == MR_OK) status = load(kernel, &image, err);
    mr_buffer_release(&image);
    mr_buffer_release(&report);
    return status;
}

/* Of a file and all that it includes, so that a new release recompiles only what has changed. */
static uint64_t hash_source(uint64_t hash, const char *stem, size_t length, const char *ending)
{
    static const char DIRECTIVE[] = "#include \"";
    for (const mr_kernel_source *source = mr_kernel_sources; source->name; source++) {
        if (strncmp(source->name, stem, length) != 0 || strcmp(source->name + length, ending) != 0)
            continue;
        hash = mr_hash(hash, source->text, strlen(source->text));
        for (const char *at = source->text; (at = strstr(at, DIRECTIVE));) {
            at += strlen(DIRECTIVE);
            hash = hash_source(hash, at, strcspn(at, "\""), "");
        }
    }
    return hash;
}

static char *write_recipe(const mr_gpu *gpu, const char *name, mr_buffer *defines)
{
    char arch[32];
    write_arch_option(arch, gpu);
    mr_buffer recipe = {.failed = defines->failed};
    mr_buffer_printf(&recipe, "// %s, NVRTC %d, sources %016" PRIx64 "\n", arch,
                     gpu->nvrtc.library.version, hash_source(0, name, strlen(name), ".cu"));
    char *rest = defines->data;
    for (char *word; rest && (word = strtok_r(rest, " ", &rest));) {
        word[strcspn(word, "=")] = ' ';
        mr_buffer_printf(&recipe, "#define %s\n", word);
    }
    mr_buffer_printf(&recipe, "#include \"%s.cu\"\n", name);
    return mr_buffer_take(&recipe);
}

mr_status mr_kernel_request(mr_kernel **out, mr_gpu *gpu, const char *name, mr_buffer *defines,
                            int warps, int shared_bytes, mr_error *err)
{
    mr_buffer_printf(defines, "SHARED_BYTES=%d ", shared_bytes);
    char *recipe = write_recipe(gpu, name, defines);
    mr_buffer_release(defines);
    if (!recipe) return mr_fail_memory(err);

    for (*out = gpu->kernels; *out; *out = (*out)->next)
        if (strcmp((*out)->recipe, recipe) == 0) break;
    mr_kernel *kernel = *out ? NULL : mr_alloc(1, sizeof *kernel);
    if (!kernel) {
        mr_free(recipe);
        return *out ? MR_OK : mr_fail_memory(err);
    }
    *kernel = (mr_kernel){gpu->kernels, gpu, name, recipe, warps, .shared_bytes = shared_bytes};
    *out = gpu->kernels = kernel;
    return mr_jobs_add(&gpu->compiles, build, &kernel, sizeof kernel, err);
}

void mr_kernel_spread(mr_kernel *kernel)
{
    kernel->spread = true;
}

bool mr_kernel_ready(const mr_kernel *kernel)
{
    return atomic_load(&kernel->ready);
}

mr_status mr_launch(mr_gpu *gpu, const mr_kernel *kernel, mr_grid grid, const void *arguments,
                    mr_error *err)
{
    if (!mr_kernel_ready(kernel))
        return mr_fail(err, MR_ERR_DEVICE, "the kernel %s was not built, after an earlier failure",
                       kernel->name);
    CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                 .value.programmaticStreamSerializationAllowed = 1};
    /* After a kernel that leaves multiprocessors idle, two blocks could land on one of them, and
     * the imbalance would pass from kernel to kernel; that cost 15% of a decode step on an H200.
     * Blocks that ask for over half of the shared memory cannot pair up. */
    int shared_bytes = kernel->shared_bytes;
    if (kernel->spread && !gpu->evenly_filled)
        shared_bytes = MR_MAX(shared_bytes, mr_lone_shared_bytes(gpu));
    gpu->evenly_filled = kernel->spread && (int)(grid.x * grid.y) == gpu->card.multiprocessors;

    CUlaunchConfig config = {.gridDimX = grid.x,
                             .gridDimY = grid.y,
                             .gridDimZ = grid.z,
                             .blockDimX = 32 * kernel->warps,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = shared_bytes,
                             .hStream = gpu->stream,
                             .attrs = &overlap,
                             .numAttrs = gpu->overlap_next};
    gpu->overlap_next = gpu->arch >= 90;
    void *parameters[] = {(void *)arguments};
    CUresult result = gpu->driver.cuLaunchKernelEx(&config, kernel->function, parameters, NULL);
    return mr_driver_check(&gpu->driver, result, kernel->name, err);
}
