// y = x @ weight.T + bias, with the weight stored as [outputs / PANEL][inputs][PANEL].
#include <string.h>

#include "matmul.h"

#define DEPTH 128      // inputs at a time: their weights stay in the first cache
#define ROW_CHUNK 192  // rows at a time: they stay in the second
#define MAX_GROUP 8    // panels that share one compact copy of those rows

void linear(const float *x, const vec *weight, const float *bias, float *y, long rows, long inputs, long outputs,
            long threads) {
    // With few rows the time goes into reading the weights, which is fastest from start to end.
    long panels = outputs / PANEL, groups = rows < 48 ? panels : threads * CEIL_DIV(panels, threads * MAX_GROUP);
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (long group = 0; group < groups; group++)
        for (long row = 0; row < rows; row += ROW_CHUNK) {
            long first = group * panels / groups, last = (group + 1) * panels / groups, count = MIN(ROW_CHUNK, rows - row);
            float compact[ROW_CHUNK * DEPTH] __attribute__((aligned(64)));
            for (long in = 0; in < inputs; in += DEPTH) {
                long depth = MIN(DEPTH, inputs - in), stride = inputs;
                const float *source = x + row * inputs + in;
                if (last - first > 1) {
                    for (long r = 0; r < count; r++) {
                        for (int i = 0; i < DEPTH; i += 16) __builtin_prefetch(source + (r + ROWS) * inputs + i);
                        memcpy(compact + r * DEPTH, source + r * inputs, depth * sizeof(float));
                    }
                    source = compact, stride = DEPTH;
                }
                for (long panel = first; panel < last; panel++) {
                    long next = panel + 1 < last ? (panel + 1) * inputs + in : first * inputs + in + depth;
                    float *target = y + row * outputs + panel * PANEL;
                    const float *start = in ? target : bias ? bias + panel * PANEL : 0;
                    multiply(count, depth, source, stride, weight + (panel * inputs + in) * STORED, start, in ? outputs : 0,
                             target, outputs, weight + next * STORED, DEPTH * STORED * sizeof(vec));
                }
            }
        }
}
