/* The CUDA driver, NVRTC, cuBLASLt and NCCL, found and opened with dlopen(). A library that has
 * been used is never closed: each leaves threads or exit handlers behind that need its code. */
#pragma once

#include "backend/cuda/runtime/api.h"
#include "backend/cuda/runtime/nccl_api.h"
#include "millrace.h"

#define MR_POINTER_TO(type, name, parameters) type(*name) parameters; /* NOLINT */

/* The two arguments for "%d.%d". */
#define MR_MAJOR_MINOR(version) (version) / 1000, (version) % 1000 / 10

typedef struct mr_library {
    int version;      /* 1000 major + 10 minor */
    const char *path; /* owned by the dynamic loader */
} mr_library;

typedef struct mr_driver {
    mr_library library;
    int n_devices;
    MR_DRIVER_FUNCTIONS(MR_POINTER_TO)
} mr_driver;

typedef struct mr_nvrtc {
    mr_library library;
    MR_NVRTC_FUNCTIONS(MR_POINTER_TO)
} mr_nvrtc;

typedef struct mr_cublaslt {
    mr_library library;
    MR_CUBLASLT_FUNCTIONS(MR_POINTER_TO)
} mr_cublaslt;

typedef struct mr_nccl {
    mr_library library; /* its version is NCCL's own code: 10000 major + 100 minor + patch */
    void *handle;
    bool has_windows;
    MR_NCCL_FUNCTIONS(MR_POINTER_TO)
    MR_NCCL_WINDOW_FUNCTIONS(MR_POINTER_TO)
} mr_nccl;

#define MR_FIRST_WINDOW_NCCL 22700

/* The three arguments for "%d.%d.%d". */
#define MR_NCCL_VERSION(code) (code) / 10000, (code) / 100 % 100, (code) % 100

/* Succeeds if the driver starts and has a GPU. `library.path` is set if it was at least found. */
mr_status mr_driver_open(mr_driver *driver, mr_error *err);

/* Opens the newest NVRTC on this machine that is no newer than the driver. Failing that, it takes a
 * later minor version, whose cubins the driver still runs, though not its PTX. */
mr_status mr_nvrtc_open(mr_nvrtc *nvrtc, int driver_version, mr_error *err);
/* Opens the first cuBLASLt that it finds of the newest major version that the driver can run. */
mr_status mr_cublaslt_open(mr_cublaslt *cublaslt, int driver_version, mr_error *err);

/* Opens the first NCCL that it finds that is not too old. */
mr_status mr_nccl_open(mr_nccl *nccl, int driver_version, mr_error *err);
/* Only for one that was opened to be described, and has made no communicator. */
void mr_nccl_close(mr_nccl *nccl);

/* Turns the CUresult of `call` into a status, with a message. */
mr_status mr_driver_check(const mr_driver *driver, CUresult result, const char *call,
                          mr_error *err);
#define MR_DRIVER(driver, err, function, ...)                                                      \
    mr_driver_check((driver), (driver)->function(__VA_ARGS__), #function, (err))

/* Likewise for NCCL, with the last warning that it logged. */
mr_status mr_nccl_check(const mr_nccl *nccl, ncclResult_t result, const char *call, mr_error *err);
#define MR_NCCL(nccl, err, function, ...)                                                          \
    mr_nccl_check((nccl), (nccl)->function(__VA_ARGS__), #function, (err))

/* The properties of a physical GPU. */
typedef struct mr_card {
    CUdevice handle;
    char name[128];
    size_t memory;
    int arch; /* 90 for sm_90 */
    int n_sms;
    int shared_bytes; /* the most shared memory for one block */
    int integrated;   /* shares the host's memory */
    int has_vmm;      /* virtual memory management, which some vGPUs lack */
    int under_mps;    /* other processes' kernels may hold SMs while ours run */
} mr_card;

mr_status mr_card_query(mr_card *card, const mr_driver *driver, int ordinal, mr_error *err);
