#include "backend/cuda/runtime/libraries.h"

#include <dlfcn.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

enum { OLDEST_MAJOR = 12, NEWEST_MAJOR = 13 };
enum { OLDEST_NVRTC = 12020 }; /* as in tests/requirements-nvrtc.txt */
enum { OLDEST_NCCL = 21800 };

typedef struct symbol {
    const char *name;
    size_t offset;
} symbol;

/* Resolves `symbols` into a table of function pointers, whose first member is its mr_library. */
static mr_status bind(void *table, void *handle, const symbol *symbols, size_t count, mr_error *err)
{
    mr_library *library = table;
    struct link_map *map;
    library->path = dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(handle, symbols[i].name);
        if (!address)
            return mr_fail(err, MR_ERR_DEVICE,
                           "%s is too old: it lacks %s; CUDA %d or later is needed", library->path,
                           symbols[i].name, OLDEST_MAJOR);
        memcpy((char *)table + symbols[i].offset, &address, sizeof address);
    }
    return MR_OK;
}

/* Called for each copy of a library that dlopen() accepts. Returns true to end the search. */
typedef bool library_visitor(void *handle, void *user);

static bool visit_file(const char *path, library_visitor *visit, void *user)
{
    void *handle = dlopen(path, RTLD_LAZY);
    return handle && visit(handle, user);
}

/* Visits the files that match root/middle/name. */
static bool visit_under(const char *root, const char *middle, const char *name,
                        library_visitor *visit, void *user)
{
    char *pattern = root && *root ? mr_format("%s/%s/%s", root, middle, name) : NULL;
    bool done = false;
    glob_t found;
    if (pattern && glob(pattern, 0, NULL, &found) == 0) {
        for (size_t i = 0; i < found.gl_pathc && !done; i++)
            done = visit_file(found.gl_pathv[i], visit, user);
        globfree(&found);
    }
    mr_free(pattern);
    return done;
}

/* The parent of the folder that holds this binary, for mr_free(); or NULL. In a pip install it is
 * site-packages for the shared library, and the environment's root for the program. */
static char *folder_above_ours(void)
{
    static const char ANCHOR = 0;
    Dl_info info;
    struct link_map *map;
    char path[PATH_MAX];
    if (!dladdr1(&ANCHOR, &info, (void **)&map, RTLD_DL_LINKMAP)) return NULL;
    if (!realpath(*map->l_name ? map->l_name : "/proc/self/exe", path)) return NULL;
    return mr_copy_string(dirname(dirname(path)));
}

/* Visits the copies of the file `name`: on the dynamic loader's search path, in the wheels that pip
 * put beside ours, in toolkits, and then in other copies of NVIDIA's wheels. */
static bool search_file(const char *name, library_visitor *visit, void *user)
{
    const char *site = "lib*/python3*/*-packages/nvidia/*/lib";
    char *wheels = mr_user_cache_folder("millrace/wheels"), *above = folder_above_ours();
    const char *places[][2] = {
        {above, "nvidia/*/lib"},        {above, site},
        {getenv("CUDA_HOME"), "lib64"}, {"/usr/local", "cuda*/lib64"},
        {"/opt", "cuda/lib64"},         {wheels, "nvidia/*/lib"},
        {wheels, "nccl/nvidia/*/lib"},  {getenv("VIRTUAL_ENV"), site},
        {getenv("CONDA_PREFIX"), site}, {getenv("CONDA_PREFIX"), "lib"},
        {"/usr/local", site},
    };
    bool done = visit_file(name, visit, user);
    for (size_t i = 0; i < MR_COUNT(places) && !done; i++)
        done = visit_under(places[i][0], places[i][1], name, visit, user);
    mr_free(wheels);
    mr_free(above);
    return done;
}

