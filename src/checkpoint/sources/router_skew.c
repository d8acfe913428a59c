/* A random router's logit is normal, with a mean of 0 and a deviation in proportion to its row's
 * gain. An expert is chosen when its logit passes the top-k threshold, which varies little between
 * tokens. So the share of tokens that an expert should get gives its gain. */
#include "checkpoint/sources/router_skew.h"

#include <math.h>

#include "base/numbers.h"

/* A logit is negative for half of the tokens, so no gain wins an expert more than half of them. */
#define MOST_TOKEN_SHARE 0.45

/* The top-k threshold, in deviations of a logit without gain. It keeps the gains within 4, so that
 * the softmax does not underflow for a chosen expert. */
#define THRESHOLD 0.5

enum { BISECTIONS = 24, MOST_DEVIATIONS = 8 };

/* The z that a standard normal variable exceeds with this probability. */
static double upper_quantile(double probability)
{
    double low = -MOST_DEVIATIONS, high = MOST_DEVIATIONS;
    for (int i = 0; i < BISECTIONS; i++) {
        double z = (low + high) / 2;
        *(erfc(z / sqrt(2)) / 2 > probability ? &low : &high) = z;
    }
    return low;
}

/* The busiest load over the mean, for loads of exp(sigma * z[i]). z[0] is the largest. */
static double skew_of(double sigma, const float *z, int32_t count)
{
    double sum = 0;
    for (int32_t i = 0; i < count; i++) sum += exp(sigma * (z[i] - z[0]));
    return count / sum;
}

static double sigma_for(double skew, const float *z, int32_t count)
{
    double low = 0, high = MOST_DEVIATIONS;
    for (int i = 0; i < BISECTIONS; i++) {
        double sigma = (low + high) / 2;
        *(skew_of(sigma, z, count) < skew ? &low : &high) = sigma;
    }
    return low;
}

mr_status mr_router_check_skew(double skew, int32_t n_experts, int32_t top_k, mr_error *err)
{
    double most = MOST_TOKEN_SHARE * n_experts / top_k;
    if (skew <= most) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "config.json: " MR_ROUTER_SKEW_KEY " is %g, but a random router that chooses %d "
                   "of %d experts reaches at most %g",
                   skew, top_k, n_experts, fmax(most, 1));
}

void mr_router_gains(float *gains, double skew, int32_t n_experts, int32_t top_k, uint64_t seed)
{
    float *z = gains; /* each expert's place in the normal distribution, until its gain is known */
    for (int32_t i = 0; i < n_experts; i++) z[i] = (float)upper_quantile((i + 0.5) / n_experts);
    double sigma = sigma_for(skew, z, n_experts), hottest = z[0];
    for (int32_t i = 0; i < n_experts; i++) {
        double token_share = skew * top_k / n_experts * exp(sigma * (z[i] - hottest));
        int32_t other = (int32_t)(mr_mix(seed + i) % (i + 1)); /* a Fisher-Yates shuffle */
        gains[i] = gains[other];
        gains[other] = (float)(THRESHOLD / upper_quantile(token_share));
    }
}
