/* An NVRTC that compiles nothing, at once: its image is the source between two marks. Besides the
 * log of mock.h, it takes
 *
 *   MOCK_NVRTC_VERSION  the version to report, as 13.0, so that a real one finds its cache entries;
 *                       a copy under a folder such as version-12.4 reports that instead
 *   MOCK_NVRTC_REFUSES  the kernels that do not compile, as for mock_matches()
 *   MOCK_NVRTC_HEADERS  a path, which gets the name of each header of each program
 *   MOCK_NVRTC_KILL_AT  the number of the compile in which the process is killed */
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "backend/cuda/runtime/api.h"
#include "mock.h"

#pragma GCC visibility push(default)
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define DECLARE(type, name, parameters) type name parameters;
MR_NVRTC_FUNCTIONS(DECLARE)

enum { PADDING = 20000 }; /* several pages, so that a file could be seen half written */

static const int ARCHS[] = {80, 86, 89, 90, 100, 120};

nvrtcResult nvrtcVersion(int *major, int *minor)
{
    Dl_info own;
    dladdr(ARCHS, &own);
    const char *folder = strstr(own.dli_fname, "/version-");
    const char *text = folder ? folder + strlen("/version-") : getenv("MOCK_NVRTC_VERSION");
    char *dot;
    *major = (int)strtol(text ? text : "13.0", &dot, 10);
    *minor = (int)strtol(dot + 1, NULL, 10);
    return 0;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name,
                               int n_headers, const char *const *headers, const char *const *names)
{
    MAY_FAIL;
    for (int i = 0; i < n_headers; i++) mock_append("MOCK_NVRTC_HEADERS", names[i]);
    size_t size = strlen(source) + PADDING;
    char *image = *program = malloc(size);
    if (!image) return MOCK_UNKNOWN_ERROR;
    memset(image, ' ', size);
    *stpcpy(stpcpy(image, MOCK_IMAGE_START), source) = ' ';
    memcpy(image + size - sizeof MOCK_IMAGE_END, MOCK_IMAGE_END, sizeof MOCK_IMAGE_END);
    return 0;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int n_options, const char *const *options)
{
    MAY_FAIL;
    static atomic_int count;
    const char *last = getenv("MOCK_NVRTC_KILL_AT");
    if (last && ++count == strtol(last, NULL, 10)) raise(SIGKILL);
    mock_log("compile");
    return mock_matches("MOCK_NVRTC_REFUSES", program) ? MOCK_UNKNOWN_ERROR : 0;
}

/* clang-format off */
const char *nvrtcGetErrorString(nvrtcResult result) { return "refused by the mock"; }
nvrtcResult nvrtcGetNumSupportedArchs(int *count) { MAY_FAIL; *count = sizeof ARCHS / sizeof *ARCHS; return 0; }
nvrtcResult nvrtcGetSupportedArchs(int *archs) { MAY_FAIL; memcpy(archs, ARCHS, sizeof ARCHS); return 0; }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) { free(*program); return 0; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size) { MAY_FAIL; *size = 1; return 0; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) { MAY_FAIL; *log = '\0'; return 0; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) { MAY_FAIL; *size = strlen(program) + 1; return 0; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *image) { MAY_FAIL; memcpy(image, program, strlen(program) + 1); return 0; }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t *size) { return nvrtcGetCUBINSize(program, size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char *image) { return nvrtcGetCUBIN(program, image); }
/* clang-format on */
