#include "parallel/worker.h"

#include "base/error.h"

mr_status mr_worker_run(mr_rank *rank, mr_error *err)
{
    return mr_fail(err, MR_ERR_UNSUPPORTED, "rank %d has no work to run", rank->index);
}
