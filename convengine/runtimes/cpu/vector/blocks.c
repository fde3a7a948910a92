// The block copies of blocks.h, on the calling thread.
//
// A view whose lanes are closer in memory than its columns is copied one vector at a time (`_along`). Any
// other is copied in squares of LANES x LANES, which are transposed in registers (`_across`). No byte outside
// the view is written.

#include "blocks.h"

#include <stdlib.h>

INLINE vec load_every_other(const char* from, long count) {
    const long bytes = (2 * count - 1) * sizeof(real);
    const vec second =
        bytes > VECTOR_BYTES ? load_bytes(from + VECTOR_BYTES, bytes - VECTOR_BYTES) : splat(0);
    return pick(load_bytes(from, min(bytes, VECTOR_BYTES)), second, 2 * lane_numbers());
}

static vec load_strided(const char* from, Type type, long stride, long count) {
    if (type == REAL && stride == 2) return load_every_other(from, count);
    vec raw = {0};
    for (long i = 0; i < count; ++i) {
        if (type == REAL) raw[i] = ((const real*)from)[i * stride];
        else memcpy((char*)&raw + 2 * i, from + 2 * i * stride, 2);
    }
    return decode(raw, type);
}

static void store_strided(char* to, vec value, Type type, long stride, long count) {
    const vec raw = encode(value, type);
    for (long i = 0; i < count; ++i) {
        if (type == REAL) ((real*)to)[i * stride] = raw[i];
        else memcpy(to + 2 * i * stride, (const char*)&raw + 2 * i, 2);
    }
}

INLINE vec load_some(const char* from, Type type, long stride, long count) {
    if (__builtin_constant_p(stride) && type == REAL && stride == 2) return load_every_other(from, count);
    if (stride != 1) return load_strided(from, type, stride, count);
    return count == LANES ? load_whole(from, type) : decode(load_bytes(from, count * size_of(type)), type);
}

INLINE void store_some(char* to, vec value, Type type, long stride, long count) {
    if (stride != 1) store_strided(to, value, type, stride, count);
    else if (count == LANES) store_whole(to, value, type);
    else store_bytes(to, encode(value, type), count * size_of(type));
}

// Whether a view's columns are closer in memory than its lanes, so that squares must be transposed.
INLINE bool needs_transpose(const StridedView* view, const Block* block) {
    return block->columns > 1 && labs(view->column_stride) < labs(view->lane_stride);
}

INLINE void gather_along(Type type, Block to, long filled, StridedView from, long stride) {
    const long size = size_of(type), whole = to.lanes & -(long)LANES, rest = to.lanes - whole;
    for (long column = 0; column < to.columns; ++column) {
        const char* source = from.data + column * from.column_stride * size;
        real* target = to.values + column * to.pitch;
        for (long lane = 0; lane < whole; lane += LANES)
            store(target + lane, load_some(source + lane * stride * size, type, stride, LANES));
        if (rest)
            store_first(target + whole, load_some(source + whole * stride * size, type, stride, rest),
                        filled - whole);
    }
}

INLINE void gather_square(Type type, Block to, long filled, StridedView from) {
    vec square[LANES];
    UNROLL (i, LANES) {
        square[i] = i < to.lanes ? load_some(from.data, type, from.column_stride, to.columns) : splat(0);
        KEEP(square[i]);
        ADVANCE(from.data, from.lane_stride * size_of(type));
    }
    transpose(square);
    UNROLL (i, LANES) {
        if (i == to.columns) break;
        store_first(to.values, square[i], filled);
        ADVANCE(to.values, to.pitch);
    }
}

INLINE void gather_across(Type type, Block to, long filled, StridedView from) {
    for (long lane = 0; lane < to.lanes; lane += LANES) {
        for (long column = 0; column < to.columns; column += LANES) {
            real* target = to.values + column * to.pitch + lane;
            char* source =
                from.data + (lane * from.lane_stride + column * from.column_stride) * size_of(type);
            const long lanes = min(to.lanes - lane, LANES), columns = min(to.columns - column, LANES);
            const StridedView dense = {source, type, from.lane_stride, 1};
            if (from.column_stride != 1 || lanes < LANES)
                gather_square(type, (Block){target, to.pitch, lanes, columns}, filled - lane,
                              (StridedView){source, type, from.lane_stride, from.column_stride});
            else if (columns < LANES)
                gather_square(type, (Block){target, to.pitch, LANES, columns}, LANES, dense);
            else gather_square(type, (Block){target, to.pitch, LANES, LANES}, LANES, dense);
        }
    }
}

INLINE void gather_as(Type type, Block to, long filled, StridedView from) {
    if (from.lane_stride == 1) gather_along(type, to, filled, from, 1);
    else if (from.lane_stride == 2 && type == REAL && from.column_stride != 1)
        gather_along(type, to, filled, from, 2);
    else if (needs_transpose(&from, &to)) gather_across(type, to, filled, from);
    else gather_along(type, to, filled, from, from.lane_stride);
}

