// A norm with its residual and activation, forward and backward. training_steps.py defines the three steps.
//
// They wait for memory, so each makes one pass, and the activation's argument is computed again in place of
// being stored. A pass that follows a sum takes its spans last to first, to start on what is still in cache.

#include "derivatives.h"
#include "spans.h"

typedef struct {
    long groups, activation, type;
    Columns tensor;
    double epsilon, alpha, beta;
} Norm;

// The planes of the backward pass's sums, each of [samples, lanes].
enum { SHIFT_GRADIENTS, SCALE_GRADIENTS, SLOPES, INTERCEPTS };

INLINE vec load_plane(const Norm* p, const real* planes, int plane, Tile t) {
    return load_first(planes + (plane * p->tensor.outer + t.sample) * p->tensor.lanes + t.lane, t.lanes);
}

// Loads a tile of x less its centres, with zeros for rows past the last, and computes its norm.
INLINE void load_normalised(const Norm* p, const convengine_operands* operands, Tile t, vec centred[ROWS],
                            vec normal[ROWS]) {
    const vec centre = load_plane(p, operands->w, CENTRES, t),
              factor = load_plane(p, operands->w, FACTORS, t);
    const vec offset = load_plane(p, operands->w, OFFSETS, t);
    load_tile(centred, operands->x, t, centre);
    UNROLL (r, ROWS) {
        centred[r] -= centre;
        normal[r] = centred[r] * factor + offset;
    }
}

INLINE void activate_tile(Activation activation, vec values[ROWS], vec alpha, vec beta) {
    UNROLL (r, ROWS) values[r] = activated(activation, values[r], alpha, beta);
}

INLINE void differentiate_tile(Activation activation, const vec x[ROWS], vec gradients[ROWS], vec alpha,
                               vec beta) {
    UNROLL (r, ROWS) gradients[r] = differentiated(activation, x[r], gradients[r], alpha, beta);
}

// What a NormSums may have in the places after `side_input`.
typedef struct {
    void *second, *mask, *joined;
} Joining;

// Adds the second gradient, applies the mask, and writes that down. The sums must be of the rounded values.
INLINE void join_gradients(Joining j, Tile t, vec gradients[ROWS]) {
    vec others[ROWS];
    if (j.second) {
        load_tile(others, j.second, t, splat(0));
        UNROLL (r, ROWS) gradients[r] += others[r];
    }
    if (j.mask) {
        load_tile(others, j.mask, t, splat(0));
        UNROLL (r, ROWS) gradients[r] = unless(others[r] <= 0, gradients[r]);
    }
    store_tile(j.joined, gradients, t);
    if (t.type != REAL)
        UNROLL (r, ROWS) gradients[r] = decode(encode(gradients[r], t.type), t.type);
}

// Loads the centred x, and the gradient of the activation's argument.
INLINE void load_backward(const Norm* p, const convengine_operands* operands, Tile t, vec centred[ROWS],
                          vec gradients[ROWS], bool may_join) {
    vec arguments[ROWS];
    load_normalised(p, operands, t, centred, arguments);
    load_tile(gradients, operands->side_input, t, splat(0));
    const Joining joining = {operands->packed, operands->x_scale, operands->x_shift};
    if (may_join && joining.joined) join_gradients(joining, t, gradients);
    FOR_ACTIVATION(p->activation, differentiate_tile, arguments, gradients, splat(p->alpha), splat(p->beta));
}

INLINE void result_tile(Tile t, const Norm* p, const convengine_operands* operands) {
    vec centred[ROWS], values[ROWS], residuals[ROWS];
    load_normalised(p, operands, t, centred, values);
    if (operands->side_input) {
        load_tile(residuals, operands->side_input, t, splat(0));
        UNROLL (r, ROWS) values[r] += residuals[r];
    }
    FOR_ACTIVATION(p->activation, activate_tile, values, splat(p->alpha), splat(p->beta));
    store_tile(operands->y, values, t);
}

INLINE void sum_tile(Tile t, const Norm* p, const convengine_operands* operands, Sums sums) {
    vec centred[ROWS], gradients[ROWS], sum = {0}, products = {0};
    load_backward(p, operands, t, centred, gradients, true);
    UNROLL (r, ROWS) {
        sum += gradients[r];
        products += gradients[r] * centred[r];
    }
    UNROLL (part, PARTS) add_to(sums, t, part, widened(sum, part), widened(products, part));
}

