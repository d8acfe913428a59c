#include "inject.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/numbers.h"

// NOLINTBEGIN(*-reserved-identifier): the names are glibc's, the sanitizer's and the
// linker's

/* These run before the sanitizer has started. */
#define EARLY __attribute__((no_sanitize("address", "undefined")))
#define INTERPOSED __attribute__((visibility("default"))) EARLY

#ifdef __SANITIZE_ADDRESS__
#define NEXT(name) __interceptor_##name
size_t __sanitizer_get_current_allocated_bytes(void);
#else
#define NEXT(name) __libc_##name
#endif
void *NEXT(malloc)(size_t size), *NEXT(calloc)(size_t count, size_t size);
void *NEXT(realloc)(void *block, size_t size);

/* Behind our malloc(), the leak checker no longer knows the loader's own blocks. The sweep counts.
 */
INTERPOSED const char *__asan_default_options(void)
{
    return "detect_leaks=0";
}

static _Atomic fault_kind armed;
static size_t first_fault, last_fault;
static atomic_size_t occasions, bytes_asked, mappings;
static void *stack[32];
static int stack_depth;

/* ---- Occasions ------------------------------------------------------------------------------- */

enum { MOST_SURVEYED = 1 << 16, TELLING_FRAMES = 8 };
static bool surveying;
static uint64_t paths[MOST_SURVEYED];

static void survey(size_t occasion)
{
    void *frames[TELLING_FRAMES];
    if (occasion >= MOST_SURVEYED) abort();
    paths[occasion] = mr_hash(0, frames, backtrace(frames, TELLING_FRAMES) * sizeof *frames);
}

void faults_survey(fault_kind kind)
{
    faults_arm(FAULT_NONE, 0, 0);
    surveying = true;
    armed = kind;
}

bool faults_is_novel(size_t occasion)
{
    for (size_t i = 1; i < occasion; i++)
        if (paths[i] == paths[occasion]) return false;
    return true;
}

static bool fails(fault_kind kind)
{
    if (armed != kind) return false;
    size_t occasion = ++occasions;
    if (surveying) survey(occasion);
    if (occasion < first_fault || occasion > last_fault) return false;
    if (occasion == first_fault) stack_depth = backtrace(stack, MR_COUNT(stack));
    errno = kind == FAULT_DISK ? ENOSPC : ENOMEM;
    return true;
}

void faults_arm(fault_kind kind, size_t first, size_t last)
{
    surveying = false;
    bytes_asked = 0;
    first_fault = first;
    last_fault = last;
    occasions = stack_depth = 0;
    armed = kind;
}

size_t faults_disarm(void)
{
    armed = FAULT_NONE;
    return occasions;
}

size_t faults_bytes_asked(void)
{
    return bytes_asked;
}

void faults_print_stack(void)
{
    backtrace_symbols_fd(stack, stack_depth, STDERR_FILENO);
}

INTERPOSED bool mock_cuda_call_fails(void)
{
    return fails(FAULT_CUDA);
}

/* ---- The heap -------------------------------------------------------------------------------- */

static struct {
    uintptr_t start, size;
} code[8]; /* whose allocations may fail */
static size_t n_code;

static EARLY bool refuses(const void *caller, size_t size)
{
    for (size_t i = 0; i < n_code; i++) {
        if ((uintptr_t)caller - code[i].start >= code[i].size) continue;
        bytes_asked += size;
        return fails(FAULT_MEMORY);
    }
    return false;
}

INTERPOSED void *malloc(size_t size)
{
    return refuses(__builtin_return_address(0), size) ? NULL : NEXT(malloc)(size);
}

INTERPOSED void *calloc(size_t nmemb, size_t size)
{
    return refuses(__builtin_return_address(0), nmemb * size) ? NULL : NEXT(calloc)(nmemb, size);
}

INTERPOSED void *reallocarray(void *ptr, size_t nmemb, size_t size)
{
    return refuses(__builtin_return_address(0), nmemb * size) ? NULL
                                                              : NEXT(realloc)(ptr, nmemb * size);
}

