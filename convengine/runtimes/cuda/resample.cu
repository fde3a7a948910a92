// Pooling, resizing and padding: a weighted sum, or with IS_MAX the maximum, over the taps of three axes.
//
// The grid's three coordinates (see grid.cuh) are the result's indices on those axes, which a thread's lanes
// share. TAPS are their numbers of taps, with 0 for one that is too large to unroll.

#include <formula.cuh>
#include <grid.cuh>

using Source = Operand<kFirstSource, SOURCE0>;
constexpr bool kReadsBytes = sizeof(Source::Element) == 1;

struct alignas(2 * sizeof(MATH)) Tap {
    int index;  // Negative if there is none.
    MATH weight;
};

// The kernel's parameter, as resample.py packs it.
struct Arguments {
    Grid grid;
    const Tap* tables[3];  // Each is [index, tap].
    long long taps[3], stride[3];
    double blank;          // For a result in integers, it is in the source's units.
    Encoder encoder;       // A result in floats is multiplied by its factor too.
    long long zero_point;  // The source's.
};

// Calls `visit(offset, weight, exists)` for each combination of taps on the axes from `axis` on.
template <int axis = 0, typename Visit>
__device__ __forceinline__ void each_tap(const Arguments& a, const Tap* const (&rows)[3], Index offset,
                                         MATH weight, bool exists, Visit visit) {
    if constexpr (axis == 3) {
        visit(offset, weight, exists);
    } else {
        constexpr int kTaps[] = {TAPS}, kUnrolled = kTaps[axis] ? kTaps[axis] : axis == 2 ? 4 : 1;
#pragma unroll kUnrolled
        for (int i = 0; i < (kTaps[axis] ? kTaps[axis] : a.taps[axis]); ++i) {
            const Tap tap = rows[axis][i];
            each_tap<axis + 1>(a, rows, offset + tap.index * Index(a.stride[axis]), weight * tap.weight,
                               exists && tap.index >= 0, visit);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) resample(const Arguments a) {
    const Unsigned number = (Unsigned)blockIdx.x * THREADS + threadIdx.x;
    const bool is_inside = number < (Unsigned)a.grid.count;
    const Position position(a.grid, is_inside ? number : 0);
    const Tap* rows[3];
    UNROLL (axis, 3) {
        rows[axis] = a.tables[axis] + position.sum(a.grid, kFirstCoordinate + axis) * a.taps[axis];
        if (threadIdx.x % 32 == 0) prefetch_constant(rows[axis]);
    }
    await_earlier_kernels();
    if (!is_inside) return;

    const auto* const first = Source::at(a.grid, position);
    MATH totals[LANES];
    UNROLL (i, LANES) totals[i] = IS_MAX ? -infinity() : 0;
    bool has_tap = false;
    each_tap(a, rows, 0, 1, true, [&](Index offset, MATH weight, bool exists) {
        MATH values[LANES];
        Source::read(values, a.grid, first + offset, [&](int) { return exists; }, a.zero_point);
        has_tap |= exists;
        UNROLL (i, LANES)
            if (!IS_MAX) totals[i] += weight * values[i];
            else if (exists)
                totals[i] = kReadsBytes ? fmax(totals[i], values[i]) : larger(totals[i], values[i]);
    });
    if (kReadsBytes && sizeof(Result::Element) > 1)
        UNROLL (i, LANES) totals[i] *= a.encoder.factor;
    UNROLL (i, LANES) totals[i] = has_tap ? totals[i] : MATH(a.blank);
    store<LANES>(Result::at(a.grid, position), totals, a.encoder);
}
