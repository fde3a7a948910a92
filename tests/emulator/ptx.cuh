// The runtime's ptx.cuh in plain C++, by the PTX manual's description of each instruction.
#pragma once

inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline unsigned round_to_halves(float low, float high) {
    const auto round = [](float value) {
        return unsigned(__builtin_bit_cast(unsigned short, _Float16(value)));
    };
    return round(low) | round(high) << 16;
}

inline unsigned round_to_bfloats(float low, float high) {
    const auto round = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

inline unsigned round_to_bytes(const float (&values)[4]) {
    unsigned word = 0;
    for (int i = 0; i < 4; ++i) word |= unsigned(fminf(fmaxf(rintf(values[i]), 0), 255)) << 8 * i;
    return word;
}

template <bool Signed>
int add_byte_products(int sum, unsigned bytes, unsigned weights) {
    for (int i = 0; i < 4; ++i, bytes >>= 8, weights >>= 8)
        sum += (Signed ? (signed char)bytes : (unsigned char)bytes) * (signed char)weights;
    return sum;
}

template <bool Clamps>
float affine_of(float x, float scale, float shift) {
    x = fmaf(x, scale, shift);
    return Clamps && x < 0 ? 0 : x;
}

template <bool Clamps>
unsigned affine_of_halves(unsigned x, unsigned scale, unsigned shift) {
    const auto half = [&](int bit) {
        return affine_of<Clamps>(half_to_float(x >> bit), half_to_float(scale >> bit),
                                 half_to_float(shift >> bit));
    };
    return round_to_halves(half(0), half(16));
}

template <bool Clamps>
unsigned affine_of_bfloats(unsigned x, unsigned scale, unsigned shift) {
    const auto half = [&](int bit) {
        const auto value = [&](unsigned word) { return __uint_as_float(word >> bit << 16); };
        return affine_of<Clamps>(value(x), value(scale), value(shift));
    };
    return round_to_bfloats(half(0), half(16));
}

inline unsigned round_to_tf32(float value) {
    return value != value ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & 0xffffe000;
}

template <typename T>
T* dynamic_shared() {
    return reinterpret_cast<T*>(emulator::shared[emulator::rank()]);
}

inline void await_earlier_kernels() {}
template <typename T>
void keep(T&) {}

inline void prefetch(const void*) {}
inline float quick_exp2(float x) { return exp2f(x); }
inline float quick_reciprocal(float x) { return 1 / x; }

// A thread's copies land only when it waits for them, so that a missing wait shows.
struct Copies {
    struct {
        void* to;
        char bytes[16];
        unsigned count, group;
    } ring[256];
    unsigned started, landed, groups;

    void land(unsigned before) {
        for (; landed < started && ring[landed % 256].group < before; ++landed)
            memcpy(ring[landed % 256].to, ring[landed % 256].bytes, ring[landed % 256].count);
    }
};
static Copies all_copies[emulator::kMaxThreads];

template <int Bytes = 16, bool Cached = false>
void start_copy(void* to, const void* from, bool inside) {
    Copies& own = all_copies[emulator::current];
    if ((size_t(to) | size_t(from)) % Bytes) __builtin_trap();
    if (own.started - own.landed == 256) own.land(-1);
    auto& copy = own.ring[own.started++ % 256] = {to, {}, Bytes, own.groups};
    if (inside) memcpy(copy.bytes, from, Bytes);
    memset(to, 0xff, Bytes);
}

inline void group_copies() { ++all_copies[emulator::current].groups; }
inline void finish_copies() { all_copies[emulator::current].land(-1); }

template <int Pending>
void finish_groups() {
    all_copies[emulator::current].land(all_copies[emulator::current].groups - Pending);
}

// One warp-wide MMA, in which `dot` multiplies the elements of two words and adds the products.
template <typename Sum, typename Dot>
void emulate_mma(Sum (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2], Dot dot) {
    struct Words {
        unsigned a[4], b[2];
    };
    const Words* lanes = emulator::exchange(Words{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
    for (int i = 0; i < 4; ++i) {
        const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 8; ++k)
            sums[i] += dot(lanes[4 * row + k % 4].a[i / 2 + k / 4 * 2], lanes[4 * column + k % 4].b[k / 4]);
    }
}

inline float dot_of_halves(unsigned x, unsigned y) {
    return half_to_float(x) * half_to_float(y) + half_to_float(x >> 16) * half_to_float(y >> 16);
}

inline float dot_of_bfloats(unsigned x, unsigned y) {
    return __uint_as_float(x << 16) * __uint_as_float(y << 16) +
           __uint_as_float(x & 0xffff0000) * __uint_as_float(y & 0xffff0000);
}

inline float dot_of_tf32(unsigned x, unsigned y) {
    return __uint_as_float(x & 0xffffe000) * __uint_as_float(y & 0xffffe000);
}

inline int dot_of_int8(unsigned x, unsigned y) { return add_byte_products<true>(0, x, y); }
inline int dot_of_uint8(unsigned x, unsigned y) { return add_byte_products<false>(0, x, y); }

#define mma_int8(...) emulate_mma(__VA_ARGS__, dot_of_int8)
#define mma_uint8(...) emulate_mma(__VA_ARGS__, dot_of_uint8)
#define mma_halves(...) emulate_mma(__VA_ARGS__, dot_of_halves)
#define mma_bfloats(...) emulate_mma(__VA_ARGS__, dot_of_bfloats)
#define mma_tf32(...) emulate_mma(__VA_ARGS__, dot_of_tf32)

inline void load_matrices(unsigned (&words)[4], const void* row) {
    if (size_t(row) % 16) __builtin_trap();
    const auto* rows = emulator::exchange(static_cast<const unsigned*>(row));
    for (int m = 0; m < 4; ++m) words[m] = rows[8 * m + threadIdx.x % 32 / 4][threadIdx.x % 4];
}

template <int N>
void load_transposed(unsigned (&words)[N], const void* row) {
    if (size_t(row) % 16) __builtin_trap();
    const auto* rows = emulator::exchange(static_cast<const unsigned short*>(row));
    const int column = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
    for (int m = 0; m < N; ++m)
        words[m] = rows[8 * m + first][column] | unsigned(rows[8 * m + first + 1][column]) << 16;
}
