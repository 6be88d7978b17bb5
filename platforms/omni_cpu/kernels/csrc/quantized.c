// Linear layers whose weights are codes of BITS bits. No row's result depends on the values of another.
//
// A 32-bit word holds the codes of neighbouring inputs for one output. The words are stored as [panels][inputs][PANEL],
// and the scales as [panels][groups][PANEL], each in a word with its offset. With SCALE_BITS of 32, a panel's offsets
// follow its scales instead. HALF_SCALES are float16, and others of 16 bits bfloat16. FLOAT_CODES are E4M3 or E2M1.
#include <stdlib.h>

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

// The float whose sign is bit 31 of a word, and whose exponent and fraction follow. It is never infinite or NaN.
// No step has a subnormal, on which some processors are slow.
INLINE vec small_float(words bits, const int exponent_bits, const int fraction_bits) {
    const unsigned bias = (1 << (exponent_bits - 1)) - 1, size = exponent_bits + fraction_bits;
    words normal = ((bits & (((1u << size) - 1) << (31 - size))) >> (8 - exponent_bits)) + ((127 - bias) << 23);
    vec subnormal = 2 * (vec)normal - 2.0f / (1 << bias);
    words is_subnormal = (words)(subnormal < (vec)normal);
    return (vec)((is_subnormal & (words)subnormal) | (~is_subnormal & normal) | (bits & 0x80000000));
}

#define GROUP_VECTORS (VECTORS * SCALE_BITS / 16)  // that hold the scales and offsets of one group of a panel
#if SCALE_BITS == 32
INLINE vec scale_of(const words *pairs, const int v) { return (vec)pairs[v]; }
INLINE vec offset_of(const words *pairs, const int v) { return (vec)pairs[VECTORS + v]; }
#elif HALF_SCALES
INLINE vec scale_of(const words *pairs, const int v) { return small_float(pairs[v] << 16, 5, 10); }
INLINE vec offset_of(const words *pairs, const int v) { return small_float(pairs[v], 5, 10); }
#else
INLINE vec scale_of(const words *pairs, const int v) { return (vec)(pairs[v] << 16); }
INLINE vec offset_of(const words *pairs, const int v) { return (vec)(pairs[v] & 0xffff0000); }
#endif

// Code j of a word, as a float.
INLINE vec code_of(words word, const int j) {
#if FLOAT_CODES && BITS == 4 && LANES == 16
    return __builtin_shuffle((vec){0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6}, word >> BITS * j);
#elif FLOAT_CODES
    return small_float(word << (32 - BITS * (j + 1)), BITS / 2, BITS / 2 - 1);
#else
    return __builtin_convertvector((ints)(word << (32 - BITS * (j + 1))) >> (32 - BITS), vec);
#endif
}

// Writes the float weights of `depth` inputs of a panel, from input `in`.
static void expand(const struct weight *w, long panel, long inputs, long in, long depth, vec *values) {
    const words *codes = w->codes + (panel * inputs + in) / PER_WORD * VECTORS;
    for (long start = 0; start < depth; start += STEP) {
        const words *pairs = w->scales + (panel * inputs + in + start) / w->group * GROUP_VECTORS;
        vec scales[VECTORS], offsets[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) scales[v] = scale_of(pairs, v), offsets[v] = offset_of(pairs, v);
        for (long k = start; k < start + STEP; k += PER_WORD, codes += VECTORS)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                __builtin_prefetch(codes + DEPTH / PER_WORD * VECTORS + v, 0, 2);
                UNROLLED for (int j = 0; j < PER_WORD; j++)
                    values[(k + j) * VECTORS + v] = code_of(codes[v], j) * scales[v] + offsets[v];
            }
    }
}

