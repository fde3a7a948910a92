// The product of two tiles in shared memory, by the warpgroups of sm_90a, by a warp's tensor cores from sm_80
// on, or on the CUDA cores. UNIT is kWarpgroups, kWarps or kCores.
//
// A tile's rows have eight pieces of 16 bytes, and row r holds piece p at place p ^ r % 8, which spreads a
// column of pieces over all banks. Each warp sums 16 rows of the inputs by all COLUMNS rows of the weights.
// Its lane l holds rows l / 4 and l / 4 + 8, and columns 2 * (l % 4) and the next of each eight.
#pragma once

#include <encodings.cuh>
#include <hopper.cuh>

#include "words.cuh"

#define kCores 0
#define kWarps 1
#define kWarpgroups 2

using Piece = Packet<unsigned, 4>;
using Sum = OperandsOf<ELEMENT>::Sum;
using Sums = Sum[COLUMNS / 2];

constexpr int kPieceTerms = sizeof(Piece) / sizeof(ELEMENT);

// Where a tile holds one of a row's pieces.
__device__ inline int place_of(int row, int piece) { return 8 * row + (piece ^ row % 8); }

#if UNIT == kWarpgroups

template <int Columns>
__device__ inline void start_product(float16*, float* sums, TilePlace a, TilePlace b) {
    start_product_of_halves<Columns>(sums, a, b);
}
template <int Columns>
__device__ inline void start_product(bfloat16*, float* sums, TilePlace a, TilePlace b) {
    start_product_of_bfloats<Columns>(sums, a, b);
}
template <int Columns>
__device__ inline void start_product(float32*, float* sums, TilePlace a, TilePlace b) {
    start_product_of_tf32<Columns>(sums, a, b);
}
template <int Columns>
__device__ inline void start_product(int8*, int* sums, TilePlace a, TilePlace b) {
    start_product_of_int8<Columns>(sums, a, b);
}
template <int Columns>
__device__ inline void start_product(uint8*, int* sums, TilePlace a, TilePlace b) {
    start_product_of_uint8<Columns>(sums, a, b);
}

// Covers the columns from `First` on with the widest products.
template <int First = 0>
__device__ inline void start_products(Sums& sums, TilePlace a, TilePlace b) {
    constexpr int kLeft = COLUMNS - First, kWidth = kLeft >= 128 ? 128 : kLeft >= 64 ? 64 : 32;
    start_product<kWidth>(static_cast<ELEMENT*>(nullptr), sums + First / 2, a, b + 8 * First);
    if constexpr (kLeft > kWidth) start_products<First + kWidth>(sums, a, b);
}

#endif

// Adds the product of two tiles to the sums. `meanwhile` starts copies, which then run beside it.
template <typename Work>
__device__ inline void accumulate(Sums& sums, const Piece* inputs, const Piece* weights, Work meanwhile) {
#if UNIT == kWarpgroups
    const TilePlace a = TilePlace::of(inputs) + (ROWS > 64 ? warpgroup() * 64 * 8 : 0),
                    b = TilePlace::of(weights);
    open_products();
    UNROLL (k, 4) start_products(sums, a + 2 * k, b + 2 * k);
    close_products();
    meanwhile();
    finish_products(sums);
#else
    const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16;
    meanwhile();
#if UNIT == kWarps
    UNROLL (k, 4) {
        unsigned fragment[4], pair[4];
        load_matrices(fragment, inputs + place_of(top + lane % 16, 2 * k + lane / 16));
        UNROLL (j, COLUMNS / 16) {
            load_matrices(pair, weights + place_of(16 * j + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
            UNROLL (half, 2)
                multiply(static_cast<ELEMENT*>(nullptr), reinterpret_cast<Sum(&)[4]>(sums[8 * j + 4 * half]),
                         fragment, {pair[2 * half], pair[2 * half + 1]});
        }
    }
#elif defined(QUANTIZED)
#pragma unroll 1
    for (int piece = 0; piece < 8; ++piece) {
        Piece rows[2];
        UNROLL (half, 2) rows[half] = inputs[place_of(top + lane / 4 + 8 * half, piece)];
        UNROLL (j, COLUMNS / 4) {
            const Piece column = weights[place_of(j / 2 * 8 + lane % 4 * 2 + j % 2, piece)];
            UNROLL (half, 2) {
                Sum& sum = sums[j / 2 * 4 + 2 * half + j % 2];
                UNROLL (i, 4)
                    sum = add_byte_products<kFlip<ELEMENT> != 0>(sum, rows[half].lane[i], column.lane[i]);
            }
        }
    }
#else
#pragma unroll 1
    for (int piece = 0; piece < 8; ++piece) {
        const auto read = [&](float (&values)[kPieceTerms], const Piece* tile, int row) {
            load<kPieceTerms>(values, reinterpret_cast<const ELEMENT*>(tile + place_of(row, piece)));
        };
        float rows[2][kPieceTerms], column[kPieceTerms];
        UNROLL (half, 2) read(rows[half], inputs, top + lane / 4 + 8 * half);
        UNROLL (j, COLUMNS / 4) {
            read(column, weights, j / 2 * 8 + lane % 4 * 2 + j % 2);
            UNROLL (half, 2)
                UNROLL (e, kPieceTerms) sums[j / 2 * 4 + 2 * half + j % 2] += rows[half][e] * column[e];
        }
    }
#endif
#endif
}
