// The forward pass of a filter with one tap and no padding, on channels that are contiguous `real`.
//
// That is a plain matrix product, which reads x where it lies and stores its sums straight into y. A task
// takes a set of panels, and a run of positions in one row. It may take several whole rows if it copies x,
// and they follow one another in y. The packed filter is that of direct.c.

#include "epilogue.h"
#include "output_tiles.h"
#include "product.h"

enum { BATCH_VECTORS = 48 };

// The sizes that follow from the tiling, and a task's buffers.
typedef struct {
    long width, panels;  // A panel's channels, and a group's panels.
    long pitch;
    real* copy;  // Of the task's part of x, unless that is read in place.
    real* sums;  // Of one panel, until they are complete.
} Partition;

static Partition partition_of(const ConvDescriptor* conv, Arena* arena) {
    const Tiling* t = &conv->tiling;
    Partition p = {.width = t->vectors * LANES, .pitch = odd_vectors(conv->wide_channels)};
    p.panels = ceil_div(conv->narrow_channels, p.width);
    p.copy = TAKE(arena, real, t->copies * t->rows * t->columns * p.pitch);
    p.sums = TAKE(arena, real, t->rows * t->columns * p.width);
    return p;
}

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    const Partition p = partition_of(conv, arena);
    const long panels = conv->groups * p.panels, sets = ceil_div(p.panels, conv->tiling.panels);
    return (Counts){count_output_tiles(conv) * conv->groups * sets, panels,
                    panels * conv->wide_channels * p.width};
}

// Makes a product's sums the results at a position, if its epilogue is one that a Product can express.
static bool aim_at_results(const Call* call, const Position* position, Product* product) {
    const ConvDescriptor* conv = call->conv;
    if (conv->conv_scale != 1 || !is_clamp(conv->activation)) return false;
    const StridedView y = view_of(&call->narrow, position, 0), side = view_of(&call->side_input, position, 0);
    const PostOps bounds = clamp_of(conv);
    product->c = (real*)y.data, product->c_pitch = y.column_stride;
    product->side = call->side_input.data ? (const real*)side.data : NULL;
    product->side_pitch = side.column_stride, product->side_scale = conv->side_input_scale;
    product->low = bounds.low, product->high = bounds.high;
    return true;
}

// Computes the last K-block, and stores the sums through the epilogue while they are in the L1 cache.
static void finish_in_batches(const Call* call, Product* product, RowBlocks blocks, long lanes,
                              Position position) {
    real* const buffer = product->c;
    for (long block = 0; block < blocks.count;) {
        const StridedView y = view_of(&call->narrow, &position, 0),
                          side = view_of(&call->side_input, &position, 0);
        Block sums = {product->c = buffer, product->c_pitch, lanes};
        for (; block < blocks.count && sums.columns * lanes < BATCH_VECTORS * LANES; ++block) {
            const long rows = height_of(blocks, block);
            prefetch_columns(&y, lanes, sums.columns, rows);
            if (call->side_input.data) prefetch_columns(&side, lanes, sums.columns, rows);
            multiply_rows(product, rows);
            sums.columns += rows;
        }
        store_through_epilogue(call, &sums, position.channel, &side, &y);
        position.at[WIDTH] += sums.columns;
    }
}

// Multiplies `rows` positions by one panel. K-blocks let the weights stream in from memory just ahead of
// their use, and each is summed from zero, which limits rounding errors.
static void compute_panel(const Call* call, const Partition* p, Product whole, long rows, Position position) {
    const long step = ceil_div(whole.terms, ceil_div(whole.terms, LONG_K_BLOCK));
    const RowBlocks blocks = row_blocks(rows, whole.lanes);
    for (long done = 0; done < whole.terms; done += step) {
        Product part = whole;
        part.terms = min(whole.terms - done, step);
        part.a += done;
        part.b += done * p->width;
        part.ahead = following_weights(&part, blocks.count);
        const bool is_last = done + part.terms == whole.terms;
        const bool is_direct = is_last && aim_at_results(call, &position, &part);
        if (done) part.start = p->sums, part.start_pitch = p->width;
        else if (call->bias && is_clamp(call->conv->activation) && call->conv->conv_scale == 1)
            part.start = call->bias + position.channel;
        if (!is_direct) part.lanes = whole_vectors(part.lanes);
        if (is_last && !is_direct) finish_in_batches(call, &part, blocks, whole.lanes, position);
        else
            for (long block = 0; block < blocks.count; ++block)
                multiply_rows(&part, height_of(blocks, block));
    }
}

static void compute(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &arena);
    const long group = pop_digit(&task, conv->groups), channels = conv->wide_channels;
    const OutputTile tile = output_tile_of(conv, pop_digit(&task, count_output_tiles(conv)));
    const long first = task * conv->tiling.panels, stop = min(first + conv->tiling.panels, p.panels);
    Position source = {tile.sample, group * channels, .gap = conv->axes[WIDTH].stride};
    UNROLL (i, AXES) source.at[i] = tile.at[i] * conv->axes[i].stride;
    const StridedView x = view_of(&call->wide, &source, 0);
    Product product = {.a = (const real*)x.data,
                       .a_pitch = x.column_stride,
                       .b_pitch = p.width,
                       .c = p.sums,
                       .c_pitch = p.width,
                       .terms = channels,
                       .low = -INFINITY,
                       .high = INFINITY};
    const long columns = tile.counts[WIDTH], rows = tile.counts[HEIGHT];
    if (conv->tiling.copies) {
        product.a = p.copy, product.a_pitch = p.pitch;
        for (long row = 0; row < rows; ++row, source.at[HEIGHT] += conv->axes[HEIGHT].stride)
            read_row(&(Block){p.copy + row * columns * p.pitch, p.pitch, channels, columns},
                     whole_vectors(channels), &call->wide, &source);
    }
    for (long panel = first; panel < stop; ++panel) {
        product.b = call->packed + (group * p.panels + panel) * channels * p.width;
        product.lanes = min(conv->narrow_channels - panel * p.width, p.width);
        product.fetches_a = panel == first && !conv->tiling.copies;
        compute_panel(call, &p, product, rows * columns,
                      position_of(&tile, group * conv->narrow_channels + panel * p.width, 0));
    }
}

const Method pointwise = {count, compute, move_direct_filter};
