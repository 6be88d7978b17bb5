// Attention over sequences of mixed lengths. Queries are [tokens][heads][size], and so are keys and values, whose rows
// are either in the order of the queries, or in pages that a block table lists.
//
// Both kernels use an online softmax. They go through the keys in blocks, and keep the highest score so far (`peak`),
// the sum of the weights (`total`) and the weighted sum of the values. When the peak rises, both sums are multiplied
// by `fade`. The scale includes log2(e), so that a weight is a power of two.
#define VECTORS 2  // a narrow panel wastes less on the last queries of a sequence
#include "matmul.h"
#include "bfloat16.h"

// With HALF_CACHE, the keys and values are in bfloat16. The queries and the output are always floats.
#ifdef HALF_CACHE
typedef half cached;
#define load widened
#else
typedef float cached;
#define load(address) (*(const vec *)(address))
#endif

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

// All that is the same for every layer of a step. `_Plan` in attention.py has the same fields.
struct plan {
    const long *query_starts;  // sequence i has the queries query_starts[i] to query_starts[i + 1]
    const long *key_lengths;   // its queries belong to the last of these keys
    const int *pages;          // the block tables, or null
    const long *page_starts;   // where each sequence's table begins in `pages`
    long page_shift;           // a page has 1 << page_shift rows
    long sequences, heads, kv_heads, size;
    long before, after;  // how many keys a query sees on each side of its own
    float scale;
};

// One head's part of each tensor, for one sequence. The strides are between rows, in values.
struct head {
    const float *q;
    const cached *k, *v;
    float *out;
    long q_stride, k_stride, v_stride, out_stride;
    const int *pages;
};

INLINE long row_of_key(const struct plan *plan, const int *pages, long key) {
    if (!pages) return key;
    return ((long)pages[key >> plan->page_shift] << plan->page_shift) + (key & ((1L << plan->page_shift) - 1));
}

// How many of the keys from `key` up to `end` lie in neighbouring rows.
INLINE long run_length(const struct plan *plan, const int *pages, long key, long end) {
    if (!pages) return end - key;
    return MIN(end, ((key >> plan->page_shift) + 1) << plan->page_shift) - key;
}

// Some neighbouring rows of keys or values as floats, which may be in `scratch`. `stride` is changed to theirs.
INLINE const float *float_rows(const cached *rows, long count, long size, long *stride, float *scratch) {
#ifdef HALF_CACHE
    for (long row = 0; row < count; row++) widen_row(rows + row * *stride, 1, size, scratch + row * size);
    *stride = size;
    return scratch;
#else
    return rows;
#endif
}

