/* Samples a token from a row of logits, with one block. Nothing is sorted: a token's rank is its
 * logit and its number in one integer, and top_k, top_p and the draw each find a rank by its
 * digits. Probabilities are integers too, so the order in which threads add them changes nothing.
 */
#include <float.h>

#include "cuda/call.cuh"

extern "C" {
#include "core/sampling.h"
}

namespace {

using mass_t = unsigned long long;
constexpr float UNIT_MASS =
    0x1p40f; /* the best token's mass; a vocabulary of those fits in 62 bits */
constexpr int DIGIT_BITS = 6;
constexpr int DIGITS = 1 << DIGIT_BITS;
constexpr int RANK_BITS = 32 + INDEX_BITS; /* a float, then a token */
constexpr int MAX_THREADS = 512;
constexpr int TOKENS_PER_THREAD = 16; /* until the block is full */
static_assert(RANK_BITS % DIGIT_BITS == 0);

struct SharedMemory {
    mass_t bins[DIGITS], partials[WARP];
    sort_key top[LB_MAX_TOP];
    int digit, count;
};

/* Returns the rank at which the weights, added from the best rank down, reach `target`; else 0. */
template <class R, class W>
DEVICE sort_key radix_select(int count, R rank_at, W weight_of, mass_t target) {
    SharedMemory &space = *shared<SharedMemory>();
    sort_key found = 0;
    KEEP_LOOP
    for (int shift = RANK_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        for (int i = thread_id(); i < DIGITS; i += thread_count()) space.bins[i] = 0;
        __syncthreads();
        for (int i = thread_id(); i < count; i += thread_count()) {
            const sort_key rank = rank_at(i);
            if (rank >> shift >> DIGIT_BITS == found)
                atomicAdd(space.bins + (rank >> shift) % DIGITS, weight_of(rank));
        }
        __syncthreads();
        if (thread_id() == 0) {
            int digit = DIGITS - 1;
            for (; digit > 0 && space.bins[digit] < target; digit--) target -= space.bins[digit];
            space.digit = digit;
        }
        __syncthreads();
        found = found << DIGIT_BITS | (sort_key)space.digit;
    }
    return found;
}

/* Candidates are some tokens of a row of logits, in no order. */
struct Candidates {
    const float *logits;
    int *tokens; /* scratch */
    int vocabulary, count;

    DEVICE sort_key rank_at(int i) const { return sort_key_of(logits[tokens[i]], tokens[i]); }

    template <class T, class F, class G> DEVICE T over_thread_tokens(F value, G combine) const {
        T all = 0;
        UNROLL_4
        for (int token = thread_id(); token < vocabulary; token += thread_count())
            all = combine(all, (T)value(sort_key_of(logits[token], token)));
        return all;
    }

    template <class F> DEVICE mass_t sum_over_all(F value) const {
        return block_reduce(over_thread_tokens<mass_t>(value, Sum()), Sum(),
                            shared<SharedMemory>()->partials);
    }

    DEVICE sort_key thread_best() const {
        return over_thread_tokens<sort_key>([](sort_key rank) { return rank; }, Max());
    }

    DEVICE sort_key best() const {
        return block_reduce(thread_best(), Max(), shared<SharedMemory>()->partials);
    }

    template <class F> DEVICE void gather(F is_wanted) {
        int &listed = shared<SharedMemory>()->count;
        __syncthreads();
        if (thread_id() == 0) listed = 0;
        __syncthreads();
        UNROLL_4
        for (int token = thread_id(); token < vocabulary; token += thread_count())
            if (logits[token] >= -FLT_MAX && is_wanted(sort_key_of(logits[token], token)))
                tokens[atomicAdd(&listed, 1)] = token;
        __syncthreads();
        count = listed;
    }

    template <class W> DEVICE mass_t sum(W weight_of) const {
        mass_t own = 0;
        for (int i = thread_id(); i < count; i += thread_count()) own += weight_of(rank_at(i));
        return block_reduce(own, Sum(), shared<SharedMemory>()->partials);
    }

