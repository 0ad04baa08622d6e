/* Samples a token from each row of logits, with a block for each slice of a row. The settings are
 * not known when a step is captured, so there are always three launches, and a block leaves at once
 * if its row does not need it. */
#include <float.h>

#include "cuda/call.cuh"
#include "cuda/sampling/histogram.cuh"
#include "cuda/sampling/penalties.cuh"

namespace {

constexpr int MAX_SHORTLIST = 128; /* A larger top_k is found sooner by a histogram. */

/* Like the CPU, a draw goes through the tokens by rank if top_k or top_p is set, else by number. */
enum Method { FORCED, GREEDY, BY_SHORTLIST, BY_HISTOGRAM, BY_NUMBER };

struct Summary {
    /* The first launch finds these. "Raw" is before penalties, biases, mask and temperature. */
    sort_key best[MAX_SHORTLIST], raw_best[LB_MAX_TOP];
    float min_logit;  /* of the finite ones */
    int above_forced; /* raw logits that are larger than the forced token's */
    /* The second finds these. A likely token is one that min_p keeps. */
    mass_t mass, likely_mass, raw_mass;
};
static_assert(sizeof(Summary) == CUDA_SUMMARY_BYTES);

/* Some output rows, from `first_output` on. */
struct Sampling {
    step_plan plan;
    int first_output;
    Rows logits, adjusted;
    int *tokens;
    Summary *summaries;
    Bin *bins;
    int bin_count;
    int *counters;
};

/* A block's view of its row. Its functions are for the whole block. */
struct SampledRow {
    const Sampling &s;
    const int index = (int)blockIdx.y;
    const int output = s.first_output + index;
    const int row_index = s.plan.outputs[output];
    const lb_row &row = s.plan.rows[row_index];
    const lb_sampler &sampler = sequence_of(&s.plan, row_index)->sampler;
    const Method method = choose_method();
    const int vocabulary = s.logits.width;
    const Slice slice = {vocabulary, block_id()};
    const float *const raw = s.logits[output];
    const float *const logits = adjusts_logits(sampler) ? s.adjusted[index] : raw;
    Summary *const summaries = s.summaries + index * slice_count();

    DEVICE Method choose_method() const {
        if (row.forced != LB_NONE && row.forced_rank <= 0) return FORCED;
        if (sampler.temperature < MIN_TEMPERATURE) return GREEDY;
        if (sampler.top_k) return sampler.top_k <= MAX_SHORTLIST ? BY_SHORTLIST : BY_HISTOGRAM;
        return sampler.top_p < 1 ? BY_HISTOGRAM : BY_NUMBER;
    }

    DEVICE bool may_be_forced() const { return row.forced != LB_NONE && row.forced_rank > 0; }
    DEVICE bool has_logprobs() const { return sampler.logprobs != LB_NONE; }
    DEVICE int best_count() const { return method == BY_SHORTLIST ? sampler.top_k : 1; }
    DEVICE int raw_best_count() const { return imax(1, sampler.logprobs); }
    DEVICE int *tokens() const { return s.tokens + (size_t)index * vocabulary; }
    DEVICE Bin *bins() const { return s.bins + index * s.bin_count; }
    DEVICE mass_t min_mass() const { return (mass_t)(sampler.min_p * UNIT_MASS); }

    template <class F, class G> DEVICE mass_t over_slices(F value, G combine) const {
        mass_t own = 0;
        for (int i = thread_id(); i < slice_count(); i += thread_count())
            own = combine(own, (mass_t)value(summaries[i]));
        return reduce_block(own, combine);
    }

    DEVICE mass_t total(mass_t Summary::*mass) const {
        return over_slices([=](const Summary &each) { return each.*mass; }, Sum());
    }

    DEVICE Softmax softmax() const {
        const sort_key best = over_slices([](const Summary &each) { return each.best[0]; }, Max());
        return {value_in(best), 1 / sampler.temperature};
    }

    DEVICE Histogram histogram(Softmax softmax) const {
        const sort_key negated =
            over_slices([](const Summary &each) { return sort_key_of(-each.min_logit, 0); }, Max());
        return {bins(), s.bin_count, logits, softmax, -value_in(negated), tokens()};
    }

    /* Returns the mass that the best tokens must reach, by top_p and min_p. */
    DEVICE mass_t nucleus(mass_t mass, mass_t likely_mass) const {
        const mass_t share = (mass_t)ceil(sampler.top_p * (double)mass);
        return std::clamp(share, mass_t(1), std::min(mass, likely_mass));
    }

