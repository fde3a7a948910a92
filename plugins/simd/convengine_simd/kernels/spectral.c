// Large depthwise filters by FFT, in all three passes, with one lane for each channel. The tiling's `rows`
// and `columns` are the transform's lengths. Stride and dilation must be 1, and the filter must have one tap
// in depth.
//
// Two real rows are transformed as one complex line, and give half a spectrum each. Columns are then
// transformed, multiplied and transformed back one at a time, in the L1 cache. The packed filter is
// [vector][column][row][real or imaginary][lane].
//
// A task computes one overlap-save tile for one vector of channels. In a backward-filter pass, it sums over
// one split of the tiles.

#include "fourier.h"
#include "tensors.h"

enum { MAX_LENGTH = 256 };  // Of a transform, along either axis.

// The sizes that follow from the tiling, and a task's buffers.
typedef struct {
    long lead[AXES];                        // The source's padding at the start.
    long sizes[AXES], counts[AXES], tiles;  // A target tile's extents, the tiles by axis, and their total.
    long vectors, columns, pitch, vector_size;
    Complex *source, *target;  // A tile's half spectra, as [column][row].
} Partition;

static Partition partition_of(const ConvDescriptor* conv, Arena* arena) {
    const long lengths[] = {1, conv->tiling.rows, conv->tiling.columns};
    Partition p = {.tiles = conv->batch, .vectors = ceil_div(conv->groups, LANES)};
    UNROLL (i, AXES) {
        const Axis* axis = &conv->axes[i];
        const long extent = target_extent(conv, i),
                   source = conv->pass == TO_WIDE ? axis->narrow : axis->wide;
        p.lead[i] = conv->pass == TO_WIDE ? axis->taps - 1 - axis->before : axis->before;
        // One tile is enough if the circular convolution wraps only padding onto padding.
        const long needed = max(max(p.lead[i] + source, extent + axis->taps - 1 - max(p.lead[i], 0)), extent);
        p.sizes[i] = lengths[i] >= needed ? extent : lengths[i] - axis->taps + 1;
        p.counts[i] = ceil_div(extent, p.sizes[i]);
        p.tiles *= p.counts[i];
    }
    p.columns = conv->tiling.columns / 2 + 1;
    p.pitch = (conv->tiling.rows + 1) | 1;
    p.vector_size = p.columns * p.pitch * 2 * LANES;
    p.source = TAKE(arena, Complex, p.columns * p.pitch);
    p.target = conv->pass == TO_FILTER ? TAKE(arena, Complex, p.columns * p.pitch) : p.source;
    return p;
}

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    const Partition p = partition_of(conv, arena);
    return (Counts){p.vectors * (conv->pass == TO_FILTER ? conv->tiling.splits : p.tiles), p.vectors,
                    p.vectors * p.vector_size};
}

// The part of a tile that is not all zeros: rows `first` to `stop`, and `columns` columns. It lies in
// `tensor` or, if that is NULL, in the filter.
typedef struct {
    const Tensor* tensor;
    Position position;
    long first, stop, columns;
} TileRegion;

// The twiddle factors and line buffers that a task's transforms use.
typedef struct {
    const Call* call;
    const Partition* partition;
    Twiddles across, down;
    real tables[2][2 * MAX_LENGTH];  // Of the twiddles.
    Complex *line, *spare;
} FftContext;

INLINE void init_context(FftContext* context, const Call* call, const Partition* p, Complex* lines,
                         long length) {
    context->call = call, context->partition = p, context->line = lines, context->spare = lines + length;
    context->down = compute_twiddles(context->tables[0], call->conv->tiling.rows);
    context->across = compute_twiddles(context->tables[1], call->conv->tiling.columns);
}

// Copies one row of a region to the real or imaginary part of a line or, with `writes`, from it.
static void move_row(const Call* call, const TileRegion* region, long row, vec* part, bool writes) {
    const ConvDescriptor* conv = call->conv;
    const Block block = {(real*)part, 2 * LANES, min(conv->groups - region->position.channel, LANES),
                         region->columns};
    Position position = region->position;
    position.at[HEIGHT] += row;
    if (region->tensor)
        return writes ? write_row(call, &block, &position)
                      : read_row(&block, LANES, region->tensor, &position);
    const bool reverses = conv->pass == TO_WIDE;
    const long tap = reverses ? taps_of(conv) - 1 - row * region->columns : row * region->columns;
    move_weights(call, block.values, position.channel * conv->filter_narrow + tap * conv->filter_tap,
                 (Extent){block.lanes, conv->filter_narrow}, LANES,
                 (Extent){block.columns, reverses ? -conv->filter_tap : conv->filter_tap, block.pitch},
                 (Extent){1});
}

// Transforms a region's rows into half spectra, which come out multiplied by 2.
static void transform_rows(const FftContext* w, const TileRegion* region, Complex* halves) {
    const long length = w->across.length, pitch = w->partition->pitch;
    for (long row = region->first; row < region->stop; row += 2) {
        move_row(w->call, region, row, &w->line->re, false);
        if (row + 1 < region->stop) move_row(w->call, region, row + 1, &w->line->im, false);
        else clear((real*)&w->line->im, 2 * LANES, LANES, region->columns);
        for (long i = region->columns; i < length; ++i) w->line[i] = (Complex){0};
        const Complex* both = fft(&w->across, w->line, w->spare);
        for (long k = 0; k < w->partition->columns; ++k) {
            const Complex mirrored = conjugate(both[k ? length - k : 0]);
            halves[k * pitch + row] = plus(mirrored, both[k]);
            halves[k * pitch + row + 1] = times_i(minus(mirrored, both[k]));
        }
    }
}

