// Pooling of dense [image, row, column, channel] tensors, and its gradient. A thread has LANES channels of
// one pixel of the result.
//
// The windows have TAPS, STRIDES and PADDING, each for rows and then columns. For a MAXIMUM, `gather` notes
// the tap that it took in a byte, and `spread` reads that.

#include <numbers.cuh>

constexpr int kTaps[] = {TAPS}, kStrides[] = {STRIDES}, kPadding[] = {PADDING};
constexpr int kHeight = kTaps[0], kWidth = kTaps[1], kDown = kStrides[0], kAcross = kStrides[1];
constexpr int kTop = kPadding[0], kLeft = kPadding[1];

using Choices = Packet<unsigned char, LANES>;

// The kernels' parameter, as windows.py packs it.
struct Arguments {
    const ELEMENT* source;
    ELEMENT* result;
    Choices* choices;
    int source_rows, source_columns, rows, columns, vectors, row_blocks;
    double factor;
};

// Where a thread writes.
struct Pixel {
    const Arguments& a;
    const unsigned line = blockIdx.x / a.row_blocks,
                   place = blockIdx.x % a.row_blocks * THREADS + threadIdx.x;
    const int image = line / a.rows, row = line % a.rows, column = place / a.vectors,
              vector = place % a.vectors;
    const long long own = (long long)line * a.columns * a.vectors + place;

    __device__ bool source_has(int y, int x) const {
        return unsigned(y) < a.source_rows && unsigned(x) < a.source_columns;
    }
    __device__ long long in_source(int y, int x) const {
        return (((long long)image * a.source_rows + y) * a.source_columns + x) * a.vectors + vector;
    }
};

// Each window's sum or maximum. As in PyTorch, the first of equal values wins, and the last NaN.
extern "C" __global__ void __launch_bounds__(THREADS) gather(const Arguments a) {
    const Pixel pixel{a};
    const int top = pixel.row * kDown - kTop, left = pixel.column * kAcross - kLeft;
    MATH totals[LANES];
    int taken[LANES];
    UNROLL (i, LANES)
        totals[i] = MAXIMUM ? -infinity() : 0,
        taken[i] = (top < 0 ? -top : 0) * kWidth + (left < 0 ? -left : 0);
    await_earlier_kernels();
    if (pixel.column >= a.columns) return;
    UNROLL (tap, kHeight * kWidth) {
        const int y = top + tap / kWidth, x = left + tap % kWidth;
        const bool inside = pixel.source_has(y, x);
        MATH values[LANES];
        load<LANES>(values, a.source + pixel.in_source(y, x) * LANES, inside);
        UNROLL (i, LANES)
            if (!MAXIMUM) totals[i] += values[i];
            else if (inside && (values[i] > totals[i] || values[i] != values[i]))
                totals[i] = values[i], taken[i] = tap;
    }
    Choices choices;
    UNROLL (i, LANES) choices.lane[i] = taken[i], totals[i] *= MAXIMUM ? 1 : MATH(a.factor);
    store<LANES>(a.result + pixel.own * LANES, totals);
    if (MAXIMUM) a.choices[pixel.own] = choices;
}

// The sum over the windows that hold each pixel, or that took it.
extern "C" __global__ void __launch_bounds__(THREADS) spread(const Arguments a) {
    const Pixel pixel{a};
    const int bottom = (pixel.row + kTop) / kDown, right = (pixel.column + kLeft) / kAcross;
    MATH totals[LANES] = {};
    await_earlier_kernels();
    if (pixel.column >= a.columns) return;
    UNROLL (up, (kHeight + kDown - 1) / kDown)
        UNROLL (back, (kWidth + kAcross - 1) / kAcross) {
            const int y = bottom - up, x = right - back;
            const int tap_row = pixel.row + kTop - y * kDown, tap_column = pixel.column + kLeft - x * kAcross;
            const bool inside = pixel.source_has(y, x) && tap_row < kHeight && tap_column < kWidth;
            MATH values[LANES];
            load<LANES>(values, a.source + pixel.in_source(y, x) * LANES, inside);
            const Choices choices = MAXIMUM && inside ? a.choices[pixel.in_source(y, x)] : Choices{};
            UNROLL (i, LANES)
                if (!MAXIMUM || choices.lane[i] == tap_row * kWidth + tap_column) totals[i] += values[i];
        }
    UNROLL (i, LANES) totals[i] *= MAXIMUM ? 1 : MATH(a.factor);
    store<LANES>(a.result + pixel.own * LANES, totals);
}
