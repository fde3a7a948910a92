// Integer helpers that all kernels share.
#pragma once

#include <encodings.cuh>

__device__ constexpr int floor_div(int a, int b) { return a / b - (a % b < 0); }
__device__ constexpr int ceil_div(int a, int b) { return floor_div(a + b - 1, b); }
__device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

// Whether 0 <= index < extent.
__device__ inline bool within(int index, int extent) { return unsigned(index) < unsigned(extent); }

// A divisor that is known only at run time. Division by it is a multiplication, exact below 2 ** 31.
struct Divisor {
    unsigned value, reciprocal, shift;  // The reciprocal is 2 ** shift / value, rounded up.
};

// Turns a linear index into coordinates, the innermost first, as the digits of a mixed-radix number.
struct Digits {
    unsigned rest;

    __device__ int take(unsigned base) {
        const int digit = rest % base;
        rest /= base;
        return digit;
    }

    __device__ int take(const Divisor& base) {
        const unsigned whole = rest;
        rest = (unsigned long long)whole * base.reciprocal >> base.shift;
        return whole - rest * base.value;
    }
};

// Loads one element as a float32, or gives 0 if it is not `inside` its tensor.
template <typename T>
__device__ inline float value_of(const T* element, bool inside = true, int zero_point = 0) {
    float value;
    load<1>(&value, element, inside, zero_point);
    return value;
}
