// A layer norm, a softmax or a reduction of each of [rows, dense columns].
//
// TEAM threads share a row, and read it in vectors of LANES. Each holds HELD of those in registers, so that
// memory is read once. Rows that are longer still are read again for each pass, if not FITS.

#include <folds.cuh>

enum class Kind { layer_norm, softmax, log_softmax, reduce };

// The kernel's parameter, as reductions.py packs it.
struct Arguments {
    RESULT* result;
    const ELEMENT* source;
    const MATH *scale, *shift;
    long long rows, columns, result_stride, source_stride;
    double epsilon;
    Finish finish;
};

// One thread's share of a row.
struct Share {
    const ELEMENT* row;
    long long columns;
    MATH held[HELD][LANES];

    __device__ static int column(int i) { return (i * TEAM + threadIdx.x % TEAM) * LANES; }

    __device__ void read(long long start) {
        UNROLL (i, HELD) load<LANES>(held[i], row + start + column(i), start + column(i) < columns);
    }

    // Calls `visit(values, column)` for each of its vectors.
    template <typename Visit>
    __device__ void each(Visit visit) {
        for (long long start = 0; start < (FITS ? 1 : columns); start += HELD * TEAM * LANES) {
            if (!FITS) read(start);
            UNROLL (i, HELD)
                if (start + column(i) < columns) visit(held[i], start + column(i));
        }
    }

    // The fold of a function of the whole row's values.
    template <typename F, typename Function>
    __device__ MATH fold(Function function) {
        MATH total = F::start();
        each([&](const MATH(&values)[LANES], long long) {
            MATH part = function(values[0]);
            UNROLL (i, LANES - 1) part = F::join(part, function(values[i + 1]));
            total = F::join(total, part);
        });
        return fold_team<TEAM, F>(total);
    }
};

// Writes a function of each of the share's values to its row, which a layer norm then scales and shifts.
template <typename Function>
__device__ inline void write(const Arguments& a, Share& share, RESULT* row, Function function) {
    share.each([&](const MATH(&values)[LANES], long long column) {
        MATH results[LANES];
        UNROLL (i, LANES) results[i] = function(values[i]);
        if constexpr (Kind::KIND == Kind::layer_norm) {
            MATH scales[LANES], shifts[LANES];
            load<LANES>(scales, a.scale + column), load<LANES>(shifts, a.shift + column);
            UNROLL (i, LANES) results[i] = results[i] * scales[i] + shifts[i];
        }
        store<LANES>(row + column, results);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) normalise(const Arguments a) {
    // A team past the end repeats the last row, since its warp needs all its lanes.
    const long long number = (long long)blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM;
    const bool exists = number < a.rows;
    Share share{a.source + (exists ? number : a.rows - 1) * a.source_stride, a.columns};
    RESULT* const result = a.result + number * a.result_stride;
    constexpr Kind kind = Kind::KIND;
    if (const int column = 32 * threadIdx.x; kind == Kind::layer_norm && column < a.columns)
        prefetch_constant(a.scale + column), prefetch_constant(a.shift + column);
    await_earlier_kernels();
    if (FITS) share.read(0);

    if constexpr (kind == Kind::layer_norm) {
        // About the first element, so that a large mean costs no digits.
        MATH pivot;
        load<1>(&pivot, share.row);
        const MATH share_of_one = a.finish.factor;
        const MATH mean = share.fold<Sum>([&](MATH x) { return x - pivot; }) * share_of_one;
        const auto centred = [&](MATH x) { return x - pivot - mean; };
        const MATH variance = share.fold<Sum>([&](MATH x) { return centred(x) * centred(x); }) * share_of_one;
        const MATH factor = 1 / sqrt(variance + MATH(a.epsilon));
        if (exists) write(a, share, result, [&](MATH x) { return centred(x) * factor; });
    } else if constexpr (kind == Kind::reduce) {
        using F = Fold<FOLD>;
        const MATH total = a.finish(share.fold<F>([](MATH x) { return F::term(x); }));
        if (exists && threadIdx.x % TEAM == 0) store<1>(result, &total, a.finish.encoder);
    } else {
        const MATH top = share.fold<Fold<Map::none, Combine::max>>([](MATH x) { return x; });
        const MATH total = share.fold<Sum>([&](MATH x) { return exp(x - top); });
        const MATH last = kind == Kind::softmax ? 1 / total : log(total);
        if (exists)
            write(a, share, result,
                  [&](MATH x) { return kind == Kind::softmax ? exp(x - top) * last : x - top - last; });
    }
}
