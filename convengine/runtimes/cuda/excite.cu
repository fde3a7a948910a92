// Squeeze-and-excite on bytes that are [sample, position, dense CHANNELS]: each channel's mean goes through
// two small layers, which give the gate that it is multiplied by. Without APPLIES, the result is the gates.
//
// Each of a sample's `parts` blocks computes all its gates, which is quicker than sharing them, and then
// multiplies its own positions. All sums are of integers, so their order does not matter.

#include <numbers.cuh>

static_assert(CHANNELS <= THREADS && HIDDEN <= THREADS);

using Piece = Packet<unsigned, 4>;

constexpr int kAcross = CHANNELS / LANES, kDown = THREADS / kAcross;  // Threads, on the two axes.
constexpr int kBatch = 8;  // The loads that a thread has in flight.

// What one output's sum is moved by, multiplied by, and then moved by.
struct alignas(16) Affine {
    int offset;
    float factor, bias;
};

// A layer's constants, as excite.py lays them out. The inputs are padded with weights of zero.
template <int Inputs, int Outputs, Activation kind>
struct Layer {
    static constexpr int outputs = Outputs, pieces = (Inputs + 15) / 16 * Outputs;
    static constexpr Activation activation = kind;
    Piece weights[pieces];  // [piece of inputs, output].
    Affine affines[Outputs];
    unsigned table[64];  // For the encoded result.
    Encoder encoder;
    float alpha, beta;
};

struct Constants {
    Layer<CHANNELS, HIDDEN, Activation::SQUEEZING> squeezing;
    Layer<HIDDEN, CHANNELS, Activation::EXCITING> exciting;
};

// The kernel's parameter, as excite.py packs it.
struct Arguments {
    uint8* result;
    const uint8* source;
    const Constants* constants;
    long long result_strides[2], source_strides[2];
    int positions, parts, zero_point, gate_zero_point;
    Encoder means, products;
};

// One thread's share of a layer. It reads what it can while the kernel before this one still runs.
template <typename L>
struct Share {
    static constexpr int kCount = (L::pieces + THREADS - 1) / THREADS, kEarly = kCount < 2 ? kCount : 2;
    static constexpr int kLater = 4;  // The loads that it then has in flight.
    const L& layer;
    Piece early[kEarly];
    Affine affine;
    Encoder encoder;

    __device__ Share(const L& layer, unsigned* table, int* sums) : layer(layer), encoder(layer.encoder) {
        UNROLL (i, kEarly) early[i] = layer.weights[(threadIdx.x + i * THREADS) % L::pieces];
        affine = layer.affines[threadIdx.x % L::outputs];
        if (threadIdx.x < 64) table[threadIdx.x] = layer.table[threadIdx.x];
        if (const unsigned i = threadIdx.x; i < L::outputs) sums[i] = 0;
    }

