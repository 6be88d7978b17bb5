// Attention with no mask. Tensors are [tokens][heads][size], and sequence i has the keys starts[i] to starts[i + 1].
//
// Both kernels use an online softmax. They go through the keys in blocks, and keep the highest score so far (`peak`),
// the sum of the weights (`total`) and the weighted sum of the values. When the peak rises, both sums are multiplied
// by `fade`. The scale includes log2(e), so that a weight is a power of two.
#define VECTORS 2  // a narrow panel wastes less on the last queries of a sequence
#include "matmul.h"

#define KEYS 48       // keys at a time: their scores stay in the L1 cache
#define MAX_SIZE 256  // the largest head size

#define LOG2_E 1.442695041f

typedef int ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// For each lane: `yes` where the comparison `where` holds, and `no` elsewhere.
INLINE vec choose(ints where, vec yes, vec no) { return (vec)((where & (ints)yes) | (~where & (ints)no)); }

// Lane i of the result is element lanes[i] of the two vectors, laid end to end.
INLINE vec pick(vec first, vec second, ints lanes) {
#ifdef __clang__
    vec picked;
    UNROLLED for (int i = 0; i < LANES; i++) picked[i] = lanes[i] < LANES ? first[lanes[i]] : second[lanes[i] - LANES];
    return picked;
#else
    return __builtin_shuffle(first, second, lanes);
#endif
}

// 2 to the power of x, for x <= 0, by Taylor's series around the nearest whole number. NaN stays NaN.
INLINE vec power_of_two(vec x) {
    const float rounder = 0x1.8p23f;  // adding it rounds x to a whole number, which lands in the lowest bits
    vec shifted = x + rounder;
    vec r = (x - (shifted - rounder)) * 0.693147181f;  // what the rounding left, times ln 2
    vec sum = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))))));
    // The whole number becomes the exponent field of a float.
    return choose(x < -100, (vec){0}, sum * (vec)(((words)shifted + 127) << 23));
}

// Attention of up to PANEL queries of one head, over all the keys of their sequence.
// Each query has a lane of its own (`across` is q transposed), so the softmax needs no sums across lanes.
static void attend(const float *q, const float *k, const float *v, float *out, long queries, long keys, long size,
                   long q_stride, long k_stride, long v_stride, long out_stride, float scale) {
    _Alignas(64) vec across[MAX_SIZE * VECTORS], sums[MAX_SIZE * VECTORS], scores[KEYS * VECTORS];
    vec peak[VECTORS], total[VECTORS];
    for (long i = 0; i < size * VECTORS; i++) across[i] = sums[i] = (vec){0};
    for (long row = 0; row < queries; row++)
        for (long i = 0; i < size; i++) ((float *)across)[i * PANEL + row] = q[row * q_stride + i] * scale;
    for (int lane = 0; lane < VECTORS; lane++) peak[lane] = (vec){0} - __builtin_inff(), total[lane] = (vec){0};
    for (long first = 0; first < keys; first += KEYS) {
        long count = MIN(KEYS, keys - first);
        // scores = k @ q.T
        multiply(count, size, k + first * k_stride, k_stride, across, 0, 0, (float *)scores, PANEL, 0, 0);
        // Turn the scores into weights, in place.
        for (int lane = 0; lane * LANES < queries; lane++) {
            vec highest = peak[lane], *column = scores + lane;
            for (long key = 0; key < count; key++)
                highest = choose(column[key * VECTORS] > highest, column[key * VECTORS], highest);
            vec fade = power_of_two(peak[lane] - highest), sum = total[lane] * fade;
            for (long key = 0; key < count; key++) sum += column[key * VECTORS] = power_of_two(column[key * VECTORS] - highest);
            for (long i = 0; i < size; i++) sums[i * VECTORS + lane] *= fade;
            peak[lane] = highest, total[lane] = sum;
        }
        // sums += v.T @ weights
        for (long i = 0; i < size; i += 4) {
            float *target = (float *)(sums + i * VECTORS);
            block(4, count, v + first * v_stride + i, 1, v_stride, scores, target, PANEL, target, PANEL, (char *)scores);
        }
    }
    for (long i = 0; i < size * VECTORS; i++) sums[i] /= total[i % VECTORS];
    for (long row = 0; row < queries; row++)
        for (long i = 0; i < size; i++) out[row * out_stride + i] = ((float *)sums)[i * PANEL + row];
}

