
// Lab 06's online softmax, for some queries of one head. Both products are tiles.

#define MAX_KEYS 256
#define SCORES_APART (MAX_KEYS + 16)  // or the rows would fight over a few sets of the cache

typedef struct {
    Multiply *multiply;
    long width;  // of a panel
    Matrix keys, values;  // the keys are transposed
    long key_size;
    float scale;
    long diagonal;  // the last key that the first query sees
} Head;

// e^x for x up to 0, with no care for what is too small to count as a weight.
INLINE float weight_of(float x) {
    Reduced e = reduce(x);
    return x < -87 ? 0 : MUL_ADD(e.r, e.ratio, 1) * power_of_two(e.n);
}

// Turns a row of scores into weights, and returns the factor that puts earlier ones on their scale.
static float weigh(float *scores, long seen, long padded, const float *mask, float scale,
                   float *top, float *total) {
    float highest = *top, sum = 0;
    if (mask || scale <= 0) {
        #pragma omp simd
        for (long j = 0; j < seen; j++) scores[j] = scores[j] * scale + (mask ? mask[j] : 0);
        scale = 1;
    }
    for (long j = seen; j < padded; j++) scores[j] = -__builtin_inff();
    #pragma omp simd simdlen(16) reduction(max : highest)
    for (long j = 0; j < padded; j++) highest = scores[j] > highest ? scores[j] : highest;
    #pragma omp simd simdlen(16) reduction(+ : sum)
    for (long j = 0; j < padded; j++) sum += scores[j] = weight_of((scores[j] - highest) * scale);
    float factor = *total == 0 ? 0 : weight_of((*top - highest) * scale);
    *top = highest, *total = *total * factor + sum;
    return factor;
}

INLINE Matrix part_of(Matrix whole, long row, long column, long columns) {
    const float *first = (const float *)whole.first + row * whole.down + column * whole.across;
    return (Matrix){first, whole.down, whole.across, whole.next, columns};
}

static void attend(Head head, long height, const float **queries, const float **masks,
                   float **results) {
    const long width = head.width, size = head.values.columns, most = MAX_KEYS / width * width;
    const long end = LESSER(head.keys.columns, head.diagonal + height);
    const long stride = (size + width - 1) / width * width;
    ALIGNED float scores[height][SCORES_APART], sums[height * stride];
    float tops[height], totals[height];
    const float *weights[height];
    for (long r = 0; r < height; r++) tops[r] = -__FLT_MAX__, totals[r] = 0, weights[r] = scores[r];
    for (long first = 0; first < end; first += most) {
        long keys = LESSER(most, end - first), padded = (keys + width - 1) / width * width;
        head.multiply(queries, height, (Runs){0, 1, 0, head.key_size},
                      part_of(head.keys, 0, first, keys), scores[0], SCORES_APART, 0);
        for (long r = 0; r < height; r++) {
            long seen = LESSER(keys, head.diagonal + r + 1 - first);
            const float *mask = masks ? masks[r] + first : 0;
            float factor = weigh(scores[r], seen < 0 ? 0 : seen, padded, mask, head.scale,
                                 &tops[r], &totals[r]);
            #pragma omp simd
            for (long j = 0; j < (first ? stride : 0); j++) sums[r * stride + j] *= factor;
        }
        head.multiply(weights, height, (Runs){0, 1, 0, keys}, part_of(head.values, first, 0, size),
                      sums, stride, first > 0);
    }
    for (long r = 0; r < height; r++) {
        float share = totals[r] == 0 ? 0 : 1 / totals[r];
        #pragma omp simd
        for (long j = 0; j < size; j++) results[r][j] = sums[r * stride + j] * share;
    }
}
