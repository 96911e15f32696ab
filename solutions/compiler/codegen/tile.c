// Rows times one panel of weights. ROWS, VECTORS, LANES and NARROW are defined by whoever builds it.

#define WIDTH (VECTORS * LANES)
#define CHUNK 256  // rows of a panel. They stay in the first cache, and their sum does not drift
#define UNROLLED _Pragma("GCC unroll 8")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef unsigned Words __attribute__((vector_size(4 * LANES), aligned(4)));
#if NARROW
typedef unsigned short Weight;
#else
typedef float Weight;
#endif

typedef struct {
    long start, runs, jump, length;  // each row is read in runs, which begin `jump` apart
    const Weight *panel;
    const char *ahead;  // what to fetch meanwhile, and how many bytes of it in each step
    long pace, stride;
    int adds;
} Work;

// With `height` known, the sums are registers. Each weight is loaded once for all the rows.
static inline __attribute__((always_inline))
void tile(const int height, const float *const *rows, const Work *work, float *sums) {
    Vector totals[ROWS][VECTORS], weights[VECTORS];
    const float *row[ROWS];
    const Weight *panel = work->panel;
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
            UNROLLED for (int v = 0; v < VECTORS; v++) {
#if NARROW  // a bfloat16 is the upper half of a float
                Words pairs = ((const Words *)panel)[v / 2];
                weights[v] = (Vector)(v % 2 ? pairs & 0xffff0000 : pairs << 16);
#else
                weights[v] = ((const Vector *)panel)[v];
#endif
            }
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

#define TILE(n) case n: if (n <= ROWS) tile(n <= ROWS ? n : 1, rows + r, &work, sums + r * stride); break;

// Sets `sums`, or adds to them. The runs must fit a chunk together, unless there is only one.
void multiply(const float *const *rows, long height, long start, long runs, long jump, long length,
              const Weight *panel, float *sums, long stride, int adds) {
    const int tiles = (height + ROWS - 1) / ROWS;
    for (long done = 0, part; done < length; done += part, panel += part * WIDTH, adds = 1) {
        part = length - done > CHUNK * 3 / 2 ? CHUNK : length - done;
        // While this chunk is used, each tile fetches its share of the next.
        Work work = {start + done, runs, jump, part, panel, (const char *)(panel + runs * part * WIDTH),
                     (WIDTH * sizeof(Weight) + tiles - 1) / tiles, stride, adds};
        // A tile of few rows waits for its own sums, so the rows are shared evenly.
        int low = (int)height / tiles, higher = (int)height % tiles;
        for (int t = 0, r = 0; t < tiles; r += low + (t++ < higher)) {
            switch (low + (t < higher)) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) }
            work.ahead += work.pace * runs * part;
        }
    }
}
