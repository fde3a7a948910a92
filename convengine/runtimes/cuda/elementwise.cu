// result = activation(conv_scale * source + side_scale * side + bias), between any strides and types.
//
// Shapes, strides and scales are arguments, so one build serves every tensor of its rank and types.
// Axis 0 is the result's innermost. The source or the side input may be the result itself, as each
// element is read and then written by one thread.
//
// TILED = 0: a thread takes VECTOR neighbours on axis 0. With VECTOR > 1, each operand's stride there
//            is 0 or 1, and its address and other strides keep every vector aligned.
// TILED = 1: axis 1 is the source's innermost. A block turns one TILE x TILE square of the two axes
//            in shared memory, so that both its reads and its writes are coalesced.
//
// Also defined: RANK, INDEX (holds any offset), MATH, ACTIVATION, and RESULT, SOURCE, BIAS and SIDE,
// the types of the operands that are present.

using Index = INDEX;
using Unsigned = unsigned INDEX;
using float64 = double;
using float32 = float;

struct float16 {
    unsigned short bits;
    float16() = default;
    __device__ explicit float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    __device__ operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    __device__ explicit bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        unsigned wide = __float_as_uint(value);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
    }
    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

enum Operand { kResult, kSource, kBias, kSide, kOperands };
enum class Activation { none, relu, relu6, leaky_relu, elu, sigmoid, tanh, gelu, silu };

struct Arguments {
    void* address[kOperands];
    double conv_scale, side_scale, alpha;
    long long count;        // Of vectors, or of tiles.
    long long steps[RANK];  // On each axis: elements, or vectors or tiles where the axis is cut into them.
    long long shape[RANK];
    long long stride[kOperands][RANK];
};

// Each comparison is false for a NaN, which so passes through.
__device__ MATH activate(MATH x, MATH alpha) {
    switch (Activation::ACTIVATION) {
        case Activation::relu: return x < 0 ? 0 : x;
        case Activation::relu6: return x < 0 ? 0 : x > 6 ? 6 : x;
        case Activation::leaky_relu: return x < 0 ? alpha * x : x;
        case Activation::elu: return x < 0 ? alpha * expm1(x) : x;
        case Activation::sigmoid: return 1 / (1 + exp(-x));
        case Activation::tanh: return tanh(x);
        case Activation::gelu: return x * erfc(x * MATH(-0.70710678118654752440)) / 2;
        case Activation::silu: return x / (1 + exp(-x));
        default: return x;
    }
}

template <typename T>
struct alignas(sizeof(T) * VECTOR < 16 ? sizeof(T) * VECTOR : 16) Vector {
    T lane[VECTOR];
};

struct Place {
    Index at[RANK];

    __device__ Place(const Arguments& a, Unsigned step) {
#pragma unroll
        for (int axis = 0; axis < RANK - 1; ++axis) {
            at[axis] = step % (Unsigned)a.steps[axis];
            step /= (Unsigned)a.steps[axis];
        }
        at[RANK - 1] = step;
    }

    template <typename T>
    __device__ T* in(const Arguments& a, Operand operand) const {
        Index offset = 0;
#pragma unroll
        for (int axis = 0; axis < RANK; ++axis) offset += at[axis] * Index(a.stride[operand][axis]);
        return static_cast<T*>(a.address[operand]) + offset;
    }
};

template <typename T>
__device__ Vector<MATH> load(const Arguments& a, Operand operand, const Place& place) {
    const T* first = place.in<T>(a, operand);
    Vector<MATH> values;
    if (a.stride[operand][0] == 0) {
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) values.lane[i] = *first;
    } else {
        const Vector<T> stored = *reinterpret_cast<const Vector<T>*>(first);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) values.lane[i] = stored.lane[i];
    }
    return values;
}

__device__ void finish(const Arguments& a, const Place& place, Vector<MATH> values) {
#ifdef SIDE
    const Vector<MATH> side = load<SIDE>(a, kSide, place);
#endif
#ifdef BIAS
    const Vector<MATH> bias = load<BIAS>(a, kBias, place);
#endif
    Vector<RESULT> result;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
        MATH value = values.lane[i] * MATH(a.conv_scale);
#ifdef SIDE
        value += MATH(a.side_scale) * side.lane[i];
#endif
#ifdef BIAS
        value += bias.lane[i];
#endif
        result.lane[i] = RESULT(activate(value, a.alpha));
    }
    *reinterpret_cast<Vector<RESULT>*>(place.in<RESULT>(a, kResult)) = result;
}

#if TILED

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const Arguments a) {
    __shared__ MATH square[TILE][TILE + 1];  // The odd row length spreads a column over all banks.
    Place corner(a, blockIdx.x);
    corner.at[0] *= TILE;
    corner.at[1] *= TILE;
    const int lane = threadIdx.x % TILE, first_row = threadIdx.x / TILE;
    const auto inside = [&](int along0, int along1, Place& place) {
        place.at[0] += along0;
        place.at[1] += along1;
        return place.at[0] < Index(a.shape[0]) && place.at[1] < Index(a.shape[1]);
    };
#pragma unroll
    for (int i = 0; i < TILE; i += THREADS / TILE) {
        Place place = corner;
        if (inside(first_row + i, lane, place)) square[first_row + i][lane] = *place.in<SOURCE>(a, kSource);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < TILE; i += THREADS / TILE) {
        Place place = corner;
        if (inside(lane, first_row + i, place)) finish(a, place, {square[lane][first_row + i]});
    }
}

#else

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const Arguments a) {
    const Unsigned step = (Unsigned)blockIdx.x * THREADS + threadIdx.x;
    if (step >= (Unsigned)a.count) return;
    Place place(a, step);
    place.at[0] *= VECTOR;
#ifdef SOURCE
    finish(a, place, load<SOURCE>(a, kSource, place));
#else
    finish(a, place, {});
#endif
}

#endif
