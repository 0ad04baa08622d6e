/* Turns a row of logits into a pick. */
#include <float.h>

#include "core/sampling.h"
#include "cpu/ops.h"

typedef struct {
    float value;
    int32_t token;
} candidate;

typedef struct {
    const kernel_set *kernels;
    int vocabulary;
    float *logits, *weights; /* scratch rows */
    candidate *candidates;   /* [vocabulary] */
} sampling;

/* Ties go to the lower token, so that the order is total. */
static bool is_worse(candidate a, candidate b) {
    return a.value < b.value || (a.value == b.value && a.token > b.token);
}

/* Puts `item` at or below `at` in a heap that has its worst on top. */
static void sift_down(candidate *heap, int size, int at, candidate item) {
    for (int child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], item)) break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

/* Lists the largest values that reach `floor`, best first, and returns how many: up to `limit`. */
static int list_best(const sampling *s, const float *values, float floor, int limit) {
    candidate *heap = s->candidates;
    int size = 0, token = 0;
    for (; token < s->vocabulary && size < limit; token++)
        if (values[token] >= floor) heap[size++] = (candidate){values[token], token};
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

static void penalize(const sampling *s, const step_plan *step, int row) {
    const lb_sequence *sequence = sequence_of(step, row);
    const lb_sampler *settings = &sequence->sampler;
    /* For each token, 1 if it occurs at all, plus 2 for each time in the reply. */
    float *uses = memset(s->weights, 0, (size_t)s->vocabulary * sizeof(float));
    const int paged = step->places[row].paged;
    for (int position = step->rows[row].position; position >= 0; position--) {
        const int token = position < paged ? sequence->tokens[position] : step->rows[row].token;
        if (position >= paged) row = step->rows[row].parent;
        uses[token] = fmaxf(uses[token], 1) + (position < sequence->prompt_length ? 0 : 2);
    }
    for (int token = 0; token < s->vocabulary; token++)
        if (uses[token] != 0)
            s->logits[token] = penalized(settings, s->logits[token], (uses[token] - 1) / 2);
}

static const float *adjust(const sampling *s, const step_plan *step, int row, const float *logits) {
    const lb_sampler *settings = &sequence_of(step, row)->sampler;
    if (!has_penalties(settings) && settings->bias_count <= 0 && !settings->mask) return logits;
    memcpy(s->logits, logits, (size_t)s->vocabulary * sizeof(float));
    if (has_penalties(settings)) penalize(s, step, row);
    for (int i = 0; i < settings->bias_count; i++)
        s->logits[settings->bias_tokens[i]] += settings->biases[i];
    for (int token = 0; settings->mask && token < s->vocabulary; token++)
        if (!is_allowed(settings, token)) s->logits[token] = -INFINITY;
    return s->logits;
}

static double mass_of(const candidate *candidates, int count) {
    double mass = 0;
    for (int i = 0; i < count; i++) mass += candidates[i].value;
    return mass;
}

/* Lists the tokens that top_k and top_p leave. The best token has weight 1. */
static int shortlist(const sampling *s, const lb_sampler *settings, double mass) {
    int count = 0;
    if (settings->top_k) {
        count = list_best(s, s->weights, FLT_MIN, settings->top_k);
        mass = mass_of(s->candidates, count);
    } else if (settings->top_p < 1) {
        /* Sorting is the cost, and a few tokens usually hold the mass: look deeper only if not. */
        for (float floor = 1e-2f; floor > 1e-30f; floor *= 1e-2f) {
            count = list_best(s, s->weights, floor, s->vocabulary);
            if (mass_of(s->candidates, count) >= settings->top_p * mass) break;
        }
    } else {
        for (int token = 0; token < s->vocabulary; token++)
            if (s->weights[token] >= fmaxf(settings->min_p, FLT_MIN))
                s->candidates[count++] = (candidate){s->weights[token], token};
        return count;
    }
    int kept = imin(count, 1);
    for (double sum = mass_of(s->candidates, kept); kept < count && sum < settings->top_p * mass &&
                                                    s->candidates[kept].value >= settings->min_p;
         kept++)
        sum += s->candidates[kept].value;
    return kept;
}

static int choose(const sampling *s, const step_plan *step, int row, const float *raw) {
    const lb_sampler *settings = &sequence_of(step, row)->sampler;
    const float *logits = adjust(s, step, row, raw);
    const float peak = s->kernels->max(logits, s->vocabulary);
    if (!isfinite(peak)) return LB_NONE;
    if (settings->temperature < MIN_TEMPERATURE) {
        int token = 0;
        while (logits[token] != peak) token++;
        return token;
    }
    const float mass =
        s->kernels->exp_sum(s->weights, logits, s->vocabulary, peak, 1 / settings->temperature);
    const int count = isfinite(mass) ? shortlist(s, settings, mass) : 0;
    if (!count) return LB_NONE;
    double left = uniform(settings->seed, step->rows[row].position) * mass_of(s->candidates, count);
    int index = 0;
    while (index + 1 < count && (left -= s->candidates[index].value) >= 0) index++;
    return s->candidates[index].token;
}

static lb_sampled_token pick_token(const sampling *s, const step_plan *step, int row,
                                   const float *logits) {
    const int forced = step->rows[row].forced, rank = step->rows[row].forced_rank;
    if (forced != LB_NONE && rank <= 0) return (lb_sampled_token){.token = forced};
    const int chosen = choose(s, step, row, logits);
    if (forced == LB_NONE || chosen == forced || chosen == LB_NONE)
        return (lb_sampled_token){.token = chosen};
    int better = 0;
    for (int token = 0; token < s->vocabulary; token++) better += logits[token] > logits[forced];
    return (lb_sampled_token){.token = better < rank ? forced : chosen,
                              .was_forced = better < rank};
}

static void report_logprobs(const sampling *s, const float *logits, int top,
                            lb_sampled_token *pick) {
    const float peak = s->kernels->max(logits, s->vocabulary);
    const float log_mass = logf(s->kernels->exp_sum(s->weights, logits, s->vocabulary, peak, 1));
    pick->logprob = logits[pick->token] - peak - log_mass;
    pick->top_count = list_best(s, logits, -FLT_MAX, top);
    for (int i = 0; i < pick->top_count; i++) {
        pick->top_tokens[i] = s->candidates[i].token;
        pick->top_logprobs[i] = s->candidates[i].value - peak - log_mass;
    }
    if (!isfinite(pick->logprob)) pick->token = LB_NONE;
}

static void sample_outputs(void *context, int begin, int end, int worker) {
    const op_call *c = context;
    float *space = scratch_of(c, worker);
    const size_t stride = c->in[0].stride;
    const sampling s = {c->kernels, c->in[0].width, space, space + stride,
                        (candidate *)(space + 2 * stride)};
    for (int output = begin; output < end; output++) {
        const int row = c->step->outputs[output];
        const int top = sequence_of(c->step, row)->sampler.logprobs;
        const float *logits = row_of(c->in[0], output);
        lb_sampled_token *pick = &c->step->sampled[output];
        *pick = pick_token(&s, c->step, row, logits);
        if (top != LB_NONE && pick->token != LB_NONE) report_logprobs(&s, logits, top, pick);
    }
}

static void run_sample(op_call *c) { pool_for(c->pool, c->rows, sample_outputs, c); }

static scratch_size sample_scratch(const op_call *c) {
    return (scratch_size){0, c->in[0].stride * (2 * sizeof(float) + sizeof(candidate))};
}

const cpu_op SAMPLE_OP = {run_sample, sample_scratch};
