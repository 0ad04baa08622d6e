/* The causal convolution by itself. */
#include "cuda/recurrent/conv.cuh"

namespace {

constexpr int RUN = 16;  /* scan rows that a block takes at once */
constexpr int BATCH = 4; /* rows whose loads are in flight together */
constexpr int THREADS = RUN * MAX_TAPS;

using Run = Sources<MAX_TAPS>[RUN];

/* A block takes some channels of one run of one sequence. The first run's also takes all that read
 * the ring, so it can advance the ring and wait for nobody. */
__global__ __launch_bounds__(THREADS) void convolve(const __grid_constant__ Conv conv,
                                                    const Scan *scans, Rows out, int activation) {
    const Scan scan = scans[blockIdx.z];
    const int run = (int)blockIdx.y;
    if (run * RUN >= scan.length) return;
    const int begin = run ? imax(run * RUN, scan.shallow_end) : 0;
    const int end = imin(scan.length, imax((run + 1) * RUN, run ? 0 : scan.shallow_end));
    const bool has_channel = block_id() * THREADS + thread_id() < out.width;
    const int channel = imin(block_id() * THREADS + thread_id(), out.width - 1);
    const Filter<MAX_TAPS> filter = conv.filter<MAX_TAPS>(channel);
    Run &sources = *shared<Run>();
    for (int first = begin; first < end; first += RUN) {
        const int count = imin(RUN, end - first);
        const int own = thread_id() / MAX_TAPS;
        const int age = thread_id() % MAX_TAPS;
        sources[own].by_age[age] =
            own < count ? conv.source(scan, scan.scan_rows[first + own], age) : nullptr;
        __syncthreads();
        for (int batch = 0; has_channel && batch < count; batch += BATCH) {
            float sums[BATCH];
            UNROLL
            for (int i = 0; i < BATCH; i++) sums[i] = filter(sources[batch + i], channel);
            UNROLL
            for (int i = 0; i < BATCH && batch + i < count; i++) {
                const int row = __ldg(scan.scan_rows[first + batch + i].lineage);
                out[row][channel] = apply_activation(sums[i], activation);
            }
        }
        __syncthreads();
    }
    if (!has_channel) return;
    conv.log_drafts(scan, channel, run, ceil_div(scan.length, RUN));
    if (run == 0) conv.advance_ring(scan, channel);
}

} // namespace

void conv(Call &c) {
    const int sequences = c.step.sequence_count;
    const int longest = c.rows - (sequences - 1);
    const dim3 blocks(ceil_div(c.in[0].width, THREADS), ceil_div(longest, RUN), sequences);
    c.launch("convolve", convolve, {blocks, THREADS, sizeof(Run)}, conv_of(c), c.step.scans,
             c.out[0], c.op.activation);
}
