// The defined 3x3 convolution by Winograd's F(2x2, 3x3), which takes 16 products for a tile of 2x2 outputs, and not 36.
//
// On integers the method is exact. The filters' transform is doubled along each axis, so that it has no halves. A
// transformed input is below 4 * 2^20 and a transformed weight below 9 * 2^20, so floats hold them, and a double holds
// the sum of 227 of their products.
#include "exact.h"

#define POINTS 16
#define MOST_CHANNELS 224  // in one sum
#define FILTERS 72         // in one task; a multiple of COLUMNS
#define TILES 256          // in one task; a multiple of SIDE

struct shape {
    long channels, height, width, filters, is_half;  // the height and the width are the output's, and even
};

typedef unsigned long longs __attribute__((vector_size(4 * LANES)));  // as many as a `wide` has doubles; they wrap

// The four outputs of each tile in a panel, for COLUMNS filters.
typedef longs block_totals[4][COLUMNS][2];

struct scratch {
    double weights[FILTERS * (DEPTH + 8)], panel[MOST_CHANNELS * SIDE];
    block_totals totals[TILES / SIDE][FILTERS / COLUMNS];
};

// Transforms SIDE tiles, from tile `first` on, into [POINTS][channels][SIDE], where the points are `step` vectors apart.
static void transform_inputs(const struct shape *s, const float *x, long first, vec *out, long step) {
    const long row = s->width + 2, across = s->width / 2, last = s->height / 2 * across - 1;
    long corners[SIDE];
    for (long t = 0; t < SIDE; t++) corners[t] = MIN(first + t, last) / across * 2 * row + MIN(first + t, last) % across * 2;
    for (long c = 0; c < s->channels; c++, x += (s->height + 2) * row) {
        vec half[4][4];
        UNROLLED for (int i = 0; i < 4; i++) {
            vec d[4];
            UNROLLED for (int j = 0; j < 4; j++)
                UNROLLED for (int t = 0; t < SIDE; t++) d[j][t] = x[corners[t] + i * row + j];
            half[i][0] = d[0] - d[2], half[i][1] = d[1] + d[2], half[i][2] = d[2] - d[1], half[i][3] = d[1] - d[3];
        }
        UNROLLED for (int j = 0; j < 4; j++) {
            out[j * step + c] = half[0][j] - half[2][j];
            out[(4 + j) * step + c] = half[1][j] + half[2][j];
            out[(8 + j) * step + c] = half[2][j] - half[1][j];
            out[(12 + j) * step + c] = half[1][j] - half[3][j];
        }
    }
}

INLINE void spread(vec a, vec b, vec c, vec out[4]) { out[0] = a + a, out[1] = a + c + b, out[2] = a + c - b, out[3] = c + c; }

// Rounds a filter, transforms it into [POINTS][channels], where the points are `step` apart, and returns its unit.
INLINE double transform_filter(const void *filter, long channels, const int is_half, float *out, long step) {
    int exponent = exponent_of(filter, channels * 9, is_half);
    float scale = scale_of(exponent);
    for (long first = 0; first < channels; first += LANES) {
        vec half[3][4], points[4];
        UNROLLED for (int i = 0; i < 3; i++) {
            vec taps[3];
            UNROLLED for (int j = 0; j < 3; j++) {
                UNROLLED for (int c = 0; c < LANES; c++) taps[j][c] = value_at(filter, (first + c) * 9 + i * 3 + j, is_half);
                taps[j] = exponent == NOT_FINITE ? (vec){0} : round_floats(taps[j], scale);
            }
            spread(taps[0], taps[1], taps[2], half[i]);
        }
        UNROLLED for (int j = 0; j < 4; j++) {
            spread(half[0][j], half[1][j], half[2][j], points);
            UNROLLED for (int i = 0; i < 4; i++) *(vec *)(out + (i * 4 + j) * step + first) = points[i];
        }
    }
    return unit_of(exponent);
}

// Converts whole numbers, for which AVX2 has no instruction. Adding a large constant puts each half in the low bits.
INLINE longs to_longs(wide x) {
    wide high = x + 0x1.8p84, low = x - (high - 0x1.8p84) + 0x1.8p52;
    return ((longs)high << 32) + (longs)low - 0x4338000000000000;
}

// Adds one point's products for COLUMNS filters and a panel of tiles to the outputs that the point is part of.
static void add_point(const double *panel, const double *weights, long depth, int point, block_totals totals) {
    static const int signs[2][4] = {{1, 1, 1, 0}, {0, 1, -1, -1}};
    wide sum[COLUMNS][2];
    longs whole[COLUMNS][2];
    multiply_panel(panel, weights, depth, sum);
    UNROLLED for (int i = 0; i < 2 * COLUMNS; i++) whole[i / 2][i % 2] = to_longs(sum[i / 2][i % 2]);
    UNROLLED for (int output = 0; output < 4; output++) {
        int sign = signs[output / 2][point / 4] * signs[output % 2][point % 4];
        if (sign > 0) UNROLLED for (int i = 0; i < 2 * COLUMNS; i++) totals[output][i / 2][i % 2] += whole[i / 2][i % 2];
        if (sign < 0) UNROLLED for (int i = 0; i < 2 * COLUMNS; i++) totals[output][i / 2][i % 2] -= whole[i / 2][i % 2];
    }
}

