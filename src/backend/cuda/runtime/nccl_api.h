/* The part of NCCL that we use. As with api.h, the names are NVIDIA's, and test_cuda_build.py
 * compares this file with their header. */
#pragma once

#include "backend/cuda/runtime/api.h"

/* clang-format off */
#define MR_NCCL_CONSTANTS(X) \
    X(ncclInProgress, 7) \
    X(ncclSum, 0) \
    X(ncclUint8, 1) \
    X(ncclFloat32, 7) \
    X(NCCL_WIN_COLL_SYMMETRIC, 1)

#define MR_NCCL_FUNCTIONS(X) \
    X(ncclResult_t, ncclGetVersion, (int *)) \
    X(const char *, ncclGetErrorString, (ncclResult_t)) \
    X(const char *, ncclGetLastError, (ncclComm_t)) \
    X(ncclResult_t, ncclGetUniqueId, (ncclUniqueId *)) \
    X(ncclResult_t, ncclCommInitRank, (ncclComm_t *, int, ncclUniqueId, int)) \
    X(ncclResult_t, ncclCommDestroy, (ncclComm_t)) \
    X(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t, ncclResult_t *)) \
    X(ncclResult_t, ncclAllReduce, (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream)) \
    X(ncclResult_t, ncclAllGather, (const void *, void *, size_t, ncclDataType_t, ncclComm_t, CUstream)) \
    X(ncclResult_t, ncclBroadcast, (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream)) \
    X(ncclResult_t, ncclSend, (const void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream)) \
    X(ncclResult_t, ncclRecv, (void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream))

/* Symmetric windows, from NCCL 2.27 on. */
#define MR_NCCL_WINDOW_FUNCTIONS(X) \
    X(ncclResult_t, ncclMemAlloc, (void **, size_t)) \
    X(ncclResult_t, ncclMemFree, (void *)) \
    X(ncclResult_t, ncclCommWindowRegister, (ncclComm_t, void *, size_t, ncclWindow_t *, int)) \
    X(ncclResult_t, ncclCommWindowDeregister, (ncclComm_t, ncclWindow_t))
/* clang-format on */

#ifndef MR_USE_TOOLKIT

#define MR_ENUMERATE(name, value) name = (value),
enum { MR_NCCL_CONSTANTS(MR_ENUMERATE) };
#undef MR_ENUMERATE

typedef unsigned ncclResult_t, ncclDataType_t, ncclRedOp_t;
typedef void *ncclComm_t, *ncclWindow_t;

typedef struct {
    char internal[128];
} ncclUniqueId;

#endif
