
// Rows times a matrix. Whoever builds this defines ROWS, VECTORS and LANES, and for a matrix in
// half precision WIDEN, which makes a float of an element. They also fill in `tile`.

#define WIDTH (VECTORS * LANES)
#define CHUNK 256  // rows of a panel. They stay in the cache, and their sum does not drift
#define MAX_CHUNK 384  // so that the last one is never short
#define STREAMS 4
#define UNROLLED _Pragma("GCC unroll 8")

#ifdef WIDEN
typedef unsigned short Weight;
#else
typedef float Weight;
#define WIDEN(weight) (weight)
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Four __attribute__((vector_size(16), aligned(4)));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
typedef int Picks __attribute__((vector_size(16)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Picks){__VA_ARGS__})
#endif

// One chunk of one panel.
typedef struct {
    Runs runs;
    const float *panel;
    const char *ahead;  // what to fetch meanwhile
    long pace;  // by how many bytes that moves in each step
    long stride;  // of the sums
    int adds;
} Work;

INLINE _Bool prefetch(const char *ahead) {
    UNROLLED for (unsigned line = 0; line < WIDTH * sizeof(Weight); line += 64)
        __builtin_prefetch(ahead + line, 0, 2);
    return 1;
}

// The words in which lab 22's `write_tile` writes. Our variables begin with an underscore, so
// that none of its own can hide them.
#define FOR_EACH_STEP \
    for (long _run = 0; _run < _work->runs.count; _run++) \
        for (long _first = _work->runs.start + _run * _work->runs.jump, _k = _first; \
             _k < _first + _length; _k++, _panel += WIDTH, _ahead += _pace) \
            if (prefetch(_ahead))
#define LEFT(r) (_row[r][_k])
#define RIGHT(v) (((const Vector *)_panel)[v])
#define SUMS(r, v) (((Vector *)(_sums + (r) * _work->stride))[v])
#define ADDS (_work->adds)

#define FIND_ROWS(height) UNROLLED for (int r = 0; r < height; r++) _row[r] = _rows[r];

INLINE void tile(int _height, const float *const *_rows, const Work *_work, float *_sums) {
    const float *_row[ROWS], *_panel = _work->panel;
    const char *_ahead = _work->ahead;
    const long _pace = _work->pace, _length = _work->runs.length;
    switch (_height) {
        A_CASE_FOR_EACH_HEIGHT
    }
}

// A tile of few rows waits for its own totals, so the rows are shared out evenly.
// If what comes next is in one piece, each tile fetches its share of it.
INLINE void tiles(const float *const *rows, int height, Work work, float *sums, _Bool in_one_piece) {
    const int count = (height + ROWS - 1) / ROWS, low = height / count, higher = height % count;
    if (in_one_piece) work.pace = (WIDTH * sizeof(Weight) + count - 1) / count;
    for (int t = 0, r = 0; t < count; r += low + (t++ < higher)) {
        tile(low + (t < higher), rows + r, &work, sums + r * work.stride);
        if (in_one_piece) work.ahead += work.pace * work.runs.count * work.runs.length;
    }
}

// Four elements of each of four columns become four of each of four rows of a panel.
INLINE void transpose(const Weight *from, long across, float *panel) {
    Four in[4];
    UNROLLED for (int n = 0; n < 4; n++, from += across)
        in[n] = (Four){WIDEN(from[0]), WIDEN(from[1]), WIDEN(from[2]), WIDEN(from[3])};
    Four a = SHUFFLE(in[0], in[1], 0, 4, 1, 5), b = SHUFFLE(in[2], in[3], 0, 4, 1, 5);
    Four c = SHUFFLE(in[0], in[1], 2, 6, 3, 7), d = SHUFFLE(in[2], in[3], 2, 6, 3, 7);
    *(Four *)(panel + 0 * WIDTH) = SHUFFLE(a, b, 0, 1, 4, 5);
    *(Four *)(panel + 1 * WIDTH) = SHUFFLE(a, b, 2, 3, 6, 7);
    *(Four *)(panel + 2 * WIDTH) = SHUFFLE(c, d, 0, 1, 4, 5);
    *(Four *)(panel + 3 * WIDTH) = SHUFFLE(c, d, 2, 3, 6, 7);
}

