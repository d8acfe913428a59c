#include "parallel/ranks/identity.h"

#include <openssl/evp.h>
#include <stdio.h>

#include "base/error.h"
#include "model/handle.h"

/* A sample costs a seek, and a MoE checkpoint may have 100,000 tensors. So the tensors are sampled
 * in equal shares of this many reads, or once each if there are more of them. */
enum { N_SAMPLES = 2048, SAMPLE_BYTES = 256 };

/* Releases `text`. */
static mr_status finish(mr_digest *digest, mr_buffer *text, mr_error *err)
{
    uint8_t hash[sizeof digest->hex / 2];
    bool done =
        !text->failed && EVP_Digest(text->data, text->length, hash, NULL, EVP_sha256(), NULL);
    mr_buffer_release(text);
    if (!done) return mr_fail_memory(err);
    for (size_t i = 0; i < sizeof hash; i++) snprintf(digest->hex + 2 * i, 3, "%02x", hash[i]);
    return MR_OK;
}

static void append_config(mr_buffer *text, const mr_model *model)
{
    const json_t *parts[] = {model->config, mr_dialect_settings(model->dialect)};
    for (size_t i = 0; i < MR_COUNT(parts) && parts[i]; i++) {
        char *printed = mr_json_print(parts[i], JSON_COMPACT | JSON_SORT_KEYS);
        text->failed |= !printed;
        if (printed) mr_buffer_append_string(text, printed);
        mr_free(printed);
    }
}

mr_status mr_digest_config(mr_digest *digest, const mr_model *model, mr_error *err)
{
    mr_buffer text = {0};
    append_config(&text, model);
    return finish(digest, &text, err);
}

mr_status mr_digest_files(mr_digest *digest, const mr_model *model, mr_error *err)
{
    mr_buffer text = {0};
    append_config(&text, model);
    const mr_tensor_table *table = mr_checkpoint_tensors(model->checkpoint);
    for (size_t i = 0; table && i < table->count; i++) {
        const struct stat *file = &table->tensors[i].bytes.file->opened;
        const int64_t facts[] = {file->st_ino, file->st_size, file->st_mtim.tv_sec,
                                 file->st_mtim.tv_nsec};
        mr_buffer_append(&text, facts, sizeof facts);
    }
    return finish(digest, &text, err);
}

static mr_status append_tensor(mr_buffer *text, const mr_tensor *tensor, size_t n_samples,
                               mr_error *err)
{
    char shape[128], sample[SAMPLE_BYTES];
    mr_tensor_shape_text(shape, tensor);
    mr_buffer_printf(text, "%s %s %s\n", tensor->name, tensor->dtype, shape);
    size_t size = MR_MIN(tensor->bytes.size, sizeof sample);
    for (size_t i = 0; i < n_samples; i++) {
        size_t start = (tensor->bytes.size - size) / (2 * n_samples) * (2 * i + 1);
        MR_TRY(mr_span_read(sample, mr_span_part(tensor->bytes, start, size), NULL, err));
        mr_buffer_append(text, sample, size);
    }
    return MR_OK;
}

mr_status mr_digest_weights(mr_digest *digest, const mr_model *model, mr_error *err)
{
    mr_buffer text = {0};
    mr_status status = MR_OK;
    const mr_tensor_table *table = mr_checkpoint_tensors(model->checkpoint);
    for (size_t i = 0; table && i < table->count && status == MR_OK; i++)
        status =
            append_tensor(&text, &table->tensors[i], MR_DIVIDE_UP(N_SAMPLES, table->count), err);
    if (status == MR_OK) return finish(digest, &text, err);
    mr_buffer_release(&text);
    return status;
}
