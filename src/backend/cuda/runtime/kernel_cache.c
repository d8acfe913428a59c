#include "backend/cuda/runtime/kernel_cache.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/file.h"
#include "base/numbers.h"

enum { CHECKSUM_LINE = 17 };

static char *entry_path(const char *folder, const char *name, const char *key)
{
    if (!folder) return NULL;
    return mr_format("%s/kernels/%s-%016" PRIx64, folder, name, mr_hash(0, key, strlen(key)));
}

static void write_checksum(char line[CHECKSUM_LINE + 1], const char *entry, size_t size)
{
    snprintf(line, CHECKSUM_LINE + 1, "%016" PRIx64 "\n",
             mr_hash(0, entry + CHECKSUM_LINE, size - CHECKSUM_LINE));
}

bool mr_kernel_cache_read(mr_buffer *image, const char *folder, const char *name, const char *key)
{
    char *path = entry_path(folder, name, key), *entry = NULL, checksum[CHECKSUM_LINE + 1];
    size_t size = 0;
    bool found = path && mr_file_read(&entry, &size, path, NULL) == MR_OK && size > CHECKSUM_LINE;
    if (found) {
        write_checksum(checksum, entry, size);
        size_t text = strlen(entry) + 1;
        found = text < size && memcmp(entry, checksum, CHECKSUM_LINE) == 0 &&
                strncmp(entry + CHECKSUM_LINE, key, strlen(key)) == 0;
        if (found) mr_buffer_append(image, entry + text, size - text);
    }
    mr_free(entry);
    mr_free(path);
    return found;
}

void mr_kernel_cache_write(const char *folder, const char *name, const char *key,
                           const char *report, const mr_buffer *image)
{
    char *path = entry_path(folder, name, key), checksum[CHECKSUM_LINE + 1];
    if (!path) return;
    mr_buffer entry = {0};
    mr_buffer_printf(&entry, "%*s%s\n%s", CHECKSUM_LINE, "", key, report);
    mr_buffer_append_byte(&entry, '\0');
    mr_buffer_append(&entry, image->data, image->length);

    char *slash = strrchr(path, '/');
    *slash = '\0';
    if (!entry.failed && mr_make_folders(path, NULL) == MR_OK) {
        *slash = '/';
        write_checksum(checksum, entry.data, entry.length);
        memcpy(entry.data, checksum, CHECKSUM_LINE);
        mr_file_replace(path, entry.data, entry.length, NULL);
    }
    mr_buffer_release(&entry);
    mr_free(path);
}
