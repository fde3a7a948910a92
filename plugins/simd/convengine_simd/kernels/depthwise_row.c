// The depthwise microkernel, on the calling thread.
//
// Rows hold vectors of `real`, and a column outside a source row counts as zero. The target's row is cut into
// register blocks of up to MAX_BLOCK_COLUMNS columns by one vector. A block stays in registers while all
// source rows and taps are applied to it.

#include "depthwise_row.h"

enum { MAX_BLOCK_COLUMNS = REGISTERS == 32 ? 14 : 8 };

void find_runs(const ConvDescriptor* conv, int i, long first, long origin, TapRun* runs, int* phase_ends) {
    const Axis* axis = &conv->axes[i];
    const long tap_step = tap_step_of(conv, i), gap = tap_step ? axis->stride : axis->taps;
    TapRun* run = runs;
    for (long phase = 0; phase < (conv->pass == TO_WIDE ? axis->stride : 1); ++phase) {
        for (long low = 0; low < min(gap, axis->taps); ++low) {
            const long taps = ceil_div(axis->taps - low, gap),
                       length = ceil_div(taps, ceil_div(taps, MAX_RUN));
            for (long done = 0, column; done < taps; done += length) {
                const long tap = low + (tap_step < 0 ? taps - 1 - done : done) * gap;
                if (find_source_index(conv, i, first + phase, tap, &column))
                    *run++ = (TapRun){column - origin, tap, min(taps - done, length)};
            }
        }
        phase_ends[phase] = run - runs;
    }
}

static void issue_prefetches(PrefetchQueue* prefetches, long lines) {
    while (lines && prefetches->next < prefetches->count) {
        const PrefetchRequest request = pop_prefetch(prefetches, lines);
        for (long i = 0; i < request.lines; ++i) prefetch_to_l2(request.address + i * request.step);
        lines -= request.lines;
    }
}

// Applies one run of taps to a register block, loading each element of the source once for the whole run.
// `block` holds the target's gradients in a backward-filter pass, and otherwise the accumulators.
INLINE void slide(bool to_filter, bool permutes, int width, int taps, vec* block, const RowArguments* args,
                  long lane, long start, real* filter) {
    const long step = args->step, tap_step = args->tap_step;
    const unsigned long limit = args->limit;
    for (const SourceRow *m = args->source_rows, *end = args->source_rows_end; m < end; ++m) {
        const real* row = m->row + lane;
        const ivec picks = args->firsts + m->input;
        real* w = filter + m->weights;
        vec weights[MAX_RUN];
        UNROLL (t, taps) weights[t] = to_filter ? splat(0) : load(w + t * tap_step);
        unsigned long offset = start;
        UNROLL (column, width + taps - 1) {
            vec value = splat(0);
            if (__builtin_expect(offset < limit, true)) value = load(row + offset);
            if (permutes) value = permute(value, picks);
            KEEP(value);
            ADVANCE(offset, step);
            UNROLL (t, taps) {
                if (column < t || column - t >= width) continue;
                if (to_filter) weights[t] += block[column - t] * value;
                else block[column - t] += weights[t] * value;
            }
        }
        if (to_filter)
            UNROLL (t, taps) store(w + t * tap_step, load(w + t * tap_step) + weights[t]);
    }
}

// Computes `width` columns from `column` on, for all vectors, and returns `width`.
INLINE long convolve_block(bool to_filter, bool permutes, int width, const RowArguments* args, long column) {
    const long target_step = args->target_step;
    for (long v = 0; v < args->vectors; ++v) {
        real* target = args->target + column * target_step + v * args->target_lanes;
        if (args->lines) issue_prefetches(args->prefetches, args->lines * width);
        vec block[MAX_BLOCK_COLUMNS];
        UNROLL (i, width) {
            block[i] = to_filter ? load(target) : splat(0);
            if (to_filter) ADVANCE(target, target_step);
        }
        for (const TapRun* run = args->runs; run < args->runs_end; ++run) {
            const long start = column * args->step + run->column * args->pitch;
            if (start >= args->limit || start + (width + run->count - 2) * args->step < 0) continue;
            real* filter = args->filter + v * args->vector_size + run->tap * LANES;
#define CASE(taps)                                                                                   \
    case taps:                                                                                       \
        slide(to_filter, permutes, width, taps, block, args, v * args->source_lanes, start, filter); \
        break
            switch (run->count) {
                CASE(1);
                CASE(2);
                CASE(3);
                CASE(4);
                CASE(5);
#if REGISTERS == 32
                CASE(6);
                CASE(7);
#endif
            }
        }
        if (to_filter) continue;
        if (args->post_ops.bias)
            UNROLL (i, width) block[i] = apply_post_ops(block[i], v * LANES, &args->post_ops);
        UNROLL (i, width) {
            store(target, block[i]);
            ADVANCE(target, target_step);
        }
    }
    return width;
}

INLINE void convolve_blocks(bool to_filter, bool permutes, const RowArguments* args, long columns) {
    for (long column = 0; column < columns;) {
        const long left = columns - column;
        if (left >= MAX_BLOCK_COLUMNS && (MAX_BLOCK_COLUMNS % 7 == 0 || left % 7))
            column += convolve_block(to_filter, permutes, MAX_BLOCK_COLUMNS, args, column);
        else if (left >= 7) column += convolve_block(to_filter, permutes, 7, args, column);
        else if (left >= 3) column += convolve_block(to_filter, permutes, 3, args, column);
        else column += convolve_block(to_filter, permutes, 1, args, column);
    }
}

void convolve_row(const RowArguments* args, long columns) {
    if (args->to_filter && args->permutes) convolve_blocks(true, true, args, columns);
    else if (args->to_filter) convolve_blocks(true, false, args, columns);
    else if (args->permutes) convolve_blocks(false, true, args, columns);
    else convolve_blocks(false, false, args, columns);
}
