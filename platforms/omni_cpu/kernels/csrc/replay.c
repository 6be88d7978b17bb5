// Runs a list of small ops on float32 and bfloat16 from one call, so that Python pays for none of them.
// Each op is one that has a single correctly rounded answer, so the bits are those that torch gives.
#include <string.h>

#include "matmul.h"
#include "bfloat16.h"

#define AXES 5
#define PIECE 512  // values of bfloat16 that are widened at a time

enum opcode { COPY, NEGATE, ADD, SUBTRACT, MULTIPLY, DIVIDE, INVERSE_ROOT, WRITE_ROWS, LINEAR };

typedef void linear_function(const float *, const void *, const float *, float *, long, long, long, long);

// fusion.py writes these as rows of int64. The strides are in values, and are 0 along an axis that is broadcast.
struct instruction {
    int opcode, halved;  // `halved` has a bit for each of out, a and b, which is set if that is in bfloat16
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

// As `compute_row`, for the row at these offsets of an op that has a tensor in bfloat16.
static void compute_halved_row(const struct instruction *op, long out, long a, long b) {
    const long out_step = op->out_strides[4], a_step = op->a_strides[4], b_step = op->b_strides[4];
    const int narrows = op->halved & 1, widens_a = op->halved & 2, widens_b = op->halved & 4;
    const int is_copy = op->opcode == COPY || op->opcode == WRITE_ROWS;
    if (is_copy && narrows && widens_a && out_step == 1 && a_step == 1) {
        memcpy((half *)op->out + out, (const half *)op->a + a, op->shape[4] * sizeof(half));
        return;
    }
    if (is_copy && !narrows && out_step == 1) return widen_row((const half *)op->a + a, a_step, op->shape[4], op->out + out);
    if (is_copy && !widens_a && a_step == 1) return narrow_row(op->a + a, op->shape[4], (half *)op->out + out, out_step);
    for (long left = op->shape[4]; left > 0; left -= PIECE, out += PIECE * out_step, a += PIECE * a_step, b += PIECE * b_step) {
        float wide_out[PIECE], wide_a[PIECE], wide_b[PIECE];
        long count = MIN(PIECE, left);
        if (widens_a) widen_row((const half *)op->a + a, a_step, count, wide_a);
        if (widens_b) widen_row((const half *)op->b + b, b_step, b_step ? count : 1, wide_b);
        compute_row(op->opcode, count, narrows ? wide_out : op->out + out, narrows ? 1 : out_step, widens_a ? wide_a : op->a + a,
                    widens_a ? 1 : a_step, widens_b ? wide_b : op->b + b, widens_b ? b_step != 0 : b_step);
        if (narrows) narrow_row(wide_out, count, (half *)op->out + out, out_step);
    }
}

static void compute_elements(const struct instruction *op) {
    const long *shape = op->shape, *o = op->out_strides, *a = op->a_strides, *b = op->b_strides;
    for (long i = 0; i < shape[0]; i++) {
        long row = op->opcode == WRITE_ROWS ? ((const long *)op->extra[0])[i] : i;
        for (long j = 0; j < shape[1]; j++)
            for (long k = 0; k < shape[2]; k++)
                for (long l = 0; l < shape[3]; l++) {
                    long in_out = row * o[0] + j * o[1] + k * o[2] + l * o[3];
                    long in_a = i * a[0] + j * a[1] + k * a[2] + l * a[3], in_b = i * b[0] + j * b[1] + k * b[2] + l * b[3];
                    if (op->halved) compute_halved_row(op, in_out, in_a, in_b);
                    else compute_row(op->opcode, shape[4], op->out + in_out, o[4], op->a + in_a, a[4], op->b + in_b, b[4]);
                }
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
