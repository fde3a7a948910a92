// The element types, loads and stores that convert them, and the activations.
#pragma once

#include <ptx.cuh>

// A fully unrolled loop over a constant range, so that the arrays that it indexes stay in registers.
#define UNROLL(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

using float64 = double;
using float32 = float;
using int8 = signed char;
using uint8 = unsigned char;

// An IEEE half-precision number. Both 16-bit types convert in pairs, as the low and high half of a word.
struct float16 {
    unsigned short bits;
    __device__ static float low(unsigned word) { return half_to_float(word); }
    __device__ static float high(unsigned word) { return half_to_float(word >> 16); }
    __device__ static unsigned pair(float low, float high) { return round_to_halves(low, high); }
};

// A bfloat16 number, which is the high half of a float32.
struct bfloat16 {
    unsigned short bits;
    __device__ static float low(unsigned word) { return __uint_as_float(word << 16); }
    __device__ static float high(unsigned word) { return __uint_as_float(word & 0xffff0000); }
    __device__ static unsigned pair(float low, float high) { return round_to_bfloats(low, high); }
};

__device__ inline float infinity() { return __uint_as_float(0x7f800000); }

// Has the first blocks ask for a constant that many will read. If all did, they would queue at its line.
__device__ inline void prefetch_constant(const void* address) {
    if (blockIdx.x < 128) prefetch(address);
}

// An aligned vector of N elements, which one instruction moves if it has at most 16 bytes. N is a power of
// two.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packet {
    T lane[N];
};

// An unsigned integer of so many bytes, or of four.
template <int Count>
struct WordOf {
    using type = unsigned;
};
template <>
struct WordOf<2> {
    using type = unsigned short;
};
template <>
struct WordOf<1> {
    using type = unsigned char;
};

// So many bytes, in as few registers as hold them.
template <int Count>
using Bytes = Packet<typename WordOf<Count>::type, (Count + 3) / 4>;

// A float32 that is this plus a small number holds it as a whole one, in its lowest bits.
constexpr float kWhole = 3 << 22;
constexpr unsigned kWholeBits = 0x4b400000, kEachByte = 0x01010101;

// What turns an int8 into the uint8 of the same rank, as a sum or as a flip of its top bit. Otherwise 0.
template <typename T>
constexpr int kFlip = 0;
template <>
constexpr int kFlip<int8> = 128;

// A word of four such bytes.
__device__ inline unsigned repeated(int byte) { return (byte & 255) * kEachByte; }

// Loads and converts N contiguous elements, or gives zeros if they are not `inside` their tensor. They must
// be aligned as their Packet is. Integers have their zero point taken away.
template <int N, typename Math, typename T>
__device__ inline void load(Math* values, const T* from, bool inside = true, int zero_point = 0) {
    if constexpr (sizeof(T) == 1) {
        Bytes<N> words;
        UNROLL (i, (N + 3) / 4) words.lane[i] = repeated(zero_point);
        if (inside) words = *reinterpret_cast<const Bytes<N>*>(from);
        const float origin = __uint_as_float(kWholeBits + kFlip<T> + zero_point);
        UNROLL (i, N) {  // A conversion would take four times as long.
            const unsigned word = words.lane[i / 4] ^ kFlip<T> * kEachByte;
            values[i] = __uint_as_float(__byte_perm(word, kWholeBits, 0x7650 + i % 4)) - origin;
        }
    } else if constexpr (sizeof(T) != 2) {
        Packet<T, N> packet = {};
        if (inside) packet = *reinterpret_cast<const Packet<T, N>*>(from);
        UNROLL (i, N) values[i] = packet.lane[i];
    } else if constexpr (N == 1) {
        values[0] = T::low(inside ? from->bits : 0);
    } else {
        Packet<unsigned, N / 2> words = {};
        if (inside) words = *reinterpret_cast<const Packet<unsigned, N / 2>*>(from);
        UNROLL (i, N / 2) {
            values[2 * i] = T::low(words.lane[i]);
            values[2 * i + 1] = T::high(words.lane[i]);
        }
    }
}

// How real numbers become integers: times a factor, rounded with ties to even, plus a zero point, saturated.
struct Encoder {
    float factor = 1;
    int zero_point = 0;
};

