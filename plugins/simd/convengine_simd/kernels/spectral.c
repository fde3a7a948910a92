// Large depthwise filters as products of spectra, with a lane for each channel. `rows` and `columns` are the
// transform's lengths. Stride and dilation are 1, and the filter has no depth.
//
// Two real rows make one complex line, and give half a spectrum each. Columns are then transformed,
// multiplied and transformed back one at a time, in the first-level cache. The packed filter is
// [vector][column][row][real or imaginary][lane].

#include "fourier.h"
#include "tensors.h"

enum { MAX_LENGTH = 256 };  // Of a transform, along either axis.

typedef struct {
    long lead[AXES];                        // The source's padding at the start.
    long sizes[AXES], counts[AXES], tiles;  // Of the target.
    long vectors, columns, pitch, vector_size;
    Complex *source, *target;  // A tile's half spectra, as [column][row].
} Plan;

static Plan plan_of(const Job* job, Arena* arena) {
    const long lengths[] = {1, job->tiling.rows, job->tiling.columns};
    Plan p = {.tiles = job->batch, .vectors = ceil_div(job->groups, LANES)};
    UNROLL (i, AXES) {
        const Axis* axis = &job->axes[i];
        const long extent = target_extent(job, i), source = job->pass == TO_WIDE ? axis->narrow : axis->wide;
        p.lead[i] = job->pass == TO_WIDE ? axis->taps - 1 - axis->before : axis->before;
        // One tile is enough if only padding wraps round, onto padding.
        const long needed =
            most(most(p.lead[i] + source, extent + axis->taps - 1 - most(p.lead[i], 0)), extent);
        p.sizes[i] = lengths[i] >= needed ? extent : lengths[i] - axis->taps + 1;
        p.counts[i] = ceil_div(extent, p.sizes[i]);
        p.tiles *= p.counts[i];
    }
    p.columns = job->tiling.columns / 2 + 1;
    p.pitch = (job->tiling.rows + 1) | 1;
    p.vector_size = p.columns * p.pitch * 2 * LANES;
    p.source = TAKE(arena, Complex, p.columns * p.pitch);
    p.target = job->pass == TO_FILTER ? TAKE(arena, Complex, p.columns * p.pitch) : p.source;
    return p;
}

static Counts count(const Job* job, Arena* arena) {
    const Plan p = plan_of(job, arena);
    return (Counts){p.vectors * (job->pass == TO_FILTER ? job->tiling.shares : p.tiles), p.vectors,
                    p.vectors * p.vector_size};
}

// The rows of a tile that are not all zeros, in a tensor or else in the filter.
typedef struct {
    const Tensor* tensor;
    Spot spot;
    long first, stop, columns;
} Sheet;

typedef struct {
    const Call* call;
    const Plan* plan;
    Roots across, down;
    real root_tables[2][2 * MAX_LENGTH];
    Complex *line, *spare;
} Work;

INLINE void start_work(Work* work, const Call* call, const Plan* p, Complex* lines, long length) {
    work->call = call, work->plan = p, work->line = lines, work->spare = lines + length;
    work->down = find_roots(work->root_tables[0], call->job->tiling.rows);
    work->across = find_roots(work->root_tables[1], call->job->tiling.columns);
}

// Between one of the sheet's rows and either part of a line.
static void move_row(const Call* call, const Sheet* sheet, long row, vec* part, bool writes) {
    const Job* job = call->job;
    const Block block = {(real*)part, 2 * LANES, least(job->groups - sheet->spot.channel, LANES),
                         sheet->columns};
    Spot spot = sheet->spot;
    spot.at[HEIGHT] += row;
    if (sheet->tensor)
        return writes ? write_row(call, &block, &spot) : read_row(&block, LANES, sheet->tensor, &spot);
    const bool reverses = job->pass == TO_WIDE;
    const long tap = reverses ? taps_of(job) - 1 - row * sheet->columns : row * sheet->columns;
    move_weights(call, block.values, spot.channel * job->filter_narrow + tap * job->filter_tap,
                 (Extent){block.lanes, job->filter_narrow}, LANES,
                 (Extent){block.columns, reverses ? -job->filter_tap : job->filter_tap, block.pitch},
                 (Extent){1});
}

// The half spectra come out doubled.
static void transform_rows(const Work* w, const Sheet* sheet, Complex* halves) {
    const long length = w->across.length, pitch = w->plan->pitch;
    for (long row = sheet->first; row < sheet->stop; row += 2) {
        move_row(w->call, sheet, row, &w->line->re, false);
        if (row + 1 < sheet->stop) move_row(w->call, sheet, row + 1, &w->line->im, false);
        else clear((real*)&w->line->im, 2 * LANES, LANES, sheet->columns);
        for (long i = sheet->columns; i < length; ++i) w->line[i] = (Complex){0};
        const Complex* both = fourier(&w->across, w->line, w->spare);
        for (long k = 0; k < w->plan->columns; ++k) {
            const Complex mirrored = conjugate(both[k ? length - k : 0]);
            halves[k * pitch + row] = plus(mirrored, both[k]);
            halves[k * pitch + row + 1] = times_i(minus(mirrored, both[k]));
        }
    }
}

