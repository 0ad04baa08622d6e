/* Runs each instruction on a GPU and its emulated twin on the host, and exits with 1 if they
 * differ. On a Turing, the larger mmas are made of the smaller, as in the kernels. */
#include <stdio.h>
#include <stdlib.h>

#include <random>

#include "cuda/device.cuh"
#include "cuda/emulator/twins.h"

namespace {

enum Instruction {
    BYTES_8,
    BYTES_16,
    BYTES_32,
    HALVES_8,
    HALVES_16,
    MATRICES,
    TRANSPOSED,
    SCALARS,
    INSTRUCTIONS
};
const char *const NAMES[] = {"mma.m8n8k16.s8",    "mma.m16n8k16.s8",        "mma.m16n8k32.s8",
                             "mma.m16n8k8.f16",   "mma.m16n8k16.f16",       "ldmatrix.x4",
                             "ldmatrix.x4.trans", "cvt, fma.f16x2 and prmt"};

struct alignas(16) Lane {
    twin::Fragments<int> bytes;
    twin::Fragments<float> halves;
};

/* The operands come through load_once and start_copy, which checks those too. */
__global__ void execute(const Lane *given, Lane *results, int instruction) {
    uint4 *staged = shared<uint4[sizeof(Lane) / 16]>()[thread_id()];
    const uint4 *from = (const uint4 *)(given + thread_id());
    staged[0] = load_once(from);
    for (int i = 0; i < 4; i++)
        start_copy((uint32_t *)(staged + 1) + i, (const uint32_t *)(from + 1) + i);
    for (size_t i = 2; i < sizeof(Lane) / 16; i++) start_copy(staged + i, from + i);
    prefetch(from);
    group_copies();
    group_copies();
    await_groups(1);
    __syncwarp();
    Lane lane;
    memcpy(&lane, staged, sizeof lane);
    auto &[a, b, c] = lane.halves;
    switch (instruction) {
    case BYTES_8: mma_m8n8k16(lane.bytes.c, lane.bytes.a, lane.bytes.b); break;
    case BYTES_16: mma_s8_k16(lane.bytes.c, lane.bytes.a, lane.bytes.b); break;
    case BYTES_32: mma_s8_k32(lane.bytes.c, lane.bytes.a, lane.bytes.b); break;
    case HALVES_8: mma_m16n8k8(c, a, b); break;
    case HALVES_16: mma_f16_k16(c, a, b); break;
    case MATRICES: load_matrices(a, staged); break;
    case TRANSPOSED: load_transposed_matrices(a, staged); break;
    case SCALARS:
        a[0] = fma_halves(a[0], a[1], 0);
        a[1] = pack_halves(c[0], c[1]);
        c[0] = low_half(a[2]);
        a[2] = __byte_perm(a[2], a[3], lane.bytes.a[0] & 0x7777);
    }
    results[thread_id()] = lane;
}

template <bool IS_TRANSPOSED> void load_twin_matrices(Lane *lanes) {
    twin::Matrices operands[WARP], *pointers[WARP];
    for (int i = 0; i < WARP; i++) {
        memcpy(operands[i].row, lanes + i, sizeof operands[i].row);
        pointers[i] = operands + i;
    }
    twin::ldmatrix<IS_TRANSPOSED>(pointers);
    for (int i = 0; i < WARP; i++)
        memcpy(lanes[i].halves.a, operands[i].loaded, sizeof operands[i].loaded);
}

void execute_twin(Lane *lanes, int instruction) {
    twin::Fragments<int> *bytes[WARP];
    twin::Fragments<float> *halves[WARP];
    for (int i = 0; i < WARP; i++) {
        bytes[i] = &lanes[i].bytes;
        halves[i] = &lanes[i].halves;
    }
    switch (instruction) {
    case BYTES_8: return twin::mma<8, 16>(bytes);
    case BYTES_16: return twin::mma<16, 16>(bytes);
    case BYTES_32: return twin::mma<16, 32>(bytes);
    case HALVES_8: return twin::mma<16, 8>(halves);
    case HALVES_16: return twin::mma<16, 16>(halves);
    case MATRICES: return load_twin_matrices<false>(lanes);
    case TRANSPOSED: return load_twin_matrices<true>(lanes);
    }
    for (Lane *lane = lanes; lane < lanes + WARP; lane++) {
        auto &[a, b, c] = lane->halves;
        a[0] = twin::fma_halves(a[0], a[1], 0);
        a[1] = twin::pack_halves(c[0], c[1]);
        c[0] = twin::low_half(a[2]);
        a[2] = twin::byte_perm(a[2], a[3], lane->bytes.a[0] & 0x7777);
    }
}

/* Odd trials have sums that are exact in any order. Even ones multiply large values by zeros, which
 * must leave a small sum's bits alone: attention counts on that. */
Lane random_lane(std::mt19937 &rng, int trial) {
    const auto small = [&] { return (float)((int)(rng() % 255) - 127) / 8; };
    const float size = trial % 2 ? 1 : 1000;
    const float weight = trial % 2 ? 1 : 0;
    Lane lane;
    for (int i = 0; i < 4; i++) {
        lane.bytes.a[i] = rng();
        lane.bytes.b[i % 2] = rng();
        lane.bytes.c[i] = FLOAT_BIAS + (int)(rng() % 1000);
        lane.halves.a[i] = twin::pack_halves(size * small(), size * small());
        lane.halves.b[i % 2] = twin::pack_halves(weight * fabsf(small()), weight * fabsf(small()));
        lane.halves.c[i] = trial % 2 ? small() + 100 : (float)(rng() | 1) * 0x1p-48f;
    }
    return lane;
}

bool agrees(Gpu &gpu, int instruction) {
    std::mt19937 rng(instruction);
    Lane expected[WARP], actual[WARP];
    const Memory given = device_memory(sizeof expected);
    const Memory results = device_memory(sizeof actual);
    for (int trial = 0; trial < 100; trial++) {
        for (Lane &lane : expected) lane = random_lane(rng, trial);
        gpu.copy(given.get(), expected, sizeof expected, cudaMemcpyHostToDevice);
        gpu.launch(execute, {1, WARP, sizeof expected}, (Lane *)given.get(), (Lane *)results.get(),
                   instruction);
        gpu.copy(actual, results.get(), sizeof actual, cudaMemcpyDeviceToHost);
        gpu.wait();
        execute_twin(expected, instruction);
        if (memcmp(expected, actual, sizeof actual)) return false;
    }
    return true;
}

} // namespace

int main(int argc, char **argv) try {
    Gpu gpu = {};
    gpu.open_stream(argc > 1 ? atoi(argv[1]) : 0);
    int differences = 0;
    for (int i = 0; i < INSTRUCTIONS; i++) {
        const bool same = agrees(gpu, i);
        printf("%-24s %s\n", NAMES[i], same ? "agrees with its twin" : "DIFFERS from its twin");
        if (!same) differences++;
    }
    return differences ? 1 : 0;
} catch (const Fault &fault) {
    fprintf(stderr, "cannot use the GPU: %s\n", cudaGetErrorString(fault.error));
    return 2;
}
