/* What the two matrix kernels share. Weights are the tensor cores' wide operand, and eight input
 * rows are the narrow one.
 *
 * An output has one order of summation: its tiles are cut into at most PARTS runs by their number
 * alone, each run is summed in column order, and the runs are added in order. The deep kernel gives
 * a run to each warp, and the wide one takes them in turn. */
#pragma once

#include "cuda/inputs.cuh"

constexpr int PARTS = 8;

/* Input rows that meet the same weights. */
struct Batch {
    int expert, first, count;
};

struct Target {
    Matrix matrix;
    Rows out; /* as wide as one expert's matrix is tall */
};

/* Matrices of one type, times one input. */
struct Product {
    Target targets[LB_OPERANDS];
    Encoded inputs;
    int rows;
    bool accumulate;
    const Batch *batches; /* for experts; or else NULL, and the rows are cut evenly */
    const int *visits;    /* for experts: the rows of `out`, in the order of the batches */
    int visits_per_input;
    int batch_count;

    __host__ __device__ int run_length() const { return ceil_div(inputs.tiles, PARTS); }
};

struct ProductKernel {
    const char *name;
    void (*function)(Product);
    int outputs, rows; /* of a block */
    int threads;
    size_t shared_bytes;
};

ProductKernel deep_kernel(int type, int parts, bool few_rows);
ProductKernel wide_kernel(int type);

/* A block's share of a product. Neighbouring blocks read the same weights, from the cache. */
struct Share {
    const Product &p;
    const Target *target;
    Batch batch;
    int first_output;

    DEVICE Share(const Product &product, int outputs, int rows) : p(product), target(p.targets) {
        const int index = block_id() % p.batch_count;
        batch = p.batches ? p.batches[index]
                          : Batch{0, index * rows, imin(rows, p.rows - index * rows)};
        first_output = block_id() / p.batch_count * outputs;
        for (; first_output >= target->out.width; target++)
            first_output -= ceil_div(target->out.width, outputs) * outputs;
    }

    /* Rows and strips past the end repeat the last, which keeps branches out of the loops. */
    DEVICE int visit(int row) const {
        const int index = batch.first + imin(row, batch.count - 1);
        return p.visits ? p.visits[index] : index;
    }

    DEVICE const uint8_t *records(Form form, int row) const {
        return p.inputs.record(form, visit(row) / p.visits_per_input, 0);
    }

    DEVICE const uint8_t *tiles(int strip) const {
        const int width = target->out.width, first = first_output + strip * TILE_ROWS;
        return target->matrix.tile((batch.expert * width + imin(first, width - 1)) / TILE_ROWS, 0);
    }

    /* `element` is one of a lane's four in the tensor core's result. */
    DEVICE void finish(int strip, int eight, int element, float sum) const {
        const int output = first_output + strip * TILE_ROWS + quad_id() + element / 2 * 8;
        const int row = 8 * eight + 2 * in_quad() + element % 2;
        if (output >= target->out.width || row >= batch.count) return;
        float *out = target->out[visit(row)] + output;
        sum *= target->matrix.scale(batch.expert * target->out.width + output);
        *out = p.accumulate ? *out + sum : sum;
    }
};

/* Of each eight rows, a lane supplies one's values, and holds the results of two. */
enum Role { EVEN_RESULT, ODD_RESULT, OPERAND, ROLES };

DEVICE int row_for(int role) { return role == OPERAND ? quad_id() : 2 * in_quad() + role; }

/* Two blocks of one strip, decoded. */
template <int TYPE> struct Operands {
    using T = IntegerTile<TYPE>;
    uint32_t codes[8];
    float scales[4][2], offsets[2][2];

    DEVICE void decode(const T &tile, int pair) {
        UNROLL
        for (int i = 0; i < 8; i++) {
            const int quartet = 4 * pair + i / 2, side = i % 2;
            codes[i] = tile.codes(quartet, side);
            if (T::SCALES_16 || quartet % 2 == 0) scales[i / 2][side] = tile.scale(quartet, side);
            if (quartet % 2 == 0) offsets[i / 4][side] = tile.offset(quartet, side);
        }
    }

    /* `facts` are a scale and a sum for each block, by the row of the result. */
    DEVICE void add_to(float (&sums)[4], uint4 inputs, const float4 (&facts)[2]) const {
        const uint32_t b[] = {inputs.x, inputs.y, inputs.z, inputs.w};
        UNROLL
        for (int q = 0; q < 4; q += T::SCALES_16 ? 1 : 2) {
            int dots[] = {FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS};
            if (T::SCALES_16) multiply_16_bytes(dots, codes + 2 * q, b + q);
            else multiply_32_bytes(dots, codes + 2 * q, b + q);
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float4 f = facts[i % 2];
                sums[i] = fmaf(unbiased(dots[i]), scales[q][i / 2] * (q < 2 ? f.x : f.z), sums[i]);
                if (T::HAS_MINS) sums[i] = fmaf(offsets[q / 2][i / 2], q < 2 ? f.y : f.w, sums[i]);
            }
        }
    }
};

/* Adds M tiles times N eights of rows. `record(eight, role)` finds a row's record. */
template <int TYPE, int M, int N, class F>
DEVICE void multiply(const IntegerTile<TYPE> (&tiles)[M], F record, float (&sums)[M][N][4]) {
    UNROLL
    for (int pair = 0; pair < 4; pair++) {
        Operands<TYPE> operands[M];
        UNROLL
        for (int m = 0; m < M; m++) operands[m].decode(tiles[m], pair);
        UNROLL
        for (int n = 0; n < N; n++) {
            const uint4 inputs = ((const uint4 *)record(n, OPERAND))[4 * pair + in_quad()];
            const float4 facts[] = {
                ((const float4 *)(record(n, EVEN_RESULT) + scales_at(BYTES)))[pair],
                ((const float4 *)(record(n, ODD_RESULT) + scales_at(BYTES)))[pair]};
            UNROLL
            for (int m = 0; m < M; m++) operands[m].add_to(sums[m][n], inputs, facts);
        }
    }
}

DEVICE void multiply_block(float *c, const uint32_t (&a)[2][4], uint4 inputs) {
    const uint32_t b[] = {inputs.x, inputs.y, inputs.z, inputs.w};
    multiply_16_halves(c, a[0], b);
    multiply_16_halves(c, a[1], b + 2);
}

template <int TYPE, int M, int N, class F>
DEVICE void multiply(const FloatTile<TYPE> (&tiles)[M], F record, float (&sums)[M][N][4]) {
    float dots[M][N][4] = {};
    UNROLL_4
    for (int block = 0; block < TILE_COLUMNS / BLOCK; block++) {
        UNROLL
        for (int m = 0; m < M; m++) {
            UNROLL
            for (int plane = 0; plane < FloatTile<TYPE>::PLANES; plane++) {
                uint32_t a[2][4];
                tiles[m].halves(block, plane, a);
                UNROLL
                for (int n = 0; n < N; n++) {
                    const uint4 *own = (const uint4 *)record(n, OPERAND) + 4 * block + in_quad();
                    multiply_block(dots[m][n], a, own[0]);
                    if (plane == 0) multiply_block(dots[m][n], a, own[WARP]);
                }
            }
        }
    }
    UNROLL
    for (int i = 0; i < M * N * 4; i++) {
        const int m = i / 4 / N, n = i / 4 % N;
        const float scale = *(const float *)(record(n, i % 2) + scales_at(HALVES));
        sums[m][n][i % 4] = fmaf(dots[m][n][i % 4], scale, sums[m][n][i % 4]);
    }
}
