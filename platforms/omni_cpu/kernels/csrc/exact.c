// Products and sums as docs/bit-exact-definition.md defines them. The values are rounded to integers, and a double holds
// every partial sum exactly, so the order of the terms, the vectors and the threads cannot change a bit.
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
#define BLOCK_ROWS 128
#define BLOCK_COLUMNS 264
#define FEW_ROWS 4  // up to so many, a panel would be mostly empty

typedef double wide __attribute__((vector_size(4 * LANES), aligned(8), may_alias));
typedef long longs __attribute__((vector_size(4 * LANES), aligned(8), may_alias));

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
#pragma omp simd reduction(max : largest)
    for (long k = 0; k < count; k++) {
        int magnitude = as_bits(value_at(row, k, is_half)) & 0x7fffffff;
        largest = MAX(largest, magnitude);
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

// One batch of a product. Term k of row r of `a` is at a[starts[r] + offsets[k]], which also describes a convolution.
struct product {
    const float *a;
    const long *starts, *offsets;  // both null for a plain matrix
    const double *units;           // of each row of a plain matrix, or else one for all
    const char *b;
    float *out;
    long rows, columns, terms, is_half, row_step, column_step;
};

static void widen(const struct product *p, long column, long first, long depth, float scale, double *into) {
    const char *row = p->b + (column * p->terms + first) * (p->is_half ? 2 : 4);
    if (p->is_half) {
#pragma omp simd
        for (long k = 0; k < depth; k++) into[k] = to_integer(value_at(row, k, 1), scale);
    } else {
#pragma omp simd
        for (long k = 0; k < depth; k++) into[k] = to_integer(value_at(row, k, 0), scale);
    }
}

static int column_exponent(const struct product *p, long column) {
    if (p->is_half) return exponent_of(p->b + column * p->terms * 2, p->terms, 1);
    return exponent_of(p->b + column * p->terms * 4, p->terms, 0);
}

static void fill_panel(const struct product *p, long row, long first, long depth, double *panel) {
    long count = MIN(SIDE, p->rows - row);
    if (count < SIDE) memset(panel, 0, depth * SIDE * sizeof(double));
    if (!p->starts) {
        for (long r = 0; r < count; r++)
            for (long k = 0; k < depth; k++) panel[k * SIDE + r] = p->a[(row + r) * p->terms + first + k];
        return;
    }
    const long *starts = p->starts + row;
    int are_neighbours = count == SIDE && starts[SIDE - 1] - starts[0] == SIDE - 1;
    for (long k = 0; k < depth; k++) {
        const float *source = p->a + p->offsets[first + k];
        if (are_neighbours) for (long r = 0; r < SIDE; r++) panel[k * SIDE + r] = source[starts[0] + r];
        else for (long r = 0; r < count; r++) panel[k * SIDE + r] = source[starts[r]];
    }
}

static void multiply_panel(const double *panel, const double *weights, long depth, long *totals) {
    wide sum[COLUMNS][2];
    UNROLLED for (int c = 0; c < COLUMNS; c++) sum[c][0] = sum[c][1] = (wide){0};
    for (long k = 0; k < depth; k++)
        UNROLLED for (int c = 0; c < COLUMNS; c++)
            UNROLLED for (int v = 0; v < 2; v++) sum[c][v] += ((const wide *)panel)[2 * k + v] * weights[c * (DEPTH + 8) + k];
    UNROLLED for (int c = 0; c < COLUMNS; c++)
        UNROLLED for (int v = 0; v < 2; v++) ((longs *)(totals + c * BLOCK_ROWS))[v] += __builtin_convertvector(sum[c][v], longs);
}

struct scratch {
    double panels[BLOCK_ROWS * DEPTH], weights[COLUMNS * (DEPTH + 8)];
    long totals[BLOCK_COLUMNS * BLOCK_ROWS];
};

static void multiply_block(const struct product *p, long row, long column, long columns, struct scratch *s) {
    long rows = MIN(BLOCK_ROWS, p->rows - row);
    int exponents[BLOCK_COLUMNS];
    double column_units[BLOCK_COLUMNS];
    for (long c = 0; c < columns; c++) column_units[c] = unit_of(exponents[c] = column_exponent(p, column + c));
    for (long c = 0; c < CEIL_DIV(columns, COLUMNS) * COLUMNS; c++)
        memset(s->totals + c * BLOCK_ROWS, 0, CEIL_DIV(rows, SIDE) * SIDE * sizeof(long));

    for (long first = 0; first < p->terms; first += DEPTH) {
        long depth = MIN(DEPTH, p->terms - first);
        for (long r = 0; r < rows; r += SIDE) fill_panel(p, row + r, first, depth, s->panels + r * DEPTH);
        for (long c = 0; c < columns; c += COLUMNS) {
            for (long i = 0; i < COLUMNS; i++) {
                long own = MIN(c + i, columns - 1);
                widen(p, column + own, first, depth, scale_of(exponents[own]), s->weights + i * (DEPTH + 8));
            }
            for (long r = 0; r < rows; r += SIDE)
                multiply_panel(s->panels + r * DEPTH, s->weights, depth, s->totals + c * BLOCK_ROWS + r);
        }
    }
    for (long c = 0; c < columns; c++) {
        float results[BLOCK_ROWS];
#pragma omp simd
        for (long r = 0; r < rows; r++)
            results[r] = flushed((float)s->totals[c * BLOCK_ROWS + r] * column_units[c] * p->units[p->starts ? 0 : row + r]);
        for (long r = 0; r < rows; r++) p->out[(row + r) * p->row_step + (column + c) * p->column_step] = results[r];
    }
}

static long dot_of_halves(const float *a, const char *b, long depth, float scale) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long k = 0; k < depth; k++) sum += (double)a[k] * to_integer(value_at(b, k, 1), scale);
    return sum;
}

