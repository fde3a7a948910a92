// Replaces each byte by its entry in a table, which is how any function of one quantized tensor is computed.

#include "kernels.h"
#include "processor.h"

enum { RUN = 4096 };  // The most bytes of one task.

typedef struct {
    long rows, columns, source_step, result_step;
    uint8_t table[256];
} Lookup;

static void look_up(const uint8_t* table, const uint8_t* from, uint8_t* to, long count) {
    long i = 0;
    for (uint64_t word; i + 8 <= count; i += 8) {
        word = 0;
        UNROLL (k, 8)
            word |= (uint64_t)table[from[i + k]] << 8 * (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 7 - k : k);
        memcpy(to + i, &word, 8);
    }
    for (; i < count; ++i) to[i] = table[from[i]];
}

#ifdef __AVX512F__
// VBMI looks 64 bytes up in half of the table at once.
__attribute__((target("avx512vbmi"))) static void permute_bytes(const uint8_t* table, const uint8_t* from,
                                                                uint8_t* to, long count) {
    __m512i parts[4];
    UNROLL (i, 4) parts[i] = _mm512_loadu_si512(table + 64 * i);
    for (long i = 0; i < count; i += 64) {
        const __mmask64 used = count - i < 64 ? (1ull << (count - i)) - 1 : ~0ull;
        const __m512i bytes = _mm512_maskz_loadu_epi8(used, from + i);
        const __m512i low = _mm512_permutex2var_epi8(parts[0], bytes, parts[1]),
                      high = _mm512_permutex2var_epi8(parts[2], bytes, parts[3]);
        _mm512_mask_storeu_epi8(to + i, used, _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), low, high));
    }
}
#endif

int run_lookup(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Lookup* p = context;
    const long runs = ceil_div(p->columns, RUN);
    __typeof__(&look_up) function = look_up;
#ifdef __AVX512F__
    if (SUPPORTS("avx512vbmi")) function = permute_bytes;
#endif
#pragma omp parallel if (p->rows * p->columns >= MIN_THREADED_ELEMENTS)
    for (Share share = share_of(p->rows * runs); share.start < share.stop; ++share.start) {
        long row = share.start;
        const long column = pop_digit(&row, runs) * RUN;
        function(p->table, (const uint8_t*)operands->x + row * p->source_step + column,
                 (uint8_t*)operands->y + row * p->result_step + column, min(p->columns - column, RUN));
    }
    return CONVENGINE_OK;
}
