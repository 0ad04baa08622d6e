/* The causal convolution, for every kernel that has one. Its state is a ring of the last inputs. */
#pragma once

#include "cuda/call.cuh"

inline Rows draft_log(const Call &c) { return c.program.draft_logs[&c.op - c.program.spec.ops]; }

struct Rings {
    Rows slots; /* [position % length][channel] */
    int length, channels;

    DEVICE float *at(int slot, int position) const {
        return slots[slot] + position % length * channels;
    }
};

/* A row's inputs, newest first. Null stands for zeros. */
template <int TAPS> struct Sources {
    const float *by_age[TAPS];
};

/* One channel's weights, newest first. */
template <int TAPS> struct Filter {
    float by_age[TAPS];

    DEVICE float operator()(const Sources<TAPS> &sources, int channel) const {
        float sum = 0;
        UNROLL
        for (int age = 0; age < TAPS; age++) {
            const float *source = sources.by_age[age];
            sum = fmaf(by_age[age], source ? __ldg(source + channel) : 0, sum);
        }
        return sum;
    }
};

struct Conv {
    Rows in, log;
    Rings rings;
    const float *weights; /* [tap][channel], oldest first */

    __host__ __device__ int taps() const { return rings.length + 1; }

    /* Taps beyond the op's own add zeros. */
    template <int TAPS> DEVICE Filter<TAPS> filter(int channel) const {
        Filter<TAPS> filter;
        UNROLL
        for (int age = 0; age < TAPS; age++)
            filter.by_age[age] =
                age < taps() ? __ldg(weights + (rings.length - age) * in.width + channel) : 0;
        return filter;
    }

    DEVICE const float *source(const Scan &scan, const ScanRow &row, int age) const {
        const int ancestor = row.lineage[age];
        const int position = row.position - age;
        if (age >= taps() || position < 0) return nullptr;
        return ancestor == LB_NONE ? rings.at(scan.slot, position) : in[ancestor];
    }

    /* No row may still have to read this channel of the ring. */
    DEVICE void advance_ring(const Scan &scan, int channel) const {
        KEEP_LOOP
        for (int i = imax(0, scan.plain_rows - rings.length); i < scan.plain_rows; i++)
            rings.at(scan.slot, scan.first_position + i)[channel] =
                __ldg(in[scan.first_row + i] + channel);
    }

    /* Logs one of `shares` shares of the draft rows. */
    DEVICE void log_drafts(const Scan &scan, int channel, int share, int shares) const {
        KEEP_LOOP
        for (int i = share; i < scan.length - scan.plain_rows; i += shares)
            log[scan.first_draft + i][channel] =
                __ldg(in[scan.first_row + scan.plain_rows + i] + channel);
    }
};

inline Conv conv_of(const Call &c) {
    const int channels = c.in[0].width;
    return {c.in[0], draft_log(c), {c.state(), c.columns(0) / channels - 1, channels}, c.vector(0)};
}
