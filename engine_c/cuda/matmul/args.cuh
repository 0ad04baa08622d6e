/* What a launch of the GEMV or the GEMM kernel is to do, and each block's part of it.
 *
 * The strips of all the matrices form one list. A block takes one group of input rows and a run of
 * that list, which it works through a panel at a time.
 *
 * An output has one order of summation. Its tiles are cut into at most K_SPLITS splits by their
 * number alone, each split is summed in column order, and the splits are added in order. The GEMV
 * kernel gives a split to each warp, and the GEMM kernel takes them in turn. */
#pragma once

#include "cuda/matmul/inputs.cuh"
#include "cuda/norm.cuh"

constexpr int K_SPLITS = 8;

/* Input rows that are multiplied by the same weights. */
struct RowGroup {
    int expert, first, count;
};

struct MatmulTarget {
    Matrix matrix;
    Rows out;            /* as wide as one expert's matrix is tall */
    const float *biases; /* or null */

    __host__ __device__ int strips() const { return ceil_div(out.width, TILE_ROWS); }
};

struct Strip {
    const MatmulTarget *target;
    int first_output;
};

/* What becomes of a sum, after its row's scale and bias. */
struct Epilogue {
    /* If so, the result is multiplied by the activation of a gate. */
    bool is_gated;
    /* The gates lie here or, if there is no data, are the sums of the first of two targets. */
    Rows gates;
    int activation;
    float limit; /* of LB_CLAMPED, or 0 */
    bool accumulates;
    EncodedInput encoded; /* for a later matmul, if it has a form */

    /* The strips of a gate and its value alternate in the list, so that they meet in one panel. */
    __host__ __device__ int strips_per_result() const { return is_gated && !gates.data ? 2 : 1; }
};

/* An input that is not encoded yet. Each block of the GEMV kernel encodes its own rows. */
struct RawInput {
    Rows floats;
    /* If the norm has weights, it comes first. The grid then begins with one more block, which
     * writes `normalized` and the launch's `inputs` for later ops. */
    Norm norm;
    Rows normalized;
};

/* The GEMM kernel's stages in shared memory. */
struct RingLayout {
    int stages, stage_bytes;
    int weights_at;  /* within a stage */
    bool prefetches; /* the weights that it does not hold */
};

/* Matrices of one type, times one input. */
struct MatmulArgs {
    MatmulTarget targets[LB_OPERANDS];
    EncodedInput inputs;
    RawInput raw; /* stands in for `inputs` if it has floats */
    Epilogue epilogue;

    int rows;
    const RowGroup *groups; /* null for a dense matmul, whose rows are cut evenly */
    const int *pairs;       /* token-expert pairs, which number the rows of `out`, in group order */
    int pairs_per_input;    /* pairs that read the same input row */
    int group_count;
    int group_rows; /* the most in a group */

    int strips, block_strips, panel_strips;
    RingLayout ring;

    __host__ __device__ int tiles_per_split() const { return ceil_div(inputs.tiles, K_SPLITS); }

    DEVICE Strip strip(int index) const {
        if (epilogue.strips_per_result() == 2) return {targets + index % 2, index / 2 * TILE_ROWS};
        const MatmulTarget *target = targets;
        KEEP_LOOP
        for (; index >= target->strips(); target++) index -= target->strips();
        return {target, index * TILE_ROWS};
    }
};

/* Neighbouring blocks take the same strips for different groups, and so meet in the L2 cache. */
struct BlockWork {
    const MatmulArgs &args;
    RowGroup group;
    int first_strip, end_strip;

    DEVICE BlockWork(const MatmulArgs &matmul, int block) : args(matmul) {
        const int index = block % args.group_count;
        const int first_row = index * args.group_rows;
        group = args.groups ? args.groups[index]
                            : RowGroup{0, first_row, imin(args.group_rows, args.rows - first_row)};
        first_strip = block / args.group_count * args.block_strips;
        end_strip = imin(first_strip + args.block_strips, args.strips);
    }

    DEVICE int output_row(int row) const {
        return args.pairs ? __ldg(args.pairs + group.first + row) : group.first + row;
    }

    DEVICE int input_row(int row) const { return output_row(row) / args.pairs_per_input; }

    /* Returns a strip's first tile. Strips past the end repeat the last, which spares branches. */
    template <int TYPE> DEVICE const uint8_t *tiles(int index) const {
        const Strip strip = args.strip(imin(index, end_strip - 1));
        const unsigned first_row = group.expert * strip.target->out.width + strip.first_output;
        const unsigned strip_bytes = args.inputs.tiles * TILE_BYTES<TYPE>;
        return strip.target->matrix.data + (size_t)(first_row / TILE_ROWS) * strip_bytes;
    }
};
