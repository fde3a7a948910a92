// The shared-memory staging of the tensor-core kernels, which counts in the words of words.cuh.
//
// A merged group is MERGED groups that are computed as one, with block-diagonal weights.
#pragma once

#include "problem.cuh"
#include "words.cuh"

using Element = Tensor<INPUT>::Element;
using Sum = OperandsOf<Element>::Sum;
constexpr int kPerWord = 4 / sizeof(Element);
constexpr int kThreads = 32 * WARPS;
// The merged groups that a thread block takes. The macro has the name of the stored param `bundles`.
constexpr int kMergedGroups = BUNDLES;

// One warp-wide MMA, `sums += a * b`.
__device__ inline void multiply(Sum (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    multiply(static_cast<Element*>(nullptr), sums, a, b);
}

// A tile of a tensor in shared memory, as [plane][row][column][word], with the zero point where it lies
// outside the tensor. A pixel has `Pitch` words. It begins with `MergedGroups` runs of `Words` words, each of
// which holds `Channels` channels and then zeros.
template <typename T, int Planes, int Rows, int Columns, int MergedGroups, int Channels, int Words, int Pitch>
struct SharedTile {
    static constexpr int pitch = Pitch, row = Columns * Pitch, plane = Rows * row;
    static constexpr int words = ceil_div(Planes * plane, 4) * 4;

    // Copies the tile whose corner is at (z, y, x) and whose planes are `plane_gap` apart, from a tensor with
    // the given extents. The copy may be asynchronous: call `await_shared_tiles` before reading it.
    template <int Depth, int Height, int Width>
    __device__ static void fill(unsigned* shared_tile, const Element* channel, int z, int y, int x,
                                int plane_gap, int zero_point = 0) {
        Piece blank;
        UNROLL (i, kPiece) blank.lane[i] = repeated(zero_point);
        const auto address = [&](const Position& s) {
            return channel +
                   T::offset(s.merged_group * Channels + s.channel, z + s.z * plane_gap, y + s.y, x + s.x);
        };
        const auto exists = [&](const Position& s, int c) {
            return within(z + s.z * plane_gap, Depth) && within(y + s.y, Height) && within(x + s.x, Width) &&
                   (Channels == Words * kPerWord || s.channel + c < Channels);
        };
        if constexpr (kIsVector && kPiece == 4 && kPerWord > 1) {
#pragma unroll 2
            for (int index = threadIdx.x; index < kCount; index += kThreads) {
                const Position position(index);
                unsigned* const to = shared_tile + position.offset();
                if (zero_point && !exists(position, 0)) *reinterpret_cast<Piece*>(to) = blank;
                else start_copy(to, address(position), exists(position, 0));
            }
        } else {
            const auto fetch = [&](int index) {
                const Position position(index);
                Piece piece = {};
                if constexpr (kIsVector) {
                    if (exists(position, 0)) piece = *reinterpret_cast<const Piece*>(address(position));
                } else {
                    UNROLL (c, kPiece * kPerWord)
                        piece.lane[c / kPerWord] |=
                            bits_of(address(position) + c * T::channel, exists(position, c), c);
                }
                return zero_point && !exists(position, 0) ? blank : piece;
            };
            const auto put = [&](int index, Piece piece) {
#pragma unroll
                for (unsigned& word : piece.lane) word = rounded<Element>(word);
                *reinterpret_cast<Piece*>(shared_tile + Position(index).offset()) = piece;
            };
            move_in_batches<kThreads, batch_for(kCount, kThreads, smaller(32 / kPiece / kPerWord, 12))>(
                kCount, fetch, put);
        }
    }

  private:
    // A thread moves this many words at a time, in one store.
    static constexpr int kPiece = (Words | Pitch) % 4 == 0 ? 4 : (Words | Pitch) % 2 == 0 ? 2 : 1;
    static constexpr int kCount = Planes * Rows * Columns * MergedGroups * Words / kPiece;
    static constexpr bool kIsVector = T::along >= kPiece * kPerWord && Channels % (kPiece * kPerWord) == 0;
    using Piece = Packet<unsigned, kPiece>;

    // The coordinates of one piece in the tile. Pieces are numbered in the order of the tensor's memory.
    struct Position {
        int x, y, z, merged_group, channel;

        __device__ explicit Position(unsigned index) {
            Digits digits{index};
            const int inner = T::channel == 1 ? digits.take(MergedGroups * Words / kPiece) : 0;
            x = digits.take(Columns), y = digits.take(Rows),
            z = T::channel == 1 ? digits.rest : digits.take(Planes);
            Digits piece{T::channel == 1 ? inner : digits.rest};
            channel = piece.take(Words / kPiece) * kPiece * kPerWord,
            merged_group = MergedGroups > 1 ? piece.rest : 0;
        }

        __device__ int offset() const {
            return z * plane + y * row + x * Pitch + merged_group * Words + channel / kPerWord;
        }
    };
};

// Waits until all the thread block's shared tiles are filled.
__device__ inline void await_shared_tiles() {
    finish_copies();
    __syncthreads();
}
