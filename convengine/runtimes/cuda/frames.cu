// Overlap-add: sums overlapping frames on RANK axes, in the type REAL and with any strides. A thread takes
// one element of the result, and adds the frames that cover it in a fixed order.

#include <numbers.cuh>

// The geometry and strides of one axis of the result, and of the frames along it.
struct Axis {
    long long extent, result_step;
    long long start, hop;  // The first frame's index, which is at most 0, and the distance between frames.
    long long frames, frame_step;
    long long length, tap_step;
};

// The kernel's parameter, as frames.py packs it.
struct Arguments {
    REAL* result;
    const REAL* frames;
    Axis axis[RANK];
};

// Sums the frames that cover the element `at`, over the axes from `index` on.
template <int index>
__device__ REAL sum(const Arguments& a, const long long (&at)[RANK], long long offset) {
    if constexpr (index == RANK) {
        return a.frames[offset];
    } else {
        const Axis& axis = a.axis[index];
        const long long from_start = at[index] - axis.start, latest = from_start / axis.hop;
        long long frame = latest < axis.frames ? latest : axis.frames - 1;
        REAL total = 0;
        for (long long tap = from_start - frame * axis.hop; frame >= 0 && tap < axis.length;
             --frame, tap += axis.hop)
            total += sum<index + 1>(a, at, offset + frame * axis.frame_step + tap * axis.tap_step);
        return total;
    }
}

extern "C" __global__ void add_frames(const Arguments a) {
    long long rest = (long long)blockIdx.x * blockDim.x + threadIdx.x, at[RANK], offset = 0;
#pragma unroll
    for (int index = RANK - 1; index >= 0; --index) {
        at[index] = rest % a.axis[index].extent;
        rest /= a.axis[index].extent;
        offset += at[index] * a.axis[index].result_step;
    }
    await_earlier_kernels();
    if (!rest) a.result[offset] = sum<0>(a, at, 0);
}
