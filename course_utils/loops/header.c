// What every generated kernel may call. It includes next to nothing, since headers are slow to compile.

// glibc has vector versions of these. Elsewhere they are called on one element at a time.
#if defined(__x86_64__) && defined(__linux__) && !defined(__clang__)
#include <features.h>
#if __GLIBC__ == 2 && __GLIBC_MINOR__ >= 35
#define ON_VECTORS __attribute__((simd("notinbranch")))
#endif
#endif
#ifndef ON_VECTORS
#define ON_VECTORS
#endif
ON_VECTORS float cosf(float), sinf(float), logf(float);

#define INLINE static inline __attribute__((always_inline))

// Unlike C's fmaxf and fminf, these pass a NaN on, as PyTorch does.
INLINE float maximum(float a, float b) { float larger = a < b ? b : a; return b != b ? b : larger; }
INLINE float minimum(float a, float b) { float smaller = b < a ? b : a; return b != b ? b : smaller; }
#pragma omp declare reduction(maximum : float : omp_out = maximum(omp_out, omp_in)) \
    initializer(omp_priv = -__builtin_inff())
#pragma omp declare reduction(add : float : omp_out += omp_in) initializer(omp_priv = 0)

// a * b + c, in one instruction if there is one. Only the series below may round like this.
#ifdef __FP_FAST_FMAF
#define MUL_ADD __builtin_fmaf
#else
#define MUL_ADD(a, b, c) ((a) * (b) + (c))
#endif
#define SERIES(x, a, b, c, d, e, f) \
    MUL_ADD(x, MUL_ADD(x, MUL_ADD(x, MUL_ADD(x, MUL_ADD(x, f, e), d), c), b), a)

typedef union { float number; int bits; } Float;

// With x = n ln 2 + r, e^x is 2^n e^r, and r is small enough for Taylor's series.
typedef struct { unsigned n; float r, ratio; } Reduced;  // e^r - 1 is r times the ratio
INLINE Reduced reduce(float x) {
    Float sum = {MUL_ADD(x, 1.44269504f, 0x1.8p23f)};  // so large that n is in its low bits
    float whole = sum.number - 0x1.8p23f;
    // ln 2 is in two parts, of which the first has few enough digits to be multiplied exactly.
    float r = MUL_ADD(whole, 2.12194440e-4f, MUL_ADD(whole, -0.693359375f, x));
    float tail = SERIES(r, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
    return (Reduced){sum.bits, r, MUL_ADD(r, tail, 1)};
}
INLINE float power_of_two(unsigned n) { return (Float){.bits = (n + 127) << 23}.number; }

// glibc's vector expf leaves the vector for each -inf, and half of a causal mask is -inf.
INLINE float exponential(float x) {
    _Bool vanishes = x < -104;
    Reduced e = reduce(vanishes ? 0 : x > 89 ? 89 : x);  // a NaN stays one, and spreads through r
    unsigned half = e.n >> 1;  // 2^n may not fit a float, so it comes in two halves
    return vanishes ? 0 : MUL_ADD(e.r, e.ratio, 1) * power_of_two(half) * power_of_two(e.n - half);
}

// From e^2x - 1, which keeps its digits near 0. glibc's looks its terms up, lane by lane.
INLINE float hyperbolic_tangent(float x) {
    float size = __builtin_fabsf(x);
    Reduced e = reduce(size > 10 ? 20 : 2 * size);
    float less_one = MUL_ADD(e.r * e.ratio, power_of_two(e.n), power_of_two(e.n) - 1);
    return __builtin_copysignf(less_one / (less_one + 2), x);
}

// x times a ratio of two polynomials in x^2, which we fitted to a relative error of 2e-8.
INLINE float error_function(float x) {
    float s = x * x;
    float above = SERIES(s, 1.128379145f, 1.907832950e-1f, 5.279021132e-2f, 3.779585887e-3f,
                         2.848080220e-4f, 2.041973736e-6f);
    float below = SERIES(s, 1, 5.024100125e-1f, 1.142572977e-1f, 1.499738974e-2f,
                         1.165207007e-3f, 3.800407608e-5f);
    float ratio = x * above / below;
    return s > 13.5f ? __builtin_copysignf(1, x) : ratio;
}
