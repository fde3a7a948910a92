// The product in AMX's tiles: up to 32 positions by one panel at a time.
//
// The tiles' unit works beside the vector units, so each strip's epilogue is spread over the next strip's
// products.

#include "product.h"

#ifdef __AMX_INT8__

enum { TILE_ROWS = 16, L1_BYTES = 24 << 10 };

// The tiles 0 to 3 have sums, 4 and 5 have x, and 6 and 7 have weights.
#define MOVE(instruction, tile, address, pitch) \
    __asm__ volatile(instruction " (%0,%1), %%tmm" #tile::"r"(address), "r"((long)(pitch)) : "memory")
// Weights that the L1 cache cannot hold must not drive x out of it.
#define LOAD_WEIGHTS(tile, address)                                              \
    do {                                                                         \
        if (streams) MOVE("tileloaddt1", tile, address, vectors * sizeof(ivec)); \
        else MOVE("tileloadd", tile, address, vectors * sizeof(ivec));           \
    } while (false)
#define STORE(tile, address) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1)" ::"r"(address), "r"(sizeof(Sums)) : "memory")

// What is left to do between products: the last strip's epilogue, and prefetching.
typedef struct {
    const Strip* strip;
    const Sums* sums;
    const Place* places;
    long count, step;
    Ahead ahead;
} Chores;

INLINE void finish_some(Chores* c, long count) {
    if (!(count = min(count, c->count))) return;
    c->strip->finish(c->strip, c->sums, c->places, count);
    c->places += count, c->count -= count;
}

INLINE void multiply_panel(bool is_tall, bool is_wide, bool streams, const Product* p, const char* x,
                           const ivec* w, ivec* sums, Chores* c) {
    const long pitch = p->pitch, vectors = 1 + is_wide, words = p->words, pieces = p->pieces;
    const int32_t* const offsets = p->offsets;
    _tile_zero(0);
    if (is_wide) _tile_zero(1);
    if (is_tall) _tile_zero(2);
    if (is_tall && is_wide) _tile_zero(3);
    for (long piece = 0; piece < pieces; ++piece, w += vectors * words) {
        const char* from = x + offsets[piece];
        MOVE("tileloadd", 4, from, pitch);
        LOAD_WEIGHTS(6, w);
        _tile_dpbusd(0, 4, 6);
        if (is_wide) LOAD_WEIGHTS(7, w + 1);
        if (is_wide) _tile_dpbusd(1, 4, 7);
        if (is_tall) MOVE("tileloadd", 5, from + TILE_ROWS * pitch, pitch);
        if (is_tall) _tile_dpbusd(2, 5, 6);
        if (is_tall && is_wide) _tile_dpbusd(3, 5, 7);
        prefetch_some(&c->ahead);
        finish_some(c, c->step);
    }
    STORE(0, sums);
    if (is_wide) STORE(1, sums + 1);
    if (is_tall) STORE(2, sums + TILE_ROWS * STRIP_VECTORS);
    if (is_tall && is_wide) STORE(3, sums + TILE_ROWS * STRIP_VECTORS + 1);
}

void multiply(const Product* p) {
    _Alignas(CACHE_LINE) Sums buffers[2][SLOTS];
    const Place *first = p->places, *const end = first + p->count;
    const long depth = p->pieces * p->words, blocks = end[-1].source / SLOTS + 1;
    const long steps = blocks * p->strip_count * p->pieces * (STRIP_VECTORS / PANEL_VECTORS);
    const bool streams = p->strip_count * depth * sizeof(Sums) > L1_BYTES;
    Chores c = {.ahead = in_steps(p->ahead, steps)};
    const long step = max(ceil_div(SLOTS, p->pieces * (STRIP_VECTORS / PANEL_VECTORS)), 2);
    for (long turn = 0; first < end;) {
        const long source = first->source - first->slot;
        const Place* stop = first + min(end - first, SLOTS);
        while (stop[-1].source >= source + SLOTS) --stop;
        const bool is_tall = stop[-1].slot >= TILE_ROWS;
        const char* x = p->x + source * p->pitch;
        const ivec* w = p->weights;
        for (const Strip* strip = p->strips; strip < p->strips + p->strip_count; ++strip, turn ^= 1) {
            for (long v = 0; v * LANES < strip->lanes; v += PANEL_VECTORS) {
                const bool is_wide = (v + 1) * LANES < strip->lanes;
                ivec* sums = buffers[turn][0] + v;
                if (is_tall && is_wide) multiply_panel(true, true, streams, p, x, w, sums, &c);
                else if (is_tall) multiply_panel(true, false, streams, p, x, w, sums, &c);
                else if (is_wide) multiply_panel(false, true, streams, p, x, w, sums, &c);
                else multiply_panel(false, false, streams, p, x, w, sums, &c);
                w += (1 + is_wide) * depth;
            }
            finish_some(&c, SLOTS);
            c.strip = strip, c.sums = buffers[turn], c.places = first, c.count = stop - first, c.step = step;
        }
        first = stop;
    }
    finish_some(&c, SLOTS);
}

void enter_products(long words) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } config = {1};
    UNROLL (tile, 8) {
        config.bytes[tile] = tile / 2 == 2 ? 4 * words : VECTOR_BYTES;
        config.rows[tile] = tile / 2 == 3 ? words : TILE_ROWS;
    }
    __asm__ volatile("ldtilecfg %0" ::"m"(config));
}

void leave_products(void) { _tile_release(); }

#endif
