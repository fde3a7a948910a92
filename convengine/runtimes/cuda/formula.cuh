// The arithmetic of ir/formula.py, on a thread's values.
#pragma once

#include <numbers.cuh>

// By their names in Python and in the same order. The activations follow them, from `none` on.
enum class Function {
    number,
    negative,
    abs,
    sqrt,
    exp,
    log,
    erf,
    softplus,
    sin,
    cos,
    round,
    add,
    subtract,
    multiply,
    divide,
    power,
    maximum,
    minimum,
    scale_negatives,
    first_activation
};

// The larger and the smaller of two numbers, or a NaN if either is one.
template <typename Math>
__device__ __forceinline__ Math larger(Math x, Math y) {
    return x > y || x != x ? x : y;
}
template <typename Math>
__device__ __forceinline__ Math lesser(Math x, Math y) {
    return x < y || x != x ? x : y;
}

// One term, for a result of that type. `function` is a constant, so only its own case is compiled in.
template <typename Element, int function, typename Math>
__device__ __forceinline__ Math compute(Math x, Math y, Math alpha, Math beta) {
    switch (Function(function)) {
        case Function::number: return alpha;
        case Function::negative: return -x;
        case Function::abs: return fabs(x);
        case Function::sqrt: return sqrt(x);
        case Function::exp: return exp(x);
        case Function::log: return log(x);
        case Function::erf: return erf(x);
        case Function::softplus: return (x < 0 ? 0 : x) + log1p(exp(-fabs(x)));
        case Function::sin: return sin(x);
        case Function::cos: return cos(x);
        case Function::round: return rint(x);
        case Function::add: return x + y;
        case Function::subtract: return x - y;
        case Function::multiply: return x * y;
        case Function::divide: return x / y;
        case Function::power: return pow(x, y);
        case Function::maximum: return larger(x, y);
        case Function::minimum: return lesser(x, y);
        case Function::scale_negatives: return x < 0 ? x * y : x;
        default:
            return activate_for<Element>(Activation(function - int(Function::first_activation)), x, alpha,
                                         beta);
    }
}

// A formula of three numbers for each term: its function, and the places of its two arguments in `values`.
template <typename Element, int function, int first, int second, int... rest, typename Math>
__device__ __forceinline__ Math evaluate(Math* values, int place, const Math (*scalars)[2]) {
    values[place] = compute<Element, function>(values[first], values[second], scalars[0][0], scalars[0][1]);
    if constexpr (sizeof...(rest)) return evaluate<Element, rest...>(values, place + 1, scalars + 1);
    else return values[place];
}
