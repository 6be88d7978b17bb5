// Turns bfloat16, which is the upper half of a float's bits, into floats and back. Include matmul.h first.
typedef unsigned short half;
typedef half halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE vec widened(const half *from) {
    words bits;
    UNROLLED for (int lane = 0; lane < LANES; lane++) bits[lane] = from[lane];  // GCC would split a whole conversion
    return (vec)(bits << 16);
}

// The nearest bfloat16, with ties to even. Any NaN becomes torch's own.
INLINE halves narrowed(vec x) {
    words bits = (words)x, is_nan = (words)(x != x);
    return __builtin_convertvector(((bits + 0x7fff + (bits >> 16 & 1)) >> 16 & ~is_nan) | (0x7fc0 & is_nan), halves);
}

INLINE void widen_row(const half *from, long step, long count, float *to) {
    long i = 0;
    for (; step == 1 && i + LANES <= count; i += LANES) *(vec *)(to + i) = widened(from + i);
    for (; i < count; i++) to[i] = ((vec)((words){from[i * step]} << 16))[0];
}

INLINE void narrow_row(const float *from, long count, half *to, long step) {
    long i = 0;
    for (; step == 1 && i + LANES <= count; i += LANES) *(halves *)(to + i) = narrowed(*(const vec *)(from + i));
    for (; i < count; i++) to[i * step] = narrowed((vec){from[i]})[0];
}