// A plain matrix of few rows, as a reply's next token is. Its time goes into rounding the weights.
static void multiply_few_rows(const struct product *p, long column, long columns, struct scratch *s) {
    long most_terms = 8192;  // whose sum a double holds
    for (long c = column; c < column + columns; c++) {
        int exponent = column_exponent(p, c);
        long totals[FEW_ROWS] = {0};
        for (long first = 0; first < p->terms; first += most_terms) {
            long depth = MIN(most_terms, p->terms - first);
            if (p->rows == 1 && p->is_half) {
                totals[0] += dot_of_halves(p->a + first, p->b + (c * p->terms + first) * 2, depth, scale_of(exponent));
                continue;
            }
            widen(p, c, first, depth, scale_of(exponent), s->panels);
            for (long r = 0; r < p->rows; r++) {
                const float *a = p->a + r * p->terms + first;
                double sum = 0;
#pragma omp simd reduction(+ : sum)
                for (long k = 0; k < depth; k++) sum += a[k] * s->panels[k];
                totals[r] += (long)sum;
            }
        }
        for (long r = 0; r < p->rows; r++) p->out[r * p->row_step + c] = flushed((float)totals[r] * unit_of(exponent) * p->units[r]);
    }
}

// Runs `batch` products. The steps say how far apart their operands and results are. Returns 1 if memory runs out.
static long multiply_all(struct product first, long batch, long a_step, long units_step, long b_step, long threads) {
    long row_blocks = CEIL_DIV(first.rows, BLOCK_ROWS), column_blocks = CEIL_DIV(first.columns, BLOCK_COLUMNS), failed = 0;
    while (batch * row_blocks * column_blocks % threads && batch * row_blocks * column_blocks < 4 * threads) column_blocks++;
    long width = CEIL_DIV(CEIL_DIV(first.columns, column_blocks), COLUMNS) * COLUMNS;
#pragma omp parallel num_threads(threads) if (batch * first.rows * first.columns * first.terms > 32768) reduction(| : failed)
    {
        struct scratch *s = aligned_alloc(64, sizeof(struct scratch));
        failed = !s;
#pragma omp for collapse(3) schedule(dynamic)
        for (long i = 0; i < batch; i++)
            for (long row = 0; row < first.rows; row += BLOCK_ROWS)
                for (long column = 0; column < first.columns; column += width) {
                    struct product p = first;
                    p.a += i * a_step, p.units += i * units_step, p.b += i * b_step, p.out += i * p.rows * p.columns;
                    if (!s) continue;
                    if (!p.starts && p.rows <= FEW_ROWS) multiply_few_rows(&p, column, MIN(width, p.columns - column), s);
                    else multiply_block(&p, row, column, MIN(width, p.columns - column), s);
                }
        free(s);
    }
    return failed;
}

// `a` is [batch, rows, terms] and `b` is [batch, columns, terms]. `scratch` has room for `a`, and 8 bytes for each row.
long matmul(const float *a, const char *b, float *out, double *scratch, long batch, long rows, long columns, long terms,
            long is_half, long threads) {
    float *integers = (float *)(scratch + batch * rows);
    round_rows(a, integers, scratch, batch * rows, terms, threads);
    struct product p = {integers, 0, 0, scratch, b, out, rows, columns, terms, is_half, columns, 1};
    return multiply_all(p, batch, rows * terms, rows, columns * terms * (is_half ? 2 : 4), threads);
}

// `x` is [batch, size], and `out` is [batch, filters, places]. `scratch` has room for `x`, and 8 bytes for each sample.
long convolution(const float *x, const char *weight, float *out, double *scratch, const long *starts, const long *offsets,
                 long batch, long size, long places, long filters, long terms, long is_half, long threads) {
    float *integers = (float *)(scratch + batch);
    round_rows(x, integers, scratch, batch, size, threads);
    struct product p = {integers, starts, offsets, scratch, weight, out, places, filters, terms, is_half, 1, places};
    return multiply_all(p, batch, size, 1, 0, threads);
}

void sum_rows(const float *x, float *out, long rows, long count, long threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * count > 16384)
    for (long row = 0; row < rows; row++) {
        const float *values = x + row * count;
        int exponent = exponent_of(values, count, 0);
        if (exponent == NOT_FINITE) {
            out[row] = 0;
            for (long k = 0; k < count; k++) out[row] += __builtin_isfinite(values[k]) ? 0 : values[k];
            continue;
        }
        float scale = power_of_two(SUM_BITS - exponent);
        long total = 0;
#pragma omp simd reduction(+ : total)
        for (long k = 0; k < count; k++) total += (int)__builtin_rintf(values[k] * scale);
        out[row] = flushed((float)total * power_of_two(exponent - SUM_BITS));
    }
}
