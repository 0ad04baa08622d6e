/* The RMS norm by itself. It encodes its result as it goes, if later ops multiply that. */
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

} // namespace

void rms_norm(Call &ctx) {
    const Norm norm = norm_of(ctx.op);
    const int groups = ctx.in[0].width / norm.width;
    const int warps = imin(norm.tiles(), WARP);
    ctx.launch("normalize", normalize,
               {(unsigned)ctx.rows * groups, warps * WARP, norm.tiles() * sizeof(float)}, norm,
               Rows{ctx.in[0].data, norm.width}, Rows{ctx.out[0].data, norm.width},
               groups == 1 ? encodings_ahead(ctx) : EncodedInput{});
}
