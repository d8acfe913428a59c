/* Collectives over the blocking sockets of mr_links. A stage is a star: the other ranks write all
 * that they have to rank 0, which reads them in rank order, and then they read its answer. So a sum
 * has one order, and nobody waits in a cycle, however small the sockets' buffers are. */
#include "backend/collective.h"

#include "backend/cpu/cpu.h"
#include "base/error.h"
#include "base/socket.h"

enum { SUM_CHUNK = 16384 }; /* floats that rank 0 reads at a time; they stay in L2 */

static mr_status with_rank(mr_status status, int32_t rank, mr_error *err)
{
    if (status != MR_OK) mr_error_prefix(err, "a collective lost rank %d of its stage", rank);
    return status;
}

static mr_status write_to(const mr_links *links, int32_t rank, const void *bytes, size_t size,
                          mr_error *err)
{
    return with_rank(mr_socket_write(links->peers[rank], bytes, size, err), rank, err);
}

static mr_status read_from(void *bytes, const mr_links *links, int32_t rank, size_t size,
                           mr_error *err)
{
    return with_rank(mr_socket_read(bytes, links->peers[rank], size, err), rank, err);
}

mr_status mr_cpu_connect(mr_device *device, const mr_links *links, mr_error *err)
{
    (void)err;
    mr_as_cpu(device)->links = *links;
    return MR_OK;
}

mr_status mr_cpu_broadcast(mr_device *device, void *memory, size_t size, mr_error *err)
{
    const mr_links *links = &mr_as_cpu(device)->links;
    if (links->rank) return read_from(memory, links, 0, size, err);
    for (int32_t rank = 1; rank < links->n_ranks; rank++)
        MR_TRY(write_to(links, rank, memory, size, err));
    return MR_OK;
}

static mr_status add_peers(mr_cpu *cpu, float *sum, size_t count, mr_error *err)
{
    for (int32_t rank = 1; rank < cpu->links.n_ranks; rank++)
        for (size_t first = 0; first < count; first += SUM_CHUNK) {
            size_t n = MR_MIN(count - first, (size_t)SUM_CHUNK);
            MR_TRY(read_from(cpu->scratch, &cpu->links, rank, n * sizeof *sum, err));
            for (size_t i = 0; i < n; i++) sum[first + i] += cpu->scratch[i];
        }
    return MR_OK;
}

static mr_status all_reduce(mr_cpu *cpu, float *values, size_t count, mr_error *err)
{
    size_t size = count * sizeof *values;
    MR_TRY(cpu->links.rank ? write_to(&cpu->links, 0, values, size, err)
                           : add_peers(cpu, values, count, err));
    return mr_cpu_broadcast(&cpu->device, values, size, err);
}

static size_t row_bytes(const mr_view *view)
{
    return view->width * mr_float_size(view->type);
}

/* Fills `size` bytes with a row, which is cut short or repeated as needed. */
static void repeat_row(char *to, size_t size, const char *row, size_t row_size)
{
    for (size_t done = 0; done < size; done += row_size)
        memcpy(to + done, row, MR_MIN(row_size, size - done));
}

/* Rank 0's part of an all-gather, and all that an unconnected device does. */
static mr_status collect_columns(const mr_links *links, const mr_op *op,
                                 const mr_operands *operands, size_t n_rows, mr_error *err)
{
    size_t element = mr_float_size(op->dst.type), own = row_bytes(&op->src[0]);
    for (int32_t rank = 0; rank < op->collective.n_ranks; rank++) {
        size_t size = mr_gathered_width(&op->collective, rank) * element;
        char *to = (char *)operands->dst + op->collective.starts[rank] * element;
        for (size_t row = 0; row < n_rows; row++) {
            char *part = to + row * row_bytes(&op->dst);
            if (rank && links->n_ranks)
                MR_TRY(read_from(part, links, rank, size, err));
            else
                repeat_row(part, size, (const char *)operands->src[0] + row * own, own);
        }
    }
    return MR_OK;
}

static mr_status all_gather(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                            size_t n_rows, mr_error *err)
{
    const mr_links *links = &cpu->links;
    MR_TRY(links->rank ? write_to(links, 0, operands->src[0], n_rows * row_bytes(&op->src[0]), err)
                       : collect_columns(links, op, operands, n_rows, err));
    return mr_cpu_broadcast(&cpu->device, operands->dst, n_rows * row_bytes(&op->dst), err);
}

mr_status mr_cpu_run_collective(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                                const mr_batch *batch, mr_error *err)
{
    const mr_links *links = &cpu->links;
    mr_collective kind = op->collective.kind;
    size_t n_rows = mr_collective_rows(&op->collective, batch);
    if (kind == MR_ALL_GATHER) return all_gather(cpu, op, operands, n_rows, err);
    if (!links->n_ranks) return MR_OK;
    if (kind == MR_ALL_REDUCE) return all_reduce(cpu, operands->dst, n_rows * op->dst.width, err);
    mr_status status =
        kind == MR_SEND
            ? mr_socket_write(links->next, operands->src[0], n_rows * row_bytes(&op->src[0]), err)
            : mr_socket_read(operands->dst, links->previous, n_rows * row_bytes(&op->dst), err);
    if (status != MR_OK)
        mr_error_prefix(err, "lost the %s pipeline stage", kind == MR_SEND ? "next" : "previous");
    return status;
}

mr_status mr_cpu_prepare_collective(mr_cpu *cpu, const mr_op *op, mr_error *err)
{
    MR_TRY(mr_check_collective(op, cpu->links.n_ranks ? &cpu->links : NULL, err));
    return mr_cpu_need_scratch(cpu, (mr_cpu_scratch_size){.shared = SUM_CHUNK}, err);
}
