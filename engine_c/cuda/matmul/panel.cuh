/* Turns the sums of a panel into results. They pass through shared memory, where a gate meets its
 * value and a block of 32 outputs comes together, and from which rows are written in whole lines.
 */
#pragma once

#include "cuda/matmul/args.cuh"

class PanelSums {
  public:
    __host__ __device__ static int bytes(int rows, int panel_strips, int splits) {
        return splits * rows * row_floats(panel_strips) * (int)sizeof(float);
    }

    DEVICE PanelSums(const BlockWork &block_work, void *memory, int split_count)
        : work(block_work), data((float *)memory), splits(split_count) {}

    /* Keeps an mma's C operand. `slot` is the strip's place in the panel. */
    DEVICE void put(int split, int slot, int first_row, const float (&sums)[4]) const {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const int row = first_row + 2 * in_quad() + i % 2;
            const int column = slot * TILE_ROWS + quad_id() + i / 2 * 8;
            if (row < work.group.count) at(split, row, column) = sums[i];
        }
    }

    /* The whole block calls this, once all the sums of the panel from `first_strip` on are put. */
    DEVICE void finish(int first_strip) const {
        const MatmulArgs &args = work.args;
        const int strips = imin(args.panel_strips, work.end_strip - first_strip);
        const int results = strips / args.epilogue.strips_per_result() * TILE_ROWS;
        const int row_step = imax(1, thread_count() / results);
        __syncthreads();
        KEEP_LOOP
        for (int i = thread_id(); i < results * row_step; i += thread_count()) {
            const int column = column_of(i % results);
            const Strip strip = args.strip(first_strip + column / TILE_ROWS);
            const Output output = {*strip.target, strip.first_output + column % TILE_ROWS, column};
            if (output.index >= output.target.out.width) continue;
            compute(output, i / results, row_step);
            store(output, i / results, row_step);
        }
        if (!args.epilogue.encoded.forms[BYTES]) return;
        __syncthreads();
        encode(args.strip(first_strip).first_output, results / BLOCK);
    }

  private:
    static constexpr int STORED_AT_ONCE = 8; /* rows, so that their old values load together */

    struct Output {
        const MatmulTarget &target;
        int index, column;
    };

    /* What a matrix row's sums are multiplied by, and what is then added. */
    struct Affine {
        float scale, bias;

        DEVICE Affine(const MatmulTarget &target, int row)
            : scale(target.matrix.scale(row)), bias(target.biases ? target.biases[row] : -0.0f) {}
        DEVICE float operator()(float sum) const { return sum * scale + bias; }
    };

    const BlockWork &work;
    float *data;
    int splits;

    /* The padding spreads the lanes of `put` over all the banks. */
    __host__ __device__ static int row_floats(int panel_strips) {
        return panel_strips * TILE_ROWS + 4;
    }

    DEVICE float &at(int split, int row, int column) const {
        return data[(split * work.args.group_rows + row) * row_floats(work.args.panel_strips) +
                    column];
    }

    DEVICE float total(int row, int column) const {
        float sum = at(0, row, column);
        KEEP_LOOP
        for (int split = 1; split < splits; split++) sum += at(split, row, column);
        return sum;
    }

    /* Returns the column of a panel's n-th result. That of its gate is one strip before. */
    DEVICE int column_of(int n) const {
        if (work.args.epilogue.strips_per_result() == 1) return n;
        return n + (n / TILE_ROWS + 1) * TILE_ROWS;
    }

    /* Leaves the results in the place of the first split's sums. */
    DEVICE void compute(Output output, int first_row, int row_step) const {
        const Epilogue &epilogue = work.args.epilogue;
        const int width = output.target.out.width;
        const int matrix_row = work.group.expert * width + output.index;
        const bool is_paired = epilogue.strips_per_result() == 2;
        const Affine value_of(output.target, matrix_row);
        const Affine gate_of = is_paired ? Affine(work.args.targets[0], matrix_row) : value_of;
        const int gate_index = epilogue.gates.width == 1 ? 0 : output.index;
        KEEP_LOOP
        for (int row = first_row; row < work.group.count; row += row_step) {
            float value = value_of(total(row, output.column));
            if (epilogue.is_gated) {
                float gate = is_paired ? gate_of(total(row, output.column - TILE_ROWS))
                                       : epilogue.gates[work.output_row(row)][gate_index];
                if (epilogue.limit) {
                    gate = clamped_gate(gate, epilogue.limit);
                    value = clamped_up(value, epilogue.limit);
                }
                value *= apply_activation(gate, epilogue.activation);
            }
            at(0, row, output.column) = value;
        }
    }

    DEVICE void store(Output output, int first_row, int row_step) const {
        const int count = work.group.count;
        const Rows out = output.target.out;
        KEEP_LOOP
        for (int first = first_row; first < count; first += STORED_AT_ONCE * row_step) {
            float *to[STORED_AT_ONCE];
            float old[STORED_AT_ONCE];
            UNROLL
            for (int i = 0; i < STORED_AT_ONCE; i++) {
                const int row = first + i * row_step;
                to[i] = row < count ? out[work.output_row(row)] + output.index : nullptr;
                old[i] = to[i] && work.args.epilogue.accumulates ? *to[i] : -0.0f;
            }
            UNROLL
            for (int i = 0; i < STORED_AT_ONCE; i++)
                if (to[i]) *to[i] = old[i] + at(0, first + i * row_step, output.column);
        }
    }

    DEVICE void encode(int first_output, int blocks) const {
        constexpr int QUADS = WARP / 4;
        const int count = work.group.count;
        KEEP_LOOP
        for (int first = warp_id() * QUADS; first < count * blocks; first += warp_count() * QUADS) {
            const int row = (first + quad_id()) / blocks;
            const int block = (first + quad_id()) % blocks;
            encode_blocks(work.args.epilogue.encoded, row < count ? work.output_row(row) : LB_NONE,
                          first_output + block * BLOCK,
                          [&](int output) { return at(0, row, column_of(output - first_output)); });
        }
    }
};