/* Visits the copies of a library that is numbered as CUDA is, newest major version first. */
static void search(const char *stem, int driver_version, library_visitor *visit, void *user)
{
    for (int major = MR_MIN(driver_version / 1000, NEWEST_MAJOR); major >= OLDEST_MAJOR; major--) {
        char name[64];
        snprintf(name, sizeof name, "%s.so.%d", stem, major);
        if (search_file(name, visit, user)) return;
    }
}

/* The version ranges are those of pyproject.toml. The two wheels share a folder that pip replaces
 * whole, so the hint always names both. */
static const char *install_hint(int driver_version)
{
#define HINT(wheels)                                                                               \
    "install the CUDA toolkit, or run `pip install --upgrade --target "                            \
    "~/.cache/millrace/wheels " wheels "`"
    return driver_version / 1000 == OLDEST_MAJOR
               ? HINT("'nvidia-cuda-nvrtc-cu12>=12.2' 'nvidia-cublas-cu12>=12.2'")
               : HINT("'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cublas==13.1.*'");
#undef HINT
}

mr_status mr_driver_open(mr_driver *driver, mr_error *err)
{
#define SYMBOL(type, name, parameters) {#name, offsetof(mr_driver, name)},
    static const symbol SYMBOLS[] = {MR_DRIVER_FUNCTIONS(SYMBOL)};
#undef SYMBOL
    *driver = (mr_driver){0};
    void *handle = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!handle)
        return mr_fail(err, MR_ERR_DEVICE,
                       "no NVIDIA driver was found (libcuda.so.1); install one to use a GPU");
    MR_TRY(bind(driver, handle, SYMBOLS, MR_COUNT(SYMBOLS), err));
    driver->cuDriverGetVersion(&driver->library.version);
    CUresult result = driver->cuInit(0);
    if (!result) result = driver->cuDeviceGetCount(&driver->n_devices);
    if (!result && driver->n_devices > 0) return MR_OK;
    const char *reason = "it lists none";
    if (result && driver->cuGetErrorString(result, &reason)) reason = "it does not start";
    return mr_fail(err, MR_ERR_DEVICE,
                   "the NVIDIA driver has no usable GPU (%s); check nvidia-smi and "
                   "CUDA_VISIBLE_DEVICES",
                   reason);
}

typedef struct nvrtc_choice {
    void *handle;
    int version, driver_version;
} nvrtc_choice;

/* Ranks a version as mr_nvrtc_open() describes; higher is better. Among versions that are newer
 * than the driver, the oldest wins. */
static int nvrtc_rank(int version, int driver_version)
{
    if (version < OLDEST_NVRTC) return version - 2 * OLDEST_NVRTC;
    return version <= driver_version ? version : driver_version - version;
}

static bool keep_best_nvrtc(void *handle, void *user)
{
    nvrtc_choice *best = user;
    nvrtcResult (*get_version)(int *, int *);
    void *address = dlsym(handle, "nvrtcVersion");
    memcpy(&get_version, &address, sizeof address);
    int major = 0, minor = 0;
    if (get_version) get_version(&major, &minor);
    int version = 1000 * major + 10 * minor, driver = best->driver_version;

    void *loser = handle;
    if (!best->handle || nvrtc_rank(version, driver) > nvrtc_rank(best->version, driver)) {
        loser = best->handle;
        best->handle = handle, best->version = version;
    }
    if (loser) dlclose(loser);
    return best->version == MR_MAX(driver, OLDEST_NVRTC); /* none could be better */
}

