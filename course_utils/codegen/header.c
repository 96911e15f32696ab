
// What these kernels may call, besides lab 21's header.

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define ALIGNED __attribute__((aligned(64)))

#pragma omp declare reduction(minimum : float : omp_out = minimum(omp_out, omp_in)) \
    initializer(omp_priv = __builtin_inff())

// A kernel cannot raise. It notes a bad index, and goes on with one that is safe.
INLINE long checked(long index, long size, long *fault) {
    if (__builtin_expect((unsigned long)index < (unsigned long)size, 1)) return index;
    fault[0] = size, fault[1] = index;
    return 0;
}

// These keep their digits near 0. There 1 + x is rounded, and the ratio makes up for that.
INLINE float exponential_less_one(float x) {
    Reduced e = reduce(x);
    return __builtin_fabsf(x) < 0.34f ? x * e.ratio : exponential(x) - 1;
}
INLINE float log_of_one_plus(float x) {
    float sum = 1 + x, result = logf(sum) * (x / (sum - 1));
    return sum == 1 || x == __builtin_inff() ? x : result;
}

// Half precision is held in floats, which are rounded wherever eager would round.
INLINE float from_bfloat16(unsigned bits) { return (Float){.bits = bits << 16}.number; }
INLINE unsigned short as_bfloat16(float x) { return (unsigned)(Float){x}.bits >> 16; }
INLINE float round_to_bfloat16(float x) {
    unsigned bits = (Float){x}.bits, nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return (Float){.bits = x != x ? 0x7fc00000 : nearest}.number;
}

// The exponents of float16 and float32 are 112 apart.
INLINE float from_float16(unsigned bits) {
    Float moved = {.bits = (bits & 0x7fff) << 13}, scaled = {moved.number * 0x1p112f};
    unsigned size = (bits & 0x7c00) == 0x7c00 ? moved.bits | 0x7f800000 : scaled.bits;
    return (Float){.bits = size | (bits & 0x8000) << 16}.number;
}
INLINE unsigned short as_float16(float x) {
    unsigned bits = (Float){x * 0x1p-112f}.bits;
    return (bits >> 13 & 0x7fff) | (bits >> 16 & 0x8000);
}
INLINE float round_to_float16(float x) {
    float size = __builtin_fabsf(x), power = (Float){.bits = (Float){x}.bits & 0x7f800000}.number;
    // Beside so large a number, only the digits that float16 has are left.
    float large = (power < 0x1p-14f ? 0x1p-14f : power) * 0x1p13f;
    return __builtin_copysignf(size >= 65520 ? __builtin_inff() : size + large - large, x);
}

// The function of tile.c. It reads each row in runs of consecutive elements, which begin `jump`
// apart. The matrix has strides, and its panels begin `next` apart.
typedef struct { long start, count, jump, length; } Runs;
typedef struct { const void *first; long down, across, next, columns, is_packed; } Matrix;
typedef void Multiply(const float *const *rows, long height, Runs runs, Matrix matrix, float *sums,
                      long stride, int adds);
