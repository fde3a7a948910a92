// A norm's backward pass: `sum_gradients`, `conclude` and `write_gradient`.
//
// Each pass adds a FIRST and a SECOND gradient of the result, and takes that back through the ACTIVATION or
// the MASK. The one that KEEPS it writes it out as the residual's. GROUPS says that the statistics depend on
// x. If they do not, x's gradient needs no sum, and one pass does all.

#include "derivatives.cuh"
#include "walk.cuh"

enum class Second { none, by_row, by_image };
enum Coefficient { kSlopes, kIntercepts };

// The sums of a gradient, and of its product with the centred x.
struct alignas(2 * sizeof(MATH)) Sums {
    MATH first, second;

    __device__ Sums operator+(const Sums& other) const {
        return {first + other.first, second + other.second};
    }
};

// The kernels' parameter. The addresses are the operands of a NormBackward, and the workspace.
struct Arguments {
    const ELEMENT* x;
    const MATH* statistics;
    const unsigned char* mask;
    const RESULT *dy, *second;
    const ELEMENT* addend;
    ELEMENT* dx;
    RESULT* residual_gradient;
    PARAMETER *scale_gradient, *shift_gradient;
    MATH* coefficients;  // Two planes, and then the partial sums.
    Cut cut;
    long long dy_stride, second_stride, image_rows;

    __device__ Sums* partials() const { return reinterpret_cast<Sums*>(coefficients + cut.at(2, 0, 0)); }
};

// What a pass reads of one row.
struct Inputs {
    Vector<ELEMENT> x, addend;
    Vector<RESULT> dy, second;
    unsigned bits;
};

template <bool ReadsX>
__device__ inline Inputs read_row(const Arguments& a, const Walk& walk, long long row) {
    Inputs inputs = {};
    if (ReadsX) inputs.x = fetch(a.x + walk.at(row));
    if (ADDEND) inputs.addend = fetch(a.addend + walk.at(row));
    if (FIRST) inputs.dy = fetch(a.dy + row * a.dy_stride + walk.channel);
    if (Second::SECOND != Second::none) {
        const long long index = Second::SECOND == Second::by_row ? row : row / a.image_rows;
        inputs.second = fetch(a.second + index * a.second_stride + walk.channel);
    }
    if (MASK) inputs.bits = a.mask[walk.in_mask(row)];
    return inputs;
}

// Computes the centred x, and the gradient of the activation's argument.
__device__ inline void go_back(const Arguments& a, const Walk& walk, const Normaliser& norm,
                               const Inputs& inputs, long long row, MATH (&centred)[LANES],
                               MATH (&gradients)[LANES]) {
    MATH seconds[LANES];
    load<LANES>(centred, inputs.x.lane), load<LANES>(gradients, inputs.dy.lane);
    load<LANES>(seconds, inputs.second.lane);
    UNROLL (i, LANES) {
        if (Second::SECOND != Second::none) gradients[i] += seconds[i];
        if (MASK && !(inputs.bits >> i & 1)) gradients[i] = 0;
        gradients[i] = differentiate<RESULT, MATH>(Activation::ACTIVATION, norm(centred[i], i), gradients[i],
                                                   a.cut.alpha, a.cut.beta);
        centred[i] -= norm.centres[i];
    }
    if (KEEPS) {
        store<LANES>(a.residual_gradient + walk.at(row), gradients);
        // The sums must be those of the rounded values, which the next pass reads.
        Vector<RESULT> rounded;
        store<LANES>(rounded.lane, gradients), load<LANES>(gradients, rounded.lane);
    }
}

// Writes x's gradient, with any ADDEND.
__device__ inline void write_row(const Arguments& a, const Walk& walk, const Inputs& inputs, long long row,
                                 MATH (&gradients)[LANES]) {
    MATH addends[LANES];
    load<LANES>(addends, inputs.addend.lane);
    if (ADDEND)
        UNROLL (i, LANES) gradients[i] += addends[i];
    store<LANES>(a.dx + walk.at(row), gradients);
}

