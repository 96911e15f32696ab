
// Runs kernels one after another, in one team of threads. Each kernel shares out its own loop.
// A step in the table is a kernel, whether it is shared, a count, and so many pairs. A pair gives
// an argument, as one of the bases and an offset from it.
void run(const long *table, long words, const long *bases, long threads) {
    #pragma omp parallel num_threads(threads) if (threads > 1)
    for (const long *step = table, *next; step < table + words; step = next) {
        long is_shared = step[1], count = step[2], arguments[count];
        for (long i = 0; i < count; i++) arguments[i] = bases[step[3 + 2 * i]] + step[4 + 2 * i];
        if (is_shared) {
            ((void (*)(const long *))step[0])(arguments);
        } else {
            #pragma omp master
            ((void (*)(const long *))step[0])(arguments);
        }
        next = step + 3 + 2 * count;
        if (next < table + words && (is_shared || next[1])) {
            #pragma omp barrier
        }
    }
}
