// Products and sums as docs/bit-exact-definition.md defines them. The values are rounded to integers, and a double holds
// every partial sum exactly, so the order of the terms, the vectors and the threads cannot change a bit.
#include "exact.h"

#define BLOCK_ROWS 128
#define BLOCK_COLUMNS 264
#define LINE 16     // floats in a line of the cache
#define FEW_ROWS 4  // up to so many, a panel would be mostly empty

// One batch of a product. Term k of row r of `a` is at a[starts[r] + offsets[k]], which also describes a convolution.
struct product {
    const float *a;
    const long *starts, *offsets;  // both null for a plain matrix
    const double *units;           // of each row of a plain matrix, or else one for all
    const char *b;
    float *out;  // [rows, columns] for a plain matrix, and [columns, rows] for a convolution
    long rows, columns, terms, is_half;
};

static void widen(const struct product *p, long column, long first, long depth, int exponent, double *into) {
    const char *row = p->b + (column * p->terms + first) * (p->is_half ? 2 : 4);
    if (exponent == NOT_FINITE) memset(into, 0, depth * sizeof(double));
    else if (p->is_half) widen_row(row, depth, scale_of(exponent), 1, into);
    else widen_row(row, depth, scale_of(exponent), 0, into);
}

static int column_exponent(const struct product *p, long column) {
    if (p->is_half) return exponent_of(p->b + column * p->terms * 2, p->terms, 1);
    return exponent_of(p->b + column * p->terms * 4, p->terms, 0);
}

static void fill_panel(const struct product *p, long row, long first, long depth, double *panel) {
    long starts[SIDE];
    for (long r = 0; r < SIDE; r++) {
        long own = MIN(row + r, p->rows - 1);  // the last row fills up the last panel
        starts[r] = p->starts ? p->starts[own] : own * p->terms;
    }
    int are_neighbours = row + SIDE <= p->rows && starts[SIDE - 1] - starts[0] == SIDE - 1;
    for (long k = 0; k < depth; k++) {
        const float *source = p->a + (p->starts ? p->offsets[first + k] : first + k);
        vec values;
        if (are_neighbours) values = *(const vec *)(source + starts[0]);
        else UNROLLED for (int r = 0; r < SIDE; r++) values[r] = source[starts[r]];
        widen_vector(values, (wide *)(panel + k * SIDE));
    }
}

static void add_panel(const double *panel, const double *weights, long depth, double *totals) {
    wide sum[COLUMNS][2];
    multiply_panel(panel, weights, depth, sum);
    UNROLLED for (int c = 0; c < COLUMNS; c++)
        UNROLLED for (int v = 0; v < 2; v++) ((wide *)(totals + c * BLOCK_ROWS))[v] += sum[c][v];
}

struct scratch {
    double panels[BLOCK_ROWS * DEPTH], weights[COLUMNS * (DEPTH + 8)];
    double totals[BLOCK_COLUMNS * BLOCK_ROWS];
    long carried[BLOCK_COLUMNS * BLOCK_ROWS];  // for sums of over MOST_TERMS terms
};

static void carry(struct scratch *s, long rows, long columns, int is_first) {
    for (long c = 0; c < columns; c++)
        for (long i = c * BLOCK_ROWS; i < c * BLOCK_ROWS + rows; i++) {
            s->carried[i] = (is_first ? 0 : s->carried[i]) + (long)s->totals[i];
            s->totals[i] = 0;
        }
}

// Writes results to the output in the order of its memory.
static void store(const struct product *p, float results[LINE][BLOCK_ROWS], long row, long rows, long column, long columns) {
    if (p->starts) {
        for (long c = 0; c < columns; c++) memcpy(p->out + (column + c) * p->rows + row, results[c], rows * sizeof(float));
        return;
    }
    float *out = p->out + row * p->columns + column;
    if (columns == LINE)  // a constant count, which is unrolled
        for (long r = 0; r < rows; r++) UNROLLED for (int c = 0; c < LINE; c++) out[r * p->columns + c] = results[c][r];
    else
        for (long r = 0; r < rows; r++) for (long c = 0; c < columns; c++) out[r * p->columns + c] = results[c][r];
}

static void multiply_block(const struct product *p, long row, long column, long columns, struct scratch *s) {
    long rows = MIN(BLOCK_ROWS, p->rows - row);
    int exponents[BLOCK_COLUMNS];
    double column_units[BLOCK_COLUMNS], row_units[BLOCK_ROWS];
    for (long r = 0; r < rows; r++) row_units[r] = p->units[p->starts ? 0 : row + r];
    for (long c = 0; c < columns; c++) column_units[c] = unit_of(exponents[c] = column_exponent(p, column + c));
    for (long c = 0; c < CEIL_DIV(columns, COLUMNS) * COLUMNS; c++)
        memset(s->totals + c * BLOCK_ROWS, 0, CEIL_DIV(rows, SIDE) * SIDE * sizeof(double));

    for (long first = 0; first < p->terms; first += DEPTH) {
        long depth = MIN(DEPTH, p->terms - first);
        if (first && first % MOST_TERMS == 0) carry(s, rows, columns, first == MOST_TERMS);
        for (long r = 0; r < rows; r += SIDE) fill_panel(p, row + r, first, depth, s->panels + r * DEPTH);
        for (long c = 0; c < columns; c += COLUMNS) {
            for (long i = 0; i < COLUMNS; i++) {
                long own = MIN(c + i, columns - 1);
                widen(p, column + own, first, depth, exponents[own], s->weights + i * (DEPTH + 8));
            }
            for (long r = 0; r < rows; r += SIDE)
                add_panel(s->panels + r * DEPTH, s->weights, depth, s->totals + c * BLOCK_ROWS + r);
        }
    }
    for (long first = 0; first < columns; first += LINE) {
        float results[LINE][BLOCK_ROWS];
        long count = MIN(LINE, columns - first);
        for (long c = 0; c < count; c++) {
            double *totals = s->totals + (first + c) * BLOCK_ROWS;
            const long *carried = s->carried + (first + c) * BLOCK_ROWS;
            if (p->terms > MOST_TERMS)
                for (long r = 0; r < rows; r++) totals[r] = (float)(carried[r] + (long)totals[r]);
#pragma omp simd
            for (long r = 0; r < rows; r++) results[c][r] = flushed((float)totals[r] * column_units[first + c] * row_units[r]);
        }
        store(p, results, row, rows, column + first, count);
    }
}

