/* The LM head that computes logits only for the clusters whose centroids score best. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

typedef struct head_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
} head_job;

/* Whether cluster a is chosen before cluster b. This is a total order, whatever the scores. */
static bool precedes(const float *scores, int32_t a, int32_t b)
{
    if (!isnan(scores[a]) != !isnan(scores[b])) return isnan(scores[a]);
    return scores[a] > scores[b] || (!(scores[a] < scores[b]) && a < b);
}

/* The cluster that is chosen after `last`, or with -1 the first. */
static int32_t next_cluster(const float *scores, int32_t n_clusters, int32_t last)
{
    int32_t next = -1;
    for (int32_t i = 0; i < n_clusters; i++)
        if ((last < 0 || precedes(scores, last, i)) && (next < 0 || precedes(scores, i, next)))
            next = i;
    return next;
}

static void compute_row(void *context, size_t row, int worker)
{
    const head_job *job = context;
    const mr_op *op = job->op;
    const mr_centroid_head_op *self = &op->centroid_head;
    int32_t width = op->src[0].width, n_clusters = op->src[1].width;
    int32_t cluster_size = op->dst.width / n_clusters;
    const float *scores = (const float *)job->operands->src[1] + row * n_clusters;
    float *logits = (float *)job->operands->dst + row * op->dst.width;
    float *x = mr_cpu_worker_scratch(job->cpu, worker), *weights = x + width;

    mr_read_values(x, job->operands->src[0], &op->src[0], row, 0, width);
    mr_apply_norm(x, width, &self->norm);
    for (int32_t id = 0; id < op->dst.width; id++) logits[id] = -INFINITY;
    for (int32_t rank = 0, cluster = -1; rank < self->top_k; rank++) {
        cluster = next_cluster(scores, n_clusters, cluster);
        for (int32_t i = 0; i < cluster_size; i++) {
            int32_t id = self->tokens[cluster * cluster_size + i];
            mr_weight_read_row(weights, self->head, id);
            float sum = 0;
            for (int32_t c = 0; c < width; c++) sum += weights[c] * x[c];
            logits[id] = sum;
        }
    }
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.per_worker = 2 * (size_t)op->src[0].width};
}

static void run_centroid_head(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                              const mr_batch *batch)
{
    mr_pool_run(cpu->pool, batch->n_tokens, compute_row, &(head_job){cpu, op, operands});
}

const mr_cpu_operator mr_cpu_centroid_head_operator = {scratch_size, run_centroid_head};
