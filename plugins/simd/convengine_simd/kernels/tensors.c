// Copies between tensors of any strides and type and a thread's buffers, on the calling thread. It clips each
// row to the tensor's bounds, and leaves conversion and transposition to blocks.c.

#include "tensors.h"

#include <stdlib.h>

#include "epilogue.h"
#include "prologue.h"

// The columns of a row that lie inside the tensor.
INLINE Range inside(const Tensor* tensor, const Position* position, long columns) {
    UNROLL (axis, WIDTH)
        if (!is_inside(tensor, axis, position->at[axis])) return (Range){0, 0};
    return columns_inside(tensor, position, columns);
}

void read_row(const Block* to, long filled, const Tensor* from, const Position* position) {
    const Range range = inside(from, position, to->columns);
    const long stop = range.first + range.count;
    if (range.first) clear(to->values, to->pitch, filled, range.first);
    if (range.count) {
        const StridedView view = view_of(from, position, range.first);
        const Block block = {to->values + range.first * to->pitch, to->pitch, to->lanes, range.count};
        if (from->prologue)
            gather_through(from->prologue, position->sample, position->channel, &block, filled, &view);
        else gather(&block, filled, &view);
    }
    if (stop < to->columns) clear(to->values + stop * to->pitch, to->pitch, filled, to->columns - stop);
}

void read_planar_row(const Block* to, const Tensor* from, const Position* position) {
    const Range range = inside(from, position, to->lanes);
    if (range.first) clear(to->values, to->pitch, range.first, to->columns);
    if (!range.count) return clear(to->values, to->pitch, to->lanes, to->columns);
    const StridedView view = view_of(from, position, range.first);
    const Block block = {to->values + range.first, to->pitch, range.count, to->columns};
    gather(&block, to->lanes - range.first,
           &(StridedView){view.data, view.type, view.column_stride, view.lane_stride});
    if (from->prologue) apply_planar_prologue(from->prologue, position->sample, position->channel, &block);
}

void prefetch_rows(PrefetchQueue* prefetches, const Tensor* tensor, Position position, long channels,
                   long columns, long rows, long row_gap) {
    const long size = size_of(tensor->type);
    const bool planar = is_planar(tensor->strides, channels);
    for (long row = 0; row < rows; ++row, position.at[HEIGHT] += row_gap) {
        Range range = inside(tensor, &position, columns);
        if (!range.count) continue;
        const StridedView view = view_of(tensor, &position, range.first);
        if (range.count * view.column_stride ==
            row_gap * tensor->strides->axes[HEIGHT]) {  // The rows are contiguous.
            range.count *= min(rows - row, ceil_div(tensor->extents[HEIGHT] - position.at[HEIGHT], row_gap));
            row = rows;
        }
        // The row is `count` contiguous runs of `bytes` bytes, which are `step` bytes apart.
        const long bytes = (planar ? range.count * view.column_stride : channels * view.lane_stride) * size;
        const long count = planar ? channels : range.count,
                   step = (planar ? view.lane_stride : view.column_stride) * size;
        const long lines = ceil_div(bytes + (uintptr_t)view.data % CACHE_LINE, CACHE_LINE);
        if (bytes <= 0 || step <= 0) return;
        if (step <= bytes + CACHE_LINE) {
            push_prefetch(prefetches,
                          (PrefetchRequest){view.data, CACHE_LINE, ceil_div(count * step, CACHE_LINE)});
        } else if (lines >= min(count, 16)) {
            for (long i = 0; i < count; ++i)
                push_prefetch(prefetches, (PrefetchRequest){view.data + i * step, CACHE_LINE, lines});
        } else {
            for (long i = 0; i < lines; ++i)
                push_prefetch(prefetches, (PrefetchRequest){view.data + i * CACHE_LINE, step, count});
        }
    }
}

void write_row(const Call* call, const Block* from, const Position* position) {
    const Tensor* result = target_of(call);
    const Range range = inside(result, position, from->columns);
    if (!range.count) return;
    const Block block = {from->values + range.first * from->pitch, from->pitch, from->lanes, range.count};
    const real* bias = call->bias + position->channel;
    const StridedView view = view_of(result, position, range.first);
    if (!has_plain_epilogue(call)) {
        const StridedView side = view_of(&call->side_input, position, range.first);
        if (view.type == REAL && view.lane_stride == 1 && (!call->side_input.data || side.lane_stride == 1))
            return store_through_epilogue(call, &block, position->channel, &side, &view);
        apply_epilogue(call, &block, bias, position->channel, false, side);
    }
    const PostOps post_ops = post_ops_of(call, bias);
    scatter(&view, &block, &post_ops);
}

INLINE StridedView plane_of(const Tensor* tensor, const Position* position, long column) {
    const StridedView row = view_of(tensor, position, column);
    return (StridedView){row.data, row.type, row.column_stride, tensor->strides->axes[HEIGHT]};
}

void read_plane(const Block* to, const Tensor* from, const Position* position) {
    const Range range = inside(from, position, to->lanes);
    const StridedView view = plane_of(from, position, range.first);
    if (range.count)
        gather(&(Block){to->values + range.first, to->pitch, range.count, to->columns}, range.count, &view);
}

void write_plane(const Call* call, const Block* from, const Position* position, const real* bias) {
    if (!has_plain_epilogue(call))
        apply_epilogue(call, from, bias, position->channel, true, plane_of(&call->side_input, position, 0));
    const PostOps post_ops = post_ops_of(call, bias);
    const StridedView view = plane_of(target_of(call), position, 0);
    scatter(&view, from, &post_ops);
}

void move_weights(const Call* call, real* values, long start, Extent lanes, long filled, Extent a, Extent b) {
    const bool a_is_inner = b.count == 1 || (a.count > 1 && labs(a.stride) < labs(b.stride));
    const Extent inner = a_is_inner ? a : b, outer = a_is_inner ? b : a;
    const Type type = call->conv->type;
    for (long i = 0; i < outer.count; ++i) {
        const Block block = {values + i * outer.pitch, inner.pitch, lanes.count, inner.count};
        const StridedView view = {call->filter + (start + i * outer.stride) * size_of(type), type,
                                  lanes.stride, inner.stride};
        if (call->conv->pass == TO_FILTER) scatter(&view, &block, &(PostOps){0});
        else gather(&block, filled, &view);
    }
}