    // The block's threads call this together. `sums` are the zeros that the constructor left.
    __device__ void run(const Piece* inputs, int* sums, const unsigned* table, uint8* results) const {
        const auto add = [&](unsigned index, Piece weights) {
            const Piece values = inputs[index / L::outputs];
            int sum = 0;
            UNROLL (i, 4) sum = add_byte_products<false>(sum, values.lane[i], weights.lane[i]);
            atomicAdd(sums + index % L::outputs, sum);
        };
        __syncthreads();
        UNROLL (i, kEarly)
            if (const unsigned index = threadIdx.x + i * THREADS; index < L::pieces) add(index, early[i]);
#pragma unroll 1
        for (unsigned first = threadIdx.x + kEarly * THREADS; first < L::pieces; first += kLater * THREADS) {
            Piece later[kLater];
            UNROLL (i, kLater)
                if (first + i * THREADS < L::pieces) later[i] = layer.weights[first + i * THREADS];
            UNROLL (i, kLater)
                if (first + i * THREADS < L::pieces) add(first + i * THREADS, later[i]);
        }
        __syncthreads();
        if (const unsigned i = threadIdx.x; i < L::outputs) {
            const float sum = (sums[i] - affine.offset) * affine.factor + affine.bias;
            const float value = activate_for<uint8>(L::activation, sum, layer.alpha, layer.beta);
            uint8 pick;
            store<1>(&pick, &value, encoder);
            results[i] = reinterpret_cast<const uint8*>(table)[pick];
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) excite(const Arguments a) {
    __shared__ int totals[LANES][kAcross], hidden_sums[HIDDEN], gate_sums[CHANNELS];
    __shared__ Piece means[(CHANNELS + 15) / 16], hidden[(HIDDEN + 15) / 16], gates[(CHANNELS + 15) / 16];
    __shared__ unsigned tables[2][64];
    const Share<decltype(Constants::squeezing)> squeezing(a.constants->squeezing, tables[0], hidden_sums);
    const Share<decltype(Constants::exciting)> exciting(a.constants->exciting, tables[1], gate_sums);
    if (const unsigned i = threadIdx.x; i < CHANNELS) totals[i / kAcross][i % kAcross] = 0;
    const int sample = blockIdx.x / a.parts, column = threadIdx.x % kAcross;
    const int top = threadIdx.x < kAcross * kDown ? threadIdx.x / kAcross : a.positions;
    const uint8* const source = a.source + sample * a.source_strides[0] + column * LANES;
    uint8* const result = a.result + sample * a.result_strides[0] + column * LANES;
    const auto read = [&](Bytes<LANES>(&words)[kBatch], int first, int gap) {
        UNROLL (i, kBatch) {
            words[i] = {};
            if (const int row = first + i * gap; row < a.positions)
                words[i] = *reinterpret_cast<const Bytes<LANES>*>(source + row * a.source_strides[1]);
        }
    };
    __syncthreads();
    await_earlier_kernels();

    int sums[LANES] = {};
#pragma unroll 1
    for (int first = top; first < a.positions; first += kBatch * kDown) {
        Bytes<LANES> words[kBatch];
        read(words, first, kDown);
        UNROLL (i, kBatch)
            UNROLL (c, LANES)
                sums[c] = add_byte_products<false>(sums[c], words[i].lane[c / 4], 1 << c % 4 * 8);
    }
    if (top < a.positions)
        UNROLL (c, LANES) atomicAdd(&totals[c][column], sums[c]);
    __syncthreads();
    if (const unsigned i = threadIdx.x; i < CHANNELS) {
        const float mean = float(totals[i % LANES][i / LANES] - a.zero_point * a.positions) / a.positions;
        store<1>(reinterpret_cast<uint8*>(means) + i, &mean, a.means);
    }
    squeezing.run(means, hidden_sums, tables[0], reinterpret_cast<uint8*>(hidden));
    exciting.run(hidden, gate_sums, tables[1], reinterpret_cast<uint8*>(gates));
    __syncthreads();

    const uint8* const own_gates = reinterpret_cast<const uint8*>(gates) + column * LANES;
    if (!APPLIES) {
        if (top == 0)
            *reinterpret_cast<Bytes<LANES>*>(result) = *reinterpret_cast<const Bytes<LANES>*>(own_gates);
        return;
    }
    float factors[LANES];
    load<LANES>(factors, own_gates, true, a.gate_zero_point);
    const int gap = a.parts * kDown;
#pragma unroll 1
    for (int first = top + blockIdx.x % a.parts * kDown; first < a.positions; first += kBatch * gap) {
        Bytes<LANES> words[kBatch];
        read(words, first, gap);
        UNROLL (i, kBatch) {
            if (first + i * gap >= a.positions) break;
            float values[LANES];
            load<LANES>(values, reinterpret_cast<const uint8*>(words + i), true, a.zero_point);
            UNROLL (c, LANES) values[c] *= factors[c];
            store<LANES>(result + (first + i * gap) * a.result_strides[1], values, a.products);
        }
    }
}
