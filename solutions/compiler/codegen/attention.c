
// Lab 06's online softmax, for some queries of one head. Both products are tiles.

#define MAX_QUERIES 48
#define MAX_KEYS 256

typedef struct {
    Multiply *multiply;
    long width;  // of a panel
    const float *keys, *values;  // their panels
    long length, key_size, value_size;
    float scale;
    long diagonal;  // the last key that the first query sees
} Head;

// Turns a row of scores into weights, and returns the factor that puts earlier ones on their scale.
static float weigh(float *scores, long seen, long padded, const float *mask, float scale,
                   float *top, float *total) {
    float highest = *top, sum = 0;
    if (mask) {
        #pragma omp simd
        for (long j = 0; j < seen; j++) scores[j] = scores[j] * scale + mask[j];
    } else {
        #pragma omp simd
        for (long j = 0; j < padded; j++) scores[j] *= scale;
    }
    for (long j = seen; j < padded; j++) scores[j] = -__builtin_inff();
    #pragma omp simd reduction(max : highest)
    for (long j = 0; j < padded; j++) highest = scores[j] > highest ? scores[j] : highest;
    #pragma omp simd reduction(+ : sum)
    for (long j = 0; j < padded; j++) sum += scores[j] = exponential(scores[j] - highest);
    float factor = *total == 0 ? 0 : exponential(*top - highest);
    *top = highest, *total = *total * factor + sum;
    return factor;
}

static void attend(Head head, long height, const float **queries, const float **masks, float **results) {
    const long width = head.width, panels = (head.value_size + width - 1) / width, stride = panels * width;
    const long end = LESSER(head.length, head.diagonal + height), most = MAX_KEYS / width * width;
    ALIGNED float scores[MAX_QUERIES][MAX_KEYS + 16], sums[MAX_QUERIES * stride];
    float tops[MAX_QUERIES], totals[MAX_QUERIES];
    const float *weights[MAX_QUERIES];
    for (long r = 0; r < height; r++) tops[r] = -__FLT_MAX__, totals[r] = 0, weights[r] = scores[r];
    for (long first = 0; first < end; first += most) {
        long keys = LESSER(most, end - first), padded = (keys + width - 1) / width * width;
        for (long j = 0; j < keys; j += width)
            head.multiply(queries, height, 0, 1, 0, head.key_size, head.keys + (first + j) * head.key_size,
                          &scores[0][j], MAX_KEYS + 16, 0);
        for (long r = 0; r < height; r++) {
            long seen = LESSER(keys, head.diagonal + r + 1 - first);
            float factor = weigh(scores[r], seen < 0 ? 0 : seen, padded, masks ? masks[r] + first : 0,
                                 head.scale, &tops[r], &totals[r]);
            #pragma omp simd
            for (long j = 0; j < (first ? stride : 0); j++) sums[r * stride + j] *= factor;
        }
        for (long panel = 0; panel < panels; panel++)
            head.multiply(weights, height, 0, 1, 0, keys, head.values + (panel * head.length + first) * width,
                          sums + panel * width, stride, first > 0);
    }
    for (long r = 0; r < height; r++) {
        float share = totals[r] == 0 ? 0 : 1 / totals[r];
        #pragma omp simd
        for (long j = 0; j < head.value_size; j++) results[r][j] = sums[r * stride + j] * share;
    }
}
