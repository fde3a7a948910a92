#include "encodings.h"

INLINE void decode_rows(const Block tile, const uint8_t* from, long step, Encoding e) {
    for (long column = 0; column < tile.columns; ++column, from += step) {
        real* to = tile.values + column * tile.pitch;
        long lane = 0;
        for (; lane + LANES <= tile.lanes; lane += LANES)
            store(to + lane, to_units(load_widened(from + lane, LANES), &e) * e.scale);
        if (lane < tile.lanes)
            store(to + lane, to_units(load_widened(from + lane, tile.lanes - lane), &e) * e.scale);
    }
}

void decode_tile(const Block* to, const StridedView* from, Encoding e) {
    const Block tile = *to;
    const uint8_t* bytes = (const uint8_t*)from->data;
    const long lane_step = from->lane_stride, column_step = from->column_stride;
    if (lane_step == 1 && !e.flip)
        return decode_rows(tile, bytes, column_step, (Encoding){e.scale, e.zero_point});
    if (lane_step == 1) return decode_rows(tile, bytes, column_step, e);
    if (column_step == 1 && tile.columns >= LANES / 2) {
        real turned[2 * TILE];
        const long pitch = whole_vectors(tile.columns);
        decode_rows((Block){turned, pitch, tile.columns, tile.lanes}, bytes, lane_step, e);
        return gather(to, tile.pitch, &(StridedView){(char*)turned, REAL, pitch, 1});
    }
    for (long column = 0; column < tile.columns; ++column, bytes += column_step) {
        real* values = tile.values + column * tile.pitch;
        for (long lane = 0; lane < tile.pitch; ++lane)
            values[lane] =
                lane < tile.lanes ? ((bytes[lane * lane_step] ^ e.flip) - e.zero_point) * e.scale : 0;
    }
}

INLINE vec in_units(const real* from, const Encoding* e, bool divides) {
    return divides ? load(from) / e->scale : load(from) * (1 / e->scale);
}

INLINE void encode_rows(uint8_t* to, long step, const Block tile, Encoding e, bool divides) {
    for (long column = 0; column < tile.columns; ++column, to += step) {
        const real* from = tile.values + column * tile.pitch;
        long lane = 0;
        for (; lane + STRIP <= tile.lanes; lane += STRIP) {
            ivec integers[STRIP_VECTORS];
            UNROLL (v, STRIP_VECTORS)
                integers[v] = to_integers(
                    saturate(in_units(from + lane + v * LANES, &e, divides), splat(-255), splat(255)));
            *(Bytes*)(to + lane) = to_bytes(integers, STRIP_VECTORS, e.zero_point) ^ (uint8_t)e.flip;
        }
        for (; lane < tile.lanes; lane += LANES)
            store_narrowed(to + lane, from_units(in_units(from + lane, &e, divides), &e), tile.lanes - lane);
    }
}

// An image's few channels, which are the columns, become the bytes of a word for each pixel. Words are stored
// in order, so each may spill into the next pixel.
static void interleave(uint8_t* to, const Block tile, Encoding e, bool divides) {
    for (long lane = 0; lane < tile.lanes; lane += LANES) {
        ivec words = {0};
        for (long column = 0; column < tile.columns; ++column)
            words |= from_units(in_units(tile.values + column * tile.pitch + lane, &e, divides), &e)
                     << 8 * column;
        lane_int pixels[LANES];
        memcpy(pixels, &words, sizeof pixels);
        if (lane + LANES + 4 <= tile.lanes)
            UNROLL (i, LANES) memcpy(to + (lane + i) * tile.columns, &pixels[i], 4);
        else
            for (long i = 0; i < min(tile.lanes - lane, LANES); ++i)
                for (long column = 0; column < tile.columns; ++column)
                    to[(lane + i) * tile.columns + column] = pixels[i] >> 8 * column;
    }
}

void encode_tile(const StridedView* to, const Block* from, Encoding e, bool divides) {
    const Block tile = *from;
    uint8_t* bytes = (uint8_t*)to->data;
    const long lane_step = to->lane_stride, column_step = to->column_stride;
    if (lane_step == 1 && divides) return encode_rows(bytes, column_step, tile, e, true);
    if (lane_step == 1) return encode_rows(bytes, column_step, tile, e, false);
    if (column_step == 1 && lane_step == tile.columns && lane_step <= 4 &&
        __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__)
        return interleave(bytes, tile, e, divides);
    for (long column = 0; column < tile.columns; ++column, bytes += column_step) {
        uint8_t row[TILE];
        encode_rows(row, 0, (Block){tile.values + column * tile.pitch, 0, tile.lanes, 1}, e, divides);
        for (long lane = 0; lane < tile.lanes; ++lane) bytes[lane * lane_step] = row[lane];
    }
}