// Computes `count` filters on `tiles` tiles, from tile `first` on. `points` has room for the transformed filters.
static void convolve(const struct shape *s, const vec *inputs, long input_step, double input_unit, long first, long tiles,
                     const char *weight, long count, float *out, float *points, struct scratch *scratch) {
    const long channels = s->channels, step = FILTERS * channels + LANES, across = s->width / 2;
    const long most_depth = CEIL_DIV(channels, CEIL_DIV(channels, MOST_CHANNELS));
    double units[FILTERS];
    for (long f = 0; f < count; f++) {
        if (s->is_half) units[f] = transform_filter(weight + f * channels * 18, channels, 1, points + f * channels, step);
        else units[f] = transform_filter(weight + f * channels * 36, channels, 0, points + f * channels, step);
    }
    memset(scratch->totals, 0, CEIL_DIV(tiles, SIDE) * sizeof scratch->totals[0]);

    for (int point = 0; point < POINTS; point++)
        for (long start = 0; start < channels; start += most_depth) {
            long depth = MIN(most_depth, channels - start);
            for (long f = 0; f < CEIL_DIV(count, COLUMNS) * COLUMNS; f++) {
                const float *source = points + point * step + MIN(f, count - 1) * channels + start;
                for (long k = 0; k < depth; k++) scratch->weights[f * (DEPTH + 8) + k] = source[k];
            }
            for (long tile = 0; tile < tiles; tile += SIDE) {
                const vec *source = inputs + point * input_step + tile / SIDE * channels + start;
                for (long k = 0; k < depth; k++) {
                    __builtin_prefetch(source + channels + k, 0, 2);
                    widen_vector(source[k], (wide *)(scratch->panel + k * SIDE));
                }
                for (long f = 0; f < count; f += COLUMNS)
                    add_point(scratch->panel, scratch->weights + f * (DEPTH + 8), depth, point,
                              scratch->totals[tile / SIDE][f / COLUMNS]);
            }
        }

    long corners[TILES];
    for (long t = 0; t < tiles; t++) corners[t] = (first + t) / across * 2 * s->width + (first + t) % across * 2;
    for (long f = 0; f < count; f++, out += s->height * s->width)
        for (long t = 0; t < tiles; t++)
            UNROLLED for (int i = 0; i < 4; i++) {
                long quadrupled = scratch->totals[t / SIDE][f / COLUMNS][i][f % COLUMNS][t % SIDE / WIDE][t % WIDE];
                float total = quadrupled >> 2;
                out[corners[t] + i / 2 * s->width + i % 2] = flushed(total * units[f] * input_unit);
            }
}

// `x` is [batch, channels, height + 2, width + 2], and the channels are a multiple of 16. Returns 1 if memory runs out.
long winograd(const float *x, const char *weight, float *out, long batch, long channels, long height, long width,
              long filters, long is_half, long threads) {
    const struct shape s = {channels, height, width, filters, is_half};
    const long size = channels * (height + 2) * (width + 2), all_tiles = height / 2 * (width / 2);
    // A band of tiles is transformed at a time, which bounds the memory.
    const long band = MIN(all_tiles, TILES * CEIL_DIV(threads, 2)), step = CEIL_DIV(band, SIDE) * channels + 1;
    const long groups = CEIL_DIV(filters, COLUMNS), blocks = MIN(groups, CEIL_DIV(CEIL_DIV(filters, FILTERS), threads) * threads);
    double *units = rounded_copy(x, batch, size, threads);
    vec *inputs = malloc(POINTS * step * sizeof(vec));
    long failed = !units || !inputs;
#pragma omp parallel num_threads(threads)
    {
        struct scratch *scratch = aligned_alloc(64, sizeof(struct scratch));
        float *points = malloc(POINTS * (FILTERS * channels + LANES) * sizeof(float));
#pragma omp atomic
        failed |= !scratch || !points;
#pragma omp barrier
        for (long sample = 0; sample < batch && !failed; sample++)
            for (long first = 0; first < all_tiles; first += band) {
                const float *integers = (float *)(units + batch) + sample * size;
                long tiles = MIN(band, all_tiles - first);
#pragma omp for
                for (long tile = 0; tile < tiles; tile += SIDE)
                    transform_inputs(&s, integers, first + tile, inputs + tile / SIDE * channels, step);
#pragma omp for collapse(2) schedule(dynamic)
                for (long tile = 0; tile < tiles; tile += TILES)
                    for (long block = 0; block < blocks; block++) {
                        long filter = block * groups / blocks * COLUMNS, end = (block + 1) * groups / blocks * COLUMNS;
                        convolve(&s, inputs + tile / SIDE * channels, step, units[sample], first + tile,
                                 MIN(TILES, tiles - tile), weight + filter * channels * (is_half ? 18 : 36),
                                 MIN(end, filters) - filter, out + (sample * filters + filter) * height * width, points, scratch);
                    }
            }
        free(scratch);
        free(points);
    }
    free(units);
    free(inputs);
    return failed;
}
