/* An NCCL that moves no data. Joining waits for all of a communicator's ranks, as the real one
 * does, and a call fails unless the ranks before it made the same one at that point, in or out of a
 * CUDA graph alike. The real one would hang instead.
 *
 *   MOCK_NCCL_VERSION  as 22809; a folder version-22809 above the library outranks it
 *   MOCK_NCCL_FAILS    the function that fails, or "async" for a connection that is lost
 *   MOCK_NCCL_WARNING  what ncclGetLastError() then says
 *   MOCK_NCCL_LOG      a path, which gets "PID FUNCTION RANK/RANKS BYTES [graph]" for each call */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cuda/runtime/nccl_api.h"
#include "mock.h"

#pragma GCC visibility push(default)
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define DECLARE(type, name, parameters) type name parameters;
MR_DRIVER_FUNCTIONS(DECLARE)
MR_NCCL_FUNCTIONS(DECLARE)
MR_NCCL_WINDOW_FUNCTIONS(DECLARE)

enum { SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { CHECKED_CALLS = 1 << 16, JOIN_MILLISECONDS = 60000 };

const char mock_nccl_marker; /* see hide_nccl.c */

/* A file that all ranks map. The id is its path. */
typedef struct meeting {
    atomic_int n_joined;
    _Atomic uint64_t calls[CHECKED_CALLS];
} meeting;

typedef struct communicator {
    meeting *shared;
    int rank, n_ranks;
    size_t n_calls;
} communicator;

static const char *warning = "";

static ncclResult_t fail(ncclResult_t result, const char *why)
{
    warning = why;
    return result;
}

static bool is_failing(const char *name)
{
    const char *chosen = getenv("MOCK_NCCL_FAILS"), *why = getenv("MOCK_NCCL_WARNING");
    return chosen && strcmp(chosen, name) == 0 && fail(SYSTEM_ERROR, why ? why : "");
}

static ncclResult_t enter(const char *name, const communicator *self, size_t size)
{
    char line[128];
    snprintf(line, sizeof line, "%d %s %d/%d %zu%s", getpid(), name, self ? self->rank : 0,
             self ? self->n_ranks : 0, size, mock_cuda_is_capturing() ? " graph" : "");
    mock_append("MOCK_NCCL_LOG", line);
    return is_failing(name) ? SYSTEM_ERROR : 0;
}

typedef enum call_kind { ALL_REDUCE = 1, ALL_GATHER, BROADCAST, POINT_TO_POINT, WINDOW } call_kind;

static ncclResult_t together(const char *name, communicator *self, call_kind kind, size_t size)
{
    if (!self) return fail(INVALID_USAGE, "there is no communicator");
    uint64_t ours = size << 4 | kind << 1 | mock_cuda_is_capturing(), theirs = 0;
    if (self->n_calls < CHECKED_CALLS &&
        !atomic_compare_exchange_strong(&self->shared->calls[self->n_calls++], &theirs, ours) &&
        theirs != ours)
        return fail(INVALID_USAGE, "the ranks make different calls");
    return enter(name, self, size);
}

static size_t bytes(size_t count, ncclDataType_t type)
{
    return type == ncclFloat32 ? 4 * count : count;
}

ncclResult_t ncclGetVersion(int *version)
{
    Dl_info info;
    const char *folder = dladdr(&warning, &info) ? strstr(info.dli_fname, "/version-") : NULL;
    const char *text = folder ? folder + strlen("/version-") : getenv("MOCK_NCCL_VERSION");
    *version = text ? (int)strtol(text, NULL, 10) : 22809;
    return enter(__func__, NULL, 0);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    if (enter(__func__, NULL, 0)) return SYSTEM_ERROR;
    *id = (ncclUniqueId){{0}};
    int file = memfd_create("mock_nccl", MFD_CLOEXEC); /* it lasts as long as the process */
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
    return file < 0 || ftruncate(file, sizeof(meeting)) ? fail(SYSTEM_ERROR, "no file") : 0;
}

ncclResult_t ncclCommInitRank(ncclComm_t *out, int n_ranks, ncclUniqueId id, int rank)
{
    communicator self = {.rank = rank, .n_ranks = n_ranks};
    if (enter(__func__, &self, 0)) return SYSTEM_ERROR;
    int file = open(id.internal, O_RDWR | O_CLOEXEC);
    if (file < 0) return fail(REMOTE_ERROR, "the id is not one of a live rank");
    self.shared = mmap(NULL, sizeof(meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    self.shared->n_joined++;
    for (int i = 0; i < JOIN_MILLISECONDS && self.shared->n_joined < n_ranks; i++) usleep(1000);
    if (self.shared->n_joined != n_ranks) return fail(REMOTE_ERROR, "the ranks did not all join");
    *out = malloc(sizeof self);
    if (*out) memcpy(*out, &self, sizeof self);
    return *out ? 0 : SYSTEM_ERROR;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    enter(__func__, comm, 0);
    munmap(((communicator *)comm)->shared, sizeof(meeting));
    free(comm);
    return 0;
}

static ncclResult_t with_peer(const char *name, communicator *self, size_t size, int peer)
{
    if (self && peer != 1 - self->rank) return fail(INVALID_USAGE, "there is no such peer");
    return together(name, self, POINT_TO_POINT, size);
}

ncclResult_t ncclMemAlloc(void **memory, size_t size)
{
    CUdeviceptr address;
    if (enter(__func__, NULL, size) || cuMemAlloc_v2(&address, size)) return SYSTEM_ERROR;
    *memory = (void *)(uintptr_t)address;
    return 0;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *memory, size_t size,
                                    ncclWindow_t *window, int flags)
{
    if (flags != NCCL_WIN_COLL_SYMMETRIC) return fail(INVALID_USAGE, "it is not symmetric");
    *window = memory;
    return together(__func__, comm, WINDOW, size);
}

/* clang-format off */
const char *ncclGetErrorString(ncclResult_t result) { return "refused by the mock"; }
const char *ncclGetLastError(ncclComm_t comm) { return warning; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) { *state = is_failing("async") ? REMOTE_ERROR : 0; return 0; }
ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, CUstream s) { return together(__func__, comm, ALL_REDUCE, bytes(count, type)); }
ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, CUstream s) { return together(__func__, comm, ALL_GATHER, bytes(count, type)); }
ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, CUstream s) { return together(__func__, comm, BROADCAST, bytes(count, type)); }
ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, CUstream s) { return with_peer(__func__, comm, bytes(count, type), peer); }
ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, CUstream s) { return with_peer(__func__, comm, bytes(count, type), peer); }
ncclResult_t ncclMemFree(void *memory) { enter(__func__, NULL, 0); return cuMemFree_v2((uintptr_t)memory); }
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) { return enter(__func__, comm, 0); }
/* clang-format on */