INLINE void gradient_tile(Tile t, const Norm* p, const convengine_operands* operands) {
    vec centred[ROWS] = {0}, gradients[ROWS];
    if (p->groups || p->activation) load_backward(p, operands, t, centred, gradients, false);
    else load_tile(gradients, operands->side_input, t, splat(0));
    const vec factor = load_plane(p, operands->w, FACTORS, t);
    UNROLL (r, ROWS) gradients[r] *= factor;
    if (p->groups) {
        const vec slope = load_plane(p, operands->bias, SLOPES, t),
                  intercept = load_plane(p, operands->bias, INTERCEPTS, t);
        UNROLL (r, ROWS) gradients[r] += centred[r] * slope + intercept;
    }
    store_tile(operands->y, gradients, t);
}

// These take copies, which no store can alias.
static void write_result(const Norm p, const convengine_operands operands, Span span) {
    FOR_TILES(p.tensor, span, result_tile, &p, &operands);
}

static void sum_gradients(const Norm p, const convengine_operands operands, Span span, Sums sums) {
    FOR_TILES(p.tensor, span, sum_tile, &p, &operands, sums);
}

static void write_gradient(const Norm p, const convengine_operands operands, Span span) {
    FOR_TILES(p.tensor, span, gradient_tile, &p, &operands);
}

// With n = (x - mean) / deviation, x's gradient is `factor * g - mean(factor * g) - n * mean(factor * g * n)`
// over its group. Statistics that were given do not depend on x, so each lane is a group with no means.
static void finish_group(const Norm* p, const convengine_operands* operands, void* workspace, long sample,
                         long group) {
    const Columns c = p->tensor;
    const long size = p->groups ? c.lanes / p->groups : 1, plane = c.outer * c.lanes;
    const long first = sample * c.lanes + group * size;
    const real* statistics = (const real*)operands->w + first;
    real* y = (real*)operands->y + first;
    const double remainder = p->groups ? statistics[REMAINDERS * plane] : 0;
    const double inverse = p->groups ? 1 / sqrt(statistics[VARIANCES * plane] + p->epsilon) : 1;
    double plain = 0, weighted = 0;
    for (long i = 0; i < size; ++i) {
        double sum, products;
        total_of(&c, workspace, sample, group * size + i, &sum, &products);
        products = (products - remainder * sum) * inverse;
        y[SHIFT_GRADIENTS * plane + i] = sum;
        y[SCALE_GRADIENTS * plane + i] = products;
        plain += statistics[FACTORS * plane + i] * sum;
        weighted += statistics[FACTORS * plane + i] * products;
    }
    const double slope = -inverse * weighted / (size * c.rows);
    for (long i = 0; i < size; ++i) {
        y[SLOPES * plane + i] = slope;
        y[INTERCEPTS * plane + i] = -plain / (size * c.rows) - remainder * slope;
    }
}

static int write_all(void write(Norm, convengine_operands, Span), const Norm* p,
                     const convengine_operands* operands) {
#pragma omp parallel if (is_worth_threads(&p->tensor))
    for (Share share = share_of(spans_of(&p->tensor)); share.start < share.stop;)
        write(*p, *operands, span_of(&p->tensor, --share.stop, p->type));
    return CONVENGINE_OK;
}

int run_norm_result(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    return write_all(write_result, context, operands);
}

int run_norm_gradient(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    return write_all(write_gradient, context, operands);
}

int run_norm_sums(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Norm* p = context;
    const Columns c = p->tensor;
    const long groups = p->groups ? p->groups : c.lanes;
#pragma omp parallel if (is_worth_threads(&c))
    {
        for (Share share = share_of(spans_of(&c)); share.start < share.stop; ++share.start)
            sum_gradients(*p, *operands, span_of(&c, share.start, p->type),
                          cleared_sums_of(&c, workspace, share.start));
#pragma omp barrier
        for (Share share = share_of(c.outer * groups); share.start < share.stop; ++share.start)
            finish_group(p, operands, workspace, share.start / groups, share.start % groups);
    }
    return CONVENGINE_OK;
}
