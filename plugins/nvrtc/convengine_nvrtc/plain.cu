// A pass of any size (see any_size.cuh) as plain sums on the CUDA cores, for groups with very few channels.
//
// A thread computes POSITIONS outputs of one channel. With CHANNELS_INNERMOST these are neighbours, and a
// warp spans channels. Otherwise a warp's threads take neighbouring positions.

#include "any_size.cuh"

using Arguments = Pass;

extern "C" __global__ void __launch_bounds__(THREADS) convolve(const __grid_constant__ Arguments a) {
    const Divisor &channels = a.cuts[0], &parts = a.cuts[1];
    Digits thread{blockIdx.x * THREADS + threadIdx.x};
    const int inner = thread.take(CHANNELS_INNERMOST ? channels : parts);
    const int outer = thread.take(CHANNELS_INNERMOST ? parts : channels);
    const int channel = CHANNELS_INNERMOST ? inner : outer, part = CHANNELS_INNERMOST ? outer : inner;
    unsigned phases = 1;
    UNROLL (i, AXES) phases *= TRANSPOSED ? a.axes[i].stride : 1;
    __shared__ Table table;
    a.encodings.share(table, a.encodings.fetch());
    if (kQuantized) __syncthreads();
    await_earlier_kernels();
    if (thread.rest >= phases) return;

    const Phase phase(a, thread);
    const auto position = [&](int i) {
        return Position(a, CHANNELS_INNERMOST ? part * POSITIONS + i : i * parts.value + part);
    };
    Digits group{unsigned(channel)};
    const int output = group.take(a.outputs);
    const Filter filter(a, group.rest, output);
    Window windows[POSITIONS];
    UNROLL (i, POSITIONS) windows[i] = Window(a, phase, position(i), group.rest);

    const float bias = bias_of(a, channel), factor = factor_of(a, channel);
    float sums[POSITIONS] = {};
#pragma unroll 3
    for (int number = 0; number < a.terms; ++number) {
        const Term term(a, phase, number);
        const float weight = value_of(filter.address(term), term.exists);
        UNROLL (i, POSITIONS)
            sums[i] += weight * value_of(windows[i].address(term), windows[i].holds(a, term),
                                         a.encodings.x_zero_point);
    }
    UNROLL (i, POSITIONS) {
        const float value = a.encodings.rounded(sums[i] * factor + bias, table);
        Destination(a, phase, position(i)).write<1>(a, channel, 1, false, &value);
    }
}