    /* Returns a number from 1 to `mass`. */
    DEVICE mass_t draw(mass_t mass) const {
        return std::min(mass, (mass_t)(uniform(sampler.seed, row.position) * (double)mass) + 1);
    }
};

/* Finds each slice's best logits. */
__global__ __launch_bounds__(SLICE_THREADS) void survey_logits(const __grid_constant__ Sampling s) {
    const SampledRow r = {s};
    Summary &summary = r.summaries[block_id()];
    if (r.method != FORCED) {
        if (r.logits != r.raw)
            adjust_logits(s.plan, r.row_index, r.slice, r.raw, s.adjusted[r.index], r.tokens());
        float min_logit = FLT_MAX;
        shortlist().select(r.best_count(), [&](auto take) {
            for_share(r.slice, r.logits, [&](int token, float logit) {
                if (logit > -INFINITY) min_logit = fminf(min_logit, logit);
                take(sort_key_of(logit, token));
            });
        });
        shortlist().copy_to(summary.best, r.best_count());
        if (r.method == BY_HISTOGRAM) {
            min_logit = -value_in(reduce_block(sort_key_of(-min_logit, 0), Max()));
            if (thread_id() == 0) summary.min_logit = min_logit;
            for (int bin = thread_id(); block_id() == 0 && bin < s.bin_count; bin += thread_count())
                r.bins()[bin] = {};
        }
    }
    if (r.may_be_forced()) {
        const float forced_logit = r.raw[r.row.forced];
        mass_t above = 0;
        for_share(r.slice, r.raw, [&](int, float logit) {
            if (logit > forced_logit) above++;
        });
        above = reduce_block(above, Sum());
        if (thread_id() == 0) summary.above_forced = (int)above;
    }
    if (r.has_logprobs()) {
        shortlist().select_in(r.slice, r.raw, r.raw_best_count());
        shortlist().copy_to(summary.raw_best, r.raw_best_count());
    }
}

/* Sums each slice's masses, now that the row's best logit is known. */
__global__ __launch_bounds__(SLICE_THREADS) void weigh_logits(const __grid_constant__ Sampling s) {
    const SampledRow r = {s};
    const auto report = [&](mass_t Summary::*field, mass_t own) {
        const mass_t sum = reduce_block(own, Sum());
        if (thread_id() == 0) r.summaries[block_id()].*field = sum;
    };
    if (r.has_logprobs()) {
        const auto best_of = [](const Summary &each) { return each.raw_best[0]; };
        const Softmax softmax = {value_in(r.over_slices(best_of, Max())), 1};
        mass_t mass = 0;
        if (isfinite(softmax.max_logit))
            for_share(r.slice, r.raw, [&](int, float logit) { mass += softmax(logit); });
        report(&Summary::raw_mass, mass);
    }
    if (r.method != BY_HISTOGRAM && r.method != BY_NUMBER) return;
    const Softmax softmax = r.softmax();
    if (!isfinite(softmax.max_logit)) return;
    const mass_t min_mass = r.min_mass();
    mass_t mass = 0;
    mass_t likely_mass = 0;
    const auto add = [&](mass_t token_mass) {
        mass += token_mass;
        if (token_mass >= min_mass) likely_mass += token_mass;
    };
    if (r.method == BY_HISTOGRAM) r.histogram(softmax).add(r.slice, add);
    else for_share(r.slice, r.logits, [&](int, float logit) { add(softmax(logit)); });
    report(&Summary::mass, mass);
    report(&Summary::likely_mass, likely_mass);
}

DEVICE void merge_slices(const sort_key *first_list, int k) {
    shortlist().merge(first_list, sizeof(Summary) / sizeof(sort_key), k);
}

DEVICE int draw_from_shortlist(const SampledRow &r, Softmax softmax) {
    const int k = r.sampler.top_k;
    const sort_key *best = shortlist().best;
    const auto mass_at = [&](int i) { return best[i] == NO_RANK ? 0 : softmax(value_in(best[i])); };
    const auto likely_at = [&](int i) { return mass_at(i) >= r.min_mass() ? mass_at(i) : 0; };
    const mass_t mass = sum_over(k, mass_at);
    const Crossing last = first_reaching(0, k, mass_at, r.nucleus(mass, sum_over(k, likely_at)));
    const mass_t kept = last.before + mass_at(last.index);
    return index_in(best[first_reaching(0, k, mass_at, r.draw(kept)).index]);
}

DEVICE int draw_by_number(const SampledRow &r, Softmax softmax) {
    const mass_t target = r.draw(r.total(&Summary::likely_mass));
    const Crossing crossing =
        first_reaching(0, slice_count(), [&](int i) { return r.summaries[i].likely_mass; }, target);
    const Slice slice(r.vocabulary, crossing.index);
    const mass_t min_mass = r.min_mass();
    const auto likely_at = [&](int token) {
        const mass_t mass = softmax(r.logits[token]);
        return mass >= min_mass ? mass : 0;
    };
    return first_reaching(slice.begin, slice.end, likely_at, target - crossing.before).index;
}

/* Every block lists the tokens that may be kept. Only the last to do so returns one. */
DEVICE int draw_from_histogram(const SampledRow &r, Softmax softmax) {
    const Histogram histogram = r.histogram(softmax);
    const int k = r.sampler.top_k;
    const bool is_cut_by_k = histogram.find_starts() > k && k > 0;
    const mass_t likely_mass = r.total(&Summary::likely_mass);
    mass_t mass = r.total(&Summary::mass);
    const mass_t reach = is_cut_by_k ? k : r.nucleus(mass, likely_mass);
    histogram.list(r.slice, histogram.bin_reaching(reach, is_cut_by_k).index);
    if (!is_last_to_arrive(r.s.counters + r.index, slice_count())) return LB_NONE;
    if (is_cut_by_k) mass = histogram.prefix_reaching(k, true).mass;
    const mass_t kept = histogram.prefix_reaching(r.nucleus(mass, likely_mass), false).mass;
    return histogram.prefix_reaching(r.draw(kept), false).last_token;
}

DEVICE void report_logprobs(const SampledRow &r, int token, lb_sampled_token &sampled) {
    merge_slices(r.summaries->raw_best, r.raw_best_count());
    const sort_key *best = shortlist().best;
    const float max_logit = value_in(best[0]);
    if (!isfinite(max_logit) || !isfinite(r.raw[token])) {
        if (thread_id() == 0) sampled.token = LB_NONE;
        return;
    }
    const float log_mass = logf((float)r.total(&Summary::raw_mass) / UNIT_MASS);
    if (thread_id() != 0) return;
    sampled.logprob = r.raw[token] - max_logit - log_mass;
    KEEP_LOOP
    for (int i = 0; i < r.sampler.logprobs && isfinite(value_in(best[i])); i++) {
        sampled.top_tokens[i] = index_in(best[i]);
        sampled.top_logprobs[i] = value_in(best[i]) - max_logit - log_mass;
        sampled.top_count = i + 1;
    }
}

DEVICE void report(const SampledRow &r, int token) {
    bool was_forced = false;
    if (r.may_be_forced() && token != r.row.forced && token != LB_NONE) {
        const auto above = [](const Summary &each) { return each.above_forced; };
        was_forced = r.over_slices(above, Sum()) < (mass_t)r.row.forced_rank;
        if (was_forced) token = r.row.forced;
    }
    lb_sampled_token &sampled = r.s.plan.sampled[r.output];
    if (thread_id() == 0) {
        sampled.token = token;
        sampled.was_forced = was_forced;
        sampled.logprob = 0;
        sampled.top_count = 0;
    }
    if (r.has_logprobs() && token != LB_NONE) report_logprobs(r, token, sampled);
}

/* One block of each row draws its token: the last with a histogram, and otherwise the first. */
__global__ __launch_bounds__(SLICE_THREADS,
                             1) void draw_tokens(const __grid_constant__ Sampling s) {
    const SampledRow r = {s};
    if (block_id() != 0 && r.method != BY_HISTOGRAM) return;
    int token = r.row.forced;
    if (r.method != FORCED) {
        merge_slices(r.summaries->best, r.best_count());
        const sort_key best = shortlist().best[0];
        const Softmax softmax = {value_in(best), 1 / r.sampler.temperature};
        if (!isfinite(softmax.max_logit)) {
            if (block_id() != 0) return;
            token = LB_NONE;
        } else if (r.method == GREEDY) {
            token = index_in(best);
        } else if (r.method == BY_SHORTLIST) {
            token = draw_from_shortlist(r, softmax);
        } else if (r.method == BY_NUMBER) {
            token = draw_by_number(r, softmax);
        } else {
            token = draw_from_histogram(r, softmax);
            if (token == LB_NONE) return;
        }
    }
    report(r, token);
}

} // namespace

void sample(Call &c) {
    const int vocabulary = c.in[0].width;
    const size_t max_rows = imin(c.rows, CUDA_SAMPLED_ROWS);
    Sampling s = {c.step.plan, 0, c.in[0], c.take_rows(max_rows, vocabulary)};
    s.tokens = c.take<int>(max_rows * vocabulary);
    s.summaries = c.take<Summary>(max_rows * cuda_max_slices(vocabulary));
    s.bin_count = cuda_bins(vocabulary);
    s.bins = c.take<Bin>(max_rows * s.bin_count);
    s.counters = c.program.counters;
    for (; s.first_output < c.rows; s.first_output += CUDA_SAMPLED_ROWS) {
        const int rows = imin(c.rows - s.first_output, CUDA_SAMPLED_ROWS);
        const Grid grid = slice_grid(c.program.gpu, rows, vocabulary, HISTOGRAM_SHARED_BYTES);
        c.launch("survey_logits", survey_logits, grid, s);
        c.launch("weigh_logits", weigh_logits, grid, s);
        c.launch("draw_tokens", draw_tokens, grid, s);
    }
}