// A single row, whose time goes into unpacking the codes. So an integer is only masked, which leaves it shifted and
// unsigned, and the scale is applied once for each STEP. `shifted` undoes the shifts, and `totals` are sums of x.
static void single_row(const struct weight *w, long panel, long inputs, const float *shifted, const float *totals, vec *y) {
    const unsigned mask = (1 << BITS) - 1, signs = 0xffffffff / mask << (BITS - 1);
    const words *codes = w->codes + panel * inputs / PER_WORD * VECTORS;
    for (long start = 0; start < inputs; start += STEP) {
        const words *pairs = w->scales + (panel * inputs + start) / w->group * GROUP_VECTORS;
        vec sum[2][VECTORS] = {0};  // two chains of sums hide each other's latency
        for (long k = start; k < start + STEP; k += PER_WORD, codes += VECTORS)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                __builtin_prefetch(codes + AHEAD + v);
                words word = codes[v] ^ signs;
                UNROLLED for (int j = 0; j < PER_WORD; j++) {
                    words code = word & mask << BITS * j;
                    if (j == PER_WORD - 1) code = word >> BITS * j;  // in place, it would reach the sign bit
                    sum[j % 2][v] += (FLOAT_CODES ? code_of(codes[v], j) : __builtin_convertvector((ints)code, vec)) * shifted[k + j];
                }
            }
        float total = totals[start / STEP];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            __builtin_prefetch(pairs + 4 * VECTORS + v);
            y[v] += (sum[0][v] + sum[1][v] - total * (!FLOAT_CODES << (BITS - 1))) * scale_of(pairs, v) + total * offset_of(pairs, v);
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
            shifted[start + k] = x[start + k] * (FLOAT_CODES || j == PER_WORD - 1 ? 1.0f : 1.0f / (1 << BITS * j));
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

// From here on, the inputs are rounded too. `add_pairs` adds two products of 16-bit integers to each lane.
// It is in assembly because GCC copies every sum around the intrinsic.
#if defined(__AVX512VNNI__)
#define add_pairs(sum, a, b) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__) && LANES == 8
#define add_pairs(sum, a, b) __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#elif defined(__AVX512BW__) || (defined(__AVX2__) && LANES == 8)
#define add_pairs(sum, a, b) \
    { ints products; __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b)); }
#endif

#if defined(add_pairs) && !FLOAT_CODES
#define PAIRS (PER_WORD / 2)  // pair j of a word is its codes j and j + PAIRS
#define FIRST_OF(i) ((i) / PAIRS * PER_WORD + (i) % PAIRS)  // the first input of pair i of a STEP
#define SHORT_ROWS 6

typedef unsigned char bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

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

typedef short shorts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// STEP inputs of one row, as 16-bit multiples of a unit of their own. That leaves each within 2**-16 of their largest.
struct short_inputs {
    int pairs[STEP / 2];
    float unit, total;
};

// `PackedQuantizedWeight.round_inputs`, for one STEP.
static void shorten(const float *x, struct short_inputs *into) {
    float largest = 0, poison = 0;
#pragma omp simd reduction(max : largest) reduction(+ : poison)
    for (int k = 0; k < STEP; k++) largest = MAX(largest, __builtin_fabsf(x[k])), poison += x[k] * 0;
    float unit = MAX(largest, 1e-30f) / 32767, inverse = 1 / unit;
    int whole[STEP], total = 0;
    for (int k = 0; k < STEP; k += LANES) *(ints *)(whole + k) = (ints)(*(const vec *)(x + k) * inverse + 0x1.8p23f) << 16 >> 16;
#pragma omp simd reduction(+ : total)
    for (int k = 0; k < STEP; k++) total += whole[k];
    into->unit = unit, into->total = total * unit + poison;
    UNROLLED for (int i = 0; i < STEP / 2; i++)
        into->pairs[i] = (whole[FIRST_OF(i)] & 0xffff) | (unsigned)whole[FIRST_OF(i) + PAIRS] << 16;
}

// Adds the products of some rows and one panel to y. `x` has the rows' inputs for each STEP in turn.
INLINE void short_block(const int rows, const struct short_inputs *x, const struct weight *w, long panel, long inputs,
                        vec y[][VECTORS]) {
    const words *codes = w->codes + panel * inputs / PER_WORD * VECTORS;
    const words *scales = w->scales + panel * inputs / w->group * GROUP_VECTORS;
    for (long start = 0, in_group = 0; start < inputs; start += STEP, x += rows) {
        ints sum[SHORT_ROWS][VECTORS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sum[r][v] = (ints){0};
        UNROLLED for (int i = 0; i < STEP / 2; i++) {
            shorts pair[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                if (i % PAIRS == 0 && v * LANES % 16 == 0) __builtin_prefetch(codes + i / PAIRS * VECTORS + v + AHEAD);
                pair[v] = (shorts)codes[i / PAIRS * VECTORS + v] << (16 - BITS * (i % PAIRS + 1)) >> (16 - BITS);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                ints repeated = (ints){0} + x[r].pairs[i];
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    ints total = sum[r][v];
                    add_pairs(total, repeated, pair[v]);
                    sum[r][v] = total;
                }
            }
        }
        codes += STEP / PER_WORD * VECTORS;
        __builtin_prefetch(scales + 4 * VECTORS);
        UNROLLED for (int v = 0; v < VECTORS; v++)
            UNROLLED for (int r = 0; r < rows; r++) {
                vec total = y[r][v] + offset_of(scales, v) * x[r].total;
                __asm__("" : "+v"(total));  // so that every copy of this code fuses the same products
                y[r][v] = total + __builtin_convertvector(sum[r][v], vec) * x[r].unit * scale_of(scales, v);
            }
        if ((in_group += STEP) == w->group) in_group = 0, scales += GROUP_VECTORS;
    }
}

