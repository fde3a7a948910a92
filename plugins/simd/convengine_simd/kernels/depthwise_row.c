#include "depthwise_row.h"

enum { MAX_CHUNK = REGISTERS == 32 ? 14 : 8 };

void find_runs(const Job* job, int i, long first, long origin, Run* runs, int* phase_ends) {
    const Axis* axis = &job->axes[i];
    const long tap_step = tap_step_of(job, i), gap = tap_step ? axis->stride : axis->taps;
    Run* run = runs;
    for (long phase = 0; phase < (job->pass == TO_WIDE ? axis->stride : 1); ++phase) {
        for (long low = 0; low < least(gap, axis->taps); ++low) {
            const long taps = ceil_div(axis->taps - low, gap),
                       length = ceil_div(taps, ceil_div(taps, MAX_RUN));
            for (long done = 0, column; done < taps; done += length) {
                const long tap = low + (tap_step < 0 ? taps - 1 - done : done) * gap;
                if (meets(job, i, first + phase, tap, &column))
                    *run++ = (Run){column - origin, tap, least(taps - done, length)};
            }
        }
        phase_ends[phase] = run - runs;
    }
}

static void run_errands(Errands* errands, long lines) {
    while (lines && errands->next < errands->count) {
        const Errand errand = take_errand(errands, lines);
        for (long i = 0; i < errand.lines; ++i) fetch(errand.address + i * errand.step);
        lines -= errand.lines;
    }
}

// Each element of the source is loaded once for all the taps of the run. In a backward-filter pass `chunk`
// holds gradients, and otherwise it takes the sums.
INLINE void slide(bool to_filter, bool permutes, int width, int taps, vec* chunk, const Sweep* s, long lane,
                  long start, real* filter) {
    const long step = s->step, tap_step = s->tap_step;
    const unsigned long limit = s->limit;
    for (const Meeting *m = s->meetings, *end = s->meetings_end; m < end; ++m) {
        const real* row = m->row + lane;
        const ivec picks = s->firsts + m->input;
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
                if (to_filter) weights[t] += chunk[column - t] * value;
                else chunk[column - t] += weights[t] * value;
            }
        }
        if (to_filter)
            UNROLL (t, taps) store(w + t * tap_step, load(w + t * tap_step) + weights[t]);
    }
}

INLINE long sweep_chunk(bool to_filter, bool permutes, int width, const Sweep* s, long column) {
    const long target_step = s->target_step;
    for (long v = 0; v < s->vectors; ++v) {
        real* target = s->target + column * target_step + v * s->target_lanes;
        if (s->lines) run_errands(s->errands, s->lines * width);
        vec chunk[MAX_CHUNK];
        UNROLL (i, width) {
            chunk[i] = to_filter ? load(target) : splat(0);
            if (to_filter) ADVANCE(target, target_step);
        }
        for (const Run* run = s->runs; run < s->runs_end; ++run) {
            const long start = column * s->step + run->column * s->pitch;
            if (start >= s->limit || start + (width + run->count - 2) * s->step < 0) continue;
            real* filter = s->filter + v * s->vector_size + run->tap * LANES;
#define CASE(taps) \
    case taps: slide(to_filter, permutes, width, taps, chunk, s, v * s->source_lanes, start, filter); break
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
        if (s->finish.bias)
            UNROLL (i, width) chunk[i] = finished(chunk[i], v * LANES, &s->finish);
        UNROLL (i, width) {
            store(target, chunk[i]);
            ADVANCE(target, target_step);
        }
    }
    return width;
}

INLINE void sweep_row(bool to_filter, bool permutes, const Sweep* s, long columns) {
    for (long column = 0; column < columns;) {
        const long left = columns - column;
        if (left >= MAX_CHUNK && (MAX_CHUNK % 7 == 0 || left % 7))
            column += sweep_chunk(to_filter, permutes, MAX_CHUNK, s, column);
        else if (left >= 7) column += sweep_chunk(to_filter, permutes, 7, s, column);
        else if (left >= 3) column += sweep_chunk(to_filter, permutes, 3, s, column);
        else column += sweep_chunk(to_filter, permutes, 1, s, column);
    }
}

void sweep(const Sweep* s, long columns) {
    if (s->to_filter && s->permutes) sweep_row(true, true, s, columns);
    else if (s->to_filter) sweep_row(true, false, s, columns);
    else if (s->permutes) sweep_row(false, true, s, columns);
    else sweep_row(false, false, s, columns);
}
