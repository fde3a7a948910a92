// Squeeze-and-excite on bytes that are [sample, position, dense channels]: each channel's mean goes through
// two small layers, which give the gate that it is multiplied by. Without APPLIES, the result is the gates.
//
// A cluster of PARTS blocks takes a sample, and each block SLICE of its channels. They exchange only their
// shares of the HIDDEN sums. All sums are of integers, so their order does not matter.

#include <hopper.cuh>
#include <numbers.cuh>

static_assert(SLICE <= THREADS && HIDDEN <= THREADS && SLICE % 16 == 0 && HIDDEN % 16 == 0);

using Piece = Packet<unsigned, 4>;

constexpr int kAcross = SLICE / LANES, kDown = THREADS / kAcross;  // Threads, on the two axes.
constexpr int kBatch = 6;  // The positions that a thread reads at once.

// What is taken from one output's sum, what that is multiplied by, and what is then added.
struct alignas(16) Affine {
    int offset;
    float factor, bias;
};

// A block's part of a layer, as excite.py lays it out. Channels that do not exist have weights of zero.
template <int Inputs, int Outputs, Activation kind>
struct Layer {
    static constexpr int outputs = Outputs, pieces = Inputs / 16 * Outputs;
    static constexpr Activation activation = kind;
    Piece weights[pieces];  // [piece of inputs, output].
    Affine affines[Outputs];
    unsigned table[64];  // For the encoded result.
    Encoder encoder;
    float alpha, beta;
};

using Squeezing = Layer<SLICE, HIDDEN, Activation::SQUEEZING>;
using Exciting = Layer<HIDDEN, SLICE, Activation::EXCITING>;

struct Part {
    Squeezing squeezing;
    Exciting exciting;
};

// The kernel's parameter, as excite.py packs it.
struct Arguments {
    uint8* result;
    const uint8* source;
    const Part* parts;
    long long result_strides[2], source_strides[2];
    int positions, channels, zero_point, gate_zero_point;
    Encoder means, products;
};

// The block's shared memory, as excite.py counts it.
struct Shared {
    alignas(16) int totals[SLICE], hidden_sums[HIDDEN], gate_sums[SLICE], inbox[PARTS][HIDDEN];
    alignas(16) uint8 means[SLICE], hidden[HIDDEN], gates[SLICE];
    unsigned tables[2][64];
#if PARTS > 1
    Mailbox mailbox;
#endif
};

// One thread's share of a layer. It reads what it can while the kernel before this one still runs.
template <typename L>
struct Share {
    static constexpr int kEarly = L::pieces > THREADS ? 2 : 1, kLater = 2;  // The loads that are in flight.
    const L& layer;
    Piece early[kEarly];
    Affine affine;
    Encoder encoder;

    __device__ Share(const L& layer, unsigned* table, int* sums) : layer(layer), encoder(layer.encoder) {
        UNROLL (i, kEarly) early[i] = layer.weights[(threadIdx.x + i * THREADS) % L::pieces];
        affine = layer.affines[threadIdx.x % L::outputs];
        if (threadIdx.x < 64) table[threadIdx.x] = layer.table[threadIdx.x];
        if (threadIdx.x < L::outputs) sums[threadIdx.x] = 0;
    }

    // Adds up the products, between two barriers.
    __device__ void multiply(const uint8* inputs, int* sums) const {
        const auto add = [&](unsigned index, Piece weights) {
            if (index >= L::pieces) return;
            const Piece values = reinterpret_cast<const Piece*>(inputs)[index / L::outputs];
            int sum = 0;
            UNROLL (i, 4) sum = add_byte_products<false>(sum, values.lane[i], weights.lane[i]);
            atomicAdd(sums + index % L::outputs, sum);
        };
        __syncthreads();
        UNROLL (i, kEarly) add(threadIdx.x + i * THREADS, early[i]);
#pragma unroll 2
        for (unsigned first = kEarly * THREADS; first < L::pieces; first += kLater * THREADS) {
            Piece later[kLater];
            UNROLL (i, kLater) later[i] = layer.weights[(first + threadIdx.x + i * THREADS) % L::pieces];
            UNROLL (i, kLater) add(first + threadIdx.x + i * THREADS, later[i]);
        }
        __syncthreads();
    }

