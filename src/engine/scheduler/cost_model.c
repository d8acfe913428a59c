#include "engine/scheduler/cost_model.h"

#include <math.h>

/* What is assumed before any measurement, in seconds. Two deviations cover dense models of up to
 * about 70B parameters on an H100. */
static const struct {
    double mean, deviation;
} PRIOR[MR_COST_TERMS] = {
    [MR_COST_STEP] = {5e-3, 5e-3},
    [MR_COST_TOKENS] = {100e-6, 100e-6},
    [MR_COST_RUNS] = {100e-6, 100e-6},
    [MR_COST_DECODE_CONTEXT] = {30e-9, 40e-9},
    [MR_COST_PREFILL_CONTEXT] = {100e-9, 200e-9},
    [MR_COST_ATTENTION] = {2e-9, 2e-9},
};

/* The standard deviation of a measured time: so many seconds, and a share of the time. */
#define NOISE_SECONDS 1e-3
#define NOISE_SHARE 0.03
/* How far all costs may drift together in a step, as with the card's clock rate. */
#define DRIFT_SHARE 0.01
/* The share of the prior's variance that returns with each step. A cost that no step has shown for
 * thousands of steps is thus unknown again. */
#define FORGETTING 1e-4
/* In standard deviations: a prediction's margin, and the error that makes a time an outlier. */
#define MARGIN 2.0
#define OUTLIER 2.0
/* A small step takes about the same time whatever its tokens, so it says little about a large one.
 * Beyond this multiple of `measured_tokens`, time is taken to grow in proportion to the tokens. */
#define EXTRAPOLATION 1.5
#define MEASURED_TOKENS_DECAY 0.95

void mr_step_work_add(mr_step_work *work, int32_t start, int32_t n_tokens)
{
    work->amounts[MR_COST_STEP] = 1;
    work->amounts[MR_COST_TOKENS] += n_tokens;
    work->amounts[MR_COST_RUNS] += 1;
    work->amounts[n_tokens == 1 ? MR_COST_DECODE_CONTEXT : MR_COST_PREFILL_CONTEXT] += start;
    if (n_tokens > 1) work->amounts[MR_COST_ATTENTION] += n_tokens * (start + n_tokens / 2.0);
}

static double square(double x)
{
    return x * x;
}

static double dot(const double *one, const double *other)
{
    double sum = 0;
    for (int i = 0; i < MR_COST_TERMS; i++) sum += one[i] * other[i];
    return sum;
}

void mr_cost_model_init(mr_cost_model *model)
{
    *model = (mr_cost_model){0};
    for (int i = 0; i < MR_COST_TERMS; i++) {
        model->costs[i] = PRIOR[i].mean;
        model->covariance[i][i] = square(PRIOR[i].deviation);
    }
}

double mr_cost_model_expected(const mr_cost_model *model, const mr_step_work *work)
{
    return dot(model->costs, work->amounts);
}

/* Returns the variance of a step's expected time, and sets its covariance with each cost. */
static double find_variance(double *with_costs, const mr_cost_model *model,
                            const mr_step_work *work)
{
    for (int i = 0; i < MR_COST_TERMS; i++)
        with_costs[i] = dot(model->covariance[i], work->amounts);
    return fmax(dot(with_costs, work->amounts), 0);
}

double mr_cost_model_at_most(const mr_cost_model *model, const mr_step_work *work)
{
    double with_costs[MR_COST_TERMS];
    double seconds =
        mr_cost_model_expected(model, work) + MARGIN * sqrt(find_variance(with_costs, model, work));
    if (model->measured_tokens == 0) return seconds;
    double beyond = work->amounts[MR_COST_TOKENS] / (EXTRAPOLATION * model->measured_tokens);
    return seconds * fmax(beyond, 1);
}

/* The filter's time update. */
static void add_uncertainty(mr_cost_model *model)
{
    for (int i = 0; i < MR_COST_TERMS; i++) {
        for (int j = 0; j < MR_COST_TERMS; j++)
            model->covariance[i][j] = (1 - FORGETTING) * model->covariance[i][j] +
                                      square(DRIFT_SHARE) * (model->costs[i] * model->costs[j]);
        model->covariance[i][i] += FORGETTING * square(PRIOR[i].deviation);
    }
}

void mr_cost_model_observe(mr_cost_model *model, const mr_step_work *work, double seconds)
{
    if (work->amounts[MR_COST_ATTENTION] == 0) return;
    model->measured_tokens =
        fmax(work->amounts[MR_COST_TOKENS], MEASURED_TOKENS_DECAY * model->measured_tokens);
    add_uncertainty(model);

    double with_costs[MR_COST_TERMS];
    double expected = mr_cost_model_expected(model, work), error = seconds - expected;
    double variance = find_variance(with_costs, model, work) +
                      square(NOISE_SECONDS + NOISE_SHARE * fmax(expected, 0));
    /* Huber's weight: an outlier, such as a step that loads a kernel, moves the costs no further
     * than an error of OUTLIER deviations would. */
    variance *= fmax(fabs(error) / (OUTLIER * sqrt(variance)), 1);
    for (int i = 0; i < MR_COST_TERMS; i++) {
        model->costs[i] += with_costs[i] * error / variance;
        for (int j = 0; j < MR_COST_TERMS; j++)
            model->covariance[i][j] -= with_costs[i] * with_costs[j] / variance;
    }
}