// Converts and stores N contiguous elements, which must be aligned as their Packet is. Only integers heed
// the encoder.
template <int N, typename Math, typename T>
__device__ inline void store(T* to, const Math* values, Encoder encoder = {}) {
    if constexpr (sizeof(T) == 1) {
        const float origin = __uint_as_float(kWholeBits - kFlip<T> - encoder.zero_point);
        Bytes<N> words;
        UNROLL (i, (N + 3) / 4) {
            float whole[4] = {};
            UNROLL (j, N < 4 ? N : 4) whole[j] = fmaf(values[4 * i + j], encoder.factor, kWhole) - origin;
            words.lane[i] = round_to_bytes(whole) ^ kFlip<T> * kEachByte;
        }
        *reinterpret_cast<Bytes<N>*>(to) = words;
    } else if constexpr (sizeof(T) != 2) {
        Packet<T, N> packet;
        UNROLL (i, N) packet.lane[i] = values[i];
        *reinterpret_cast<Packet<T, N>*>(to) = packet;
    } else if constexpr (N == 1) {
        to->bits = T::pair(values[0], 0);
    } else {
        Packet<unsigned, N / 2> words;
        UNROLL (i, N / 2) words.lane[i] = T::pair(values[2 * i], values[2 * i + 1]);
        *reinterpret_cast<Packet<unsigned, N / 2>*>(to) = words;
    }
}

// The activation of an epilogue, by its name in Python and in the same order.
enum class Activation {
    none,
    relu,
    relu6,
    leaky_relu,
    elu,
    sigmoid,
    tanh,
    gelu,
    silu,
    hardswish,
    hardsigmoid,
    mish,
    clip,
    gelu_tanh
};

// min(max(x, low), high), and a NaN for a NaN.
template <typename Math>
__device__ __forceinline__ Math clipped(Math x, Math low, Math high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

// Applies an activation. A NaN passes through, because each comparison is false for it.
template <typename Math>
__device__ __forceinline__ Math activate(Activation kind, Math x, Math alpha, Math beta) {
    switch (kind) {
        case Activation::relu: return x < 0 ? 0 : x;
        case Activation::relu6: return x < 0 ? 0 : x > 6 ? 6 : x;
        case Activation::leaky_relu: return x < 0 ? alpha * x : x;
        case Activation::elu: return x < 0 ? alpha * expm1(x) : x;
        case Activation::sigmoid: return 1 / (1 + exp(-x));
        case Activation::tanh: return tanh(x);
        case Activation::gelu: return x * erfc(x * Math(-0.70710678118654752440)) / 2;
        case Activation::silu: return x / (1 + exp(-x));
        case Activation::hardswish: return x * (clipped<Math>(x + 3, 0, 6) * Math(1 / 6.));
        case Activation::hardsigmoid: return clipped<Math>(alpha * x + beta, 0, 1);
        case Activation::mish: {
            // tanh(softplus(x)) is n / (n + 2), which is 1 in both types from x = 20 on.
            const Math power = exp(x > 20 ? Math(20) : x), n = power * (power + 2);
            return x * (n / (n + 2));
        }
        case Activation::clip: return clipped(x, alpha, beta);
        case Activation::gelu_tanh:
            return x / (1 + exp(x * Math(-1.59576912160573071176) * (1 + Math(0.044715) * x * x)));
        default: return x;
    }
}

// Likewise for a result of that type. For one of 8 or 16 bits, the slow functions give way to forms that are
// within 1e-6 of them, since they would take longer than the memory does.
template <typename Result, typename Math>
__device__ __forceinline__ Math activate_for(Activation kind, Math x, Math alpha, Math beta) {
    if constexpr (sizeof(Result) <= 2 && sizeof(Math) == 4) {
        constexpr float kLog2e = 1.44269504f;
        const auto sigmoid = [](float x) { return quick_reciprocal(1 + quick_exp2(-kLog2e * x)); };
        if (kind == Activation::sigmoid) return sigmoid(x);
        if (kind == Activation::silu) return x * sigmoid(x);
        if (kind == Activation::gelu_tanh) return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
        if (kind == Activation::mish) {
            const float power = quick_exp2(kLog2e * (x > 20 ? 20 : x)), n = power * (power + 2);
            return x * n * quick_reciprocal(n + 2);
        }
        if (kind == Activation::gelu) {
            // A minimax fit of log2 of the normal distribution's tail, which falls for ever as that does.
            const float a = fabsf(x), cubic = -0.0522813499f + a * (0.0072530983f - 0.000495731772f * a);
            const float tail = quick_exp2(-1 + a * (-1.15104699f + a * (-0.459459871f + a * cubic)));
            return x * (x < 0 ? tail : 1 - tail);
        }
    }
    return activate(kind, x, alpha, beta);
}
