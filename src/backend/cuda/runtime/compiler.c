#include "backend/cuda/runtime/compiler.h"

#include <assert.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

#include "backend/cuda/runtime/kernel_cache.h"
#include "backend/cuda/runtime/sources.h"

enum { OLDEST_ARCH = 80, PORTABLE_SHARED_BYTES = 99 << 10 };
enum { FIRST_GRAPH_PDL_DRIVER = 12030 }; /* CUDA 12.3: PDL edges in CUDA graphs */

struct mr_kernel {
    mr_kernel *next;
    mr_gpu *gpu;
    const char *name;
    char *main_cu; /* the file that NVRTC compiles, and the key in the kernel cache */
    int warps, shared_bytes;
    bool one_block_per_sm;
    CUmodule module;
    CUfunction function;
    atomic_bool ready;
    int cluster_size; /* 0 unless it is optional */
    bool checked;     /* by mr_compiler_finish() */
    mr_error failure;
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

/* For an architecture other than the card's, NVRTC emits PTX and the driver compiles that. */
static bool emits_ptx(const mr_gpu *gpu)
{
    return gpu->arch != gpu->card.arch;
}

/* Kernels are planned from the SMs and their shared memory, and the driver compiles any PTX. */
static uint64_t hash_arithmetic(const mr_gpu *gpu)
{
    const int facts[] = {gpu->card.arch,
                         gpu->card.n_sms,
                         gpu->arch,
                         gpu->shared_bytes,
                         gpu->nvrtc.library.version,
                         emits_ptx(gpu) ? gpu->driver.library.version : 0};
    return mr_hash(mr_hash(0, gpu->card.name, strlen(gpu->card.name)), facts, sizeof facts);
}

mr_status mr_compiler_open(mr_gpu *gpu, mr_error *err)
{
    const mr_card *card = &gpu->card;
    const mr_library *nvrtc = &gpu->nvrtc.library, *driver = &gpu->driver.library;
    int wanted = gpu->config.cuda_arch ? gpu->config.cuda_arch : card->arch;
    if (card->arch < OLDEST_ARCH)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "%s is sm_%d, and Millrace needs sm_%d (Ampere) or later", card->name,
                       card->arch, OLDEST_ARCH);
    if (wanted < OLDEST_ARCH || wanted > card->arch)
        return mr_fail(err, MR_ERR_ARGUMENT, "--cuda-arch is %d, but %s runs %d to %d", wanted,
                       card->name, OLDEST_ARCH, card->arch);
    MR_TRY(mr_nvrtc_open(&gpu->nvrtc, driver->version, err));

    gpu->arch = known_arch(&gpu->nvrtc, wanted);
    if (emits_ptx(gpu) && nvrtc->version > driver->version)
        return mr_fail(err, MR_ERR_DEVICE,
                       "sm_%d code reaches %s as PTX, and a driver for CUDA %d.%d cannot load that "
                       "of NVRTC %d.%d; update the driver, or install NVRTC of its version",
                       gpu->arch, card->name, MR_MAJOR_MINOR(driver->version),
                       MR_MAJOR_MINOR(nvrtc->version));
    gpu->shared_bytes = card->shared_bytes;
    if (wanted < card->arch) gpu->shared_bytes = MR_MIN(card->shared_bytes, PORTABLE_SHARED_BYTES);
    /* CUDA reserves 1 KB of shared memory for each block, and the other block on the SM may take
     * just over half (mr_exclusive_shared_bytes()). */
    int half = (gpu->shared_bytes + 1024) / 2 - 2048;
    gpu->half_sm_shared_bytes = gpu->arch >= 90 && half >= PORTABLE_SHARED_BYTES
                                    ? half
                                    : MR_MIN(gpu->shared_bytes, PORTABLE_SHARED_BYTES);
    gpu->device.has_fp8 = gpu->arch >= MR_FIRST_FP8_ARCH;
    gpu->device.arithmetic = hash_arithmetic(gpu);
    return MR_OK;
}

void mr_compiler_close(mr_gpu *gpu)
{
    while (gpu->kernels) {
        mr_kernel *kernel = gpu->kernels;
        gpu->kernels = kernel->next;
        if (kernel->module) gpu->driver.cuModuleUnload(kernel->module);
        mr_free(kernel->main_cu);
        mr_free(kernel);
    }
}