// Copies `depth` rows of the matrix, from this element on, into a panel of floats.
INLINE void pack(const Weight *from, Matrix matrix, long depth, long columns, float *restrict panel) {
    const long down = matrix.down, across = matrix.across;
    long done = 0;
    if (matrix.is_packed || (columns >= WIDTH && across == 1)) {
        for (; done < depth; done++) {
            #pragma omp simd
            for (int j = 0; j < WIDTH; j++) panel[done * WIDTH + j] = WIDEN(from[done * down + j]);
        }
    } else if (columns >= WIDTH && down == 1) {
        done = depth / 4 * 4;
        for (int j = 0; j < WIDTH; j += 4)
            for (long k = 0; k < done; k += 4)
                transpose(from + j * across + k, across, panel + k * WIDTH + j);
    }
    for (; done < depth; done++)
        for (int j = 0; j < WIDTH; j++)
            panel[done * WIDTH + j] = j < columns ? WIDEN(from[done * down + j * across]) : 0;
}

// One row is bound by memory, which delivers more when it is read in several places at once.
static void one_row(const float *row, long length, const Weight *first, long next, long panels,
                    float *sums, int adds) {
    for (long done = 0; done < length; done += CHUNK, adds = 1) {
        ALIGNED float totals[STREAMS][WIDTH] = {0};
        for (long k = done; k < LESSER(done + CHUNK, length); k++)
            UNROLLED for (int p = 0; p < STREAMS; p++) {
                const Weight *weights = first + LESSER(p, panels - 1) * next + k * WIDTH;
                #pragma omp simd simdlen(WIDTH & -WIDTH)
                for (int j = 0; j < WIDTH; j++) totals[p][j] += row[k] * WIDEN(weights[j]);
            }
        #pragma omp simd
        for (long j = 0; j < panels * WIDTH; j++)
            sums[j] = (adds ? sums[j] : 0) + ((float *)totals)[j];
    }
}

// Sets `sums`, or adds to them. Several runs must fit one chunk together.
void multiply(const float *const *rows, long height, Runs runs, Matrix matrix, float *sums,
              long stride, int adds) {
    const Weight *const first = matrix.first;
    const long panels = (matrix.columns + WIDTH - 1) / WIDTH;
    if (matrix.is_packed && height == 1 && runs.count == 1) {
        for (long p = 0; p < panels; p += STREAMS)
            one_row(rows[0] + runs.start, runs.length, first + p * matrix.next, matrix.next,
                    LESSER(STREAMS, panels - p), sums + p * WIDTH, adds);
        return;
    }
    ALIGNED float chunk[MAX_CHUNK * WIDTH];
    for (long done = 0, part; done < runs.length; done += part, adds = 1) {
        part = runs.length - done > MAX_CHUNK ? CHUNK : runs.length - done;
        // After the last panel comes the first one's next chunk, or else the next task.
        const long later = done + part < runs.length ? (done + part) * matrix.down : panels * matrix.next;
        for (long p = 0; p < panels; p++) {
            const Weight *from = first + done * matrix.down + p * matrix.next;
            Work work = {{runs.start + done, runs.count, runs.jump, part}, (const float *)from,
                         (const char *)(p + 1 < panels ? from + matrix.next : first + later),
                         matrix.down * sizeof(Weight), stride, adds};
            if (!matrix.is_packed || sizeof(Weight) < sizeof(float)) {
                pack(from, matrix, runs.count * part, matrix.columns - p * WIDTH, chunk);
                work.panel = chunk;
            }
            tiles(rows, height, work, sums + p * WIDTH, matrix.is_packed || matrix.down == 1);
        }
    }
}
