
// Rows times one panel of weights. Whoever builds it defines ROWS, VECTORS and LANES, and for
// weights in half precision WIDEN, which makes a float of one.

#define WIDTH (VECTORS * LANES)
#define CHUNK 256  // rows of a panel. They stay in the cache, and their sum does not drift
#define MAX_CHUNK 384
#define STREAMS 4
#define UNROLLED _Pragma("GCC unroll 8")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
#ifdef WIDEN
typedef unsigned short Weight;
#else
typedef float Weight;
#define WIDEN(weight) (weight)
#endif

typedef float Four __attribute__((vector_size(16), aligned(4)));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
typedef int Picks __attribute__((vector_size(16)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Picks){__VA_ARGS__})
#endif

typedef struct {
    long start, runs, jump, length;  // each row is read in runs, which begin `jump` apart
    const float *panel;
    const char *ahead;  // what to fetch meanwhile, and how many bytes of it in each step
    long pace, stride;
    int adds;
} Work;

// With `height` known, the sums are registers. Each weight is loaded once for all the rows.
INLINE void tile(const int height, const float *const *rows, const Work *work, float *sums) {
    Vector totals[ROWS][VECTORS], weights[VECTORS];
    const float *row[ROWS];
    const float *panel = work->panel;
    const char *ahead = work->ahead;
    const long pace = work->pace, length = work->length;
    UNROLLED for (int r = 0; r < height; r++) {
        row[r] = rows[r];
        UNROLLED for (int v = 0; v < VECTORS; v++) totals[r][v] = (Vector){0};
    }
    for (long run = 0; run < work->runs; run++) {
        long first = work->start + run * work->jump;
        for (long k = first; k < first + length; k++, panel += WIDTH, ahead += pace) {
            UNROLLED for (unsigned line = 0; line < WIDTH * sizeof(Weight); line += 64)
                if (line == 0 || height < 3) __builtin_prefetch(ahead + line, 0, 2);
            UNROLLED for (int v = 0; v < VECTORS; v++) weights[v] = ((const Vector *)panel)[v];
            UNROLLED for (int r = 0; r < height; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++) totals[r][v] += row[r][k] * weights[v];
        }
    }
    const long stride = work->stride, adds = work->adds;
    UNROLLED for (int r = 0; r < height; r++) {
        Vector *out = (Vector *)(sums + r * stride);
        UNROLLED for (int v = 0; v < VECTORS; v++) out[v] = adds ? out[v] + totals[r][v] : totals[r][v];
    }
}

// Copies `depth` rows of a matrix into a panel of floats.
INLINE void pack(const Weight *from, long down, long across, long depth, long columns, float *restrict panel) {
    long done = 0;
    if (columns >= WIDTH && across == 1) {
        for (; done < depth; done++) {
            #pragma omp simd
            for (int j = 0; j < WIDTH; j++) panel[done * WIDTH + j] = WIDEN(from[done * down + j]);
        }
    } else if (columns >= WIDTH && down == 1) {  // in squares, transposed in registers
        done = depth / 4 * 4;
        for (int j = 0; j < WIDTH; j += 4)
            for (long k = 0; k < done; k += 4) {
                Four in[4], *out = (Four *)(panel + k * WIDTH + j);
                UNROLLED for (int n = 0; n < 4; n++) {
                    const Weight *w = from + (j + n) * across + k;
                    in[n] = (Four){WIDEN(w[0]), WIDEN(w[1]), WIDEN(w[2]), WIDEN(w[3])};
                }
                UNROLLED for (int n = 0; n < 2; n++) {
                    Four a = n ? SHUFFLE(in[0], in[1], 2, 6, 3, 7) : SHUFFLE(in[0], in[1], 0, 4, 1, 5);
                    Four b = n ? SHUFFLE(in[2], in[3], 2, 6, 3, 7) : SHUFFLE(in[2], in[3], 0, 4, 1, 5);
                    out[2 * n * WIDTH / 4] = SHUFFLE(a, b, 0, 1, 4, 5);
                    out[(2 * n + 1) * WIDTH / 4] = SHUFFLE(a, b, 2, 3, 6, 7);
                }
            }
    }
    for (; done < depth; done++)
        for (int j = 0; j < WIDTH; j++)
            panel[done * WIDTH + j] = j < columns ? WIDEN(from[done * down + j * across]) : 0;
}

