// Computes y = epilogue(x) between any strides and types. The tiles are divided evenly among the threads.
//
// A tile has lanes along the first loop and columns along the second. It is gathered into a buffer, which
// converts it and if need be transposes it. The epilogue is applied there, and the buffer is scattered to y.
// So x or the side input may be y itself. A limit is a bound on a linear function of the loop indices:
// outside it the source reads as zero or, with `clips`, nothing is written.

#include "activation_math.h"
#include "blocks.h"
#include "kernels.h"

enum { TILE_ELEMENTS = 2048, MAX_LIMITS = 8 };
// An element has an offset into each operand, and an index for each limit.
enum { RESULT, SOURCE, BIAS, SIDE_INPUT, SLOPE, OPERANDS, COORDINATES = OPERANDS + MAX_LIMITS };
// Operand types in addition to those of Type. Only the inputs of a float64 step can be FLOAT32.
enum { ABSENT = -1, FLOAT32 = -2 };

// One loop of the nest: its extent, a tile's extent along it, and the step of each coordinate.
typedef struct {
    long extent, tile, steps[COORDINATES];
} Loop;

// The kernel's context, as native_steps.py packs it.
typedef struct {
    long types[OPERANDS], has_epilogue, activation, clips;
    double conv_scale, side_input_scale, alpha, beta;
    long limit_count, starts[MAX_LIMITS], extents[MAX_LIMITS];
    long rank;
    Loop loops[];  // There are at least two. On all others, a tile's extent is 1.
} Step;

// A tile's extents, and the coordinates of its first element.
typedef struct {
    long lanes, columns, at[COORDINATES];
} Tile;

// The indices from `start` up to, but without, `stop`.
typedef struct {
    long start, stop;
} Range;

// The part of `range` in which 0 <= index + step * i < extent.
static Range limited(Range range, long index, long step, long extent) {
    if (!step) return index >= 0 && index < extent ? range : (Range){0, 0};
    if (step < 0) return limited(range, extent - 1 - index, -step, extent);
    return (Range){max(range.start, ceil_div(-index, step)), min(range.stop, ceil_div(extent - index, step))};
}

static Tile part_of(const Step* step, Tile tile, Range lanes, Range columns) {
    for (int i = 0; i < OPERANDS + step->limit_count; ++i)
        tile.at[i] += lanes.start * step->loops[0].steps[i] + columns.start * step->loops[1].steps[i];
    tile.lanes = max(lanes.stop - lanes.start, 0);
    tile.columns = max(columns.stop - columns.start, 0);
    return tile;
}

static StridedView view_of(const Step* step, char* const* data, const Tile* tile, int operand) {
    const long type = step->types[operand], size = type == FLOAT32 ? (long)sizeof(float) : size_of(type);
    return (StridedView){data[operand] + tile->at[operand] * size, type, step->loops[0].steps[operand],
                         step->loops[1].steps[operand]};
}

// `gather` for an input's view, which may also be FLOAT32.
static void gather_input(const Block* to, long filled, const StridedView* from) {
    if ((int)from->type != FLOAT32) return gather(to, filled, from);
    for (long column = 0; column < to->columns; ++column) {
        const float* first = (const float*)from->data + column * from->column_stride;
        for (long lane = 0; lane < filled; ++lane)
            to->values[column * to->pitch + lane] = lane < to->lanes ? first[lane * from->lane_stride] : 0;
    }
}

// Adds the BIAS, or multiplies the negative values by the SLOPE. Either varies along one loop at most.
// `spare` is scratch for its values along that loop.
INLINE void apply_by_channel(int operand, const Step* step, char* const* data, const Tile* tile,
                             const Block* block, real* spare) {
    const bool is_by_lane = step->loops[0].steps[operand];
    const long count = is_by_lane ? tile->lanes : tile->columns;
    const StridedView view = view_of(step, data, tile, operand);
    gather_input(&(Block){spare, 0, count, 1}, whole_vectors(count),
                 &(StridedView){view.data, view.type, step->loops[!is_by_lane].steps[operand]});
    for (long column = 0; column < block->columns; ++column) {
        real* values = block->values + column * block->pitch;
        for (long lane = 0; lane < block->pitch; lane += LANES) {
            const vec value = load(values + lane),
                      own = is_by_lane ? load(spare + lane) : splat(spare[column]);
            if (operand == BIAS) store(values + lane, value + own);
            else store(values + lane, activated(PRELU, value, own, own));
        }
    }
}

