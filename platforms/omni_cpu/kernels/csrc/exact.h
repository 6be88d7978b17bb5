// The rounding and the products that the bit-exact kernels share, as docs/bit-exact-definition.md defines it.
#include <stdlib.h>
#include <string.h>

#include "matmul.h"

#define PRODUCT_BITS 20
#define SUM_BITS 30
#define LOWEST_EXPONENT -90
#define NOT_FINITE 999  // stands for the exponent of a row that has an infinity or a NaN

#define WIDE (LANES / 2)              // doubles in a vector
#define SIDE (2 * WIDE)               // rows of `a` in a panel
#define COLUMNS (LANES == 16 ? 12 : 6)  // rows of `b` that are multiplied by a panel together
#define DEPTH 256                     // terms at a time
#define MOST_TERMS 8192  // whose sum a double holds

typedef double wide __attribute__((vector_size(4 * LANES), aligned(8), may_alias));
typedef float narrow __attribute__((vector_size(2 * LANES), aligned(4), may_alias));  // as many floats as that
typedef unsigned short halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int mask __attribute__((vector_size(4 * LANES)));

INLINE float as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE unsigned as_bits(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }
INLINE float flushed(float x) { return __builtin_fabsf(x) < 0x1p-125f ? 0 : x; }

// Value k of a row of float32 or, if it `is_half`, of bfloat16.
INLINE float value_at(const void *row, long k, const int is_half) {
    return is_half ? as_float(((const unsigned short *)row)[k] << 16) : ((const float *)row)[k];
}

// The smallest e for which every magnitude in the row is below 2^e.
INLINE int exponent_of(const void *row, long count, const int is_half) {
    int largest = 0;
    if (is_half) {
        short top = 0;
        for (long k = 0; k < count; k++) {
            short magnitude = ((const short *)row)[k] & 0x7fff;
            top = MAX(top, magnitude);
        }
        largest = top << 16;
    } else {
        for (long k = 0; k < count; k++) {
            int magnitude = as_bits(value_at(row, k, 0)) & 0x7fffffff;
            largest = MAX(largest, magnitude);
        }
    }
    return largest >= 0x7f800000 ? NOT_FINITE : MAX((largest >> 23) - 126, LOWEST_EXPONENT);
}

INLINE float to_integer(float x, float scale) {
    float rounded = (x * scale + 0x1.8p23f) - 0x1.8p23f, limit = (1 << PRODUCT_BITS) - 1;
    rounded = rounded < limit ? rounded : limit;  // a NaN becomes the limit; its row is NaN anyway
    return rounded > -limit ? rounded : -limit;
}

INLINE float scale_of(int exponent) { return exponent == NOT_FINITE ? 0 : power_of_two(PRODUCT_BITS - exponent); }
INLINE double unit_of(int exponent) { return exponent == NOT_FINITE ? __builtin_nan("") : power_of_two(exponent - PRODUCT_BITS); }

// `to_integer` for finite values. Compilers vectorise that one badly.
INLINE vec round_floats(vec values, float scale) {
    vec x = (values * scale + 0x1.8p23f) - 0x1.8p23f;
    mask is_too_large = (x >= (float)(1 << PRODUCT_BITS)) - (x <= (float)-(1 << PRODUCT_BITS));  // true is -1
    return x + __builtin_convertvector(is_too_large, vec);
}

// Turns a vector of floats into two vectors of doubles.
INLINE void widen_vector(vec values, wide out[2]) {
    union { vec whole; narrow half[2]; } parts = {values};
    UNROLLED for (int v = 0; v < 2; v++) {
        wide doubles;
        UNROLLED for (int i = 0; i < WIDE; i++) doubles[i] = parts.half[v][i];
        out[v] = doubles;
    }
}

// Rounds LANES values from value k on, and gives them as two vectors of doubles.
INLINE void round_vector(const void *row, long k, float scale, const int is_half, wide out[2]) {
    if (is_half) {  // eight bits cannot round up to the limit
        vec x = (vec)(__builtin_convertvector(*(const halves *)((const short *)row + k), words) << 16);
        widen_vector((x * scale + 0x1.8p23f) - 0x1.8p23f, out);
    } else {
        widen_vector(round_floats(*(const vec *)((const float *)row + k), scale), out);
    }
}

INLINE void widen_row(const void *row, long depth, float scale, const int is_half, double *into) {
    long k = 0;
    for (; k + LANES <= depth; k += LANES) round_vector(row, k, scale, is_half, (wide *)(into + k));
    for (; k < depth; k++) into[k] = to_integer(value_at(row, k, is_half), scale);
}

// The defined sum of a row.
INLINE float sum_of(const float *values, long count) {
    int exponent = exponent_of(values, count, 0);
    if (exponent == NOT_FINITE) {
        float sum = 0;
        for (long k = 0; k < count; k++) sum += __builtin_isfinite(values[k]) ? 0 : values[k];
        return sum;
    }
    float scale = power_of_two(SUM_BITS - exponent);
    long total = 0;
#pragma omp simd reduction(+ : total)
    for (long k = 0; k < count; k++) total += (int)__builtin_rintf(values[k] * scale);
    return flushed((float)total * power_of_two(exponent - SUM_BITS));
}

// Rounds each row to integers, and notes what 1 stands for in it.
void round_rows(const float *x, float *integers, double *units, long rows, long count, long threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * count > 16384)
    for (long row = 0; row < rows; row++) {
        int exponent = exponent_of(x + row * count, count, 0);
        float scale = scale_of(exponent);
        units[row] = unit_of(exponent);
#pragma omp simd
        for (long k = 0; k < count; k++) integers[row * count + k] = to_integer(x[row * count + k], scale);
    }
}

// Rounds the rows of `x` into new memory, which starts with their units.
static double *rounded_copy(const float *x, long rows, long count, long threads) {
    double *units = malloc(rows * (sizeof(double) + count * sizeof(float)));
    if (units) round_rows(x, (float *)(units + rows), units, rows, count, threads);
    return units;
}

// The products of a panel, which is [depth][SIDE], and COLUMNS rows of weights, which are DEPTH + 8 apart.
INLINE void multiply_panel(const double *panel, const double *weights, long depth, wide sum[COLUMNS][2]) {
    UNROLLED for (int c = 0; c < COLUMNS; c++) sum[c][0] = sum[c][1] = (wide){0};
    for (long k = 0; k < depth; k++)
        UNROLLED for (int c = 0; c < COLUMNS; c++)
            UNROLLED for (int v = 0; v < 2; v++) sum[c][v] += ((const wide *)panel)[2 * k + v] * weights[c * (DEPTH + 8) + k];
}
