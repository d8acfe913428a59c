#include "backend/cuda/runtime/gpu.h"

#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/upload.h"
#include "base/file.h"

mr_status mr_gpu_finish_pending(mr_gpu *gpu, mr_error *err)
{
    mr_work_queue_wait(&gpu->compiles);
    MR_TRY(mr_upload_finish(gpu, err));
    MR_TRY(mr_compiler_finish(gpu, err));
    MR_TRY(mr_scratch_allocate(gpu, err));
    return MR_CU(gpu, err, cuStreamSynchronize, gpu->stream);
}

char *mr_gpu_cache_dir(const mr_device_config *config)
{
    return config->cache_dir ? mr_copy_string(config->cache_dir) : mr_user_cache_folder("millrace");
}