#if SUMS

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) sum_gradients(const Arguments a) {
    const Walk walk{a.cut};
    Normaliser norm;
    Sums totals[LANES] = {};
    await_earlier_kernels();
    norm.load_from(walk, a.statistics);
    walk.each<true, BATCH>([&](long long row) { return read_row<READS_X>(a, walk, row); },
                           [&](const Inputs& inputs, long long row) {
                               MATH centred[LANES], gradients[LANES];
                               go_back(a, walk, norm, inputs, row, centred, gradients);
                               UNROLL (i, LANES) {
                                   totals[i] = totals[i] + Sums{gradients[i], gradients[i] * centred[i]};
                                   gradients[i] *= norm.factors[i];
                               }
                               if (!GROUPS) write_row(a, walk, inputs, row, gradients);
                           });
    walk.write_partials(a.partials(), totals);
}

// With n = (x - mean) / deviation, x's gradient is `factor * g - mean(factor * g) - n * mean(factor * g * n)`
// over its group. The warp's lanes form a team for each channel.
extern "C" __global__ void conclude(const Arguments a) {
    const Cut& cut = a.cut;
    const Group group{cut};
    int team = 32;
    while (team > 1 && team * cut.group_channels > 32) team /= 2;
    await_earlier_kernels();
    if (group.sample >= cut.samples) return;
    const auto statistic = [&](Plane plane, int channel) {
        return double(a.statistics[cut.at(plane, group.sample, channel)]);
    };
    const double remainder = statistic(kRemainders, group.first),
                 variance = statistic(kVariances, group.first);
    Moments weighted = {};
    for (int first = group.first; first < group.end; first += 32 / team) {
        const int own = first + group.lane / team, channel = lesser(own, group.end - 1);
        const long long index = cut.at(0, group.sample, channel);
        const double factor = statistic(kFactors, channel), own_variance = statistic(kVariances, channel);
        Moments total = sum_of(a.partials() + index * cut.spans, group.lane % team, cut.spans, team);
        for (int gap = team / 2; gap; gap /= 2) total = total + of_lane_across(total, gap);
        if (own != channel || group.lane % team) continue;
        total.second = (total.second - remainder * total.first) * rsqrt(own_variance + cut.epsilon);
        const MATH of_shift = total.first, of_scale = total.second;
        if (a.shift_gradient) store<1>(a.shift_gradient + index, &of_shift);
        if (a.scale_gradient) store<1>(a.scale_gradient + index, &of_scale);
        weighted = weighted + Moments{factor * total.first, factor * total.second};
    }
    if (!GROUPS) return;
    weighted = fold_team<32, Sum>(weighted);
    const double slope = -rsqrt(variance + cut.epsilon) * weighted.second / group.count;
    for (int channel = group.first + group.lane; channel < group.end; channel += 32) {
        a.coefficients[cut.at(kSlopes, group.sample, channel)] = slope;
        a.coefficients[cut.at(kIntercepts, group.sample, channel)] =
            -weighted.first / group.count - remainder * slope;
    }
}

#else

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) write_gradient(const Arguments a) {
    const Walk walk{a.cut};
    Normaliser norm;
    MATH slopes[LANES], intercepts[LANES];
    await_earlier_kernels();
    norm.load_from(walk, a.statistics);
    if (GROUPS)
        walk.load_plane(slopes, a.coefficients, kSlopes),
            walk.load_plane(intercepts, a.coefficients, kIntercepts);
    walk.each<false, BATCH>([&](long long row) { return read_row<READS_X>(a, walk, row); },
                            [&](const Inputs& inputs, long long row) {
                                MATH centred[LANES], gradients[LANES];
                                go_back(a, walk, norm, inputs, row, centred, gradients);
                                UNROLL (i, LANES) {
                                    gradients[i] *= norm.factors[i];
                                    if (GROUPS) gradients[i] += centred[i] * slopes[i] + intercepts[i];
                                }
                                write_row(a, walk, inputs, row, gradients);
                            });
}

#endif
