#include "backend/cuda/runtime/upload.h"

#include "backend/cuda/runtime/memory.h"

typedef struct chunk {
    mr_gpu *gpu;
    mr_transfer transfer;
    size_t first, count;
} chunk;

static mr_status write_chunk(void *out, const chunk *job, mr_error *err)
{
    const mr_transfer *transfer = &job->transfer;
    size_t start = job->first * transfer->row_bytes, size = job->count * transfer->row_bytes;
    if (!transfer->write_rows)
        return mr_span_read(out, mr_span_part(transfer->span, start, size), NULL, err);
    mr_buffer scratch[2] = {0};
    mr_status status = transfer->write_rows(out, transfer, job->first, job->count, scratch, err);
    mr_buffer_release(&scratch[0]);
    mr_buffer_release(&scratch[1]);
    return status;
}

static mr_status send_chunk(void *payload, int worker, mr_error *err)
{
    const chunk *job = payload;
    const mr_transfer *transfer = &job->transfer;
    mr_gpu *gpu = mr_gpu_enter(&job->gpu->device);
    struct mr_uploader *uploader = &gpu->uploaders[worker];
    if (!uploader->stream)
        MR_TRY(MR_CU(gpu, err, cuStreamCreate, &uploader->stream, CU_STREAM_NON_BLOCKING));

    mr_staging *staging = &uploader->staging[uploader->current ^= 1];
    MR_TRY(mr_staging_acquire(gpu, staging, err));
    MR_TRY(write_chunk(staging->bytes, job, err));
    size_t size = job->count * transfer->row_bytes, pitch = transfer->second_row_bytes;
    MR_TRY(MR_CU(gpu, err, cuMemcpyHtoDAsync_v2,
                 mr_address(transfer->to + job->first * transfer->row_bytes), staging->bytes, size,
                 uploader->stream));
    if (pitch)
        MR_TRY(MR_CU(gpu, err, cuMemcpyHtoDAsync_v2,
                     mr_address(transfer->second_to + job->first * pitch),
                     (char *)staging->bytes + size, job->count * pitch, uploader->stream));
    return MR_CU(gpu, err, cuEventRecord, staging->sent, uploader->stream);
}

mr_status mr_upload_start(mr_gpu *gpu, const mr_transfer *transfer, mr_error *err)
{
    size_t chunk_rows = MR_STAGING_BYTES / (transfer->row_bytes + transfer->second_row_bytes);
    if (!chunk_rows)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "a matrix row of %zu bytes is too long for the GPU",
                       transfer->row_bytes);
    for (size_t first = 0; first < transfer->n_rows; first += chunk_rows) {
        chunk job = {gpu, *transfer, first, MR_MIN(chunk_rows, transfer->n_rows - first)};
        MR_TRY(mr_work_queue_add(&gpu->uploads, send_chunk, &job, sizeof job, 0, err));
    }
    return MR_OK;
}

mr_status mr_upload_finish(mr_gpu *gpu, mr_error *err)
{
    mr_status status = mr_work_queue_finish(&gpu->uploads, err);
    for (size_t i = 0; i < MR_COUNT(gpu->uploaders); i++) {
        struct mr_uploader *uploader = &gpu->uploaders[i];
        if (!uploader->stream) continue;
        CUresult result = gpu->driver.cuStreamSynchronize(uploader->stream);
        if (status == MR_OK) status = mr_driver_check(&gpu->driver, result, "an upload", err);
        mr_staging_release(gpu, &uploader->staging[0]);
        mr_staging_release(gpu, &uploader->staging[1]);
        gpu->driver.cuStreamDestroy_v2(uploader->stream);
        uploader->stream = NULL;
    }
    return status;
}
