/* Weights travel in GGUF's layout, and the GPU repacks them into tiles. */
#include <algorithm>

#include "cuda/device.cuh"
#include "cuda/matmul/tiles.cuh"

namespace {

size_t padded_rows(const lb_shape &shape) { return round_up(shape.rows, TILE_ROWS); }

size_t tiled_bytes(const lb_shape &shape) {
    return padded_rows(shape) / TILE_ROWS * ceil_div(shape.columns, TILE_COLUMNS) *
           tile_layout(shape.type).bytes();
}

bool has_row_scales(int type) { return is_float(type) || header_bytes(type); }

struct GgufRow {
    const uint8_t *blocks;
    int type, columns;
    format traits; /* Device code cannot read FORMATS. */
    TileLayout layout;

    DEVICE const uint8_t *block(int column) const {
        return blocks + column / traits.columns * traits.bytes;
    }
    DEVICE float weight(int column) const {
        return column < columns ? float_weight(traits.code, block(column)) : 0;
    }
    DEVICE uint32_t code(int column) const {
        return column < columns ? code_of(type, block(column), column % traits.columns) : 0;
    }

    /* Returns one of a lane's words of codes, which are numbered through both planes. `first` is
     * the lane's first column in the tile. */
    DEVICE uint32_t code_word(int first, int index, HalfScale scale) const {
        const bool is_high = index >= 2 * layout.low_bits;
        const int width = is_high ? layout.high_bits : layout.low_bits;
        if (is_high) index -= 2 * layout.low_bits;
        if (width == 16) {
            const int column = first + index / 2 * 16 + index % 2 * 2;
            return scale.halves(weight(column), weight(column + 1), is_high);
        }
        const int shift = is_high ? layout.low_bits : 0;
        uint32_t word = 0;
        for (int bit = 0; bit < 32; bit += width) {
            const int quartet = (8 * index + bit % 8) / width;
            word |= (code(first + quartet * 16 + bit / 8) >> shift & ((1u << width) - 1)) << bit;
        }
        return word;
    }

