// result[a, g, b, f] = sum over k of left[a, g, k, f] * right[b, g, k, f], in complex numbers of REAL.
// Axis f is dense in all three. A thread takes one element of the result.

#include <numbers.cuh>

using Complex = Packet<REAL, 2>;

// The kernel's parameter, as spectra.py packs it.
struct Arguments {
    Complex* address[3];  // Result, left and right.
    long long shape[4], terms;
    long long stride[3][3];  // In complex numbers.
    double right_sign;       // -1 conjugates the right factor.
};

extern "C" __global__ void multiply(const Arguments a) {
    long long rest = (long long)blockIdx.x * blockDim.x + threadIdx.x, at[4];
#pragma unroll
    for (int axis = 3; axis >= 0; --axis) {
        at[axis] = rest % a.shape[axis];
        rest /= a.shape[axis];
    }
    await_earlier_kernels();
    if (rest) return;
    const auto element = [&](int operand, long long first, long long third) -> Complex& {
        const long long* stride = a.stride[operand];
        return a.address[operand][first * stride[0] + at[1] * stride[1] + third * stride[2] + at[3]];
    };
    Complex sum = {};
    for (long long k = 0; k < a.terms; ++k) {
        const Complex left = element(1, at[0], k), right = element(2, at[2], k);
        const REAL imaginary = right.lane[1] * REAL(a.right_sign);
        sum.lane[0] += left.lane[0] * right.lane[0] - left.lane[1] * imaginary;
        sum.lane[1] += left.lane[0] * imaginary + left.lane[1] * right.lane[0];
    }
    element(0, at[0], at[2]) = sum;
}
