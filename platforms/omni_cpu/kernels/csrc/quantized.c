// Linear layers whose weights are codes of BITS bits. No row's result depends on the values of another.
//
// A 32-bit word holds the codes of neighbouring inputs for one output. The words are stored as [panels][inputs][PANEL],
// and the scales as [panels][groups][PANEL], each in a word with its offset.
#include "matmul.h"

#define PER_WORD (32 / BITS)
#define DEPTH 128       // inputs at a time: their weights, as floats, stay in the L1 cache
#define STEP 32         // inputs that share a scale come in multiples of this
#define AHEAD 48        // vectors of codes that are prefetched
#define ROW_CHUNK 96    // rows at a time: they stay in the L2 cache

typedef int ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct weight {
    const words *codes, *scales;
    const vec *sums;  // of each output's codes, if the inputs are rounded, and otherwise NULL
    long group;       // inputs that share a scale
};

INLINE vec scale_of(words pair) { return (vec)(pair << 16); }
INLINE vec offset_of(words pair) { return (vec)(pair & 0xffff0000); }

// The float value of code j of a word.
INLINE vec value_of(words word, const int j, vec scale, vec offset) {
    ints code = (ints)(word << (32 - BITS * (j + 1))) >> (32 - BITS);
    return __builtin_convertvector(code, vec) * scale + offset;
}

// Writes the float weights of `depth` inputs of a panel, from input `in`.
static void expand(const struct weight *w, long panel, long inputs, long in, long depth, vec *values) {
    const words *codes = w->codes + (panel * inputs + in) / PER_WORD * VECTORS;
    for (long start = 0; start < depth; start += STEP) {
        const words *pairs = w->scales + (panel * inputs + in + start) / w->group * VECTORS;
        for (long k = start; k < start + STEP; k += PER_WORD, codes += VECTORS)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                __builtin_prefetch(codes + DEPTH / PER_WORD * VECTORS + v, 0, 2);
                UNROLLED for (int j = 0; j < PER_WORD; j++)
                    values[(k + j) * VECTORS + v] = value_of(codes[v], j, scale_of(pairs[v]), offset_of(pairs[v]));
            }
    }
}

// A single row, whose time goes into unpacking the codes. So each code is only masked, which leaves it shifted and
// unsigned, and the scale is applied once for each STEP. `shifted` undoes the shifts, and `totals` are sums of x.
static void single_row(const struct weight *w, long panel, long inputs, const float *shifted, const float *totals, vec *y) {
    const unsigned mask = (1 << BITS) - 1, signs = 0xffffffff / mask << (BITS - 1);
    const words *codes = w->codes + panel * inputs / PER_WORD * VECTORS;
    for (long start = 0; start < inputs; start += STEP) {
        const words *pairs = w->scales + (panel * inputs + start) / w->group * VECTORS;
        vec sum[2][VECTORS] = {0};  // two chains of sums hide each other's latency
        for (long k = start; k < start + STEP; k += PER_WORD, codes += VECTORS)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                __builtin_prefetch(codes + AHEAD + v);
                words word = codes[v] ^ signs;
                UNROLLED for (int j = 0; j < PER_WORD; j++) {
                    words code = word & mask << BITS * j;
                    if (j == PER_WORD - 1) code = word >> BITS * j;  // in place, it would reach the sign bit
                    sum[j % 2][v] += __builtin_convertvector((ints)code, vec) * shifted[k + j];
                }
            }
        float total = totals[start / STEP];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            __builtin_prefetch(pairs + 4 * VECTORS + v);
            y[v] += (sum[0][v] + sum[1][v] - total * (1 << (BITS - 1))) * scale_of(pairs[v]) + total * offset_of(pairs[v]);
        }
    }
}

// y = x @ weight.T + bias, in float32.
void linear(const float *x, const struct weight *w, const float *bias, float *y, long rows, long inputs, long outputs,
            long threads) {
    // `single_row` sums in another order. Rounded inputs would magnify that, and a row would depend on having company.
    const int is_single = rows == 1 && !w->sums;
    float shifted[is_single ? inputs : 1], totals[inputs / STEP];
    for (long start = 0; is_single && start < inputs; start += STEP) {
        totals[start / STEP] = 0;
        UNROLLED for (int k = 0; k < STEP; k++) {
            int j = k % PER_WORD;
            shifted[start + k] = x[start + k] * (j == PER_WORD - 1 ? 1.0f : 1.0f / (1 << BITS * j));
            totals[start / STEP] += x[start + k];
        }
    }
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (long row = 0; row < rows; row += ROW_CHUNK)
        for (long panel = 0; panel < outputs / PANEL; panel++) {
            long count = MIN(ROW_CHUNK, rows - row);
            float *target = y + row * outputs + panel * PANEL;
            for (long r = 0; r < count; r++)
                for (int v = 0; v < VECTORS; v++)
                    ((vec *)(target + r * outputs))[v] = bias ? ((const vec *)(bias + panel * PANEL))[v] : (vec){0};
            if (is_single) {
                single_row(w, panel, inputs, shifted, totals, (vec *)target);
                continue;
            }
            for (long in = 0; in < inputs; in += DEPTH) {
                long depth = MIN(DEPTH, inputs - in);
                vec values[DEPTH * VECTORS] __attribute__((aligned(64)));
                expand(w, panel, inputs, in, depth, values);
                multiply(count, depth, x + row * inputs + in, inputs, values, target, outputs, target, outputs, 0, 0);
            }
        }
}