// The same for a row that is rounded to bytes. Returns its lowest value, which the codes are counted from.
static float shorten_bytes(const float *x, long inputs, struct short_inputs *into, long stride) {
    unsigned char codes[inputs];
    struct row_scale scale = round_row(x, inputs, codes);
    for (const unsigned char *step = codes; step < codes + inputs; step += STEP, into += stride) {
        into->unit = scale.step, into->total = 0;
        UNROLLED for (int i = 0; i < STEP / 2; i++) into->pairs[i] = step[FIRST_OF(i)] | step[FIRST_OF(i) + PAIRS] << 16;
    }
    return scale.lowest;
}

// As `linear`, with the inputs rounded to 16 bits, or to 8 if the weight's format says so.
void short_linear(const float *x, const struct weight *w, const float *bias, float *y, long rows, long inputs,
                  long outputs, long threads) {
    const long steps = inputs / STEP, chunk = ROW_CHUNK / SHORT_ROWS * SHORT_ROWS;
    struct short_inputs *shortened = malloc(rows * (steps * sizeof *shortened + sizeof(float)));
    if (!shortened) return linear(x, w, bias, y, rows, inputs, outputs, threads);
    float *lowest = (float *)(shortened + rows * steps);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (long row = 0; row < rows; row++) {
            long first = row - row % SHORT_ROWS, count = MIN(SHORT_ROWS, rows - first);
            struct short_inputs *own = shortened + first * steps + row - first;
            if (w->sums) lowest[row] = shorten_bytes(x + row * inputs, inputs, own, count);
            else for (long step = 0; step < steps; step++) shorten(x + row * inputs + step * STEP, own + step * count);
        }
#pragma omp for collapse(2) schedule(static)
        for (long start = 0; start < rows; start += chunk)
            for (long panel = 0; panel < outputs / PANEL; panel++)
                for (long first = start; first < MIN(start + chunk, rows); first += SHORT_ROWS) {
                    long count = MIN(SHORT_ROWS, rows - first);
                    vec totals[SHORT_ROWS][VECTORS] __attribute__((aligned(64)));
                    for (long r = 0; r < count; r++)
                        for (long v = 0, column = panel * VECTORS; v < VECTORS; v++, column++) {
                            totals[r][v] = bias ? ((const vec *)bias)[column] : (vec){0};
                            if (w->sums) totals[r][v] += w->sums[column] * scale_of(w->scales + panel * GROUP_VECTORS, v) * lowest[first + r];
                        }
#define SHORT_CASE(size) \
    case size: short_block(MIN(size, SHORT_ROWS), shortened + first * steps, w, panel, inputs, totals); break;
                    switch (count) { SHORT_CASE(1) SHORT_CASE(2) SHORT_CASE(3) SHORT_CASE(4) SHORT_CASE(5) SHORT_CASE(6) }
                    for (long r = 0; r < count; r++)
                        for (int v = 0; v < VECTORS; v++) ((vec *)(y + (first + r) * outputs))[panel * VECTORS + v] = totals[r][v];
                }
    }
    free(shortened);
}
#endif

// `add_products` adds four products of bytes to each lane.
#if BITS == 8 && defined(__AVX512VNNI__)
#define add_products(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif BITS == 8 && defined(__AVXVNNI__) && LANES == 8
#define add_products(sum, a, b) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

#if defined(add_products) && !FLOAT_CODES
typedef int four_bytes __attribute__((may_alias));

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
            ((vec *)(y + r * outputs))[column] = total * scale_of(w->scales + panel * GROUP_VECTORS, v) + added;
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
