// 3x3 convolution of stride 1 and padding 1, by Winograd's minimal filtering (Lavin and Gray, 2015).
//
// The output is cut into tiles of TILE x TILE pixels. The input under a tile, and each filter, are transformed into
// SIDE x SIDE frequencies; a transformed input is called a spectrum here. For each frequency, the convolution is then
// one matrix product over the channels, and the products are transformed back into pixels.
// A tile of 4x4 outputs takes 36 multiplications for each pair of channels, not 144; one of 2x2 takes 16, not 36.
//
// Pixels are channels-last. The weight is [outputs / PANEL][inputs][3][3][PANEL], and is transformed on the way,
// so that no larger copy of it is kept. This file is built twice, with TILE set to 2 and to 4.
#include "matmul.h"

#define SIDE (TILE + 2)
#define FREQUENCIES (SIDE * SIDE)
#define DEPTH 32   // input channels at a time
#define CHUNK 72   // tiles at a time, at most
#define GAP LANES  // floats of padding between frequencies, or all would fall on the same cache sets

// The matrices that transform the input, the filter and the products.
#if TILE == 2
static const float INPUT[SIDE][SIDE] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
static const float FILTER[SIDE][3] = {{1, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 1}};
static const float OUTPUT[TILE][SIDE] = {{1, .5, .5, 0}, {0, .5, -.5, 1}};
#else
// These are the Toom-Cook matrices for the points 0, +-P, +-Q and infinity. With these values in place of the usual
// 1 and 2, the rounding error stays near that of a direct convolution.
#define P (2. / 3)
#define Q (3. / 2)
#define AT_P (1 / (2 * P * P * (P * P - Q * Q)))
#define AT_Q (1 / (2 * Q * Q * (Q * Q - P * P)))
static const float INPUT[SIDE][SIDE] = {
    {1, 0, -P * P - Q * Q, 0, 1, 0}, {0, -Q, -Q * Q, P, 1, 0}, {0, Q, -Q * Q, -P, 1, 0},
    {0, -P, -P * P, Q, 1, 0},        {0, P, -P * P, -Q, 1, 0}, {0, 1, 0, -P * P - Q * Q, 0, 1}};
static const float FILTER[SIDE][3] = {{1, 0, 0},     {1, P, P * P},  {1, -P, P * P},
                                      {1, Q, Q * Q}, {1, -Q, Q * Q}, {0, 0, 1}};
static const float OUTPUT[TILE][SIDE] = {
    {1, AT_P, AT_P, AT_Q, AT_Q, 0},
    {0, AT_P * P, -AT_P * P, AT_Q * Q, -AT_Q * Q, 0},
    {0, AT_P * P * P, AT_P * P * P, AT_Q * Q * Q, AT_Q * Q * Q, 0},
    {0, AT_P * P * P * P, -AT_P * P * P * P, AT_Q * Q * Q * Q, -AT_Q * Q * Q * Q, 1}};
#endif

// The sum of n values, each times its factor. Once this is unrolled, factors of 0 and 1 cost nothing.
INLINE vec dot(const int n, const float *factors, const vec *values, long stride) {
    vec sum = -(vec){0};
    UNROLLED for (int i = 0; i < n; i++) if (factors[i] != 0) sum += factors[i] * values[i * stride];
    return sum;
}

// Computes out = matrix @ in @ matrix.T, for an m by n matrix. The strides are between elements.
INLINE void transform(const int m, const int n, const float *matrix, const vec *in, long in_stride, vec *out,
                      long out_stride) {
    vec half[SIDE * SIDE];
    UNROLLED for (int j = 0; j < n; j++)
        UNROLLED for (int i = 0; i < m; i++) half[i * n + j] = dot(n, matrix + i * n, in + j * in_stride, n * in_stride);
    UNROLLED for (int i = 0; i < m; i++)
        UNROLLED for (int j = 0; j < m; j++) out[(i * m + j) * out_stride] = dot(n, matrix + j * n, half + i * n, 1);
}

typedef struct {
    long height, width, inputs, outputs;
} Shape;
typedef struct {
    long image, y, x;
} Corner;

// The top left pixel of a tile. Tiles are numbered row by row, through all the images of the batch.
static Corner corner(Shape s, long tile) {
    long across = CEIL_DIV(s.width, TILE), down = CEIL_DIV(s.height, TILE);
    return (Corner){tile / across / down, tile / across % down * TILE, tile % across * TILE};
}