// One chunk of one panel, for all the rows. Each tile fetches its share of the next.
INLINE void tiles(const float *const *rows, int height, Work work, float *sums, _Bool is_next_in_one_piece) {
    const int count = (height + ROWS - 1) / ROWS, low = height / count, higher = height % count;
    if (is_next_in_one_piece) work.pace = (WIDTH * sizeof(Weight) + count - 1) / count;
    // A tile of few rows waits for its own sums, so the rows are shared evenly.
    for (int t = 0, r = 0; t < count; r += low + (t++ < higher)) {
#define TILE(n) case n: if (n <= ROWS) tile(LESSER(n, ROWS), rows + r, &work, sums + r * work.stride); break;
        switch (low + (t < higher)) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) }
        work.ahead += is_next_in_one_piece ? work.pace * work.runs * work.length : 64;
    }
}

// One row is bound by memory, which delivers more when it is read in several places at once.
static void one_row(const float *row, long length, const Weight *panel, long next, long panels,
                    float *sums, int adds) {
    for (long done = 0; done < length; done += CHUNK, adds = 1) {
        ALIGNED float totals[STREAMS][WIDTH] = {0};
        for (long k = done; k < LESSER(done + CHUNK, length); k++)
            UNROLLED for (int p = 0; p < STREAMS; p++) {
                const Weight *weights = panel + LESSER(p, panels - 1) * next + k * WIDTH;
                #pragma omp simd simdlen(WIDTH & -WIDTH)
                for (int j = 0; j < WIDTH; j++) totals[p][j] += row[k] * WIDEN(weights[j]);
            }
        #pragma omp simd
        for (long j = 0; j < panels * WIDTH; j++) sums[j] = (adds ? sums[j] : 0) + ((float *)totals)[j];
    }
}

// Sets `sums`, or adds to them. The runs must fit a chunk together, unless there is only one.
void multiply(const float *const *rows, long height, long start, long runs, long jump, long length,
              Matrix matrix, float *sums, long stride, int adds) {
    const _Bool is_packed = matrix.down == WIDTH && matrix.across == 1 && matrix.next != WIDTH;
    const Weight *const first = matrix.first;
    if (is_packed && height == 1 && runs == 1) {
        for (long p = 0, panels = (matrix.columns + WIDTH - 1) / WIDTH; p < panels; p += STREAMS)
            one_row(rows[0] + start, length, first + p * matrix.next, matrix.next,
                    LESSER(STREAMS, panels - p), sums + p * WIDTH, adds);
        return;
    }
    ALIGNED float chunk[MAX_CHUNK * WIDTH];
    for (long done = 0, part; done < length; done += part, adds = 1) {
        part = length - done > MAX_CHUNK ? CHUNK : length - done;
        const Weight *from = first + done * matrix.down;
        for (long j = 0; j < matrix.columns; j += WIDTH, from += matrix.next) {
            const Weight *next = from + matrix.next;
            if (j + WIDTH >= matrix.columns) next = done + part < length ? first + (done + part) * matrix.down : next - done * matrix.down;
            Work work = {start + done, runs, jump, part, (const float *)from, (const char *)next,
                         matrix.down * sizeof(Weight), stride, adds};
            if (!is_packed || sizeof(Weight) < sizeof(float)) {
                pack(from, matrix.down, matrix.across, runs * part, is_packed ? WIDTH : matrix.columns - j, chunk);
                work.panel = chunk;
            }
            tiles(rows, height, work, sums + j, is_packed || matrix.down == 1);
        }
    }
}
