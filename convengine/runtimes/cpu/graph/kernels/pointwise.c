// Computes a formula of several tensors, a tile at a time.
//
// A tile has lanes along one loop and columns along another, and each of the formula's values has a register
// that holds one tile, in the L1 cache. A source whose tile is dense is read where it lies, and one whose
// tile has not moved, such as a vector of channels, is not read again.

#include "activations.h"
#include "blocks.h"
#include "encodings.h"
#include "exponentials.h"
#include "kernels.h"

enum { MAX_SOURCES = 4, MAX_LOOPS = 8 };

// In the order of Python's Function. The activations follow.
enum {
    NUMBER,
    NEGATIVE,
    ABS,
    SQRT,
    EXP,
    LOG,
    ERF,
    SOFTPLUS,
    SIN,
    COS,
    ROUND,
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    POWER,
    MAXIMUM,
    MINIMUM,
    SCALE_NEGATIVES,
    ACTIVATIONS
};

// The first registers hold the sources.
typedef struct {
    long function, target, arguments[2];
    double alpha, beta;
} Instruction;

typedef struct {
    long extent, tile, result_step, source_steps[MAX_SOURCES];
} Loop;

typedef struct {
    long elements, sources, registers, loop_count, instruction_count;
    Loop loops[MAX_LOOPS];  // That of the lanes, that of the columns, and then the outer ones.
    Encoding result, encodings[MAX_SOURCES];
    Instruction instructions[];
} Pointwise;

INLINE vec square_root(vec x) {
#if defined(__AVX512F__) && PRECISION == 32
    return _mm512_sqrt_ps(x);
#elif defined(__AVX2__) && PRECISION == 32
    return _mm256_sqrt_ps(x);
#else
    return each_lane(sqrt, x);
#endif
}

// Squaring e^(x/2) reaches both ends of the type's range.
INLINE vec exponential(vec x) {
    const vec small = exp_of_negative(-magnitude(x) / 2), root = choose(x > 0, 1 / small, small);
    return root * root;
}

#if PRECISION == 32

// Near 0, where 1 - erfc would cancel, it takes the Taylor series.
INLINE vec error_function(vec x) {
    static const float taylor[] = {-1 / 1320., 1 / 216., -1 / 42., 1 / 10., -1 / 3., 1};
    vec sum = splat(taylor[0]);
    UNROLL (i, 5) sum = sum * x * x + taylor[i + 1];
    const vec large = 1 - 2 * normal_tail(magnitude(x) * (float)M_SQRT2);
    return choose(magnitude(x) < 0.5f, (float)M_2_SQRTPI * x * sum, choose(x < 0, -large, large));
}

// log(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)).
INLINE vec log1p_of_fraction(vec x) {
    const vec s = x / (2 + x);
    vec sum = splat(1 / 15.f);
    UNROLL (i, 7) sum = sum * s * s + 1.f / (13 - 2 * i);
    return 2 * s * sum;
}

#else

INLINE vec error_function(vec x) { return each_lane(erf, x); }
INLINE vec log1p_of_fraction(vec x) { return each_lane(log1p, x); }

#endif

INLINE vec power(vec x, vec y) {
    UNROLL (i, LANES) x[i] = pow(x[i], y[i]);
    return x;
}

#define EACH(formula)                   \
    for (long i = 0; i < count; ++i) {  \
        const vec x = xs[i], y = ys[i]; \
        (void)y, target[i] = formula;   \
    }                                   \
    return

static void execute(const Instruction* instruction, vec* target, const vec* xs, const vec* ys, long count) {
    switch (instruction->function) {
        case NEGATIVE: EACH(-x);
        case ABS: EACH(magnitude(x));
        case SQRT: EACH(square_root(x));
        case EXP: EACH(exponential(x));
        case LOG: EACH(each_lane(log, x));
        case ERF: EACH(error_function(x));
        case SOFTPLUS: EACH(larger(x, splat(0)) + log1p_of_fraction(exp_of_negative(-magnitude(x))));
        case SIN: EACH(each_lane(sin, x));
        case COS: EACH(each_lane(cos, x));
        case ROUND: EACH(each_lane(rint, x));
        case ADD: EACH(x + y);
        case SUBTRACT: EACH(x - y);
        case MULTIPLY: EACH(x * y);
        case DIVIDE: EACH(x / y);
        case POWER: EACH(power(x, y));
        case MAXIMUM: EACH(larger(x, y));
        case MINIMUM: EACH(smaller(x, y));
        case SCALE_NEGATIVES: EACH(choose(x < 0, x * y, x));
        default:
            if (target != xs) memcpy(target, xs, count * sizeof(vec));
            activate(target, count, instruction->function - ACTIVATIONS, instruction->alpha,
                     instruction->beta);
    }
}