static int note_code(struct dl_phdr_info *object, size_t size, void *unused)
{
    (void)size, (void)unused;
    const char *name = object->dlpi_name;
    if (*name && !strstr(name, "jansson") && !strstr(name, "pcre2") && !strstr(name, "utf8proc") &&
        !strstr(name, "libevent"))
        return 0;
    for (const ElfW(Phdr) *at = object->dlpi_phdr; at < object->dlpi_phdr + object->dlpi_phnum;
         at++)
        if (at->p_type == PT_LOAD && at->p_flags & PF_X && n_code < MR_COUNT(code)) {
            code[n_code].start = object->dlpi_addr + at->p_vaddr;
            code[n_code++].size = at->p_memsz;
        }
    return 0;
}

void faults_init(void)
{
    backtrace(stack, 1); /* the first call loads a library */
    dl_iterate_phdr(note_code, NULL);
}

/* ---- What the linker wraps ------------------------------------------------------------------- */

/* A disk that fills takes a part of a write before it refuses the rest. */
static size_t part_of(size_t size)
{
    return armed == FAULT_DISK && size > 256 ? size - 100 : size;
}

#define WRAP(type, name, parameters, arguments, fault, failure)                                    \
    __typeof__(name) __real_##name;                                                                \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        return (fault) ? (failure) : __real_##name arguments;                                      \
    }

/* clang-format off */
WRAP(void *, mr_arena_alloc, (mr_arena *a, size_t n, size_t size), (a, n, size), fails(FAULT_MEMORY), NULL)
WRAP(void *, mr_arena_copy, (mr_arena *a, const void *from, size_t size), (a, from, size), fails(FAULT_MEMORY), NULL)
WRAP(int, pthread_create, (pthread_t *t, const pthread_attr_t *a, void *(*run)(void *), void *with), (t, a, run, with), fails(FAULT_MEMORY), EAGAIN)
WRAP(int, open, (const char *path, int flags, mode_t mode), (path, flags, mode), flags & O_CREAT && fails(FAULT_DISK), -1)
WRAP(int, mkostemp, (char *path, int flags), (path, flags), fails(FAULT_DISK), -1)
WRAP(int, mkdir, (const char *path, mode_t mode), (path, mode), fails(FAULT_DISK), -1)
WRAP(int, symlink, (const char *target, const char *path), (target, path), fails(FAULT_DISK), -1)
WRAP(int, rename, (const char *from, const char *to), (from, to), fails(FAULT_DISK), -1)
WRAP(int, fdatasync, (int file), (file), fails(FAULT_DISK), -1)
WRAP(ssize_t, write, (int file, const void *from, size_t size), (file, from, part_of(size)), fails(FAULT_DISK), -1)
WRAP(ssize_t, pwrite, (int file, const void *from, size_t size, off_t at), (file, from, part_of(size), at), fails(FAULT_DISK), -1)
/* clang-format on */

__typeof__(mmap) __real_mmap;
__typeof__(munmap) __real_munmap;

void *__wrap_mmap(void *at, size_t size, int protection, int flags, int descriptor, off_t offset)
{
    if (fails(FAULT_MEMORY)) return MAP_FAILED;
    void *mapped = __real_mmap(at, size, protection, flags, descriptor, offset);
    mappings += mapped != MAP_FAILED && !(flags & MAP_FIXED);
    return mapped;
}

int __wrap_munmap(void *at, size_t size)
{
    mappings--;
    return __real_munmap(at, size);
}

holdings count_holdings(void)
{
    holdings held = {.mappings = mappings};
    DIR *open_files = opendir("/proc/self/fd");
    while (open_files && readdir(open_files)) held.descriptors++;
    if (open_files) closedir(open_files);
    while (dlerror()) continue; /* it keeps its last message */
#ifdef __SANITIZE_ADDRESS__
    held.heap_bytes = __sanitizer_get_current_allocated_bytes();
#else
    struct mallinfo2 heap = mallinfo2();
    held.heap_bytes = heap.uordblks + heap.hblkhd;
#endif
    return held;
}

// NOLINTEND(*-reserved-identifier)
