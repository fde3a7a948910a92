// Computes y[a, g, b] = sum(x[a, g, k] * w[b, g, k] for each k), where each element is a contiguous spectrum
// of interleaved real and imaginary parts.
//
// A task takes one segment of the spectra of one group, so that its factors stay in the cache.

#include "kernels.h"
#include "vector.h"

enum { VECTORS = 8, SEGMENT = VECTORS * LANES };

// The kernel's context, as native_steps.py packs it.
typedef struct {
    long rows, groups, columns, length, terms;
    long result[3], left[3], right[3];  // Strides.
    double sign;                        // -1 conjugates the right factor.
} Product;

INLINE void sum_products(const Product* p, real* result, const real* left, const real* right, long length) {
    const ivec lane = lane_numbers();
    const vec signs = choose(lane % 2 == 0, splat(-p->sign), splat(p->sign));
    vec sums[VECTORS] = {0};
    for (long k = 0; k < p->terms; ++k, left += p->left[2], right += p->right[2]) {
        UNROLL (i, VECTORS) {
            if (i * LANES >= length) break;
            const vec a = load_first(left + i * LANES, length - i * LANES);
            const vec b = load_first(right + i * LANES, length - i * LANES);
            sums[i] += a * permute(b, lane & ~1) + permute(a, lane ^ 1) * (permute(b, lane | 1) * signs);
        }
    }
    UNROLL (i, VECTORS)
        if (i * LANES < length) store_first(result + i * LANES, sums[i], length - i * LANES);
}

int run_spectral_product(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Product* p = context;
    const long segments = ceil_div(p->length, SEGMENT);
    const long products = p->rows * p->groups * p->columns * p->length * p->terms;
#pragma omp parallel for schedule(static) if (products >= MIN_THREADED_ELEMENTS)
    for (long task = 0; task < p->groups * segments; ++task) {
        const long group = task / segments, start = task % segments * SEGMENT;
        for (long row = 0; row < p->rows; ++row) {
            const real* left = (const real*)operands->x + row * p->left[0] + group * p->left[1] + start;
            for (long column = 0; column < p->columns; ++column) {
                const real* right =
                    (const real*)operands->w + column * p->right[0] + group * p->right[1] + start;
                real* result = (real*)operands->y + row * p->result[0] + group * p->result[1] +
                               column * p->result[2] + start;
                if (p->length - start >= SEGMENT) sum_products(p, result, left, right, SEGMENT);
                else sum_products(p, result, left, right, p->length - start);
            }
        }
    }
    return CONVENGINE_OK;
}