mr_status mr_nvrtc_open(mr_nvrtc *nvrtc, int driver_version, mr_error *err)
{
#define SYMBOL(type, name, parameters) {#name, offsetof(mr_nvrtc, name)},
    static const symbol SYMBOLS[] = {MR_NVRTC_FUNCTIONS(SYMBOL)};
#undef SYMBOL
    nvrtc_choice best = {.driver_version = driver_version};
    search("libnvrtc", driver_version, keep_best_nvrtc, &best);
    if (!best.handle)
        return mr_fail(err, MR_ERR_DEVICE, "NVRTC was not found; %s", install_hint(driver_version));
    MR_TRY(bind(nvrtc, best.handle, SYMBOLS, MR_COUNT(SYMBOLS), err));
    nvrtc->library.version = best.version;
    if (best.version < OLDEST_NVRTC)
        return mr_fail(err, MR_ERR_DEVICE, "%s is NVRTC %d.%d, and %d.%d or later is needed; %s",
                       nvrtc->library.path, MR_MAJOR_MINOR(best.version),
                       MR_MAJOR_MINOR(OLDEST_NVRTC), install_hint(driver_version));

    /* NVRTC opens its builtins library by name, which fails in a wheel's folder unless that library
     * is already loaded. */
    const char *path = nvrtc->library.path, *slash = strrchr(path, '/');
    char *builtins =
        mr_format("%.*slibnvrtc-builtins.so.%d.%d", slash ? (int)(slash + 1 - path) : 0, path,
                  MR_MAJOR_MINOR(best.version));
    if (builtins) dlopen(builtins, RTLD_LAZY);
    mr_free(builtins);
    return MR_OK;
}

static bool keep_first(void *handle, void *user)
{
    *(void **)user = handle;
    return true;
}

mr_status mr_cublaslt_open(mr_cublaslt *cublaslt, int driver_version, mr_error *err)
{
#define SYMBOL(type, name, parameters) {#name, offsetof(mr_cublaslt, name)},
    static const symbol SYMBOLS[] = {MR_CUBLASLT_FUNCTIONS(SYMBOL)};
#undef SYMBOL
    void *handle = NULL;
    search("libcublasLt", driver_version, keep_first, &handle);
    if (!handle)
        return mr_fail(err, MR_ERR_DEVICE, "cuBLASLt, which speeds up prefill, was not found; %s",
                       install_hint(driver_version));
    MR_TRY(bind(cublaslt, handle, SYMBOLS, MR_COUNT(SYMBOLS), err));
    cublaslt->library.version = (int)(cublaslt->cublasLtGetVersion() / 100 * 10);
    return MR_OK;
}

/* The wheel has a folder of its own, as pip would replace that of the other two. */
static const char *nccl_hint(int driver_version)
{
#define HINT(wheel) "run `pip install --upgrade --target ~/.cache/millrace/wheels/nccl " wheel "`"
    return driver_version / 1000 == OLDEST_MAJOR ? HINT("'nvidia-nccl-cu12>=2.27'")
                                                 : HINT("'nvidia-nccl-cu13>=2.27'");
#undef HINT
}

/* Keeps each copy until the next, so that the message can name one that is too old. */
static bool keep_recent_nccl(void *handle, void *user)
{
    mr_nccl *nccl = user;
    mr_nccl_close(nccl);
    nccl->handle = handle;
    const symbol get_version = {"ncclGetVersion", offsetof(mr_nccl, ncclGetVersion)};
    if (bind(nccl, handle, &get_version, 1, NULL) == MR_OK)
        nccl->ncclGetVersion(&nccl->library.version);
    int *code = &nccl->library.version;
    if (*code < 10000) *code = *code / 1000 * 10000 + *code % 1000; /* as 2.8 and earlier count */
    return *code >= OLDEST_NCCL;
}

