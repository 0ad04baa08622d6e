/* Weights travel in GGUF's layout, and the GPU repacks them into tiles. */
#include <algorithm>

#include "cuda/device.cuh"
#include "cuda/tiles.cuh"

namespace {

size_t padded_rows(const lb_shape &shape) { return round_up(shape.rows, TILE_ROWS); }

size_t tiled_bytes(const lb_shape &shape) {
    return padded_rows(shape) / TILE_ROWS * ceil_div(shape.columns, TILE_COLUMNS) *
           layout_of(shape.type).bytes();
}

bool has_row_scales(int type) { return is_float(type) || header_bytes(type); }

struct PlainRow {
    const uint8_t *blocks;
    int type, columns;
    Layout layout;

    DEVICE const uint8_t *block(int column) const {
        return blocks + column / layout.block_columns * layout.block_bytes;
    }
    DEVICE float weight(int column) const {
        return column < columns ? plain_weight(type, block(column)) : 0;
    }
    DEVICE uint32_t code(int column) const {
        return column < columns ? code_of(type, block(column), column % layout.block_columns) : 0;
    }

    /* `first` is the lane's first column in the tile, and words count on through both planes. */
    DEVICE uint32_t word(int first, int index, HalfScale scale) const {
        const bool is_high = index >= 2 * layout.low;
        const int width = is_high ? layout.high : layout.low;
        if (is_high) index -= 2 * layout.low;
        if (width == 16) {
            const int column = first + index / 2 * 16 + index % 2 * 2;
            return scale.halves(weight(column), weight(column + 1), is_high);
        }
        uint32_t word = 0;
        for (int bit = 0; bit < 32; bit += width) {
            const uint32_t whole = code(first + (8 * index + bit % 8) / width * 16 + bit / 8);
            word |= (whole >> (is_high ? layout.low : 0) & ((1u << width) - 1)) << bit;
        }
        return word;
    }

    DEVICE uint32_t head_word(int first, int index) const {
        uint32_t word = 0;
        for (int i = 0; i < 4; i++) {
            const int at = 4 * index + i, past = at / layout.head_bytes * layout.block_columns;
            if (past < TILE_COLUMNS && first + past < columns)
                word |= (uint32_t)block(first + past)[layout.head_at + at % layout.head_bytes]
                        << 8 * i;
        }
        return word;
    }
};

/* A block for each row. No word holds parts of two rows. */
__global__ void repack(Matrix to, int first_row, PlainRow row, size_t row_bytes) {
    const uint8_t *header = row.blocks + block_id() * row_bytes;
    row.blocks = header + header_bytes(row.type);
    uint32_t largest = 0;
    for (int i = thread_id(); row.type < LB_FP8 && i < row.columns; i += thread_count())
        largest = Max()(largest, magnitude(row.weight(i)));
    const HalfScale scale(across_block(largest, Max(), shared<uint32_t>()));

    const int index = first_row + block_id(), strip = index / TILE_ROWS;
    const int quad = index % 8, side = index / 8 % 2;
    if (to.row_scales && thread_id() == 0)
        to.row_scales[index] = !header_bytes(row.type)
                                   ? scale.scale()
                                   : *(const float *)header * (row.type == LB_FP8 ? 256 : 1);

    const int code_words = 8 * (row.layout.low + row.layout.high);
    const int words = code_words + row.layout.head_words();
    for (int i = thread_id(); i < to.tiles * words; i += thread_count()) {
        uint32_t *tile = (uint32_t *)to.tile(strip, i / words);
        const int first = i / words * TILE_COLUMNS, own = i % words;
        if (own < code_words) {
            const int word = own / 4, t = own % 4;
            tile[(word / 2 * WARP + 4 * quad + t) * 4 + word % 2 * 2 + side] =
                row.word(first + 4 * t, word, scale);
        } else {
            const int word = own - code_words;
            tile[row.layout.heads_at() / 4 + (8 * word + quad) * 2 + side] =
                row.head_word(first, word);
        }
    }
}

void send(Gpu &gpu, uint8_t *to, const uint8_t *from, size_t bytes) {
    auto &slot = gpu.ring.slots[gpu.ring.next];
    gpu.ring.next = (gpu.ring.next + 1) % UploadRing::SLOTS;
    must(cudaEventSynchronize(slot.drained.get()));
    memcpy(slot.memory.get(), from, bytes);
    gpu.copy(to, slot.memory.get(), bytes, cudaMemcpyHostToDevice);
    must(cudaEventRecord(slot.drained.get(), gpu.stream()));
}

} // namespace

Matrix::Matrix(const lb_tensor &tensor)
    : data((uint8_t *)tensor.data),
      row_scales(has_row_scales(tensor.shape.type) ? (float *)(data + tiled_bytes(tensor.shape))
                                                   : nullptr),
      tiles(ceil_div(tensor.shape.columns, TILE_COLUMNS)),
      tile_bytes(layout_of(tensor.shape.type).bytes()) {}

size_t tensor_bytes(const lb_shape &shape) {
    const size_t scales = has_row_scales(shape.type) ? padded_rows(shape) * sizeof(float) : 0;
    return round_up(shape.is_vector ? shape.columns * sizeof(float) : tiled_bytes(shape) + scales,
                    256);
}

void open_ring(UploadRing &ring) {
    ring.landing = device_memory(UploadRing::BYTES);
    for (auto &slot : ring.slots) {
        slot.memory = pinned_memory(UploadRing::BYTES);
        cudaEvent_t event;
        must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
        slot.drained.reset(event);
    }
}

void upload(Gpu &gpu, const lb_tensor &tensor, int first_row, int rows, const uint8_t *data) {
    const lb_shape &shape = tensor.shape;
    const size_t each = row_bytes(shape.type, shape.columns), total = each * rows;
    const size_t piece = shape.is_vector ? UploadRing::BYTES : UploadRing::BYTES / each * each;
    uint8_t *landing = gpu.ring.landing.get();
    for (size_t done = 0; done < total; done += piece) {
        const size_t bytes = std::min(piece, total - done);
        send(gpu, shape.is_vector ? (uint8_t *)tensor.data + done : landing, data + done, bytes);
        if (shape.is_vector) continue;
        const int threads = WARP * imin(8, ceil_div(shape.columns, TILE_COLUMNS));
        gpu.launch(repack, {(unsigned)(bytes / each), threads, threads / WARP * sizeof(uint32_t)},
                   Matrix(tensor), first_row + (int)(done / each),
                   PlainRow{landing, shape.type, shape.columns, layout_of(shape.type)}, each);
    }
}
