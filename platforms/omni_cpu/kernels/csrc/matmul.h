// The matrix product that the linear, Winograd and attention kernels share, written in GCC's portable vectors.
//
// A vector holds LANES floats. A panel is VECTORS vectors side by side: the columns of the product that are computed
// together. The right-hand matrix is stored a panel at a time, so that it is read from start to end.
#include <omp.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#ifndef VECTORS  // a kernel may choose its own before it includes this file
#define VECTORS (LANES == 8 ? 2 : 4)
#endif
#define PANEL (LANES * VECTORS)  // output channels that are computed together
#define ROWS 6                   // rows that are computed together: ROWS * VECTORS sums fit in the registers

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 36")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// A vector of floats, and the same bits as integers. Neither needs more alignment than a float.
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// `weights` gives vector v of one row of a panel, and STORED is the number of vectors that such a row takes in memory.
// With HALVED, a word holds the upper 16 bits of two weights, one for each of two neighbouring vectors.
#ifdef HALVED
#define STORED (VECTORS / 2)
INLINE vec weights(const vec *b, const int v) {
    words pair = (words)b[v / 2];
    if (v % 2) return (vec)(pair & 0xffff0000);
    return (vec)(pair << 16);
}
#else
#define STORED VECTORS
INLINE vec weights(const vec *b, const int v) { return b[v]; }
#endif

// Python packs the weights, and asks for these sizes.
long lane_count(void) { return LANES; }
long panel_width(void) { return PANEL; }

// Computes c = start + a @ b, for at most ROWS rows and one panel. Each sum has `depth` terms.
// Element (r, k) of `a` is a[r * a_stride + k * a_step]. `start` may be null; with a stride of 0 it is a bias.
// For each term, one more cache line from `ahead` on is prefetched, for a later call to read.
INLINE void block(const int rows, long depth, const float *a, long a_stride, long a_step, const vec *b,
                  const float *start, long start_stride, float *c, long c_stride, const char *ahead) {
    vec sum[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sum[r][v] = (vec){0};
    for (long k = 0; k < depth; k++) {
        __builtin_prefetch(ahead + 64 * k, 0, 2);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sum[r][v] += a[r * a_stride + k * a_step] * weights(b + k * STORED, v);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            if (start) sum[r][v] += ((vec *)(start + r * start_stride))[v];
            ((vec *)(c + r * c_stride))[v] = sum[r][v];
        }
}

// Computes c = start + a @ b as `block` does, for any number of rows, and prefetches `ahead_bytes` from `ahead`.
// A row's result does not depend on how many rows there are.
static void multiply(long rows, long depth, const float *a, long a_stride, const vec *b, const float *start,
                     long start_stride, float *c, long c_stride, const void *ahead, long ahead_bytes) {
    for (long r = 0, fetched = 0; r < rows; r += ROWS, fetched += 64 * depth) {
        const char *fetch = fetched < ahead_bytes ? (const char *)ahead + fetched : (const char *)b;
// With a constant number of rows, `block` is unrolled and keeps its sums in registers.
#define CASE(count)                                                                                          \
    case count:                                                                                              \
        block(count, depth, a + r * a_stride, a_stride, 1, b, start ? start + r * start_stride : 0,          \
              start_stride, c + r * c_stride, c_stride, fetch);                                              \
        break;
        switch (MIN(ROWS, rows - r)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
    }
}
