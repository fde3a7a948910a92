// A norm's forward pass with its RESIDUAL and ACTIVATION: `sum_moments`, `conclude` and `normalise`.
//
// With GIVEN statistics only the last runs. With a MASK, it notes which results a ReLU has let through.

#include "walk.cuh"

// The kernels' parameter. The addresses are the operands of a NormForward, and the workspace.
struct Arguments {
    const ELEMENT* x;
    const PARAMETER *scale, *shift;
    const RESULT* residual;
    PARAMETER *running_mean, *running_variance;
    RESULT* y;
    MATH* statistics;
    unsigned char* mask;
    Moments* partials;
    Cut cut;
    double momentum;
    int scale_stride, shift_stride;  // From one sample to the next.
};

template <typename T>
__device__ inline MATH value_or(const T* values, long long index, MATH otherwise) {
    if (values) load<1>(&otherwise, values + index);
    return otherwise;
}

#if !GIVEN

// What a group's moments are about. Only for elements of float64 has that type too few digits to spare.
__device__ inline double pivot_of(const Arguments& a, long long sample, int channel) {
    const int first = channel - channel % a.cut.group_channels;
    return sizeof(MATH) == 8 ? value_or(a.x, sample * a.cut.rows * a.cut.channels + first, 0) : 0;
}

// A thread sums about its own first values, so that a large mean costs no digits, and only then in float64.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) sum_moments(const Arguments a) {
    const Walk walk{a.cut};
    MATH own[LANES] = {}, sums[LANES] = {}, squares[LANES] = {};
    int count = 0;
    await_earlier_kernels();
    walk.each<true, 2 * BATCH>([&](long long row) { return fetch(a.x + walk.at(row)); },
                               [&](const Vector<ELEMENT>& x, long long) {
                                   MATH values[LANES];
                                   load<LANES>(values, x.lane);
                                   UNROLL (i, LANES) {
                                       own[i] = count ? own[i] : values[i];
                                       const MATH gap = values[i] - own[i];
                                       sums[i] += gap, squares[i] += gap * gap;
                                   }
                                   ++count;
                               });
    Moments totals[LANES];
    UNROLL (i, LANES) {
        const double pivot = count ? pivot_of(a, walk.sample, walk.channel + i) : 0;
        totals[i] = Moments{sums[i], squares[i]}.moved(own[i] - pivot, count);
    }
    walk.write_partials(a.partials, totals);
}

// Writes the statistics, and moves the running ones towards them.
extern "C" __global__ void conclude(const Arguments a) {
    const Cut& cut = a.cut;
    const Group group{cut};
    await_earlier_kernels();
    if (group.sample >= cut.samples) return;
    int channel = group.first + group.lane;
    MATH scale, shift;
    const auto load_parameters = [&] {
        if (channel < group.end) scale = value_or(a.scale, channel, 1), shift = value_or(a.shift, channel, 0);
    };
    load_parameters();
    const double old_mean = value_or(a.running_mean, group.first, 0),
                 old_variance = value_or(a.running_variance, group.first, 0);
    const double pivot = pivot_of(a, group.sample, group.first);
    const Moments* const partials = a.partials + cut.at(0, group.sample, group.first) * cut.spans;
    const Moments total =
        fold_team<32, Sum>(sum_of(partials, group.lane, cut.group_channels * cut.spans, 32));

    const double gap = total.first / group.count,
                 variance = larger(total.second / group.count - gap * gap, 0.0);
    const MATH centre = pivot + gap;
    const double remainder = pivot - centre + gap, inverse = rsqrt(variance + cut.epsilon);
    for (; channel < group.end; channel += 32, load_parameters()) {
        const MATH factor = scale * inverse;
        const MATH values[] = {centre, factor, MATH(shift - remainder * factor), MATH(remainder),
                               MATH(variance)};
        UNROLL (plane, 5) a.statistics[cut.at(plane, group.sample, channel)] = values[plane];
    }
    if (a.running_mean && !group.lane) {
        const auto moved = [&](double old, double now) {
            return MATH((1 - a.momentum) * old + a.momentum * now);
        };
        const MATH mean = moved(old_mean, pivot + gap),
                   unbiased = moved(old_variance, variance * group.count / (group.count - 1));
        store<1>(a.running_mean + group.first, &mean), store<1>(a.running_variance + group.first, &unbiased);
    }
}

#endif

// Reads the given statistics. One thread for each writes them as planes, for the backward pass.
__device__ inline void load_given(const Arguments& a, const Walk& walk, Normaliser& norm) {
    MATH variances[LANES], zeros[LANES] = {};
    UNROLL (i, LANES) {
        norm.centres[i] = value_or(a.running_mean, walk.channel + i, 0);
        variances[i] = value_or(a.running_variance, walk.channel + i, 1);
        norm.factors[i] = value_or(a.scale, walk.sample * a.scale_stride + walk.channel + i, 1);
        if (a.running_variance) norm.factors[i] /= sqrt(variances[i] + MATH(a.cut.epsilon));
        norm.offsets[i] = value_or(a.shift, walk.sample * a.shift_stride + walk.channel + i, 0);
    }
    if (walk.span || walk.own_row) return;
    const auto plane = [&](Plane plane) { return a.statistics + a.cut.at(plane, walk.sample, walk.channel); };
    store<LANES>(plane(kCentres), norm.centres), store<LANES>(plane(kFactors), norm.factors);
    store<LANES>(plane(kOffsets), norm.offsets), store<LANES>(plane(kRemainders), zeros);
    store<LANES>(plane(kVariances), variances);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) normalise(const Arguments a) {
    struct Inputs {
        Vector<ELEMENT> x;
        Vector<RESULT> residual;
    };
    const Walk walk{a.cut};
    Normaliser norm;
    await_earlier_kernels();
    if (!walk.exists) return;
    if (GIVEN) load_given(a, walk, norm);
    else norm.load_from(walk, a.statistics);
    walk.each<false, BATCH>(
        [&](long long row) {
            return Inputs{fetch(a.x + walk.at(row)),
                          RESIDUAL ? fetch(a.residual + walk.at(row)) : Vector<RESULT>{}};
        },
        [&](const Inputs& inputs, long long row) {
            MATH values[LANES], residuals[LANES];
            load<LANES>(values, inputs.x.lane), load<LANES>(residuals, inputs.residual.lane);
            unsigned bits = 0;
            UNROLL (i, LANES) {
                const MATH argument = RESIDUAL ? norm(values[i], i) + residuals[i] : norm(values[i], i);
                bits |= !(argument <= 0) << i;
                values[i] =
                    activate_for<RESULT, MATH>(Activation::ACTIVATION, argument, a.cut.alpha, a.cut.beta);
            }
            store<LANES>(a.y + walk.at(row), values);
            if (MASK) a.mask[walk.in_mask(row)] = bits;
        });
}