void gather(const Block* to, long filled, const StridedView* from) {
    Block block = *to;
    if (block.pitch == block.lanes && from->column_stride == block.lanes * from->lane_stride) {
        block.lanes = filled = block.lanes * block.columns;  // Both sides are contiguous.
        block.columns = 1;
    }
    FOR_TYPE(from->type, gather_as, block, filled, *from);
    const long written = whole_vectors(block.lanes);
    if (filled > written) clear(block.values + written, block.pitch, filled - written, block.columns);
}

INLINE void scatter_along(Type type, StridedView to, Block from, PostOps post_ops, long stride) {
    const long size = size_of(type), whole = from.lanes & -(long)LANES, rest = from.lanes - whole;
    for (long column = 0; column < from.columns; ++column) {
        char* target = to.data + column * to.column_stride * size;
        const real* source = from.values + column * from.pitch;
        for (long lane = 0; lane < whole; lane += LANES)
            store_some(target + lane * stride * size, apply_post_ops(load(source + lane), lane, &post_ops),
                       type, stride, LANES);
        if (rest)
            store_some(target + whole * stride * size, apply_post_ops(load(source + whole), whole, &post_ops),
                       type, stride, rest);
    }
}

INLINE void scatter_square(Type type, StridedView to, Block from, long lane, const PostOps* post_ops) {
    vec square[LANES];
    UNROLL (i, LANES) {
        square[i] = i < from.columns ? load(from.values) : splat(0);
        KEEP(square[i]);
        ADVANCE(from.values, from.pitch);
    }
    if (post_ops->bias)
        UNROLL (i, LANES) square[i] = apply_post_ops(square[i], lane, post_ops);
    transpose(square);
    UNROLL (i, LANES) {
        if (i == from.lanes) break;
        store_some(to.data, square[i], type, to.column_stride, from.columns);
        ADVANCE(to.data, to.lane_stride * size_of(type));
    }
}

INLINE void scatter_across(Type type, StridedView to, Block from, PostOps post_ops) {
    for (long lane = 0; lane < from.lanes; lane += LANES) {
        for (long column = 0; column < from.columns; column += LANES) {
            real* source = from.values + column * from.pitch + lane;
            char* target = to.data + (lane * to.lane_stride + column * to.column_stride) * size_of(type);
            const long lanes = min(from.lanes - lane, LANES), columns = min(from.columns - column, LANES);
            const StridedView dense = {target, type, to.lane_stride, 1};
            if (to.column_stride != 1 || lanes < LANES)
                scatter_square(type, (StridedView){target, type, to.lane_stride, to.column_stride},
                               (Block){source, from.pitch, lanes, columns}, lane, &post_ops);
            else if (columns < LANES)
                scatter_square(type, dense, (Block){source, from.pitch, LANES, columns}, lane, &post_ops);
            else scatter_square(type, dense, (Block){source, from.pitch, LANES, LANES}, lane, &post_ops);
        }
    }
}

// Two columns whose elements alternate in the view, as in a channel shuffle.
INLINE void scatter_pairs(real* to, Block from, PostOps post_ops) {
    const ivec zipped = lane_numbers() / 2 + lane_numbers() % 2 * LANES;
    for (long lane = 0, left = 2 * from.lanes; left > 0; lane += LANES, left -= 2 * LANES) {
        const vec a = apply_post_ops(load(from.values + lane), lane, &post_ops);
        const vec b = apply_post_ops(load(from.values + from.pitch + lane), lane, &post_ops);
        store_first(to + 2 * lane, pick(a, b, zipped), left);
        if (left > LANES) store_first(to + 2 * lane + LANES, pick(a, b, zipped + LANES / 2), left - LANES);
    }
}

INLINE void scatter_as(Type type, StridedView to, Block from, PostOps post_ops) {
    if (to.lane_stride == 1) scatter_along(type, to, from, post_ops, 1);
    else if (type == REAL && to.lane_stride == 2 && to.column_stride == 1 && from.columns == 2)
        scatter_pairs((real*)to.data, from, post_ops);
    else if (needs_transpose(&to, &from)) scatter_across(type, to, from, post_ops);
    else scatter_along(type, to, from, post_ops, to.lane_stride);
}

void scatter(const StridedView* to, const Block* from, const PostOps* post_ops) {
    FOR_TYPE(to->type, scatter_as, *to, *from, *post_ops);
}

void clear(real* values, long pitch, long lanes, long columns) {
    for (long column = 0; column < columns; ++column)
        for (long lane = 0; lane < lanes; lane += LANES)
            store_first(values + column * pitch + lane, splat(0), lanes - lane);
}
