// The defined attention of each reply's next token, which reads the KV cache's pages where they are.
// It is built so that no product fuses with a sum.
#include "exact.h"

struct plan {
    const int *pages;           // [sequences, table_width]
    const long *starts, *stops;  // of the keys that each sequence's query sees
    long table_width, page_size, sequences, heads, kv_heads, size, value_size;
    float scale;
};

// `exponential` of omni_bitexact/arithmetic/functions.py, for an argument that is at most 0, or NaN.
INLINE float exponential(float x) {
    float bounded = x < -150.0f ? -150.0f : x;
    float count = __builtin_rintf(bounded * (float)(1 / 0.6931471805599453));
    float rest = bounded - count * (355.0f / 512) - count * (float)-2.1219444005469057e-4;
    const float terms[] = {1, 1, 1 / 2.0, 1 / 6.0, 1 / 24.0, 1 / 120.0, 1 / 720.0, 1 / 5040.0};
    float series = terms[7];
    UNROLLED for (int n = 6; n >= 0; n--) series = series * rest + terms[n];
    float result = series * power_of_two((int)(count > -124.0f ? count : -124.0f));
    return x != x ? x : count < -124.0f ? 0 : flushed(result);
}

// Rounds a row into doubles, and returns its unit.
INLINE double widen_and_measure(const float *row, long count, double *into) {
    int exponent = exponent_of(row, count, 0);
    if (exponent == NOT_FINITE) memset(into, 0, count * sizeof(double));
    else widen_row(row, count, scale_of(exponent), 0, into);
    return unit_of(exponent);
}

// Turns a row of scores into weights, and returns their sum.
static float weigh_scores(float *scores, long count) {
    float top = -__builtin_inff();
    for (long k = 0; k < count; k++) top = scores[k] > top ? scores[k] : top;  // a NaN reaches the sum by its own weight
#pragma omp simd
    for (long k = 0; k < count; k++) scores[k] = scores[k] == -__builtin_inff() ? 0 : exponential(scores[k] - top);
    return sum_of(scores, count);
}

// One sequence's query heads that share a head of keys. `keys` and `values` point at that head in the first slot.
static long attend_group(const struct plan *p, long sequence, const float *query, const float *keys, const float *values,
                         float *out) {
    const long group = p->heads / p->kv_heads, size = p->size, value_size = p->value_size;
    const long first = p->starts[sequence], count = p->stops[sequence] - first;
    long *slots = malloc(count * (sizeof(long) + (group + 1) * sizeof(float)));
    if (!slots) return 1;
    float *value_units = (float *)(slots + count), *weights = value_units + count;
    double queries[group][size], units[group], row[MAX(size, value_size)], sums[group][value_size];
    long totals[group][value_size];
    float weight_sums[group];

    for (long h = 0; h < group; h++) units[h] = widen_and_measure(query + h * size, size, queries[h]);
    for (long k = 0; k < count; k++) {
        long page = p->pages[sequence * p->table_width + (first + k) / p->page_size];
        slots[k] = (page * p->page_size + (first + k) % p->page_size) * p->kv_heads;
        value_units[k] = unit_of(exponent_of(values + slots[k] * value_size, value_size, 0));
        double key_unit = widen_and_measure(keys + slots[k] * size, size, row);
        for (long h = 0; h < group; h++) {
            double dot = 0;
#pragma omp simd reduction(+ : dot)
            for (long i = 0; i < size; i++) dot += queries[h][i] * row[i];
            weights[h * count + k] = flushed(flushed((float)dot * key_unit * units[h]) * flushed(p->scale));
        }
    }

    for (long h = 0; h < group; h++) {
        float *own = weights + h * count;
        weight_sums[h] = weigh_scores(own, count);
        for (long k = 0; k < count; k++) own[k] = flushed(own[k] * value_units[k]);
        int exponent = exponent_of(own, count, 0);
        units[h] = unit_of(exponent);
        for (long k = 0; k < count; k++) own[k] = to_integer(own[k], scale_of(exponent));
    }

    memset(totals, 0, sizeof totals);
    for (long start = 0; start < count; start += MOST_TERMS) {
        memset(sums, 0, sizeof sums);
        for (long k = start; k < MIN(start + MOST_TERMS, count); k++) {
            widen_and_measure(values + slots[k] * value_size, value_size, row);
            for (long h = 0; h < group; h++) {
                double weight = weights[h * count + k];
#pragma omp simd
                for (long i = 0; i < value_size; i++) sums[h][i] += weight * row[i];
            }
        }
        for (long h = 0; h < group; h++)
            for (long i = 0; i < value_size; i++) totals[h][i] += (long)sums[h][i];
    }
    for (long h = 0; h < group; h++)
        for (long i = 0; i < value_size; i++) {
            float total = flushed((float)totals[h][i] * units[h]);
            out[h * value_size + i] = weight_sums[h] == 0 ? 0 : flushed(total / weight_sums[h]);
        }
    free(slots);
    return 0;
}

// All four tensors are contiguous. Returns 1 if memory runs out.
long attend(const struct plan *p, const float *query, const float *keys, const float *values, float *out, long threads) {
    long failed = 0, group = p->heads / p->kv_heads;
#pragma omp parallel for num_threads(threads) collapse(2) schedule(dynamic) reduction(| : failed)
    for (long sequence = 0; sequence < p->sequences; sequence++)
        for (long head = 0; head < p->kv_heads; head++) {
            long place = sequence * p->heads + head * group;
            failed |= attend_group(p, sequence, query + place * p->size, keys + head * p->size,
                                   values + head * p->value_size, out + place * p->value_size);
        }
    return failed;
}