// The layout of the scratch memory, in floats. All threads share the spectra, [inputs / DEPTH][frequency][tile][DEPTH].
// Each thread has its own filters, [frequency][DEPTH][PANEL], and products, [frequency][tile][PANEL].
#define SPECTRUM(tiles) ((tiles) * DEPTH + GAP)
#define FILTERS (DEPTH * PANEL + GAP)
#define PRODUCTS(tiles) ((tiles) * PANEL + GAP)
#define SHARED(inputs) ((inputs) / DEPTH * FREQUENCIES * SPECTRUM(CHUNK))
#define PRIVATE (FREQUENCIES * (FILTERS + PRODUCTS(CHUNK)))

long scratch_size(long inputs, long threads) { return SHARED(inputs) + threads * PRIVATE; }

// Transforms the input under one tile into its spectrum. Pixels outside the image are zero.
static void load_tile(Shape s, const float *x, Corner at, float *spectra, long tiles) {
    for (long in = 0; in < s.inputs; in += LANES) {
        vec window[FREQUENCIES];
        UNROLLED for (int i = 0; i < FREQUENCIES; i++) {
            long row = at.y + i / SIDE - 1, column = at.x + i % SIDE - 1;
            window[i] = (vec){0};
            if (row >= 0 && row < s.height && column >= 0 && column < s.width)
                window[i] = *(vec *)(x + ((at.image * s.height + row) * s.width + column) * s.inputs + in);
        }
        vec *target = (vec *)(spectra + in / DEPTH * FREQUENCIES * SPECTRUM(tiles) + in % DEPTH);
        transform(SIDE, SIDE, *INPUT, window, 1, target, SPECTRUM(tiles) / LANES);
    }
}

// Transforms one tile's products back into pixels, for one panel of output channels, and adds the bias.
static void store_tile(Shape s, const float *products, long tiles, const float *bias, Corner at, float *y) {
    for (int v = 0; v < VECTORS; v++) {
        vec pixels[TILE * TILE], offset = {0};
        if (bias) offset = ((vec *)bias)[v];
        transform(TILE, SIDE, *OUTPUT, (vec *)products + v, PRODUCTS(tiles) / LANES, pixels, 1);
        UNROLLED for (int i = 0; i < TILE * TILE; i++) {
            long row = at.y + i / TILE, column = at.x + i % TILE;
            if (row < s.height && column < s.width)
                ((vec *)(y + ((at.image * s.height + row) * s.width + column) * s.outputs))[v] = pixels[i] + offset;
        }
    }
}

// Transforms the filters of one panel, DEPTH input channels at a time, and multiplies every tile's spectrum by them.
static void multiply_panel(long inputs, const vec *weight, const float *spectra, long tiles, float *filters,
                           float *products) {
    // A slab is the weights of DEPTH input channels. Each frequency's product prefetches a share of the next slab.
    const long slab = DEPTH * 9 * VECTORS, share = slab / FREQUENCIES;
    for (long in = 0; in < inputs; in += DEPTH, weight += slab) {
        for (long i = 0; i < DEPTH * VECTORS; i++)
            transform(SIDE, 3, *FILTER, weight + i / VECTORS * 9 * VECTORS + i % VECTORS, VECTORS, (vec *)filters + i,
                      FILTERS / LANES);
        for (long f = 0; f < FREQUENCIES; f++, spectra += SPECTRUM(tiles)) {
            float *sums = products + f * PRODUCTS(tiles);
            multiply(tiles, DEPTH, spectra, DEPTH, (vec *)(filters + f * FILTERS), in ? sums : 0, PANEL, sums, PANEL,
                     weight + slab + f * share, share * sizeof(vec));
        }
    }
}

// For each chunk of tiles, the threads first share out the tiles to transform, and then the panels to compute.
void conv3x3(const float *x, const vec *weight, const float *bias, float *y, float *scratch, long count, long height,
             long width, long inputs, long outputs, long threads) {
    Shape s = {height, width, inputs, outputs};
    long total = count * CEIL_DIV(height, TILE) * CEIL_DIV(width, TILE);
    long chunk = CEIL_DIV(total, CEIL_DIV(total, CHUNK));  // chunks of about equal size
#pragma omp parallel num_threads(threads)
    for (long first = 0; first < total; first += chunk) {
        long tiles = MIN(chunk, total - first);
        float *filters = scratch + SHARED(inputs) + omp_get_thread_num() * PRIVATE;
        float *products = filters + FREQUENCIES * FILTERS;
#pragma omp for schedule(static)
        for (long t = 0; t < tiles; t++) load_tile(s, x, corner(s, first + t), scratch + t * DEPTH, tiles);
#pragma omp for schedule(static)
        for (long out = 0; out < outputs; out += PANEL) {
            multiply_panel(inputs, weight + out / PANEL * inputs * 9 * VECTORS, scratch, tiles, filters, products);
            for (long t = 0; t < tiles; t++)
                store_tile(s, products + t * PANEL, tiles, bias ? bias + out : 0, corner(s, first + t), y + out);
        }
    }
}