static Complex* transform_column(const FftContext* w, const TileRegion* region, const Complex* column) {
    for (long row = 0; row < w->down.length; ++row)
        w->line[row] = row >= region->first && row < region->stop ? column[row] : (Complex){0};
    return fft(&w->down, w->line, w->spare);
}

// Transforms one column back, as the inverse transform is the conjugate of the conjugate's transform. It
// takes the conjugate of the spectrum, in either line buffer, and leaves the conjugates of half spectra.
static void restore_column(const FftContext* w, const TileRegion* region, Complex* spectrum,
                           Complex* column) {
    const Complex* rows = fft(&w->down, spectrum, spectrum == w->line ? w->spare : w->line);
    for (long row = 0; row < region->stop; ++row) column[row] = rows[row];
}

static void restore_rows(const FftContext* w, const TileRegion* region, const Complex* halves) {
    const long length = w->across.length, pitch = w->partition->pitch;
    for (long row = 0; row < region->stop; row += 2) {
        const bool has_second = row + 1 < region->stop;
        for (long k = 0; k < w->partition->columns; ++k) {
            const Complex first = halves[k * pitch + row];
            const Complex second = has_second ? halves[k * pitch + row + 1] : (Complex){0};
            w->line[k ? length - k : 0] = plus(conjugate(first), times_i(conjugate(second)));
            w->line[k] = plus(first, times_i(second));
        }
        Complex* both = fft(&w->across, w->line, w->spare);
        move_row(w->call, region, row, &both->re, true);
        if (has_second) move_row(w->call, region, row + 1, &both->im, true);
    }
}

static void move_filter(const Call* call, long vector) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &(Arena){0});
    const long rows = conv->tiling.rows, length = max(rows, conv->tiling.columns);
    _Alignas(CACHE_LINE) Complex lines[2 * length];
    FftContext w;
    init_context(&w, call, &p, lines, length);
    const TileRegion filter = {
        NULL, {.channel = vector * LANES}, 0, conv->axes[HEIGHT].taps, conv->axes[WIDTH].taps};
    const real scale = 0.25 / (rows * conv->tiling.columns);
    Complex* spectra = (Complex*)(call->packed + vector * p.vector_size);

    if (conv->pass != TO_FILTER) transform_rows(&w, &filter, spectra);
    for (Complex* column = spectra; column < spectra + p.columns * p.pitch; column += p.pitch) {
        const Complex* from = conv->pass == TO_FILTER ? column : transform_column(&w, &filter, column);
        Complex* to = conv->pass == TO_FILTER ? w.line : column;
        for (long row = 0; row < rows; ++row) to[row] = scaled(from[row], scale);
        if (conv->pass == TO_FILTER) restore_column(&w, &filter, w.line, column);
    }
    if (conv->pass == TO_FILTER) restore_rows(&w, &filter, spectra);
}

static void compute_tile(const FftContext* w, long tile, long vector, Complex* packed) {
    const Call* call = w->call;
    const Partition* p = w->partition;
    const long rows = w->down.length;
    TileRegion source = {source_of(call), {.channel = vector * LANES, .gap = 1}, .columns = w->across.length};
    TileRegion target = {target_of(call), source.position};
    for (int i = WIDTH; i >= DEPTH; --i) {
        target.position.at[i] = pop_digit(&tile, p->counts[i]) * p->sizes[i];
        source.position.at[i] = target.position.at[i] - p->lead[i];
    }
    source.position.sample = target.position.sample = tile;
    source.first = max(-source.position.at[HEIGHT], 0);
    source.stop = min(source.tensor->extents[HEIGHT] - source.position.at[HEIGHT], rows);
    target.stop = min(target.tensor->extents[HEIGHT] - target.position.at[HEIGHT], p->sizes[HEIGHT]);
    target.columns = p->sizes[WIDTH];

    const bool to_filter = call->conv->pass == TO_FILTER;
    transform_rows(w, &source, p->source);
    if (to_filter) transform_rows(w, &target, p->target);
    for (long at = 0; at < p->columns * p->pitch; at += p->pitch) {
        Complex* spectrum = transform_column(w, &source, p->source + at);
        if (to_filter) {
            for (long row = 0; row < rows; ++row) p->source[at + row] = conjugate(spectrum[row]);
            spectrum = transform_column(w, &target, p->target + at);
            for (long row = 0; row < rows; ++row)
                packed[at + row] = plus(packed[at + row], times(p->source[at + row], spectrum[row]));
        } else {
            for (long row = 0; row < rows; ++row)
                spectrum[row] = times(conjugate(spectrum[row]), packed[at + row]);
            restore_column(w, &target, spectrum, p->target + at);
        }
    }
    if (!to_filter) restore_rows(w, &target, p->target);
}

static void compute(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Partition p = partition_of(conv, &arena);
    const bool to_filter = conv->pass == TO_FILTER;
    const long parts = to_filter ? conv->tiling.splits : p.tiles, part = pop_digit(&task, parts),
               vector = task;
    const long length = max(conv->tiling.rows, conv->tiling.columns);
    _Alignas(CACHE_LINE) Complex lines[2 * length];
    FftContext w;
    init_context(&w, call, &p, lines, length);
    real* packed = call->packed + (to_filter * part * p.vectors + vector) * p.vector_size;
    if (to_filter) clear(packed, 0, p.vector_size, 1);
    for (long tile = part * p.tiles / parts; tile < (part + 1) * p.tiles / parts; ++tile)
        compute_tile(&w, tile, vector, (Complex*)packed);
}

const Method spectral = {count, compute, move_filter};