static void apply_epilogue(const Step* step, char* const* data, const Tile* tile, const Block* block) {
    _Alignas(CACHE_LINE) real spare[TILE_ELEMENTS];
    vec* values = (vec*)block->values;
    const long count = block->pitch / LANES * block->columns;
    const real conv_scale = step->conv_scale, side_input_scale = step->side_input_scale;
    if (conv_scale != 1)
        for (long i = 0; i < count; ++i) values[i] *= conv_scale;
    if (step->types[SIDE_INPUT] != ABSENT) {
        const StridedView side_input = view_of(step, data, tile, SIDE_INPUT);
        gather_input(&(Block){spare, block->pitch, block->lanes, block->columns}, block->pitch, &side_input);
        for (long i = 0; i < count; ++i) values[i] += side_input_scale * load(spare + i * LANES);
    }
    if (step->types[BIAS] != ABSENT) apply_by_channel(BIAS, step, data, tile, block, spare);
    if (step->types[SLOPE] != ABSENT) apply_by_channel(SLOPE, step, data, tile, block, spare);
    else activate(values, count, step->activation, step->alpha, step->beta);
}

// Computes one tile. The source is read only within `lanes` and `columns`, and counts as zero elsewhere.
static void compute(const Step* step, char* const* data, const Tile* tile, Range lanes, Range columns) {
    _Alignas(CACHE_LINE) real values[TILE_ELEMENTS];
    const Block block = {values, whole_vectors(tile->lanes), tile->lanes, tile->columns};
    const Tile inside = part_of(step, *tile, lanes, columns);
    const long read = step->types[SOURCE] == ABSENT ? 0 : inside.lanes * inside.columns;
    const bool is_whole = read == tile->lanes * tile->columns;
    if (!is_whole) memset(values, 0, block.pitch * block.columns * sizeof(real));
    if (read) {
        const StridedView source = view_of(step, data, &inside, SOURCE);
        real* start = values + columns.start * block.pitch + lanes.start;
        gather_input(&(Block){start, block.pitch, inside.lanes, inside.columns},
                     is_whole ? block.pitch : inside.lanes, &source);
    }
    if (step->has_epilogue) apply_epilogue(step, data, tile, &block);
    const StridedView result = view_of(step, data, tile, RESULT);
    scatter(&result, &block, &(PostOps){0});
}

// Computes a tile, after finding the rectangle of it that is inside all limits. If a limit cuts the tile
// diagonally, each column is treated as a tile.
static void run_tile(const Step* step, char* const* data, Tile tile) {
    const Range all_lanes = {0, tile.lanes};
    Range lanes = all_lanes, columns = {0, tile.columns};
    for (int i = 0; i < step->limit_count; ++i) {
        const long index = tile.at[OPERANDS + i], extent = step->extents[i];
        const long along = step->loops[0].steps[OPERANDS + i], across = step->loops[1].steps[OPERANDS + i];
        const long length = along * (tile.lanes - 1), width = across * (tile.columns - 1);
        if (index + min(length, 0) + min(width, 0) >= 0 && index + max(length, 0) + max(width, 0) < extent)
            continue;
        if (length && width) {
            for (long c = 0; c < tile.columns; ++c)
                run_tile(step, data, part_of(step, tile, all_lanes, (Range){c, c + 1}));
            return;
        }
        if (width) columns = limited(columns, index, across, extent);
        else lanes = limited(lanes, index, along, extent);
    }
    if (!step->clips) return compute(step, data, &tile, lanes, columns);
    tile = part_of(step, tile, lanes, columns);
    if (tile.lanes && tile.columns)
        compute(step, data, &tile, (Range){0, tile.lanes}, (Range){0, tile.columns});
}

static Tile tile_numbered(const Step* step, long number) {
    Tile tile = {0};
    memcpy(tile.at + OPERANDS, step->starts, sizeof step->starts);
    for (int axis = 0; axis < step->rank; ++axis) {
        const Loop* loop = &step->loops[axis];
        const long start = pop_digit(&number, ceil_div(loop->extent, loop->tile)) * loop->tile;
        for (int i = 0; i < OPERANDS + step->limit_count; ++i) tile.at[i] += start * loop->steps[i];
        if (axis == 0) tile.lanes = min(loop->tile, loop->extent - start);
        if (axis == 1) tile.columns = min(loop->tile, loop->extent - start);
    }
    return tile;
}

int run_elementwise(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Step* step = context;
    char* const data[] = {operands->y, operands->x, operands->bias, operands->side_input, operands->slope};
    long tiles = 1, elements = 1;
    for (int axis = 0; axis < step->rank; ++axis) {
        tiles *= ceil_div(step->loops[axis].extent, step->loops[axis].tile);
        elements *= step->loops[axis].extent;
    }
#pragma omp parallel for schedule(static) if (elements >= MIN_THREADED_ELEMENTS)
    for (long number = 0; number < tiles; ++number) run_tile(step, data, tile_numbered(step, number));
    return CONVENGINE_OK;
}
