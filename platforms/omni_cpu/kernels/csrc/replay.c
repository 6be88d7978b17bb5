// Runs a list of small float32 ops from one call, so that Python pays for none of them.
// Each op is one that has a single correctly rounded answer, so the bits are those that torch gives.
#include <string.h>

#include "matmul.h"

#define AXES 5

enum opcode { COPY, NEGATE, ADD, SUBTRACT, MULTIPLY, DIVIDE, INVERSE_ROOT, WRITE_ROWS, LINEAR };

typedef void linear_function(const float *, const void *, const float *, float *, long, long, long, long);

// fusion.py writes these as rows of int64. The strides are in floats, and are 0 along an axis that is broadcast.
struct instruction {
    long opcode;
    float *out;
    const float *a, *b;
    const void *extra[2];  // WRITE_ROWS: the indices. LINEAR: the bias and the kernel.
    long shape[AXES], out_strides[AXES], a_strides[AXES], b_strides[AXES];
};

// Each of these loops handles a row: whole vectors if its values are neighbours, and then single values.
#define EACH(expression)                                                                    \
    {                                                                                       \
        long i = 0;                                                                         \
        if (out_step == 1 && a_step == 1 && b_step <= 1)                                    \
            for (; i + LANES <= count; i += LANES) {                                        \
                vec x = *(const vec *)(a + i), y = b_step ? *(const vec *)(b + i) : repeated; \
                *(vec *)(out + i) = expression;                                             \
                (void)y;                                                                    \
            }                                                                               \
        for (; i < count; i++) {                                                            \
            float x = a[i * a_step], y = b[i * b_step];                                     \
            out[i * out_step] = expression;                                                 \
            (void)y;                                                                        \
        }                                                                                   \
    }                                                                                       \
    break;

INLINE void compute_row(long opcode, long count, float *out, long out_step, const float *a, long a_step, const float *b,
                        long b_step) {
    vec repeated;
    UNROLLED for (int lane = 0; lane < LANES; lane++) repeated[lane] = *b;
    switch (opcode) {
        case COPY:
        case WRITE_ROWS: EACH(x)
        case NEGATE: EACH(-x)
        case ADD: EACH(x + y)
        case SUBTRACT: EACH(x - y)
        case MULTIPLY: EACH(x * y)
        case DIVIDE: EACH(x / y)
        case INVERSE_ROOT:
            for (long i = 0; i < count; i++) out[i * out_step] = 1 / __builtin_sqrtf(a[i * a_step]);
    }
}

static void compute_elements(const struct instruction *op) {
    const long *shape = op->shape, *o = op->out_strides, *a = op->a_strides, *b = op->b_strides;
    for (long i = 0; i < shape[0]; i++) {
        long row = op->opcode == WRITE_ROWS ? ((const long *)op->extra[0])[i] : i;
        for (long j = 0; j < shape[1]; j++)
            for (long k = 0; k < shape[2]; k++)
                for (long l = 0; l < shape[3]; l++)
                    compute_row(op->opcode, shape[4], op->out + row * o[0] + j * o[1] + k * o[2] + l * o[3], o[4],
                                op->a + i * a[0] + j * a[1] + k * a[2] + l * a[3], a[4],
                                op->b + i * b[0] + j * b[1] + k * b[2] + l * b[3], b[4]);
    }
}

// Whether every index of a WRITE_ROWS is below its limit, which is in `extra[1]`.
static int has_valid_rows(const struct instruction *op) {
    for (long i = 0; i < op->shape[0]; i++)
        if ((unsigned long)((const long *)op->extra[0])[i] >= (unsigned long)op->extra[1]) return 0;
    return 1;
}

// Returns 0, or 1 if it has stopped at an index that is out of range.
long run(const struct instruction *ops, long count, long threads) {
    for (const struct instruction *op = ops; op < ops + count; op++) {
        if (op->opcode == WRITE_ROWS && !has_valid_rows(op)) return 1;
        if (op->opcode == LINEAR)
            ((linear_function *)op->extra[1])(op->a, op->b, op->extra[0], op->out, op->shape[0], op->shape[1], op->shape[2], threads);
        else
            compute_elements(op);
    }
    return 0;
}