// Adds the products of a row of weights and each of `rows` rows of `a`, which are `depth` apart, to their totals.
INLINE void add_dots(const double *a, const int rows, const void *b, const int is_half, long depth, float scale, long *totals) {
    wide sums[FEW_ROWS][2] = {0}, weights[2];
    long k = 0;
    for (; k + LANES <= depth; k += LANES) {
        round_vector(b, k, scale, is_half, weights);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < 2; v++) sums[r][v] += ((const wide *)(a + r * depth + k))[v] * weights[v];
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        wide lanes = sums[r][0] + sums[r][1];
        double sum = 0;
        UNROLLED for (int i = 0; i < WIDE; i++) sum += lanes[i];
        for (long rest = k; rest < depth; rest++) sum += a[r * depth + rest] * to_integer(value_at(b, rest, is_half), scale);
        totals[r] += (long)sum;
    }
}

#define ADD_DOTS(count)                                                  \
    case count:                                                          \
        if (p->is_half) add_dots(s->panels, count, b, 1, depth, scale, totals); \
        else add_dots(s->panels, count, b, 0, depth, scale, totals);     \
        break

// A plain matrix of few rows, as a reply's next token is. Its time goes into reading and rounding the weights.
static void multiply_few_rows(const struct product *p, long column, long columns, struct scratch *s) {
    int exponents[BLOCK_COLUMNS];
    memset(s->carried, 0, columns * FEW_ROWS * sizeof(long));
    for (long first = 0; first < p->terms; first += MOST_TERMS) {
        long depth = MIN(MOST_TERMS, p->terms - first);
        for (long r = 0; r < p->rows; r++)
            for (long k = 0; k < depth; k++) s->panels[r * depth + k] = p->a[r * p->terms + first + k];
        for (long c = 0; c < columns; c++) {
            if (first == 0) exponents[c] = column_exponent(p, column + c);
            if (exponents[c] == NOT_FINITE) continue;
            const char *b = p->b + ((column + c) * p->terms + first) * (p->is_half ? 2 : 4);
            float scale = scale_of(exponents[c]);
            long *totals = s->carried + c * FEW_ROWS;
            switch (p->rows) { ADD_DOTS(1); ADD_DOTS(2); ADD_DOTS(3); ADD_DOTS(4); }
        }
    }
    for (long c = 0; c < columns; c++)
        for (long r = 0; r < p->rows; r++) {
            float total = s->carried[c * FEW_ROWS + r];
            p->out[r * p->columns + column + c] = flushed(total * unit_of(exponents[c]) * p->units[r]);
        }
}

// Runs `batch` products. The steps say how far apart their operands and results are. Returns 1 if memory runs out.
static long multiply_all(struct product first, long batch, long a_step, long units_step, long b_step, long threads) {
    long row_blocks = CEIL_DIV(first.rows, BLOCK_ROWS), column_blocks = CEIL_DIV(first.columns, BLOCK_COLUMNS), failed = 0;
    while (batch * row_blocks * column_blocks % threads && batch * row_blocks * column_blocks < 4 * threads) column_blocks++;
    long width = CEIL_DIV(CEIL_DIV(first.columns, column_blocks), COLUMNS) * COLUMNS;
#pragma omp parallel num_threads(threads) if (batch * first.rows * first.columns * first.terms > 32768) reduction(| : failed)
    {
        static __thread struct scratch *s;  // it lasts as long as the thread, since a new one would fault its pages in
        if (!s) s = aligned_alloc(64, sizeof(struct scratch));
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
    }
    return failed;
}

// `a` is [batch, rows, terms] and `b` is [batch, columns, terms].
long matmul(const float *a, const char *b, float *out, long batch, long rows, long columns, long terms, long is_half,
            long threads) {
    double *units = rounded_copy(a, batch * rows, terms, threads);
    if (!units) return 1;
    struct product p = {(float *)(units + batch * rows), 0, 0, units, b, out, rows, columns, terms, is_half};
    long failed = multiply_all(p, batch, rows * terms, rows, columns * terms * (is_half ? 2 : 4), threads);
    free(units);
    return failed;
}

// `x` is [batch, size], and `out` is [batch, filters, places].
long convolution(const float *x, const char *weight, float *out, const long *starts, const long *offsets, long batch,
                 long size, long places, long filters, long terms, long is_half, long threads) {
    double *units = rounded_copy(x, batch, size, threads);
    if (!units) return 1;
    struct product p = {(float *)(units + batch), starts, offsets, units, weight, out, places, filters, terms, is_half};
    long failed = multiply_all(p, batch, size, 1, 0, threads);
    free(units);
    return failed;
}

long sum_rows(const float *x, float *out, long rows, long count, long threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * count > 16384)
    for (long row = 0; row < rows; row++) out[row] = sum_of(x + row * count, count);
    return 0;
}
