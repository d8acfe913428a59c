#include "backend/cuda/upload.h"

#include <errno.h>
#include <unistd.h>

#include "backend/cuda/memory.h"

typedef struct piece {
    mr_gpu *gpu;
    mr_transfer transfer;
    size_t first, count;
} piece;

static mr_status read_span(void *out, const mr_transfer *transfer, size_t first, size_t count,
                           mr_error *err)
{
    const mr_span *span = &transfer->span;
    size_t start = first * transfer->row_bytes, size = count * transfer->row_bytes;
    if (!span->in_file) memcpy(out, (const char *)span->data + start, size);
    for (size_t done = 0; span->in_file && done < size;) {
        ssize_t got = pread(span->descriptor, (char *)out + done, size - done,
                            (off_t)(span->offset + start + done));
        if (got > 0) done += got;
        if (got == 0 || (got < 0 && errno != EINTR))
            return mr_fail(err, MR_ERR_IO, "cannot read the weights: %s",
                           got ? strerror(errno) : "their file has been cut short");
    }
    return MR_OK;
}

static mr_status send_piece(void *payload, int worker, mr_error *err)
{
    const piece *job = payload;
    const mr_transfer *transfer = &job->transfer;
    mr_gpu *gpu = mr_gpu_enter(&job->gpu->device);
    struct mr_upload_lane *lane = &gpu->lanes[worker];
    if (!lane->stream)
        MR_TRY(MR_CU(gpu, err, cuStreamCreate, &lane->stream, CU_STREAM_NON_BLOCKING));

    mr_staging *staging = &lane->staging[lane->turn ^= 1];
    MR_TRY(mr_staging_acquire(gpu, staging, err));
    mr_row_writer *write_rows = transfer->write_rows ? transfer->write_rows : read_span;
    MR_TRY(write_rows(staging->bytes, transfer, job->first, job->count, err));
    MR_TRY(MR_CU(gpu, err, cuMemcpyHtoDAsync_v2,
                 mr_address(transfer->to + job->first * transfer->row_bytes), staging->bytes,
                 job->count * transfer->row_bytes, lane->stream));
    return MR_CU(gpu, err, cuEventRecord, staging->sent, lane->stream);
}

mr_status mr_upload_start(mr_gpu *gpu, const mr_transfer *transfer, mr_error *err)
{
    size_t rows_at_once = MR_STAGING_BYTES / transfer->row_bytes;
    if (!rows_at_once)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "a matrix row of %zu bytes is too long for the GPU",
                       transfer->row_bytes);
    for (size_t first = 0; first < transfer->n_rows; first += rows_at_once) {
        piece job = {gpu, *transfer, first, MR_MIN(rows_at_once, transfer->n_rows - first)};
        MR_TRY(mr_jobs_add(&gpu->uploads, send_piece, &job, sizeof job, err));
    }
    return MR_OK;
}

mr_status mr_upload_finish(mr_gpu *gpu, mr_error *err)
{
    mr_status status = mr_jobs_finish(&gpu->uploads, err);
    for (struct mr_upload_lane *lane = gpu->lanes; lane < gpu->lanes + MR_COUNT(gpu->lanes);
         lane++) {
        if (!lane->stream) continue;
        CUresult result = gpu->driver.cuStreamSynchronize(lane->stream);
        if (status == MR_OK) status = mr_driver_check(&gpu->driver, result, "an upload", err);
        mr_staging_release(gpu, &lane->staging[0]);
        mr_staging_release(gpu, &lane->staging[1]);
        gpu->driver.cuStreamDestroy_v2(lane->stream);
        lane->stream = NULL;
    }
    return status;
}