static void write_arch_option(char option[32], const mr_gpu *gpu)
{
    bool specific = gpu->arch == 90 || gpu->arch == 100 || gpu->arch == 120;
    if (emits_ptx(gpu))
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
    char arch[32];
    write_arch_option(arch, kernel->gpu);
    /* Warnings are off because a shape's constants leave much of a kernel unused, by design. */
    const char *options[] = {arch,        "-std=c++17",         "-default-device",
                             "-w",        "--ptxas-options=-v", "-minimal",
                             "--no-cache"};
    /* -minimal, from 12.4, saves parsing the texture and runtime APIs. --no-cache exists from 12.9,
     * whose own cache would only duplicate ours. */
    int n_options = (int)MR_COUNT(options) - (nvrtc->library.version < 12090) -
                    (nvrtc->library.version < 12040);

    int n_sources = 0;
    while (mr_kernel_sources[n_sources].name) n_sources++;
    const char **names = mr_alloc(2 * (size_t)n_sources, sizeof *names);
    if (!names) return mr_fail_memory(err);
    const char **texts = names + n_sources;
    for (int i = 0; i < n_sources; i++)
        names[i] = mr_kernel_sources[i].name, texts[i] = mr_kernel_sources[i].text;

    nvrtcProgram program = NULL;
    nvrtcResult result =
        nvrtc->nvrtcCreateProgram(&program, kernel->main_cu, "main.cu", n_sources, texts, names);
    mr_free(names);
    if (!result) {
        result = nvrtc->nvrtcCompileProgram(program, n_options, options);
        nvrtcResult logged =
            take_output(report, program, nvrtc->nvrtcGetProgramLogSize, nvrtc->nvrtcGetProgramLog);
        if (!result) result = logged;
        bool ptx = emits_ptx(kernel->gpu);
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

int mr_exclusive_shared_bytes(const mr_gpu *gpu)
{
    return gpu->arch >= 90 && gpu->half_sm_shared_bytes < gpu->shared_bytes / 2
               ? gpu->half_sm_shared_bytes + 2048
               : 0;
}

/* A cluster must fit within one GPC, so larger clusters leave some SMs unused: an H200 has room for
 * 30 clusters of four, not 33. */
int mr_max_active_clusters(const mr_gpu *gpu, int size)
{
    return MR_MAX(1, gpu->card.n_sms * (size > 2 ? 7 : 8) / 8 / size);
}

static mr_status load(mr_kernel *kernel, const mr_buffer *image, mr_error *err)
{
    if (image->failed) return mr_fail_memory(err);
    mr_gpu *gpu = mr_gpu_enter(&kernel->gpu->device);
    MR_TRY(MR_CU(gpu, err, cuModuleLoadData, &kernel->module, image->data));
    MR_TRY(MR_CU(gpu, err, cuModuleGetFunction, &kernel->function, kernel->module, kernel->name));
    MR_TRY(MR_CU(gpu, err, cuFuncSetAttribute, kernel->function,
                 CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 MR_MAX(kernel->shared_bytes, mr_exclusive_shared_bytes(gpu))));
    /* Two kernels can share an SM only if they have the same shared memory carveout. */
    MR_TRY(MR_CU(gpu, err, cuFuncSetAttribute, kernel->function,
                 CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100));
    atomic_store(&kernel->ready, true);
    return MR_OK;
}

/* The background job that compiles and loads a kernel. An error is stored in the kernel, which may
 * be optional; only running out of memory fails the job itself. */
static mr_status build(void *payload, int worker, mr_error *err)
{
    (void)worker;
    mr_kernel *kernel = *(mr_kernel **)payload;
    mr_error why;
    const char *folder = kernel->gpu->cache_dir;
    mr_buffer image = {0}, report = {0};
    mr_status status = MR_OK;
    if (!mr_kernel_cache_read(&image, folder, kernel->name, kernel->main_cu)) {
        status = compile(&image, &report, kernel, &why);
        if (status == MR_OK)
            mr_kernel_cache_write(folder, kernel->name, kernel->main_cu, report.data, &image);
    }
    if (status == MR_OK) status = load(kernel, &image, &why);
    mr_buffer_release(&image);
    mr_buffer_release(&report);
    if (status == MR_ERR_MEMORY) return mr_fail_again(err, &why);
    if (status != MR_OK) kernel->failure = why;
    return MR_OK;
}

/* The embedded source whose path ends with these `length` bytes. */
static const mr_kernel_source *find_source(const char *ending, size_t length)
{
    for (const mr_kernel_source *source = mr_kernel_sources;; source++) {
        assert(source->name);
        size_t size = strlen(source->name);
        if (size >= length && memcmp(source->name + size - length, ending, length) == 0)
            return source;
    }
}

/* Hashes a source and all that it includes, so a new release recompiles only what has changed. */
static uint64_t hash_source(uint64_t hash, const mr_kernel_source *source)
{
    static const char DIRECTIVE[] = "#include \"";
    hash = mr_hash(hash, source->text, strlen(source->text));
    for (const char *at = source->text; (at = strstr(at, DIRECTIVE));) {
        at += strlen(DIRECTIVE);
        hash = hash_source(hash, find_source(at, strcspn(at, "\"")));
    }
    return hash;
}

/* The file for NVRTC: the defines, and an #include of the kernel. Its first line names the
 * architecture, the compiler and the hash of the sources, so the text determines the binary. */
static char *write_main_cu(const mr_gpu *gpu, const char *name, mr_buffer *defines)
{
    char arch[32], file[64];
    write_arch_option(arch, gpu);
    const mr_kernel_source *source = find_source(file, snprintf(file, sizeof file, "/%s.cu", name));
    mr_buffer main_cu = {.failed = defines->failed};
    mr_buffer_printf(&main_cu, "// %s, NVRTC %d, sources %016" PRIx64 "\n", arch,
                     gpu->nvrtc.library.version, hash_source(0, source));
    char *rest = defines->data;
    for (char *word; rest && (word = strtok_r(rest, " ", &rest));) {
        word[strcspn(word, "=")] = ' ';
        mr_buffer_printf(&main_cu, "#define %s\n", word);
    }
    mr_buffer_printf(&main_cu, "#include \"%s\"\n", source->name);
    return mr_buffer_take(&main_cu);
}

mr_status mr_kernel_request(mr_kernel **out, mr_gpu *gpu, const char *name, mr_buffer *defines,
                            int warps, int shared_bytes, mr_error *err)
{
    mr_buffer_printf(defines, "SHARED_BYTES=%d ", shared_bytes);
    char *main_cu = write_main_cu(gpu, name, defines);
    mr_buffer_release(defines);
    if (!main_cu) return mr_fail_memory(err);

    for (*out = gpu->kernels; *out; *out = (*out)->next)
        if (strcmp((*out)->main_cu, main_cu) == 0) break;
    mr_kernel *kernel = *out ? NULL : mr_alloc(1, sizeof *kernel);
    if (!kernel) {
        mr_free(main_cu);
        return *out ? MR_OK : mr_fail_memory(err);
    }
    *kernel = (mr_kernel){gpu->kernels, gpu, name, main_cu, warps, .shared_bytes = shared_bytes};
    *out = gpu->kernels = kernel;
    return mr_work_queue_add(&gpu->compiles, build, &kernel, sizeof kernel, 0, err);
}

void mr_kernel_set_one_block_per_sm(mr_kernel *kernel)
{
    kernel->one_block_per_sm = true;
}

void mr_kernel_make_optional(mr_kernel *kernel, int cluster_size)
{
    kernel->cluster_size = cluster_size;
}

bool mr_kernel_ready(const mr_kernel *kernel)
{
    return atomic_load(&kernel->ready);
}

bool mr_kernel_failed(const mr_kernel *kernel)
{
    if (!kernel || kernel->failure.status == MR_OK) return false;
    mr_gpu_note_fallback(kernel->gpu, &kernel->failure);
    return true;
}

static CUlaunchConfig launch_config(const mr_kernel *kernel, mr_grid grid, CUstream stream)
{
    return (CUlaunchConfig){.gridDimX = grid.x,
                            .gridDimY = grid.y,
                            .gridDimZ = grid.z,
                            .blockDimX = 32 * kernel->warps,
                            .blockDimY = 1,
                            .blockDimZ = 1,
                            .sharedMemBytes = kernel->shared_bytes,
                            .hStream = stream};
}

/* A cluster's blocks run at once, so the SMs that MIG or MPS leave us must hold a whole one. */
static mr_status check_cluster(const mr_kernel *kernel, const CUlaunchConfig *config, mr_error *err)
{
    int count = 0;
    MR_TRY(MR_CU(kernel->gpu, err, cuOccupancyMaxActiveClusters, &count, kernel->function, config));
    if (count > 0) return MR_OK;
    return mr_fail(err, MR_ERR_DEVICE, "the GPU has no room for a cluster of %d blocks of %s",
                   kernel->cluster_size, kernel->name);
}

/* Validates a launch by capturing it into a CUDA graph that is thrown away, so nothing runs. A
 * launch error is stored in kernel->failure. */
static mr_status try_launch(mr_kernel *kernel, mr_error *err)
{
    static const char ARGUMENTS[4096]; /* the most that a kernel can take */
    mr_gpu *gpu = kernel->gpu;
    CUlaunchConfig config =
        launch_config(kernel, (mr_grid){1, 1, kernel->cluster_size}, gpu->own_stream);
    if (kernel->cluster_size > 1 && check_cluster(kernel, &config, &kernel->failure) != MR_OK)
        return MR_OK;

    void *parameters[] = {(void *)ARGUMENTS};
    CUgraph graph;
    MR_TRY(
        MR_CU(gpu, err, cuStreamBeginCapture_v2, gpu->own_stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    CUresult result = gpu->driver.cuLaunchKernelEx(&config, kernel->function, parameters, NULL);
    if (!gpu->driver.cuStreamEndCapture(gpu->own_stream, &graph)) gpu->driver.cuGraphDestroy(graph);
    mr_driver_check(&gpu->driver, result, kernel->name, &kernel->failure);
    return MR_OK;
}

mr_status mr_compiler_finish(mr_gpu *gpu, mr_error *err)
{
    MR_TRY(mr_work_queue_finish(&gpu->compiles, err));
    for (mr_kernel *kernel = gpu->kernels; kernel; kernel = kernel->next) {
        if (kernel->checked) continue;
        kernel->checked = true;
        if (kernel->cluster_size && mr_kernel_ready(kernel)) MR_TRY(try_launch(kernel, err));
        if (kernel->failure.status == MR_OK) continue;
        atomic_store(&kernel->ready, false);
        if (!kernel->cluster_size) return mr_fail_again(err, &kernel->failure);
    }
    return MR_OK;
}

mr_status mr_launch(mr_gpu *gpu, const mr_kernel *kernel, mr_grid grid, const void *arguments,
                    mr_error *err)
{
    if (!mr_kernel_ready(kernel))
        return mr_fail(err, MR_ERR_DEVICE, "the kernel %s was not built, after an earlier failure",
                       kernel->name);
    CUlaunchAttribute pdl = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                             .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = launch_config(kernel, grid, gpu->stream);
    config.attrs = &pdl, config.numAttrs = gpu->pdl_next;
    gpu->pdl_next = gpu->arch >= 90 &&
                    (!gpu->capturing || gpu->driver.library.version >= FIRST_GRAPH_PDL_DRIVER);

    /* Under PDL, blocks start wherever there is room. After a kernel that leaves some SMs idle, two
     * blocks could land on one of those, and the imbalance would pass from kernel to kernel; that
     * costs 15% of a decode step on an H200. Asking for over half of the shared memory keeps the
     * blocks apart. */
    if (kernel->one_block_per_sm && !gpu->sms_balanced)
        config.sharedMemBytes = MR_MAX(kernel->shared_bytes, mr_exclusive_shared_bytes(gpu));
    gpu->sms_balanced = kernel->one_block_per_sm && (int)(grid.x * grid.y) == gpu->card.n_sms;

    void *parameters[] = {(void *)arguments};
    CUresult result = gpu->driver.cuLaunchKernelEx(&config, kernel->function, parameters, NULL);
    return mr_driver_check(&gpu->driver, result, kernel->name, err);
}
