// What stands round cuDNN's convolution of int8, which knows no zero points and gives int32 sums. All tensors
// are dense, with their channels last and a multiple of 16 of them.
//
// `shift` copies x as int8, with its padding spelt out. `total` adds up each filter, and `finish` takes the
// zero point's share out of the sums, and applies the epilogue.

#include <encodings.cuh>

using Piece = Packet<unsigned, 4>;
using Result = OperandsOf<ELEMENT>::Result;
using Side = OperandsOf<ELEMENT>::Side;

constexpr unsigned kToSigned = (128 - kFlip<ELEMENT>)*kEachByte;

// The kernels' parameter, as integers.py packs it.
struct Arguments {
    const Piece *x, *w;
    Result* y;
    const float *bias, *w_scale;
    const Side* side;
    char* workspace;  // The copy of x comes first.
    long long sums_offset, totals_offset, bias_stride;
    unsigned pieces, height, width, padded_height, padded_width, top, left;  // A pixel of x has `pieces`.
    unsigned filter_pieces, channels, shifted_count, result_count;
    float alpha, beta;
    Encodings encodings;

    __device__ int* totals() const { return reinterpret_cast<int*>(workspace + totals_offset); }
};

__device__ inline unsigned thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A thread writes 16 channels.
extern "C" __global__ void shift(const Arguments a) {
    const unsigned number = thread_number(), pixel = number / a.pieces, row = pixel / a.padded_width;
    const unsigned x = pixel % a.padded_width - a.left, y = row % a.padded_height - a.top;
    const unsigned blank = repeated(a.encodings.x_zero_point), sample = row / a.padded_height;
    await_earlier_kernels();
    if (number >= a.shifted_count) return;
    Piece piece = {{blank, blank, blank, blank}};
    if (x < a.width && y < a.height)
        piece = a.x[((sample * a.height + y) * a.width + x) * a.pieces + number % a.pieces];
    UNROLL (i, 4) piece.lane[i] ^= kToSigned;
    reinterpret_cast<Piece*>(a.workspace)[number] = piece;
}

// A block of one warp takes a filter.
extern "C" __global__ void total(const Arguments a) {
    await_earlier_kernels();
    int sum = 0;
    for (unsigned i = threadIdx.x; i < a.filter_pieces; i += 32) {
        const Piece piece = a.w[blockIdx.x * a.filter_pieces + i];
        UNROLL (word, 4) sum = add_byte_products<false>(sum, kEachByte, piece.lane[word]);
    }
    UNROLL (bit, 5) sum += __shfl_xor_sync(~0u, sum, 1 << bit);
    if (threadIdx.x == 0) a.totals()[blockIdx.x] = sum * int8(a.encodings.x_zero_point ^ kToSigned);
}

// A thread writes 4 channels.
extern "C" __global__ void finish(const __grid_constant__ Arguments a) {
    __shared__ Table table;
    a.encodings.share(table, a.encodings.fetch());
    __syncthreads();
    const unsigned number = thread_number(), channel = number % (a.channels / 4) * 4;
    await_earlier_kernels();
    if (number >= a.result_count) return;
    int sums[4], totals[4];
    float values[4], sides[4];
    load<4>(sums, reinterpret_cast<const int*>(a.workspace + a.sums_offset) + 4ll * number);
    load<4>(totals, a.totals() + channel);
    load<4>(sides, a.side + 4ll * number, HAS_SIDE, a.encodings.side_zero_point);
    UNROLL (i, 4) {
        const float factor = a.encodings.unit * a.w_scale[channel + i];
        const float bias = HAS_BIAS ? a.bias[(channel + i) * a.bias_stride] : 0;
        float value = a.encodings.rounded((sums[i] - totals[i]) * factor + bias, table);
        if (HAS_SIDE) value += a.encodings.side_scale * sides[i];
        values[i] = activate_for<Result>(Activation::ACTIVATION, value, a.alpha, a.beta);
    }
    store_results<4>(a.encodings, a.y + 4ll * number, values);
}
