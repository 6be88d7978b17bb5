// A loop over broadcast tensors of float32. It is built for each function, with INPUTS as its number of inputs, and with
// BODY as the statements that compute `result` from `x0`, `x1` and so on. It is built so that no product fuses with a sum.
#include <string.h>

#include "matmul.h"

#define CHUNK 1024

INLINE float as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE int as_bits(float x) { int bits; memcpy(&bits, &x, 4); return bits; }

static void compute(const float *const *inputs, float *out, long count) {
    const float *x0 = inputs[0], *x1 = inputs[1 % INPUTS], *x2 = inputs[2 % INPUTS], *x3 = inputs[3 % INPUTS],
                *x4 = inputs[4 % INPUTS];
#pragma omp simd
    for (long i = 0; i < count; i++) {
        BODY
        out[i] = result;
    }
}

// `layout` has the number of axes, their sizes, and then each input's strides. The output is written in that order.
void elementwise(const long *layout, float *out, long threads, const float *x0, const float *x1, const float *x2,
                 const float *x3, const float *x4) {
    const float *starts[] = {x0, x1, x2, x3, x4};
    long axes = layout[0], total = 1;
    const long *sizes = layout + 1, *strides = sizes + axes, width = sizes[axes - 1];
    for (long axis = 0; axis < axes; axis++) total *= sizes[axis];
#pragma omp parallel for num_threads(threads) if (total > 16 * CHUNK)
    for (long first = 0; first < total; first += CHUNK) {
        long count = MIN(CHUNK, total - first);
        float copies[INPUTS][CHUNK];
        const float *inputs[INPUTS];
        // An input whose values are not neighbours is copied, a row of the last axis at a time.
        for (int input = 0; input < INPUTS; input++) {
            const long *own = strides + input * axes, step = own[axes - 1];
            inputs[input] = own[0] < 0 ? starts[input] + first : copies[input];  // -1 marks the output's own layout
            for (long done = 0, run; own[0] >= 0 && done < count; done += run) {
                const float *source = starts[input];
                for (long axis = axes - 1, rest = first + done; rest; rest /= sizes[axis--]) source += rest % sizes[axis] * own[axis];
                run = MIN(count - done, width - (first + done) % width);
                float *into = copies[input] + done, value = *source;
                if (step == 1) memcpy(into, source, run * sizeof(float));
                else if (step == 0) for (long i = 0; i < run; i++) into[i] = value;
                else for (long i = 0; i < run; i++) into[i] = source[i * step];
            }
        }
        compute(inputs, out + first, count);
    }
}
