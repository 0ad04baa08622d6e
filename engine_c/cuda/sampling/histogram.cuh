/* Ranks a whole vocabulary without sorting it. Tokens are binned by their distance from the best
 * logit, and only the one bin in which a sum ends is searched. */
#pragma once

#include "cuda/sampling/masses.cuh"

struct Bin {
    mass_t mass;
    int count;
    int listed; /* its tokens that are in the list so far */
};
static_assert(sizeof(Bin) == CUDA_BIN_BYTES);

/* A block's share of the histogram. Shared memory has no 64-bit atomic sums but as loops of
 * compare-and-swap, so a mass is two words. */
struct SharedBins {
    uint32_t low[CUDA_MAX_BINS], high[CUDA_MAX_BINS];
    int counts[CUDA_MAX_BINS + 1];

    DEVICE void add(int bin, mass_t mass) {
        const mass_t with_carry = mass + atomicAdd(low + bin, (uint32_t)mass);
        if (with_carry >> 32) atomicAdd(high + bin, (uint32_t)(with_carry >> 32));
        atomicAdd(counts + bin, 1);
    }
};

constexpr size_t HISTOGRAM_SHARED_BYTES = sizeof(Shortlist) + sizeof(SharedBins);

/* Its functions are for a whole block. Tokens without mass are left out. */
struct Histogram {
    Bin *bins;
    int size;
    const float *logits;
    Softmax softmax;
    float min_logit;
    int *tokens; /* a list of those in the first bins, bin by bin */

    /* Adds a slice to the bins, and passes each of its masses to `use`. */
    template <class F> DEVICE void add(Slice slice, F use) const {
        SharedBins &own = shared_bins();
        for (int bin = thread_id(); bin < size; bin += thread_count()) {
            own.low[bin] = 0;
            own.high[bin] = 0;
            own.counts[bin] = 0;
        }
        __syncthreads();
        const float density = bins_per_logit();
        for_share(slice, logits, [&](int, float logit) {
            const mass_t mass = softmax(logit);
            if (mass) own.add(bin_of(logit, density), mass);
            use(mass);
        });
        __syncthreads();
        for (int bin = thread_id(); bin < size; bin += thread_count()) {
            if (!own.counts[bin]) continue;
            atomicAdd(&bins[bin].mass, (mass_t)own.high[bin] << 32 | own.low[bin]);
            atomicAdd(&bins[bin].count, own.counts[bin]);
        }
    }

    /* The rest is for a later launch, which calls this first. It returns the number of tokens. */
    DEVICE int find_starts() const {
        const int run = ceil_div(size, thread_count());
        const int first = imin(size, thread_id() * run);
        const int end = imin(size, first + run);
        int own = 0;
        for (int bin = first; bin < end; bin++) own += bins[bin].count;
        int start = (int)sum_before((mass_t)own);
        for (int bin = first; bin < end; bin++) {
            starts()[bin] = start;
            start += bins[bin].count;
        }
        if (thread_id() == thread_count() - 1) starts()[size] = start;
        __syncthreads();
        return starts()[size];
    }

    /* Returns the bin in which the best tokens come to `target`, in number or else in mass. */
    DEVICE Crossing bin_reaching(mass_t target, bool by_count) const {
        const auto weight_at = [&](int i) { return by_count ? bins[i].count : bins[i].mass; };
        return first_reaching(0, size, weight_at, target);
    }

    DEVICE void list(Slice slice, int last_bin) const {
        const float density = bins_per_logit();
        for_share(slice, logits, [&](int token, float logit) {
            const int bin = bin_of(logit, density);
            if (bin <= last_bin && softmax(logit))
                tokens[starts()[bin] + atomicAdd(&bins[bin].listed, 1)] = token;
        });
    }

    /* Returns the fewest best tokens that come to `target`. All blocks must have listed them. */
    DEVICE Prefix prefix_reaching(mass_t target, bool by_count) const {
        const Crossing crossing = bin_reaching(target, by_count);
        const int bin = crossing.index;
        const mass_t before =
            by_count ? sum_over(bin, [&](int i) { return bins[i].mass; }) : crossing.before;
        if (bins[bin].count == 1) return {__ldcg(tokens + starts()[bin]), before + bins[bin].mass};
        const auto weight_of = [&](sort_key rank) {
            return by_count ? 1 : softmax(value_in(rank));
        };

        /* The last token's rank is bisected, and each bound moves on to a rank that the bin has. */
        sort_key low = worst_from(bin, NO_RANK);
        sort_key high = best_below(bin, ~NO_RANK);
        KEEP_LOOP
        while (low < high) {
            const sort_key middle = low + (high - low + 1) / 2;
            const mass_t above = reduce_bin(
                bin, [&](sort_key rank) { return rank >= middle ? weight_of(rank) : 0; }, Sum());
            if (crossing.before + above >= target) low = worst_from(bin, middle);
            else high = best_below(bin, middle);
        }
        const mass_t within = reduce_bin(
            bin, [&](sort_key rank) { return rank >= low ? softmax(value_in(rank)) : 0; }, Sum());
        return {index_in(low), before + within};
    }

  private:
    DEVICE static SharedBins &shared_bins() { return *(SharedBins *)(&shortlist() + 1); }
    DEVICE static int *starts() { return shared_bins().counts; } /* of the bins, in the list */

    /* The bins span the logits that have mass. */
    DEVICE float bins_per_logit() const {
        return (float)size / fminf(softmax.max_logit - min_logit, LOG_UNIT_MASS / softmax.scale);
    }

    /* If the span is nothing or infinite, fminf turns the NaN into the last bin. */
    DEVICE int bin_of(float logit, float density) const {
        return (int)fminf((softmax.max_logit - logit) * density, (float)(size - 1));
    }

    template <class F, class G> DEVICE mass_t reduce_bin(int bin, F value, G combine) const {
        mass_t own = 0;
        KEEP_LOOP
        for (int i = starts()[bin] + thread_id(); i < starts()[bin + 1]; i += thread_count()) {
            const int token = __ldcg(tokens + i);
            own = combine(own, (mass_t)value(sort_key_of(logits[token], token)));
        }
        return reduce_block(own, combine);
    }

    DEVICE sort_key best_below(int bin, sort_key limit) const {
        return reduce_bin(bin, [=](sort_key rank) { return rank < limit ? rank : 0; }, Max());
    }

    DEVICE sort_key worst_from(int bin, sort_key limit) const {
        return ~reduce_bin(bin, [=](sort_key rank) { return rank >= limit ? ~rank : 0; }, Max());
    }
};
