/* Samples a token from each row of logits. */
#include <float.h>

#include "core/sampling.h"
#include "cpu/ops.h"

/* top_p without top_k sorts only the tokens above a weight, which it lowers by these steps. */
#define THRESHOLD_STEP 1e-2f
#define MIN_THRESHOLD 1e-30f

typedef struct {
    float value;
    int32_t token;
} candidate;

typedef struct {
    const kernel_set *kernels;
    int vocabulary;
    float *logits;         /* after penalties, biases and the mask */
    float *weights;        /* probabilities, scaled so that the best token has 1 */
    candidate *candidates; /* [vocabulary] */
} workspace;

/* Ties go to the lower token, so that the order is total. */
static bool is_worse(candidate a, candidate b) {
    return a.value < b.value || (a.value == b.value && a.token > b.token);
}

/* Puts `item` at or below `at` in a heap that has its worst on top. */
static void sift_down(candidate *heap, int size, int at, candidate item) {
    while (2 * at + 1 < size) {
        int child = 2 * at + 1;
        if (child + 1 < size && is_worse(heap[child + 1], heap[child])) child++;
        if (!is_worse(heap[child], item)) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = item;
}

/* Lists as candidates up to `limit` of the largest values that reach `threshold`, best first, and
 * returns their number. */
static int top_candidates(const workspace *s, const float *values, float threshold, int limit) {
    candidate *heap = s->candidates;
    int size = 0;
    int token = 0;
    for (; token < s->vocabulary && size < limit; token++)
        if (values[token] >= threshold) heap[size++] = (candidate){values[token], token};
    for (int at = size / 2 - 1; at >= 0; at--) sift_down(heap, size, at, heap[at]);
    for (; token < s->vocabulary && size; token++)
        if (values[token] > heap[0].value)
            sift_down(heap, size, 0, (candidate){values[token], token});
    for (int last = size - 1; last > 0; last--) {
        const candidate worst = heap[0];
        sift_down(heap, last, 0, heap[last]);
        heap[last] = worst;
    }
    return size;
}

static void penalize(const workspace *s, const step_plan *step, int row) {
    const lb_sequence *sequence = sequence_of(step, row);
    const lb_sampler *sampler = &sequence->sampler;
    float *tallies = s->weights;
    memset(tallies, 0, (size_t)s->vocabulary * sizeof(float));
    const int paged = step->places[row].paged;
    for (int position = step->rows[row].position; position >= 0; position--) {
        int token;
        if (position < paged) {
            token = sequence->tokens[position];
            if (token < 0) continue;
        } else { /* the row itself, or one of the draft rows above it */
            token = step->rows[row].token;
            row = step->rows[row].parent;
        }
        tallies[token] = fmaxf(tallies[token], SEEN);
        if (position >= sequence->prompt_length) tallies[token] += IN_REPLY;
    }
    for (int token = 0; token < s->vocabulary; token++) {
        if (tallies[token] == 0) continue;
        const float reply_count = (tallies[token] - SEEN) / IN_REPLY;
        s->logits[token] = penalized(sampler, s->logits[token], reply_count);
    }
}

/* Returns the logits after penalties, biases and the mask. */
static const float *adjust(const workspace *s, const step_plan *step, int row,
                           const float *logits) {
    const lb_sampler *sampler = &sequence_of(step, row)->sampler;
    if (!has_penalties(sampler) && sampler->bias_count <= 0 && !sampler->mask) return logits;
    memcpy(s->logits, logits, (size_t)s->vocabulary * sizeof(float));
    if (has_penalties(sampler)) penalize(s, step, row);
    for (int i = 0; i < sampler->bias_count; i++)
        s->logits[sampler->bias_tokens[i]] += sampler->biases[i];
    for (int token = 0; sampler->mask && token < s->vocabulary; token++)
        if (!is_allowed(sampler, token)) s->logits[token] = -INFINITY;
    return s->logits;
}

static double mass_of(const candidate *candidates, int count) {
    double mass = 0;
    for (int i = 0; i < count; i++) mass += candidates[i].value;
    return mass;
}

/* Lists as candidates the tokens that top_k, top_p and min_p leave, and returns their number. */
static int truncate_distribution(const workspace *s, const lb_sampler *sampler, double mass) {
    int count = 0;
    if (sampler->top_k) {
        count = top_candidates(s, s->weights, FLT_MIN, sampler->top_k);
        mass = mass_of(s->candidates, count);
    } else if (sampler->top_p < 1) {
        /* Sorting is the cost, and a few tokens usually hold the mass: look deeper only if not. */
        for (float threshold = THRESHOLD_STEP; threshold > MIN_THRESHOLD;
             threshold *= THRESHOLD_STEP) {
            count = top_candidates(s, s->weights, threshold, s->vocabulary);
            if (mass_of(s->candidates, count) >= sampler->top_p * mass) break;
        }
    } else {
        for (int token = 0; token < s->vocabulary; token++)
            if (s->weights[token] >= fmaxf(sampler->min_p, FLT_MIN))
                s->candidates[count++] = (candidate){s->weights[token], token};
        return count;
    }
    int kept = imin(count, 1);
    double kept_mass = mass_of(s->candidates, kept);
    while (kept < count && kept_mass < sampler->top_p * mass &&
           s->candidates[kept].value >= sampler->min_p) {
        kept_mass += s->candidates[kept].value;
        kept++;
    }
    return kept;
}

static int draw_token(const workspace *s, const step_plan *step, int row, const float *raw) {
    const lb_sampler *sampler = &sequence_of(step, row)->sampler;
    const float *logits = adjust(s, step, row, raw);
    const float max_logit = s->kernels->max(logits, s->vocabulary);
    if (!isfinite(max_logit)) return LB_NONE;
    if (sampler->temperature < MIN_TEMPERATURE) {
        int token = 0;
        while (logits[token] != max_logit) token++;
        return token;
    }
    const float mass =
        s->kernels->exp_sum(s->weights, logits, s->vocabulary, max_logit, 1 / sampler->temperature);
    const int count = isfinite(mass) ? truncate_distribution(s, sampler, mass) : 0;
    if (!count) return LB_NONE;
    double remaining =
        uniform(sampler->seed, step->rows[row].position) * mass_of(s->candidates, count);
    for (int i = 0; i < count - 1; i++) {
        remaining -= s->candidates[i].value;
        if (remaining < 0) return s->candidates[i].token;
    }
    return s->candidates[count - 1].token;
}

static lb_sampled_token sample_row(const workspace *s, const step_plan *step, int row,
                                   const float *logits) {
    const int forced = step->rows[row].forced;
    const int rank = step->rows[row].forced_rank;
    if (forced != LB_NONE && rank <= 0) return (lb_sampled_token){.token = forced};
    const int chosen = draw_token(s, step, row, logits);
    if (forced == LB_NONE || chosen == forced || chosen == LB_NONE)
        return (lb_sampled_token){.token = chosen};
    int better = 0;
    for (int token = 0; token < s->vocabulary; token++)
        if (logits[token] > logits[forced]) better++;
    if (better < rank) return (lb_sampled_token){.token = forced, .was_forced = true};
    return (lb_sampled_token){.token = chosen};
}

static void report_logprobs(const workspace *s, const float *logits, int top,
                            lb_sampled_token *sampled) {
    const float max_logit = s->kernels->max(logits, s->vocabulary);
    const float log_mass =
        logf(s->kernels->exp_sum(s->weights, logits, s->vocabulary, max_logit, 1));
    sampled->logprob = logits[sampled->token] - max_logit - log_mass;
    sampled->top_count = top_candidates(s, logits, -FLT_MAX, top);
    for (int i = 0; i < sampled->top_count; i++) {
        sampled->top_tokens[i] = s->candidates[i].token;
        sampled->top_logprobs[i] = s->candidates[i].value - max_logit - log_mass;
    }
    if (!isfinite(sampled->logprob)) sampled->token = LB_NONE;
}

static void sample_outputs(void *context, int begin, int end, int worker) {
    const op_call *c = context;
    float *scratch = scratch_of(c, worker);
    const size_t stride = c->in[0].stride;
    const workspace s = {.kernels = c->kernels,
                         .vocabulary = c->in[0].width,
                         .logits = scratch,
                         .weights = scratch + stride,
                         .candidates = (candidate *)(scratch + 2 * stride)};
    for (int output = begin; output < end; output++) {
        const int row = c->step->outputs[output];
        const int top = sequence_of(c->step, row)->sampler.logprobs;
        const float *logits = row_of(c->in[0], output);
        lb_sampled_token *sampled = &c->step->sampled[output];
        *sampled = sample_row(&s, c->step, row, logits);
        if (top != LB_NONE && sampled->token != LB_NONE) report_logprobs(&s, logits, top, sampled);
    }
}

static void run_sample(op_call *c) { pool_for(c->pool, c->rows, sample_outputs, c); }

static scratch_size sample_scratch(const op_call *c) {
    return (scratch_size){.per_worker = c->in[0].stride * (2 * sizeof(float) + sizeof(candidate))};
}

const cpu_op SAMPLE_OP = {run_sample, sample_scratch};
