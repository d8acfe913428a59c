/* With this in LD_PRELOAD, dlopen() finds no NCCL but the mock, whatever the machine has. */
#include <dlfcn.h>
#include <string.h>

__attribute__((visibility("default"))) void *dlopen(const char *file, int mode)
{
    void *(*real)(const char *, int), *address = dlsym(RTLD_NEXT, "dlopen");
    memcpy(&real, &address, sizeof address);
    void *handle = real(file, mode);
    if (!handle || !file || !strstr(file, "libnccl") || dlsym(handle, "mock_nccl_marker"))
        return handle;
    dlclose(handle);
    return NULL;
}
