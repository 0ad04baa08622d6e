/* Turns a row of logits into a pick, with one block. Nothing is sorted: a token's rank is its logit
 * and its number in one integer, and top_k, top_p and the draw each find a rank by its digits.
 * Probabilities are integers too, so the order in which threads add them changes nothing. */
#include <float.h>

#include "cuda/call.cuh"

extern "C" {
#include "core/sampling.h"
}

namespace {

using mass_t = unsigned long long;
constexpr float WHOLE = 0x1p40f; /* the best token's mass; a vocabulary of those fits in 62 bits */
constexpr int DIGIT_BITS = 6, DIGITS = 1 << DIGIT_BITS, RANK_BITS = 32 + INDEX_BITS;
constexpr int MOST_BLOCKS = 32; /* each needs scratch rows */
static_assert(RANK_BITS % DIGIT_BITS == 0);

struct Space {
    mass_t bins[DIGITS], partials[WARP];
    rank_t top[LB_MAX_TOP];
    int digit, count;
};

/* The rank at which the weights, added from the best rank down, reach `target`; else 0. */
template <class R, class W> DEVICE rank_t cut(int count, R rank_at, W weight_of, mass_t target) {
    Space &space = *shared<Space>();
    rank_t found = 0;
    KEEP_LOOP
    for (int shift = RANK_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        for (int i = thread_id(); i < DIGITS; i += thread_count()) space.bins[i] = 0;
        __syncthreads();
        for (int i = thread_id(); i < count; i += thread_count()) {
            const rank_t rank = rank_at(i);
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
        found = found << DIGIT_BITS | (rank_t)space.digit;
    }
    return found;
}

/* Some tokens of a row of logits, in no order. */
struct Candidates {
    const float *logits;
    int *tokens; /* scratch */
    int vocabulary, count;

    DEVICE rank_t rank_at(int i) const { return rank_of(logits[tokens[i]], tokens[i]); }

    template <class T, class F, class G> DEVICE T over_own_tokens(F value, G combine) const {
        T all = 0;
        UNROLL_4
        for (int token = thread_id(); token < vocabulary; token += thread_count())
            all = combine(all, (T)value(rank_of(logits[token], token)));
        return all;
    }

    template <class F> DEVICE mass_t sum_over_all(F value) const {
        return across_block(over_own_tokens<mass_t>(value, Sum()), Sum(),
                            shared<Space>()->partials);
    }

    DEVICE rank_t own_best() const {
        return over_own_tokens<rank_t>([](rank_t rank) { return rank; }, Max());
    }

    DEVICE rank_t best() const {
        return across_block(own_best(), Max(), shared<Space>()->partials);
    }

    template <class F> DEVICE void gather(F is_wanted) {
        int &listed = shared<Space>()->count;
        __syncthreads();
        if (thread_id() == 0) listed = 0;
        __syncthreads();
        UNROLL_4
        for (int token = thread_id(); token < vocabulary; token += thread_count())
            if (logits[token] >= -FLT_MAX && is_wanted(rank_of(logits[token], token)))
                tokens[atomicAdd(&listed, 1)] = token;
        __syncthreads();
        count = listed;
    }

    template <class W> DEVICE mass_t sum(W weight_of) const {
        mass_t own = 0;
        for (int i = thread_id(); i < count; i += thread_count()) own += weight_of(rank_at(i));
        return across_block(own, Sum(), shared<Space>()->partials);
    }

    template <class W> DEVICE rank_t reach(W weight_of, mass_t target) const {
        return cut(count, [&](int i) { return rank_at(i); }, weight_of, target);
    }

    /* Gathers the k best and a few more, and returns the k-th's rank. It can be no worse than the
     * k-th of the threads' own best. */
    DEVICE rank_t gather_best(int k) {
        const auto one = [](rank_t) { return mass_t(1); };
        const rank_t own = own_best();
        const rank_t bound = cut(thread_count(), [&](int) { return own; }, one, k);
        gather([&](rank_t rank) { return rank >= bound; });
        return reach(one, k);
    }
};

struct Softmax {
    float peak, scale;

    DEVICE mass_t operator()(rank_t rank) const {
        return (mass_t)(expf((value_in(rank) - peak) * scale) * WHOLE);
    }
};

DEVICE void count_uses(const step_plan &s, int row, int *uses, int vocabulary) {
    const lb_sequence &sequence = *sequence_of(&s, row);
    const int paged = s.places[row].paged;
    const auto note = [&](int token, int position) { /* 1 if it is in the prompt, 2 a reply's use */
                                                     if (position < sequence.prompt_length)
                                                         atomicOr(uses + token, 1);
                                                     else atomicAdd(uses + token, 2);
    };
    for (int token = thread_id(); token < vocabulary; token += thread_count()) uses[token] = 0;
    __syncthreads();
    for (int at = thread_id(); at < paged; at += thread_count()) note(sequence.tokens[at], at);
    for (int at = s.rows[row].position; at >= paged && thread_id() == 0;
         at--, row = s.rows[row].parent)
        note(s.rows[row].token, at);
    __syncthreads();
}

DEVICE void adjust(const step_plan &s, int row, Candidates &c, float *adjusted) {
    const lb_sampler &settings = sequence_of(&s, row)->sampler;
    const bool penalises = has_penalties(&settings);
    if (!penalises && settings.bias_count <= 0 && !settings.mask) return;
    if (penalises) count_uses(s, row, c.tokens, c.vocabulary);
    for (int token = thread_id(); token < c.vocabulary; token += thread_count()) {
        const int uses = penalises ? c.tokens[token] : 0;
        const float x =
            uses ? penalized(&settings, c.logits[token], (float)(uses / 2)) : c.logits[token];
        adjusted[token] = is_allowed(&settings, token) ? x : -INFINITY;
    }
    __syncthreads();
    for (int i = thread_id(); i < settings.bias_count; i += thread_count())
        if (is_allowed(&settings, settings.bias_tokens[i]))
            adjusted[settings.bias_tokens[i]] += settings.biases[i];
    __syncthreads();
    c.logits = adjusted;
}

DEVICE int choose(Candidates c, const lb_sampler &settings, int position) {
    const rank_t best = c.best();
    if (!isfinite(value_in(best))) return LB_NONE;
    if (settings.temperature < LEAST_TEMPERATURE) return index_in(best);

    const Softmax softmax = {value_in(best), 1 / settings.temperature};
    rank_t floor = settings.top_k ? c.gather_best(settings.top_k) : 0;
    mass_t least = 1;
    const auto kept = [&](rank_t rank) {
        const mass_t mass = softmax(rank);
        return rank >= floor && mass >= least ? mass : 0;
    };
    const mass_t total = settings.top_k ? c.sum(kept) : c.sum_over_all(softmax);
    /* If every token had less than this, together they would not be what top_p leaves out. */
    const float beneath = (1 - settings.top_p) * (float)total / (2 * (float)c.vocabulary);
    least = Max()(least, (mass_t)fmaxf(settings.min_p * WHOLE, beneath));
    if (!settings.top_k) c.gather([&](rank_t rank) { return kept(rank) != 0; });
    if (settings.top_p < 1)
        floor = Max()(
            floor, c.reach(kept, Max()(mass_t(1), (mass_t)ceil(settings.top_p * (double)total))));

    const mass_t mass = c.sum(kept),
                 draw = (mass_t)(uniform(settings.seed, position) * (double)mass);
    return index_in(c.reach(kept, draw < mass ? draw + 1 : mass));
}

DEVICE void report_logprobs(Candidates c, int top, lb_sampled_token &pick, int token) {
    Space &space = *shared<Space>();
    const float peak = value_in(c.best());
    if (!isfinite(peak) || !isfinite(c.logits[token])) {
        if (thread_id() == 0) pick.token = LB_NONE;
        return;
    }
    const float log_mass = logf((float)c.sum_over_all(Softmax{peak, 1}) / WHOLE);
    if (thread_id() == 0) pick.logprob = c.logits[token] - peak - log_mass;
    if (!top) return;
    const rank_t floor = c.gather_best(top);
    if (thread_id() == 0) space.count = 0;
    __syncthreads();
    for (int i = thread_id(); i < c.count; i += thread_count())
        if (c.rank_at(i) >= floor) space.top[atomicAdd(&space.count, 1)] = c.rank_at(i);
    __syncthreads();
    if (thread_id() >= space.count) return;
    const rank_t own = space.top[thread_id()];
    int place = 0;
    for (int i = 0; i < space.count; i++) place += space.top[i] > own;
    pick.top_tokens[place] = index_in(own);
    pick.top_logprobs[place] = value_in(own) - peak - log_mass;
    if (thread_id() == 0) pick.top_count = space.count;
}

DEVICE void pick_token(const step_plan &s, int row, Candidates raw, float *adjusted,
                       lb_sampled_token &pick) {
    const lb_row &own = s.rows[row];
    const lb_sampler &settings = sequence_of(&s, row)->sampler;
    int token = own.forced;
    bool was_forced = false;
    if (own.forced == LB_NONE || own.forced_rank > 0) {
        Candidates allowed = raw;
        adjust(s, row, allowed, adjusted);
        token = choose(allowed, settings, own.position);
    }
    if (own.forced != LB_NONE && token != own.forced && token != LB_NONE) {
        const float bar = raw.logits[own.forced];
        was_forced =
            raw.sum_over_all([&](rank_t r) { return value_in(r) > bar; }) < (mass_t)own.forced_rank;
        if (was_forced) token = own.forced;
    }
    if (thread_id() == 0)
        pick.token = token, pick.was_forced = was_forced, pick.logprob = 0, pick.top_count = 0;
    if (settings.logprobs != LB_NONE && token != LB_NONE)
        report_logprobs(raw, settings.logprobs, pick, token);
}

__global__ __launch_bounds__(512, 1) void pick_tokens(const __grid_constant__ step_plan s,
                                                      Rows logits, Rows adjusted, int *lists) {
    int *tokens = lists + (size_t)block_id() * logits.width;
    for (int output = block_id(); output < s.output_count; output += (int)gridDim.x) {
        pick_token(s, s.outputs[output], {logits[output], tokens, logits.width, 0},
                   adjusted[block_id()], s.picks[output]);
        __syncthreads();
    }
}

} // namespace

void sample(Call &c) {
    const int blocks = imin(c.rows, MOST_BLOCKS), vocabulary = c.in[0].width;
    const int threads = imin(512, ceil_div(vocabulary, 16 * WARP) * WARP);
    const Rows adjusted = c.take_rows(blocks, vocabulary);
    c.launch("pick_tokens", pick_tokens, {(unsigned)blocks, threads, sizeof(Space)}, c.step.plan,
             c.in[0], adjusted, c.take<int>((size_t)blocks * vocabulary));
}