    // The thread's own output.
    __device__ uint8 result(int sum, const unsigned* table) const {
        const float biased = (sum - affine.offset) * affine.factor + affine.bias;
        const float value = activate_for<uint8>(L::activation, biased, layer.alpha, layer.beta);
        uint8 pick;
        store<1>(&pick, &value, encoder);
        return reinterpret_cast<const uint8*>(table)[pick];
    }
};

// The cluster's total for the thread's own hidden output.
__device__ inline int hidden_sum(Shared& shared, int rank) {
#if PARTS > 1
    for (unsigned i = threadIdx.x; i < PARTS * HIDDEN / 4; i += THREADS) {
        const unsigned first = i % (HIDDEN / 4) * 4;
        shared.mailbox.send(shared.inbox[rank] + first, i / (HIDDEN / 4), shared.hidden_sums + first);
    }
    shared.mailbox.receive();
    int sum = 0;
    UNROLL (from, PARTS) sum += shared.inbox[from][threadIdx.x % HIDDEN];
    return sum;
#else
    return shared.hidden_sums[threadIdx.x % HIDDEN];
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) excite(const Arguments a) {
    Shared& shared = *dynamic_shared<Shared>();
    const unsigned own = threadIdx.x, sample = blockIdx.x / PARTS, rank = blockIdx.x % PARTS;
#if PARTS > 1
    shared.mailbox.open(sizeof shared.inbox);
#endif
    const Share<Squeezing> squeezing(a.parts[rank].squeezing, shared.tables[0], shared.hidden_sums);
    const Share<Exciting> exciting(a.parts[rank].exciting, shared.tables[1], shared.gate_sums);
    if (own < SLICE) shared.totals[own] = 0;
    const int column = own % kAcross, channel = rank * SLICE + column * LANES;
    const int top = own < kAcross * kDown && channel < a.channels ? own / kAcross : a.positions;
    const uint8* const source = a.source + sample * a.source_strides[0] + channel;
    uint8* const result = a.result + sample * a.result_strides[0] + channel;
    Bytes<LANES> words[kBatch];
    const auto read = [&](int first) {
        UNROLL (i, kBatch) {
            words[i] = {};
            if (const int row = first + i * kDown; row < a.positions)
                words[i] = *reinterpret_cast<const Bytes<LANES>*>(source + row * a.source_strides[1]);
        }
    };
    __syncthreads();
#if PARTS > 1
    shared.mailbox.await_others();
#endif
    await_earlier_kernels();

    int sums[LANES] = {}, last = top;  // The batch that it still holds at the end.
#pragma unroll 1
    for (int first = top; first < a.positions; first += kBatch * kDown) {
        read(last = first);
        UNROLL (i, kBatch)
            UNROLL (c, LANES)
                sums[c] = add_byte_products<false>(sums[c], words[i].lane[c / 4], 1 << c % 4 * 8);
    }
    if (top < a.positions)
        UNROLL (c, LANES) atomicAdd(shared.totals + c * kAcross + column, sums[c]);
    __syncthreads();
    if (own < SLICE) {
        const int total = shared.totals[own % LANES * kAcross + own / LANES];
        const float mean = float(total - a.zero_point * a.positions) / a.positions;
        store<1>(shared.means + own, &mean, a.means);
    }
    squeezing.multiply(shared.means, shared.hidden_sums);
    const int sum = hidden_sum(shared, rank);
    if (own < HIDDEN) shared.hidden[own] = squeezing.result(sum, shared.tables[0]);
    exciting.multiply(shared.hidden, shared.gate_sums);
    if (own < SLICE) shared.gates[own] = exciting.result(shared.gate_sums[own], shared.tables[1]);
    __syncthreads();

    const uint8* const gates = shared.gates + column * LANES;
    if (top >= a.positions) return;
    if (!APPLIES) {
        if (top == 0)
            *reinterpret_cast<Bytes<LANES>*>(result) = *reinterpret_cast<const Bytes<LANES>*>(gates);
        return;
    }
    float factors[LANES];
    load<LANES>(factors, gates, true, a.gate_zero_point);
#pragma unroll 1
    for (int first = last; first >= 0; first -= kBatch * kDown) {
        if (first != last) read(first);
        UNROLL (i, kBatch) {
            if (first + i * kDown >= a.positions) break;
            float values[LANES];
            load<LANES>(values, reinterpret_cast<const uint8*>(words + i), true, a.zero_point);
            UNROLL (c, LANES) values[c] *= factors[c];
            store<LANES>(result + (first + i * kDown) * a.result_strides[1], values, a.products);
        }
    }
}