    template <class W> DEVICE sort_key rank_reaching(W weight_of, mass_t target) const {
        return radix_select(count, [&](int i) { return rank_at(i); }, weight_of, target);
    }

    /* Gathers the k best and a few more, and returns the k-th's rank. It can be no worse than the
     * k-th of the threads' own best. */
    DEVICE sort_key gather_best(int k) {
        const auto one = [](sort_key) { return mass_t(1); };
        const sort_key own = thread_best();
        const sort_key bound = radix_select(thread_count(), [&](int) { return own; }, one, k);
        gather([&](sort_key rank) { return rank >= bound; });
        return rank_reaching(one, k);
    }
};

struct Softmax {
    float max_logit, scale;

    DEVICE mass_t operator()(sort_key rank) const {
        return (mass_t)(expf((value_in(rank) - max_logit) * scale) * UNIT_MASS);
    }
};

DEVICE void count_occurrences(const step_plan &s, int row, int *uses, int vocabulary) {
    const lb_sequence &sequence = *sequence_of(&s, row);
    const int paged = s.places[row].paged;
    const auto tally = [&](int token, int position) {
        if (position < sequence.prompt_length) atomicOr(uses + token, (int)SEEN);
        else atomicAdd(uses + token, (int)IN_REPLY);
    };
    for (int token = thread_id(); token < vocabulary; token += thread_count()) uses[token] = 0;
    __syncthreads();
    for (int at = thread_id(); at < paged; at += thread_count()) tally(sequence.tokens[at], at);
    /* The rest of the row's past is itself and its ancestors, which are draft rows. */
    for (int at = s.rows[row].position; at >= paged && thread_id() == 0; at--) {
        tally(s.rows[row].token, at);
        row = s.rows[row].parent;
    }
    __syncthreads();
}

DEVICE void adjust(const step_plan &s, int row, Candidates &c, float *adjusted) {
    const lb_sampler &sampler = sequence_of(&s, row)->sampler;
    const bool penalises = has_penalties(&sampler);
    if (!penalises && sampler.bias_count <= 0 && !sampler.mask) return;
    if (penalises) count_occurrences(s, row, c.tokens, c.vocabulary);
    for (int token = thread_id(); token < c.vocabulary; token += thread_count()) {
        const int uses = penalises ? c.tokens[token] : 0;
        const float x =
            uses ? penalized(&sampler, c.logits[token], (float)(uses / IN_REPLY)) : c.logits[token];
        adjusted[token] = is_allowed(&sampler, token) ? x : -INFINITY;
    }
    __syncthreads();
    for (int i = thread_id(); i < sampler.bias_count; i += thread_count())
        if (is_allowed(&sampler, sampler.bias_tokens[i]))
            adjusted[sampler.bias_tokens[i]] += sampler.biases[i];
    __syncthreads();
    c.logits = adjusted;
}

DEVICE int choose(Candidates c, const lb_sampler &sampler, int position) {
    const sort_key best = c.best();
    if (!isfinite(value_in(best))) return LB_NONE;
    if (sampler.temperature < MIN_TEMPERATURE) return index_in(best);

    const Softmax softmax = {value_in(best), 1 / sampler.temperature};
    sort_key floor = sampler.top_k ? c.gather_best(sampler.top_k) : 0;
    mass_t min_mass = 1;
    const auto kept = [&](sort_key rank) {
        const mass_t mass = softmax(rank);
        return rank >= floor && mass >= min_mass ? mass : 0;
    };
    const mass_t total = sampler.top_k ? c.sum(kept) : c.sum_over_all(softmax);
    /* If every token had less than this, together they would not be what top_p leaves out. */
    const float negligible = (1 - sampler.top_p) * (float)total / (2 * (float)c.vocabulary);
    min_mass = Max()(min_mass, (mass_t)fmaxf(sampler.min_p * UNIT_MASS, negligible));
    if (!sampler.top_k) c.gather([&](sort_key rank) { return kept(rank) != 0; });
    if (sampler.top_p < 1)
        floor = Max()(floor, c.rank_reaching(kept, Max()(mass_t(1), (mass_t)ceil(sampler.top_p *
                                                                                 (double)total))));

    const mass_t mass = c.sum(kept);
    const mass_t draw = (mass_t)(uniform(sampler.seed, position) * (double)mass);
    return index_in(c.rank_reaching(kept, draw < mass ? draw + 1 : mass));
}

DEVICE void report_logprobs(Candidates c, int top, lb_sampled_token &sampled, int token) {
    SharedMemory &space = *shared<SharedMemory>();
    const float max_logit = value_in(c.best());
    if (!isfinite(max_logit) || !isfinite(c.logits[token])) {
        if (thread_id() == 0) sampled.token = LB_NONE;
        return;
    }
    const float log_mass = logf((float)c.sum_over_all(Softmax{max_logit, 1}) / UNIT_MASS);
    if (thread_id() == 0) sampled.logprob = c.logits[token] - max_logit - log_mass;
    if (!top) return;
    const sort_key floor = c.gather_best(top);
    if (thread_id() == 0) space.count = 0;
    __syncthreads();
    for (int i = thread_id(); i < c.count; i += thread_count())
        if (c.rank_at(i) >= floor) space.top[atomicAdd(&space.count, 1)] = c.rank_at(i);
    __syncthreads();
    if (thread_id() >= space.count) return;
    const sort_key own = space.top[thread_id()];
    int place = 0;
    for (int i = 0; i < space.count; i++)
        if (space.top[i] > own) place++;
    sampled.top_tokens[place] = index_in(own);
    sampled.top_logprobs[place] = value_in(own) - max_logit - log_mass;
    if (thread_id() == 0) sampled.top_count = space.count;
}

DEVICE void sample_row(const step_plan &s, int row, Candidates raw, float *adjusted,
                       lb_sampled_token &sampled) {
    const lb_row &own = s.rows[row];
    const lb_sampler &sampler = sequence_of(&s, row)->sampler;
    int token = own.forced;
    bool was_forced = false;
    if (own.forced == LB_NONE || own.forced_rank > 0) {
        Candidates allowed = raw;
        adjust(s, row, allowed, adjusted);
        token = choose(allowed, sampler, own.position);
    }
    if (own.forced != LB_NONE && token != own.forced && token != LB_NONE) {
        const float forced_logit = raw.logits[own.forced];
        was_forced = raw.sum_over_all([&](sort_key r) { return value_in(r) > forced_logit; }) <
                     (mass_t)own.forced_rank;
        if (was_forced) token = own.forced;
    }
    if (thread_id() == 0) {
        sampled.token = token;
        sampled.was_forced = was_forced;
        sampled.logprob = 0;
        sampled.top_count = 0;
    }
    if (sampler.logprobs != LB_NONE && token != LB_NONE)
        report_logprobs(raw, sampler.logprobs, sampled, token);
}

__global__ __launch_bounds__(MAX_THREADS, 1) void sample_tokens(const __grid_constant__ step_plan s,
                                                                Rows logits, Rows adjusted,
                                                                int *lists) {
    int *tokens = lists + (size_t)block_id() * logits.width;
    for (int output = block_id(); output < s.output_count; output += (int)gridDim.x) {
        sample_row(s, s.outputs[output], {logits[output], tokens, logits.width, 0},
                   adjusted[block_id()], s.sampled[output]);
        __syncthreads();
    }
}

} // namespace

void sample(Call &c) {
    const int blocks = imin(c.rows, CUDA_SAMPLER_BLOCKS);
    const int vocabulary = c.in[0].width;
    const int threads = imin(MAX_THREADS, ceil_div(vocabulary, TOKENS_PER_THREAD * WARP) * WARP);
    const Rows adjusted = c.take_rows(blocks, vocabulary);
    c.launch("sample_tokens", sample_tokens, {(unsigned)blocks, threads, sizeof(SharedMemory)},
             c.step.plan, c.in[0], adjusted, c.take<int>((size_t)blocks * vocabulary));
}
