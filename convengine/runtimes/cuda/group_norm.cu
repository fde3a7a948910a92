// A whole group norm with its ACTIVATION, for small images of [sample, position, dense channels].
//
// A tile is `across` vectors of LANES channels, which are whole groups. With CLUSTERS, the `spans` blocks of
// a cluster divide its positions, and send each other their moments. Each then reads its part again, from the
// cache. The moments are about zero, for which float64 has digits enough unless the elements are of that
// type.

#include <columns.cuh>
#include <hopper.cuh>

// The kernel's parameter, as group_norm.py packs it.
struct Arguments {
    ELEMENT* result;
    const ELEMENT* source;
    const float *scale, *shift;
    long long result_strides[2], source_strides[2];
    int rows, span_rows, spans, tiles, across, group_columns;
    double epsilon, share_of_one;
    float alpha, beta;
};

// The start of shared memory. Each block's moments of each of the tile's channels follow it.
struct Header {
    Moments all[kBlockTotals];
    float centres[THREADS], factors[THREADS], offsets[THREADS];
#if CLUSTERS
    Mailbox mailbox;
#endif
};

extern "C" __global__ void __launch_bounds__(THREADS) normalise(const Arguments a) {
    Header& shared = *dynamic_shared<Header>();
    Moments* const inbox = reinterpret_cast<Moments*>(&shared + 1);
    const int width = a.across * LANES, span = blockIdx.x % a.spans,
              left = blockIdx.x / a.spans % a.tiles * width;
#if CLUSTERS
    shared.mailbox.open(a.spans * width * sizeof(Moments));
#endif
    const long long sample = blockIdx.x / a.spans / a.tiles;
    const int down = THREADS / a.across, own_row = threadIdx.x / a.across,
              column = threadIdx.x % a.across * LANES;
    const int top = span * a.span_rows + own_row, bottom = lesser(a.rows, (span + 1) * a.span_rows);
    const Rows rows{a.source + sample * a.source_strides[0] + top * a.source_strides[1] + left + column,
                    a.source_strides[1], own_row < down ? bottom - top : 0, down};
    ELEMENT* const result =
        a.result + sample * a.result_strides[0] + top * a.result_strides[1] + left + column;
    const bool has_channel = threadIdx.x < width;
    const int first = threadIdx.x / a.group_columns * a.group_columns;
#if CLUSTERS
    shared.mailbox.await_others();
#endif
    await_earlier_kernels();

    const float scale = has_channel ? a.scale[left + threadIdx.x] : 0,
                shift = has_channel ? a.shift[left + threadIdx.x] : 0;
    Moments total = moments_of_block(rows, {}, shared.all, a.across);
#if CLUSTERS
    if (has_channel) {
        for (int rank = 0; rank < a.spans; ++rank)
            shared.mailbox.send(inbox + span * width + threadIdx.x, rank, &total);
        shared.mailbox.receive();
        total = inbox[threadIdx.x];
#pragma unroll 4
        for (int rank = 1; rank < a.spans; ++rank) total = total + inbox[rank * width + threadIdx.x];
    }
#endif
    if (has_channel) inbox[threadIdx.x] = total;
    __syncthreads();
    if (has_channel) {
        total = {};
#pragma unroll 4
        for (int i = first; i < first + a.group_columns; ++i) total = total + inbox[i];
        const double mean = total.first * a.share_of_one;
        const float variance = larger(total.second * a.share_of_one - mean * mean, 0.0) + a.epsilon;
        const float centre = mean, factor = scale / sqrt(variance);
        shared.centres[threadIdx.x] = centre, shared.factors[threadIdx.x] = factor;
        shared.offsets[threadIdx.x] = shift - float(mean - centre) * factor;
    }
    __syncthreads();

    float centres[LANES], factors[LANES], offsets[LANES];
    load<LANES>(centres, shared.centres + column), load<LANES>(factors, shared.factors + column);
    load<LANES>(offsets, shared.offsets + column);
    rows.each([&](const float (&values)[LANES], int row) {
        float results[LANES];
        UNROLL (i, LANES)
            results[i] = activate_for<ELEMENT>(
                Activation::ACTIVATION, (values[i] - centres[i]) * factors[i] + offsets[i], a.alpha, a.beta);
        store<LANES>(result + row * a.result_strides[1], results);
    });
}
