/* The input is a tag and then the names of files, with spaces between. What is chosen must be a
 * GGUF file inside the repository, and choosing by its name must give it again. */
#include "base/names.h"
#include "checkpoint/gguf/choice.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = mr_copy(data, size), *rest = text, *file, *again;
    json_t *names = json_object();
    require(text && names);
    const char *tag = strsep(&rest, " ");
    while (rest) json_object_set_new_nocheck(names, strsep(&rest, " "), json_true());

    mr_error err;
    if (succeeded(mr_gguf_choose_tagged(&file, names, tag, &err), &err)) {
        require(mr_is_inner_path(file) && mr_ends_with(file, ".gguf"));
        require(mr_gguf_choose_tagged(&again, names, file, &err) == MR_OK);
        require(strcmp(file, again) == 0);
        mr_free(again);
    }
    mr_free(file);
    if (mr_gguf_is_only_format(names) &&
        succeeded(mr_gguf_choose_lone(&file, names, "folder", &err), &err))
        mr_free(file);
    json_decref(names);
    mr_free(text);
    return 0;
}