// The parameters of both entry points. The strides are between tokens, in floats. Only `cached` reads `slots`.
#define ARGUMENTS                                                                                                   \
    const float *q, const float *k, const float *v, float *out, const long *slots, const long *starts, long sequences, \
        long heads, long kv_heads, long size, long q_stride, long k_stride, long v_stride, float scale, long threads

// Attention for an encoder: each sequence has a query for each of its keys.
void packed(ARGUMENTS) {
#pragma omp parallel for collapse(2) schedule(dynamic, 2) num_threads(threads)
    for (long i = 0; i < sequences; i++)
        for (long head = 0; head < heads; head++)
            for (long first = starts[i], end = starts[i + 1], row = first; row < end; row += PANEL) {
                long shared = head / (heads / kv_heads) * size;  // several heads may share their keys and values
                attend(q + row * q_stride + head * size, k + first * k_stride + shared, v + first * v_stride + shared,
                       out + (row * heads + head) * size, MIN(PANEL, end - row), end - first, size, q_stride, k_stride,
                       v_stride, heads * size, scale * LOG2_E);
            }
}

// Lane i of the result is the sum of the lanes of rows[i]. It overwrites `rows`.
INLINE vec sum_each(vec *rows) {
    ints even, odd;
    UNROLLED for (int lane = 0; lane < LANES; lane++) even[lane] = 2 * lane, odd[lane] = 2 * lane + 1;
    UNROLLED for (int count = LANES / 2; count; count /= 2)
        UNROLLED for (int i = 0; i < count; i++)
            rows[i] = pick(rows[2 * i], rows[2 * i + 1], even) + pick(rows[2 * i], rows[2 * i + 1], odd);
    return rows[0];
}

// Attention of one query of one head, which is `vectors` vectors long. It takes LANES keys at a time.
static void attend_once(const vec *q, const float *k, const float *v, vec *out, const long *slots, long keys, long vectors,
                        long k_stride, long v_stride, float scale) {
    float peak = -__builtin_inff(), total = 0;
    for (long i = 0; i < vectors; i++) out[i] = (vec){0};
    for (long first = 0; first < keys; first += LANES) {
        long count = MIN(LANES, keys - first), slot[LANES];
        vec products[LANES];
        // A last block that is not full repeats its last key. Those lanes are computed and never used.
        UNROLLED for (int key = 0; key < LANES; key++) slot[key] = slots[first + MIN(key, count - 1)], products[key] = (vec){0};
        for (long i = 0; i < vectors; i++)
            UNROLLED for (int key = 0; key < LANES; key++) products[key] += q[i] * ((const vec *)(k + slot[key] * k_stride))[i];
        vec scores = sum_each(products) * scale;
        float highest = peak;
        for (int key = 0; key < count; key++) highest = scores[key] > highest ? scores[key] : highest;
        vec fade = power_of_two((vec){0} + (peak - highest)), shares = power_of_two(scores - highest);
        peak = highest, total *= fade[0];
        for (int key = 0; key < count; key++) total += shares[key];
        for (long i = 0; i < vectors; i++) {
            vec sum = out[i] * fade;
            for (int key = 0; key < count; key++) sum += shares[key] * ((const vec *)(v + slot[key] * v_stride))[i];
            out[i] = sum;
        }
    }
    for (long i = 0; i < vectors; i++) out[i] /= total;
}

// Attention for the next token of each reply: a sequence has one query, and `slots` lists its rows of the KV cache.
void cached(ARGUMENTS) {
    long group = heads / kv_heads;
#pragma omp parallel for collapse(2) schedule(dynamic, group) num_threads(threads)
    for (long i = 0; i < sequences; i++)
        for (long head = 0; head < heads; head++)
            attend_once((const vec *)(q + i * q_stride + head * size), k + head / group * size, v + head / group * size,
                        (vec *)(out + (i * heads + head) * size), slots + starts[i], starts[i + 1] - starts[i],
                        size / LANES, k_stride, v_stride, scale * LOG2_E);
}