// From here on, the inputs are rounded to bytes too. `add_products` adds four products of bytes to each lane.
// It is in assembly because GCC copies every sum around the intrinsic, which halves the speed.
#if BITS == 8 && defined(__AVX512VNNI__)
#define add_products(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif BITS == 8 && defined(__AVXVNNI__) && LANES == 8
#define add_products(sum, a, b) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

#ifdef add_products
typedef unsigned char bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef int four_bytes __attribute__((may_alias));

struct row_scale {
    float step, lowest;
};

// `QuantizedWeight.input_codes`, for one row.
static struct row_scale round_row(const float *x, long inputs, unsigned char *codes) {
    float lowest = x[0], highest = x[0], poison = 0;  // `poison` stays 0 unless a value is infinite or NaN
#pragma omp simd reduction(min : lowest) reduction(max : highest) reduction(+ : poison)
    for (long k = 0; k < inputs; k++) {
        lowest = MIN(lowest, x[k]);
        highest = MAX(highest, x[k]);
        poison += x[k] * 0;
    }
    float step = MAX(highest - lowest, 1e-30f) / 255, inverse = 1 / step;
    for (long k = 0; k < inputs; k += LANES) {
        vec scaled = (*(const vec *)(x + k) - lowest) * inverse;
        __asm__("" : "+v"(scaled));  // round the product, as torch does, before the sum
        *(bytes *)(codes + k) = __builtin_convertvector((ints)(scaled + 0x1p23f), bytes);
    }
    return (struct row_scale){step + poison, lowest};
}

INLINE void integer_block(const int rows, const unsigned char *x, const struct row_scale *row_scales,
                          const struct weight *w, long panel, long inputs, const float *bias, float *y, long outputs) {
    const words *codes = w->codes + panel * inputs / 4 * VECTORS;
    ints sum[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sum[r][v] = (ints){0};
    for (long k = 0; k < inputs; k += 4, codes += VECTORS)
        UNROLLED for (int r = 0; r < rows; r++) {
            ints repeated = (ints){0} + *(const four_bytes *)(x + r * inputs + k);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                ints total = sum[r][v];
                add_products(total, repeated, codes[v]);
                sum[r][v] = total;
            }
        }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            long column = panel * VECTORS + v;
            vec base = w->sums[column] * row_scales[r].lowest;
            __asm__("" : "+v"(base));  // so that every copy of this code fuses the same product
            vec total = __builtin_convertvector(sum[r][v], vec) * row_scales[r].step + base;
            vec added = bias ? ((const vec *)bias)[column] : (vec){0};
            ((vec *)(y + r * outputs))[column] = total * scale_of(w->scales[column]) + added;
        }
}

// As `linear`, but each row of x is rounded to 8 bits. `scratch` has `inputs + 8` bytes for each row.
void integer_linear(const float *x, const struct weight *w, const float *bias, float *y, unsigned char *scratch,
                    long rows, long inputs, long outputs, long threads) {
    struct row_scale *row_scales = (struct row_scale *)(scratch + rows * inputs);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (long row = 0; row < rows; row++) row_scales[row] = round_row(x + row * inputs, inputs, scratch + row * inputs);
#pragma omp for collapse(2) schedule(static)
        for (long first = 0; first < rows; first += ROW_CHUNK)
            for (long panel = 0; panel < outputs / PANEL; panel++)
                for (long r = first; r < MIN(first + ROW_CHUNK, rows); r += ROWS) {
#define INTEGER_CASE(count)                                                                                            \
    case count:                                                                                                        \
        integer_block(count, scratch + r * inputs, row_scales + r, w, panel, inputs, bias, y + r * outputs, outputs); \
        break;
                    switch (MIN(ROWS, rows - r)) {
                        INTEGER_CASE(1) INTEGER_CASE(2) INTEGER_CASE(3) INTEGER_CASE(4) INTEGER_CASE(5) INTEGER_CASE(6)
                    }
                }
    }
}
#endif