INLINE bool is_dense(const StridedView* view, const Block* tile) {
    return view->lane_stride == 1 && tile->lanes == tile->pitch &&
           (tile->columns == 1 || view->column_stride == tile->pitch);
}

static void read_tile(const Block* to, const StridedView* from) {
    if (from->lane_stride) return gather(to, to->pitch, from);
    for (long column = 0; column < to->columns; ++column) {
        const vec value = splat(((const real*)from->data)[column * from->column_stride]);
        for (long lane = 0; lane < to->pitch; lane += LANES)
            store(to->values + column * to->pitch + lane, value);
    }
}

// The address of an element of a tensor with that encoding.
INLINE char* element(void* tensor, long index, const Encoding* e) {
    return (char*)tensor + index * itemsize_of(e);
}

static void compute_tiles(const Pointwise* p, const convengine_operands* operands, Share share) {
    _Alignas(CACHE_LINE) vec storage[p->registers][TILE / LANES];
    const vec* registers[p->registers];
    for (long i = 0; i < p->registers; ++i) registers[i] = storage[i];
    const Instruction *first = p->instructions, *end = first + p->instruction_count;
    for (; first < end && first->function == NUMBER; ++first)
        for (long i = 0; i < TILE / LANES; ++i) storage[first->target][i] = splat(first->alpha);
    const Loop *along = &p->loops[0], *across = &p->loops[1];
    struct {
        const char* from;
        long lanes, columns;
    } held[MAX_SOURCES] = {0};

    for (long number = share.start; number < share.stop; ++number) {
        void* const tensors[] = {operands->x, operands->w, operands->bias, operands->side_input};
        long rest = number, counts[2], start = 0, starts[MAX_SOURCES] = {0};
        for (const Loop* loop = p->loops; loop < p->loops + p->loop_count; ++loop) {
            const long at = pop_digit(&rest, ceil_div(loop->extent, loop->tile)) * loop->tile;
            if (loop <= across) counts[loop - along] = min(loop->extent - at, loop->tile);
            start += at * loop->result_step;
            UNROLL (i, MAX_SOURCES) starts[i] += at * loop->source_steps[i];
        }
        Block tile = {NULL, whole_vectors(counts[0]), counts[0], counts[1]};
        for (long i = 0; i < p->sources; ++i) {
            const Encoding* encoding = &p->encodings[i];
            const StridedView view = {element(tensors[i], starts[i], encoding), REAL, along->source_steps[i],
                                      across->source_steps[i]};
            registers[i] = !encoding->is_used && is_dense(&view, &tile) ? (const vec*)view.data : storage[i];
            if (registers[i] != storage[i]) continue;
            if (held[i].from == view.data && held[i].lanes == tile.lanes && held[i].columns >= tile.columns)
                continue;
            tile.values = (real*)storage[i];
            if (encoding->is_used) decode_tile(&tile, &view, *encoding);
            else read_tile(&tile, &view);
            held[i].from = view.data, held[i].lanes = tile.lanes, held[i].columns = tile.columns;
        }
        void* const result = element(operands->y, start, &p->result);
        const StridedView view = {result, REAL, along->result_step, across->result_step};
        const bool is_direct = !p->result.is_used && is_dense(&view, &tile);
        tile.values = (real*)registers[p->instruction_count ? end[-1].target : 0];
        for (const Instruction* each = first; each < end; ++each) {
            vec* target = each == end - 1 && is_direct ? (vec*)result : storage[each->target];
            execute(each, target, registers[each->arguments[0]], registers[each->arguments[1]],
                    tile.pitch / LANES * tile.columns);
            tile.values = (real*)target;
        }
        if (p->result.is_used) encode_tile(&view, &tile, p->result, !p->instruction_count);
        else if (tile.values != result) scatter(&view, &tile, &(PostOps){0});
    }
}

int run_pointwise(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Pointwise* p = context;
    long tiles = 1;
    for (long i = 0; i < p->loop_count; ++i) tiles *= ceil_div(p->loops[i].extent, p->loops[i].tile);
#pragma omp parallel if (p->elements >= MIN_THREADED_ELEMENTS)
    compute_tiles(p, operands, share_of(tiles));
    return CONVENGINE_OK;
}