static Complex* transform_column(const Work* w, const Sheet* sheet, const Complex* column) {
    for (long row = 0; row < w->down.length; ++row)
        w->line[row] = row >= sheet->first && row < sheet->stop ? column[row] : (Complex){0};
    return fourier(&w->down, w->line, w->spare);
}

// The inverse transform is the conjugate of the conjugate's transform. This takes the conjugate of a column's
// spectrum, in either line, and leaves the conjugates of half spectra.
static void restore_column(const Work* w, const Sheet* sheet, Complex* spectrum, Complex* column) {
    const Complex* rows = fourier(&w->down, spectrum, spectrum == w->line ? w->spare : w->line);
    for (long row = 0; row < sheet->stop; ++row) column[row] = rows[row];
}

static void restore_rows(const Work* w, const Sheet* sheet, const Complex* halves) {
    const long length = w->across.length, pitch = w->plan->pitch;
    for (long row = 0; row < sheet->stop; row += 2) {
        const bool has_second = row + 1 < sheet->stop;
        for (long k = 0; k < w->plan->columns; ++k) {
            const Complex first = halves[k * pitch + row];
            const Complex second = has_second ? halves[k * pitch + row + 1] : (Complex){0};
            w->line[k ? length - k : 0] = plus(conjugate(first), times_i(conjugate(second)));
            w->line[k] = plus(first, times_i(second));
        }
        Complex* both = fourier(&w->across, w->line, w->spare);
        move_row(w->call, sheet, row, &both->re, true);
        if (has_second) move_row(w->call, sheet, row + 1, &both->im, true);
    }
}

static void move_filter(const Call* call, long vector) {
    const Job* job = call->job;
    const Plan p = plan_of(job, &(Arena){0});
    const long rows = job->tiling.rows, length = most(rows, job->tiling.columns);
    _Alignas(CACHE_LINE) Complex lines[2 * length];
    Work w;
    start_work(&w, call, &p, lines, length);
    const Sheet filter = {
        NULL, {.channel = vector * LANES}, 0, job->axes[HEIGHT].taps, job->axes[WIDTH].taps};
    const real scale = 0.25 / (rows * job->tiling.columns);
    Complex* spectra = (Complex*)(call->packed + vector * p.vector_size);

    if (job->pass != TO_FILTER) transform_rows(&w, &filter, spectra);
    for (Complex* column = spectra; column < spectra + p.columns * p.pitch; column += p.pitch) {
        const Complex* from = job->pass == TO_FILTER ? column : transform_column(&w, &filter, column);
        Complex* to = job->pass == TO_FILTER ? w.line : column;
        for (long row = 0; row < rows; ++row) to[row] = scaled(from[row], scale);
        if (job->pass == TO_FILTER) restore_column(&w, &filter, w.line, column);
    }
    if (job->pass == TO_FILTER) restore_rows(&w, &filter, spectra);
}

static void compute_tile(const Work* w, long tile, long vector, Complex* packed) {
    const Call* call = w->call;
    const Plan* p = w->plan;
    const long rows = w->down.length;
    Sheet source = {source_of(call), {.channel = vector * LANES, .gap = 1}, .columns = w->across.length};
    Sheet target = {target_of(call), source.spot};
    for (int i = WIDTH; i >= DEPTH; --i) {
        target.spot.at[i] = pop_digit(&tile, p->counts[i]) * p->sizes[i];
        source.spot.at[i] = target.spot.at[i] - p->lead[i];
    }
    source.spot.sample = target.spot.sample = tile;
    source.first = most(-source.spot.at[HEIGHT], 0);
    source.stop = least(source.tensor->extents[HEIGHT] - source.spot.at[HEIGHT], rows);
    target.stop = least(target.tensor->extents[HEIGHT] - target.spot.at[HEIGHT], p->sizes[HEIGHT]);
    target.columns = p->sizes[WIDTH];

    const bool to_filter = call->job->pass == TO_FILTER;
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
    const Job* job = call->job;
    const Plan p = plan_of(job, &arena);
    const bool to_filter = job->pass == TO_FILTER;
    const long parts = to_filter ? job->tiling.shares : p.tiles, part = pop_digit(&task, parts),
               vector = task;
    const long length = most(job->tiling.rows, job->tiling.columns);
    _Alignas(CACHE_LINE) Complex lines[2 * length];
    Work w;
    start_work(&w, call, &p, lines, length);
    real* packed = call->packed + (to_filter * part * p.vectors + vector) * p.vector_size;
    if (to_filter) clear(packed, 0, p.vector_size, 1);
    for (long tile = part * p.tiles / parts; tile < (part + 1) * p.tiles / parts; ++tile)
        compute_tile(&w, tile, vector, (Complex*)packed);
}

const Method spectral = {count, compute, move_filter};
