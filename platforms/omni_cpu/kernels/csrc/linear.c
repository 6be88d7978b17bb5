// A linear layer: y = x @ weight.T + bias. The weight is stored as [outputs / PANEL][inputs][PANEL], and the bias may be
// null. It is built twice: as it is, and with HALVED for weights that are stored in 16 bits (see matmul.h).
#include <string.h>

#include "matmul.h"

#define DEPTH 192      // inputs at a time: their weights stay close to the core
#define ROW_CHUNK 96   // rows at a time: they stay in the L2 cache
#define MAX_GROUP 8    // panels that share one compact copy of those rows

void linear(const float *x, const vec *weight, const float *bias, float *y, long rows, long inputs, long outputs,
            long threads) {
    // A thread takes a group of panels at a time. With few rows the time goes into reading the weights, which is
    // fastest from start to end, so then each group is one panel.
    long panels = outputs / PANEL;
    long groups = rows < 48 ? panels : threads * CEIL_DIV(panels, threads * MAX_GROUP);
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (long group = 0; group < groups; group++)
        for (long row = 0; row < rows; row += ROW_CHUNK) {
            long first = group * panels / groups;
            long last = (group + 1) * panels / groups;
            long count = MIN(ROW_CHUNK, rows - row);
            float compact[ROW_CHUNK * DEPTH] __attribute__((aligned(64)));
            for (long in = 0; in < inputs; in += DEPTH) {
                long depth = MIN(DEPTH, inputs - in);
                long stride = inputs;
                const float *source = x + row * inputs + in;
                if (last - first > 1) {  // several panels will read these inputs, so copy them side by side
                    for (long r = 0; r < count; r++) {
                        for (int i = 0; i < DEPTH; i += 16) __builtin_prefetch(source + (r + ROWS) * inputs + i);
                        memcpy(compact + r * DEPTH, source + r * inputs, depth * sizeof(float));
                    }
                    source = compact;
                    stride = DEPTH;
                }
                for (long panel = first; panel < last; panel++) {
                    // Where the weights of the next call begin, so that this call can prefetch them.
                    long next = panel + 1 < last ? (panel + 1) * inputs + in : first * inputs + in + depth;
                    float *target = y + row * outputs + panel * PANEL;
                    // The first slice of the inputs is added to the bias, and each later one to the sums so far.
                    const float *start = in ? target : bias ? bias + panel * PANEL : 0;
                    multiply(count, depth, source, stride, weight + (panel * inputs + in) * STORED, start, in ? outputs : 0,
                             target, outputs, weight + next * STORED, DEPTH * STORED * sizeof(vec));
                }
            }
        }
}