    /* Returns a word of the scales of the tile that starts at column `first`. */
    DEVICE uint32_t scale_word(int first, int index) const {
        uint32_t word = 0;
        for (int i = 0; i < 4; i++) {
            const int at = 4 * index + i;
            const int column = at / traits.scale_bytes * traits.columns;
            if (column >= TILE_COLUMNS || first + column >= columns) continue;
            const int in_block = (traits.scales_at + at % traits.scale_bytes) % traits.bytes;
            word |= (uint32_t)block(first + column)[in_block] << 8 * i;
        }
        return word;
    }
};

/* Each thread block repacks one row. No word of a tile holds parts of two rows. */
__global__ void repack(Matrix to, int first_row, GgufRow row, size_t row_bytes) {
    const uint8_t *header = row.blocks + block_id() * row_bytes;
    row.blocks = header + row.traits.header_bytes;
    uint32_t max_magnitude = 0;
    if (row.layout.low_bits == 16) /* The weights become halves. */
        for (int i = thread_id(); i < row.columns; i += thread_count())
            max_magnitude = Max()(max_magnitude, magnitude(row.weight(i)));
    const HalfScale scale(block_reduce(max_magnitude, Max(), shared<uint32_t>()));

    const int index = first_row + block_id();
    const int strip = index / TILE_ROWS;
    const int quad = index % 8;
    const int side = index / 8 % 2;
    if (to.row_scales && thread_id() == 0) {
        float row_scale = row.layout.low_bits == 16 ? scale.scale() : 1;
        if (row.traits.header_bytes) row_scale = *(const float *)header;
        to.row_scales[index] = row.traits.code == CODE_E4M3 ? row_scale * E4M3_AS_HALF : row_scale;
    }

    const int code_words = 8 * (row.layout.low_bits + row.layout.high_bits);
    const int words = code_words + row.layout.scale_words; /* of this row in a tile */
    for (int i = thread_id(); i < to.tiles * words; i += thread_count()) {
        uint32_t *tile = (uint32_t *)to.tile(strip, i / words);
        const int first = i / words * TILE_COLUMNS;
        const int in_tile = i % words;
        if (in_tile < code_words) {
            const int word = in_tile / 4;
            const int t = in_tile % 4;
            tile[(word / 2 * WARP + 4 * quad + t) * 4 + word % 2 * 2 + side] =
                row.code_word(first + 4 * t, word, scale);
        } else {
            const int word = in_tile - code_words;
            tile[row.layout.scales_at() / 4 + (8 * word + quad) * 2 + side] =
                row.scale_word(first, word);
        }
    }
}

/* Copies to the device through the next pinned buffer of the ring. */
void send(Gpu &gpu, uint8_t *to, const uint8_t *from, size_t bytes) {
    auto &buffer = gpu.ring.slots[gpu.ring.next];
    gpu.ring.next = (gpu.ring.next + 1) % UploadRing::SLOTS;
    must(cudaEventSynchronize(buffer.drained.get()));
    memcpy(buffer.memory.get(), from, bytes);
    gpu.copy(to, buffer.memory.get(), bytes, cudaMemcpyHostToDevice);
    must(cudaEventRecord(buffer.drained.get(), gpu.stream()));
}

void upload_vector(Gpu &gpu, const lb_tensor &tensor, const uint8_t *data) {
    const size_t total = tensor.shape.columns * sizeof(float);
    for (size_t done = 0; done < total; done += UploadRing::BYTES)
        send(gpu, (uint8_t *)tensor.data + done, data + done,
             std::min(UploadRing::BYTES, total - done));
}

void upload_matrix(Gpu &gpu, const lb_tensor &tensor, int first_row, int rows,
                   const uint8_t *data) {
    const lb_shape &shape = tensor.shape;
    const size_t bytes_per_row = row_bytes(shape.type, shape.columns);
    const int piece_rows = (int)(UploadRing::BYTES / bytes_per_row);
    const int threads = WARP * imin(8, ceil_div(shape.columns, TILE_COLUMNS));
    uint8_t *landing = gpu.ring.landing.get();
    const GgufRow row = {landing, shape.type, shape.columns, FORMATS[shape.type],
                         tile_layout(shape.type)};
    for (int done = 0; done < rows; done += piece_rows) {
        const int count = imin(piece_rows, rows - done);
        send(gpu, landing, data + done * bytes_per_row, count * bytes_per_row);
        gpu.launch(repack, {(unsigned)count, threads, threads / WARP * sizeof(uint32_t)},
                   Matrix(tensor), first_row + done, row, bytes_per_row);
    }
}

/* Repacking scatters single words, which would crawl across the bus. So the strips of an offloaded
 * tensor are repacked on the device, and then copied to the host. */
void upload_and_bring_back(Gpu &gpu, const lb_tensor &tensor, int first_row, int rows,
                           const uint8_t *data) {
    lb_tensor piece = tensor;
    piece.data = gpu.ring.tiled.get();
    piece.shape.rows = TILE_ROWS;
    const int piece_rows = (int)(UploadRing::BYTES / cuda_tensor_bytes(&piece.shape)) * TILE_ROWS;
    if (!piece_rows) throw Refusal("the experts' rows are too long to offload");

    const Matrix on_host(tensor);
    const size_t bytes_per_row = row_bytes(tensor.shape.type, tensor.shape.columns);
    for (int done = 0; done < rows; done += piece_rows) {
        piece.shape.rows = imin(piece_rows, rows - done);
        upload_matrix(gpu, piece, 0, piece.shape.rows, data + done * bytes_per_row);
        const Matrix tiled(piece);
        const int row = first_row + done;
        gpu.copy(on_host.tile(row / TILE_ROWS, 0), tiled.data, tiled_bytes(piece.shape),
                 cudaMemcpyDeviceToHost);
        if (tiled.row_scales)
            gpu.copy(on_host.row_scales + row, tiled.row_scales, piece.shape.rows * sizeof(float),
                     cudaMemcpyDeviceToHost);
    }
}

} // namespace

Matrix::Matrix(const lb_tensor &tensor)
    : data((uint8_t *)tensor.data),
      row_scales(has_row_scales(tensor.shape.type) ? (float *)(data + tiled_bytes(tensor.shape))
                                                   : nullptr),
      tiles(ceil_div(tensor.shape.columns, TILE_COLUMNS)),
      tile_bytes(tile_layout(tensor.shape.type).bytes()) {}

void open_ring(UploadRing &ring) {
    ring.landing = device_memory(UploadRing::BYTES);
    ring.tiled = device_memory(UploadRing::BYTES);
    for (auto &buffer : ring.slots) {
        buffer.memory = pinned_memory(UploadRing::BYTES);
        buffer.drained = sync_event();
    }
}

void upload(Gpu &gpu, const lb_tensor &tensor, int first_row, int rows, const uint8_t *data) {
    if (tensor.shape.is_vector) upload_vector(gpu, tensor, data);
    else if (tensor.shape.is_offloaded) upload_and_bring_back(gpu, tensor, first_row, rows, data);
    else upload_matrix(gpu, tensor, first_row, rows, data);
}