mr_status mr_nccl_open(mr_nccl *nccl, int driver_version, mr_error *err)
{
#define SYMBOL(type, name, parameters) {#name, offsetof(mr_nccl, name)},
    static const symbol SYMBOLS[] = {MR_NCCL_FUNCTIONS(SYMBOL)};
    static const symbol WINDOW_SYMBOLS[] = {MR_NCCL_WINDOW_FUNCTIONS(SYMBOL)};
#undef SYMBOL
    *nccl = (mr_nccl){0};
    bool recent = search_file("libnccl.so.2", keep_recent_nccl, nccl);
    if (!nccl->handle)
        return mr_fail(err, MR_ERR_DEVICE,
                       "NCCL, which a model on several GPUs needs, was not found; %s",
                       nccl_hint(driver_version));
    if (!recent)
        return mr_fail(err, MR_ERR_DEVICE, "%s is NCCL %d.%d.%d, and %d.%d or later is needed; %s",
                       nccl->library.path, MR_NCCL_VERSION(nccl->library.version),
                       OLDEST_NCCL / 10000, OLDEST_NCCL / 100 % 100, nccl_hint(driver_version));
    MR_TRY(bind(nccl, nccl->handle, SYMBOLS, MR_COUNT(SYMBOLS), err));
    nccl->has_windows =
        nccl->library.version >= MR_FIRST_WINDOW_NCCL &&
        bind(nccl, nccl->handle, WINDOW_SYMBOLS, MR_COUNT(WINDOW_SYMBOLS), NULL) == MR_OK;
    return MR_OK;
}

void mr_nccl_close(mr_nccl *nccl)
{
    if (nccl->handle) dlclose(nccl->handle);
    *nccl = (mr_nccl){0};
}

mr_status mr_nccl_check(const mr_nccl *nccl, ncclResult_t result, const char *call, mr_error *err)
{
    if (!result) return MR_OK;
    /* NCCL has one result for all of CUDA's errors, and only its warning tells them apart. */
    const char *warning = nccl->ncclGetLastError(NULL);
    mr_status status = strstr(warning, "out of memory") ? MR_ERR_MEMORY : MR_ERR_DEVICE;
    return mr_fail(err, status, "NCCL %d.%d.%d failed in %s: %s%s%.*s",
                   MR_NCCL_VERSION(nccl->library.version), call, nccl->ncclGetErrorString(result),
                   *warning ? ": " : "", (int)strcspn(warning, "\n"), warning);
}

mr_status mr_driver_check(const mr_driver *driver, CUresult result, const char *call, mr_error *err)
{
    if (!result) return MR_OK;
    const char *reason;
    if (driver->cuGetErrorString(result, &reason)) reason = "unknown error";
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return mr_fail(
            err, MR_ERR_MEMORY,
            "the GPU is out of memory (%s); free some, or choose a smaller or quantised model",
            call);
    return mr_fail(err, MR_ERR_DEVICE, "the GPU failed in %s: %s (%u)", call, reason, result);
}

mr_status mr_card_query(mr_card *card, const mr_driver *driver, int ordinal, mr_error *err)
{
    if (ordinal >= driver->n_devices)
        return mr_fail(err, MR_ERR_DEVICE,
                       "there is no GPU %d; this machine's are cuda:0 to cuda:%d", ordinal,
                       driver->n_devices - 1);
    MR_TRY(MR_DRIVER(driver, err, cuDeviceGet, &card->handle, ordinal));
    MR_TRY(MR_DRIVER(driver, err, cuDeviceGetName, card->name, sizeof card->name, card->handle));
    MR_TRY(MR_DRIVER(driver, err, cuDeviceTotalMem_v2, &card->memory, card->handle));
    int major, minor;
    const struct {
        int *value;
        CUdevice_attribute attribute;
    } wanted[] = {
        {&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
        {&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
        {&card->n_sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
        {&card->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
        {&card->integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED},
        {&card->has_vmm, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED},
    };
    for (size_t i = 0; i < MR_COUNT(wanted); i++)
        MR_TRY(MR_DRIVER(driver, err, cuDeviceGetAttribute, wanted[i].value, wanted[i].attribute,
                         card->handle));
    card->arch = 10 * major + minor;
    /* A driver that is too old to say may still be running MPS. */
    if (driver->cuDeviceGetAttribute(&card->under_mps, CU_DEVICE_ATTRIBUTE_MPS_ENABLED,
                                     card->handle))
        card->under_mps = true;
    return MR_OK;
}
