#include "fuzz.h"

#include <limits.h>
#include <unistd.h>

static char folder[] = P_tmpdir "/millrace-fuzz-XXXXXX", path[PATH_MAX];

/* A larger block is refused, as a system short of memory would refuse it. */
const char *__asan_default_options(void) // NOLINT(*-reserved-identifier)
{
    return "allocator_may_return_null=1:max_allocation_size_mb=512";
}

bool succeeded(mr_status status, const mr_error *err)
{
    require(status == MR_OK || (err->status == status && err->message[0]));
    return status == MR_OK;
}

mr_model *fuzz_model(void)
{
    static mr_model *model;
    mr_model_options options = {sizeof options, .without_weights = true};
    if (!model) require(mr_model_open(&model, "model", &options, NULL) == MR_OK);
    return model;
}

static void remove_scratch(void)
{
    unlink(path);
    rmdir(folder);
}

const char *scratch_folder(void)
{
    static bool made;
    if (!made) require(mkdtemp(folder) && atexit(remove_scratch) == 0);
    made = true;
    return folder;
}

const char *write_scratch_file(const char *name, const void *data, size_t size)
{
    unlink(path); /* truncating it instead would make some file systems wait for the disk */
    snprintf(path, sizeof path, "%s/%s", scratch_folder(), name);
    FILE *file = fopen(path, "we");
    require(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
    return path;
}

json_t *parse_object(const uint8_t *data, size_t size)
{
    json_t *value = json_loadb((const char *)data, size, JSON_ALLOW_NUL, NULL);
    if (json_is_object(value)) return value;
    json_decref(value);
    return NULL;
}
