
// Lab 06's online softmax, for some queries of one head. Both products are tiles.

#define MAX_QUERIES 48
#define MAX_KEYS 256

typedef struct {
    Multiply *multiply;
    long width;  // of a panel
    Matrix keys, values;  // the keys are transposed
    long key_size;
    float scale;
    long diagonal;  // the last key that the first query sees
} Head;

// e^x for x up to 0. It is the header's exponential with no care for what a weight cannot be.
INLINE float weight_of(float x) {
    Float sum = {MUL_ADD(x, 1.44269504f, 0x1.8p23f + 127)};
    float whole = sum.number - (0x1.8p23f + 127);
    float r = MUL_ADD(whole, 2.12194440e-4f, MUL_ADD(whole, -0.693359375f, x));
    float tail = SERIES(r, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
    float result = MUL_ADD(r, MUL_ADD(r, tail, 1), 1) * (Float){.bits = (unsigned)sum.bits << 23}.number;
    return x < -87 ? 0 : result;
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
    #pragma omp simd reduction(max : highest)
    for (long j = 0; j < padded; j++) highest = scores[j] > highest ? scores[j] : highest;
    #pragma omp simd reduction(+ : sum)
    for (long j = 0; j < padded; j++) sum += scores[j] = weight_of((scores[j] - highest) * scale);
    float factor = *total == 0 ? 0 : weight_of((*top - highest) * scale);
    *top = highest, *total = *total * factor + sum;
    return factor;
}

INLINE Matrix part_of(Matrix whole, long row, long column, long columns) {
    const float *first = (const float *)whole.first + row * whole.down + column * whole.across;
    return (Matrix){first, whole.down, whole.across, whole.next, columns};
}

static void attend(Head head, long height, const float **queries, const float **masks, float **results) {
    const long width = head.width, stride = (head.values.columns + width - 1) / width * width;
    const long end = LESSER(head.keys.columns, head.diagonal + height), most = MAX_KEYS / width * width;
    ALIGNED float scores[MAX_QUERIES][MAX_KEYS + 16], sums[MAX_QUERIES * stride];
    float tops[MAX_QUERIES], totals[MAX_QUERIES];
    const float *weights[MAX_QUERIES];
    for (long r = 0; r < height; r++) tops[r] = -__FLT_MAX__, totals[r] = 0, weights[r] = scores[r];
    for (long first = 0; first < end; first += most) {
        long keys = LESSER(most, end - first), padded = (keys + width - 1) / width * width;
        head.multiply(queries, height, 0, 1, 0, head.key_size, part_of(head.keys, 0, first, keys),
                      scores[0], MAX_KEYS + 16, 0);
        for (long r = 0; r < height; r++) {
            long seen = LESSER(keys, head.diagonal + r + 1 - first);
            float factor = weigh(scores[r], seen < 0 ? 0 : seen, padded, masks ? masks[r] + first : 0,
                                 head.scale, &tops[r], &totals[r]);
            #pragma omp simd
            for (long j = 0; j < (first ? stride : 0); j++) sums[r * stride + j] *= factor;
        }
        head.multiply(weights, height, 0, 1, 0, keys, part_of(head.values, first, 0, head.values.columns),
                      sums, stride, first > 0);
    }
    for (long r = 0; r < height; r++) {
        float share = totals[r] == 0 ? 0 : 1 / totals[r];
        #pragma omp simd
        for (long j = 0; j < head.values.columns; j++) results[r][j] = sums[r * stride + j] * share;
    }
}
