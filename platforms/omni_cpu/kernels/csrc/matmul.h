// The inner product of every kernel here, in GCC's portable vectors.
#include <omp.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#ifndef VECTORS
#define VECTORS (LANES == 8 ? 2 : 4)
#endif
#define PANEL (LANES * VECTORS)  // output channels that are computed together
#define ROWS 6                   // ROWS * VECTORS sums fit in the registers

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 36")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef unsigned words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef HALVED  // a word holds the upper halves of two weights, one for each of two neighbouring vectors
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

long lane_count(void) { return LANES; }
long panel_width(void) { return PANEL; }

// c = start + a @ b, for `rows` rows and one panel. `start` may be null; with a stride of 0 it is a bias.
// At each step of the sum, one cache line from `ahead` on is fetched for later.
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

// The same for any number of rows. A row's result does not depend on how many there are.
static void multiply(long rows, long depth, const float *a, long a_stride, const vec *b, const float *start,
                     long start_stride, float *c, long c_stride, const void *ahead, long ahead_bytes) {
    for (long r = 0, fetched = 0; r < rows; r += ROWS, fetched += 64 * depth) {
        const char *fetch = fetched < ahead_bytes ? (const char *)ahead + fetched : (const char *)b;
#define CASE(count)                                                                                          \
    case count:                                                                                              \
        block(count, depth, a + r * a_stride, a_stride, 1, b, start ? start + r * start_stride : 0,          \
              start_stride, c + r * c_stride, c_stride, fetch);                                              \
        break;
        switch (MIN(ROWS, rows - r)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
    }
}