// Attention of up to PANEL queries of one head. The first of them belongs to the key `position`.
// Each query has a lane of its own (`across` is q transposed), so the softmax needs no sums across lanes.
static void attend(const struct plan *plan, struct head h, long queries, long position, long keys) {
    _Alignas(64) vec across[MAX_SIZE * VECTORS], sums[MAX_SIZE * VECTORS], scores[KEYS * VECTORS];
    vec peak[VECTORS], total[VECTORS];
    float scratch[KEYS * MAX_SIZE];
    long size = plan->size;
    float scale = plan->scale * LOG2_E;
    ints lane_numbers;
    UNROLLED for (int i = 0; i < LANES; i++) lane_numbers[i] = i;
    for (long i = 0; i < size * VECTORS; i++) across[i] = sums[i] = (vec){0};
    for (long row = 0; row < queries; row++)
        for (long i = 0; i < size; i++) ((float *)across)[i * PANEL + row] = h.q[row * h.q_stride + i] * scale;
    // The first peak is finite, because a query may see no key of the first block.
    for (int lane = 0; lane < VECTORS; lane++) peak[lane] = (vec){0} - __FLT_MAX__, total[lane] = (vec){0};

    long end = MIN(keys, position + queries + plan->after);
    for (long first = position - MIN(position, plan->before); first < end; first += KEYS) {
        long count = MIN(KEYS, end - first);
        // scores = k @ q.T
        for (long key = first, run; key < first + count; key += run) {
            run = run_length(plan, h.pages, key, first + count);
            long stride = h.k_stride;
            const float *k = float_rows(h.k + row_of_key(plan, h.pages, key) * stride, run, size, &stride, scratch);
            multiply(run, size, k, stride, across, 0, 0, (float *)(scores + (key - first) * VECTORS), PANEL, 0, 0);
        }
        int hides_some = first + count - 1 > position + plan->after || first < position + queries - 1 - plan->before;
        // Turn the scores into weights, in place.
        for (int lane = 0; lane * LANES < queries; lane++) {
            vec highest = peak[lane], *column = scores + lane;
            for (long key = 0; hides_some && key < count; key++) {
                ints distance = lane_numbers + (int)(position + lane * LANES - first - key);
                ints is_hidden = (distance > (int)plan->before) | (-distance > (int)plan->after);
                column[key * VECTORS] = choose(is_hidden, (vec){0} - __builtin_inff(), column[key * VECTORS]);
            }
            for (long key = 0; key < count; key++)
                highest = choose(column[key * VECTORS] > highest, column[key * VECTORS], highest);
            vec fade = power_of_two(peak[lane] - highest), sum = total[lane] * fade;
            for (long key = 0; key < count; key++) sum += column[key * VECTORS] = power_of_two(column[key * VECTORS] - highest);
            for (long i = 0; i < size; i++) sums[i * VECTORS + lane] *= fade;
            peak[lane] = highest, total[lane] = sum;
        }
        // sums += v.T @ weights
        for (long key = first, run; key < first + count; key += run) {
            run = run_length(plan, h.pages, key, first + count);
            long stride = h.v_stride;
            const float *v = float_rows(h.v + row_of_key(plan, h.pages, key) * stride, run, size, &stride, scratch);
            for (long i = 0; i < size; i += 4) {
                float *target = (float *)(sums + i * VECTORS);
                block(4, run, v + i, 1, stride, scores + (key - first) * VECTORS, target, PANEL, target, PANEL, (char *)scores);
            }
        }
    }
    for (long i = 0; i < size * VECTORS; i++) sums[i] /= total[i % VECTORS];
    for (long row = 0; row < queries; row++)
        for (long i = 0; i < size; i++) h.out[row * h.out_stride + i] = ((float *)sums)[i * PANEL + row];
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

// Attention of one head's only query, which belongs to the last key. It takes LANES keys at a time.
static void attend_once(const struct plan *plan, struct head h, long keys) {
    const vec *q = (const vec *)h.q;
    vec *out = (vec *)h.out;
    long vectors = plan->size / LANES;
    float peak = -__builtin_inff(), total = 0, scale = plan->scale * LOG2_E;
    for (long i = 0; i < vectors; i++) out[i] = (vec){0};
    for (long first = keys - 1 - MIN(keys - 1, plan->before); first < keys; first += LANES) {
        long count = MIN(LANES, keys - first), slot[LANES];
        vec products[LANES];
        // A last block that is not full repeats its last key. Those lanes are computed and never used.
        UNROLLED for (int key = 0; key < LANES; key++)
            slot[key] = row_of_key(plan, h.pages, first + MIN(key, count - 1)), products[key] = (vec){0};
        for (long i = 0; i < vectors; i++)
            UNROLLED for (int key = 0; key < LANES; key++) products[key] += q[i] * load(h.k + slot[key] * h.k_stride + i * LANES);
        vec scores = sum_each(products) * scale;
        float highest = peak;
        for (int key = 0; key < count; key++) highest = scores[key] > highest ? scores[key] : highest;
        vec fade = power_of_two((vec){0} + (peak - highest)), shares = power_of_two(scores - highest);
        peak = highest, total *= fade[0];
        for (int key = 0; key < count; key++) total += shares[key];
        for (long i = 0; i < vectors; i++) {
            vec sum = out[i] * fade;
            for (int key = 0; key < count; key++) sum += shares[key] * load(h.v + slot[key] * h.v_stride + i * LANES);
            out[i] = sum;
        }
    }
    for (long i = 0; i < vectors; i++) out[i] /= total;
}

void attention(const struct plan *plan, const float *q, const cached *k, const cached *v, float *out, long q_stride,
               long k_stride, long v_stride, long threads) {
    long size = plan->size, heads = plan->heads;
    long group = heads / plan->kv_heads;  // several heads may share their keys and values
    long longest = 0;
    for (long i = 0; i < plan->sequences; i++) longest = MAX(longest, plan->query_starts[i + 1] - plan->query_starts[i]);
    // A thread takes a whole group where there are many, so that it reads their keys once.
    long heads_at_a_time = longest == 1 && plan->sequences >= threads ? group : 1;
#pragma omp parallel for collapse(2) schedule(dynamic, heads_at_a_time) num_threads(threads)
    for (long i = 0; i < plan->sequences; i++)
        for (long head = 0; head < heads; head++) {
            long start = plan->query_starts[i], queries = plan->query_starts[i + 1] - start, keys = plan->key_lengths[i];
            long first_row = plan->pages ? 0 : start, shared = head / group * size;
            struct head h = {q + start * q_stride + head * size, k + first_row * k_stride + shared,
                             v + first_row * v_stride + shared, out + (start * heads + head) * size,
                             q_stride, k_stride, v_stride, heads * size,
                             plan->pages ? plan->pages + plan->page_starts[i] : 0};
            if (queries == 1 && size % LANES == 0) {
                attend_once(plan, h, keys);
                continue;
            }
            for (long done = 0; done < queries; done += PANEL, h.q += PANEL * q_stride, h.out += PANEL * h.out_stride)
                attend(plan, h, MIN(PANEL, queries - done), keys - queries + done, keys);
        }
}
