// The two ops of `RecurrentKernels`, in float32. Each goes token by token, so no result depends on the spans' lengths.
#include "matmul.h"

#define MAX_WIDTH 16      // of a convolution
#define MAX_KEY_SIZE 256

// recurrent.py writes this as int64: the columns of `StateSlots`, and then the sizes.
struct row {
    const long *sources, *lengths, *targets;
    long tokens, no_slot;
};

// A thread takes PANEL channels at a time, through all the tokens.
void convolve(const struct row *row, const float *x, const float *weight, float *states, float *y, long channels,
              long width, long threads) {
    const long state_size = (width - 1) * channels;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long first = 0; first < channels; first += PANEL) {
        const long count = MIN(PANEL, channels - first);
        float taps[MAX_WIDTH][PANEL];
        for (long c = 0; c < count; c++)
            for (long j = 0; j < width; j++) taps[j][c] = weight[(first + c) * width + j];
        const float *window[MAX_WIDTH];  // the latest inputs, which are in the state or in the row
        for (long token = 0; token < row->tokens; token++) {
            for (long j = 0; j < width - 1; j++)
                window[j] = row->lengths[token] ? states + row->sources[token] * state_size + j * channels + first : window[j + 1];
            window[width - 1] = x + token * channels + first;
            float *restrict out = y + token * channels + first;
#pragma omp simd
            for (long c = 0; c < count; c++) out[c] = taps[0][c] * window[0][c];
            for (long j = 1; j < width; j++)
#pragma omp simd
                for (long c = 0; c < count; c++) out[c] += taps[j][c] * window[j][c];
            for (long j = 1; j < width && row->targets[token] != row->no_slot; j++)
                __builtin_memcpy(states + row->targets[token] * state_size + (j - 1) * channels + first, window[j], count * sizeof(float));
        }
    }
}

struct inputs {
    const float *query, *key, *value, *factors, *beta;  // `factors` are the decays, no longer as logarithms
    float *states, *y;
    long heads, key_heads, key_size, value_size, factors_per_head;
};

// Defines a function that takes one span through some columns of one head's state: `count` items of a type.
// Between the slots that it reads and writes, those columns stay in a buffer that fits the L1 cache.
#define DEFINE_COLUMNS(name, type, count)                                                                        \
    static void name(const struct row *row, const struct inputs *in, long first, long head, long column) {       \
        const long keys = in->key_size, values = in->value_size, step = in->factors_per_head > 1;                \
        float *own_states = in->states + head * keys * values + column;                                          \
        const long slot_size = in->heads * keys * values;                                                        \
        type buffer[MAX_KEY_SIZE][count] __attribute__((aligned(64)));                                           \
        const float *before = own_states + row->sources[first] * slot_size;                                      \
        long before_stride = values;                                                                             \
        for (long token = first; token < first + row->lengths[first]; token++) {                                 \
            const long cell = token * in->heads + head, key_cell = cell / (in->heads / in->key_heads) * keys;    \
            const float *query = in->query + key_cell, *key = in->key + key_cell;                                \
            const float *factors = in->factors + cell * in->factors_per_head;                                    \
            type change[count], known[count] = {0}, out[count] = {0};                                            \
            for (long k = 0; in->beta && k < keys; k++)                                                          \
                UNROLLED for (int v = 0; v < count; v++)                                                         \
                    known[v] += key[k] * factors[k * step] * ((const type *)(before + k * before_stride))[v];    \
            UNROLLED for (int v = 0; v < count; v++)                                                             \
                change[v] = (((const type *)(in->value + cell * values + column))[v] - known[v]) *               \
                            (in->beta ? in->beta[cell] : 1);                                                     \
            const int is_kept = row->targets[token] != row->no_slot;                                             \
            float *after = is_kept ? own_states + row->targets[token] * slot_size : (float *)buffer;             \
            const long after_stride = is_kept ? values : count * sizeof(type) / sizeof(float);                   \
            for (long k = 0; k < keys; k++) {                                                                    \
                const float factor = factors[k * step], own_key = key[k], own_query = query[k];                  \
                UNROLLED for (int v = 0; v < count; v++) {                                                       \
                    type state = factor * ((const type *)(before + k * before_stride))[v] + own_key * change[v]; \
                    ((type *)(after + k * after_stride))[v] = state;                                             \
                    out[v] += own_query * state;                                                                 \
                }                                                                                                \
            }                                                                                                    \
            UNROLLED for (int v = 0; v < count; v++) ((type *)(in->y + cell * values + column))[v] = out[v];     \
            before = after, before_stride = after_stride;                                                        \
        }                                                                                                        \
    }

DEFINE_COLUMNS(eight_vectors, vec, 8)
DEFINE_COLUMNS(four_vectors, vec, 4)
DEFINE_COLUMNS(one_vector, vec, 1)
DEFINE_COLUMNS(one_column, float, 1)

void recur(const struct row *row, const struct inputs *in, long threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long head = 0; head < in->heads; head++)
        for (long first = 0; first < row->tokens; first += row->lengths[first]) {
            long column = 0;
            // A single token's time goes into reading and writing the state, which is fastest by whole rows.
            for (; LANES == 16 && row->lengths[first] == 1 && column + 8 * LANES <= in->value_size; column += 8 * LANES)
                eight_vectors(row, in, first, head, column);
            for (; column + 4 * LANES <= in->value_size; column += 4 * LANES) four_vectors(row, in, first, head, column);
            for (; column + LANES <= in->value_size; column += LANES) one_vector(row, in, first, head, column);
            for (; column < in->value_size; column++) one_column(row, in, first, head, column);
        }
}
