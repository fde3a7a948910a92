// The forward pass on row-major (NCHW) tensors of `real`, as the matrix product of the filter and the windows
// of x. Each lane is an output position, so the filter is read where it lies and the sums go straight into y.
// Nothing is packed or transposed.
//
// A task takes a set of output channels, and a tile whose positions follow one another in y. It unfolds that
// tile's windows one K-block at a time. The epilogue must be one that a Product can express.

#include "output_tiles.h"
#include "product.h"

enum { SWEPT_CHANNELS = 96, PANEL_BYTES = 24 << 10, LINE = CACHE_LINE / sizeof(real) };

// The sizes that follow from the tiling, and a task's buffers.
typedef struct {
    long width;     // A panel's positions.
    long channels;  // Of x, in a K-block.
    long pitch;     // An odd number of cache lines, so that a panel's rows fall in different sets.
    real* windows;  // One K-block, as [channel][tap][position].
    real* biases;   // Of the swept channels, each in every lane of a panel.
} Partition;

static Partition partition_of(const ConvDescriptor* conv, Arena* arena) {
    const Tiling* t = &conv->tiling;
    Partition p = {.width = t->vectors * LANES, .pitch = (ceil_div(t->rows * t->columns, LINE) | 1) * LINE};
    const long terms = min(PANEL_BYTES / (t->vectors * VECTOR_BYTES), LONG_K_BLOCK);
    p.channels = ceil_div(conv->wide_channels, ceil_div(conv->wide_channels, max(terms / taps_of(conv), 1)));
    p.windows = TAKE(arena, real, p.channels * taps_of(conv) * p.pitch);
    p.biases = TAKE(arena, real, SWEPT_CHANNELS * p.width);
    return p;
}

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    partition_of(conv, arena);
    const long sets = ceil_div(conv->narrow_channels, conv->tiling.channels);
    return (Counts){count_output_tiles(conv) * conv->groups * sets};
}

// Copies what each tap meets at the tile's positions, for some channels of x.
static void unfold(const Call* call, const Partition* p, const OutputTile* tile, long channel,
                   long channels) {
    const Axis* axes = call->conv->axes;
    const long taps = taps_of(call->conv), columns = tile->counts[WIDTH];
    for (long tap = 0; tap < taps; ++tap) {
        Position position = {tile->sample, channel, .gap = axes[WIDTH].stride};
        long digits = tap;
        for (int i = WIDTH; i >= DEPTH; --i)
            position.at[i] = tile->at[i] * axes[i].stride - axes[i].before +
                             pop_digit(&digits, axes[i].taps) * axes[i].dilation;
        Block row = {p->windows + tap * p->pitch, taps * p->pitch, columns, channels};
        for (long i = 0; i < tile->counts[HEIGHT]; ++i, row.values += columns) {
            read_planar_row(&row, &call->wide, &position);
            position.at[HEIGHT] += axes[HEIGHT].stride;
        }
    }
}

// Multiplies `rows` output channels by one K-block. Each panel stays in the L1 cache while they sweep it.
static void sweep(const Partition* p, const Product* whole, long rows) {
    for (long done = 0; done < whole->lanes; done += p->width) {
        Product part = *whole;
        part.lanes = min(whole->lanes - done, p->width);
        part.b += done, part.c += done;
        if (part.side) part.side += done;
        part.fetches_a = !done;
        const RowBlocks blocks = row_blocks(rows, part.lanes);
        for (long block = 0; block < blocks.count; ++block) multiply_rows(&part, height_of(blocks, block));
    }
}

static const real* spread_biases(const Call* call, const Partition* p, long channel, long channels) {
    for (long i = 0; i < channels; ++i)
        for (long lane = 0; lane < p->width; lane += LANES)
            store(p->biases + i * p->width + lane, splat(call->bias[channel + i]));
    return p->biases;
}

// Adds the products of some channels of x to a range of y's. The first K-block starts from the bias and the
// side input, and the others from y. The last applies the activation.
static void add_k_block(const Call* call, const Partition* p, const OutputTile* tile, Range inputs,
                        Range outputs) {
    const ConvDescriptor* conv = call->conv;
    const bool is_last = inputs.first + inputs.count == conv->wide_channels;
    const PostOps bounds = is_last ? clamp_of(conv) : (PostOps){.low = -INFINITY, .high = INFINITY};
    for (long channel = outputs.first, left = outputs.count; left > 0;) {
        const long rows = min(left, SWEPT_CHANNELS);
        const Position position = position_of(tile, channel, 0);
        const StridedView y = view_of(&call->narrow, &position, 0);
        const StridedView side = inputs.first ? y : view_of(&call->side_input, &position, 0);
        const Product product = {
            .a = (const real*)call->filter + channel * conv->filter_narrow + inputs.first * taps_of(conv),
            .b = p->windows,
            .start = call->bias && !inputs.first ? spread_biases(call, p, channel, rows) : NULL,
            .side = inputs.first || call->side_input.data ? (const real*)side.data : NULL,
            .c = (real*)y.data,
            .a_pitch = conv->filter_narrow,
            .b_pitch = p->pitch,
            .start_pitch = p->width,
            .side_pitch = side.lane_stride,
            .c_pitch = y.lane_stride,
            .terms = inputs.count * taps_of(conv),
            .lanes = tile->counts[HEIGHT] * tile->counts[WIDTH],
            .side_scale = inputs.first ? 1 : conv->side_input_scale,
            .low = bounds.low,
            .high = bounds.high,
            .ahead = {(const char*)p->windows}};
        sweep(p, &product, rows);
        channel += rows, left -= rows;
    }
}

static void compute(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &arena);
    const long size = conv->tiling.channels;
    const long first = pop_digit(&task, ceil_div(conv->narrow_channels, size)) * size;
    const long group = pop_digit(&task, conv->groups);
    const OutputTile tile = output_tile_of(conv, task);
    const Range outputs = {group * conv->narrow_channels + first, min(conv->narrow_channels - first, size)};
    // The lanes past the tile's end are multiplied too, and a subnormal number there would slow that down.
    const long positions = tile.counts[HEIGHT] * tile.counts[WIDTH];
    if (positions % LANES)
        clear(p.windows + (positions & -(long)LANES), p.pitch, LANES, p.channels * taps_of(conv));
    for (long done = 0; done < conv->wide_channels; done += p.channels) {
        const Range inputs = {done, min(conv->wide_channels - done, p.channels)};
        unfold(call, &p, &tile, group * conv->wide_channels + done, inputs.count);
        add_k_block(call, &p, &tile, inputs, outputs);
    }
}

const Method im2col = {count, compute};
