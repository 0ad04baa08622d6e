/* The norms by themselves. Each encodes its result as it goes, if later ops multiply that. */
#include "cuda/norm.cuh"

#include "cuda/call.cuh"

namespace {

/* Each block normalises one group of one row. */
__global__ __launch_bounds__(1024) void normalize(Norm norm, Rows in, Rows out,
                                                  EncodedInput encoded) {
    const float *x = in[block_id()];
    float *y = out[block_id()];
    const float scale = norm.scale_in_block([&](int i) { return __ldg(x + i); }, shared<float>());
    for (int tile = warp_id(); tile < norm.tiles(); tile += warp_count())
        encode_tile(encoded, block_id(), tile, norm.width,
                    [&](int i) { return y[i] = norm.normalized(__ldg(x + i), scale, i); });
}

/* Each block takes one row. Every warp finds its mean, in the same order. */
__global__ __launch_bounds__(1024) void center_and_normalize(Norm norm, const float *biases,
                                                             Rows in, Rows out,
                                                             EncodedInput encoded) {
    const float *x = in[block_id()];
    float *y = out[block_id()];
    float sum = 0;
    for (int i = lane_id(); i < norm.width; i += WARP) sum += __ldg(x + i);
    const float mean = warp_reduce<WARP>(sum, Sum()) / (float)norm.width;
    const auto centered = [&](int i) { return __ldg(x + i) - mean; };
    const float scale = norm.scale_in_block(centered, shared<float>());
    for (int tile = warp_id(); tile < norm.tiles(); tile += warp_count())
        encode_tile(encoded, block_id(), tile, norm.width, [&](int i) {
            return y[i] = norm.normalized(centered(i), scale, i) + __ldg(biases + i);
        });
}

Grid grid_for(const Norm &norm, int blocks) {
    return {(unsigned)blocks, imin(norm.tiles(), WARP) * WARP, norm.tiles() * sizeof(float)};
}

} // namespace

void layer_norm(Call &ctx) {
    const Norm norm = norm_of(ctx.op);
    ctx.launch("center_and_normalize", center_and_normalize, grid_for(norm, ctx.rows), norm,
               ctx.vector(1), ctx.in[0], ctx.out[0], encodings_ahead(ctx));
}

void rms_norm(Call &ctx) {
    const Norm norm = norm_of(ctx.op);
    const int groups = ctx.in[0].width / norm.width;
    ctx.launch("normalize", normalize, grid_for(norm, ctx.rows * groups), norm,
               Rows{ctx.in[0].data, norm.width}, Rows{ctx.out[0].data, norm.width},
               groups == 1 ? encodings_ahead(ctx) : EncodedInput{});
}
