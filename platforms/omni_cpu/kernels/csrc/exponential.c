// The values of torch's `exponential_` on the CPU, computed a vector at a time.
//
// torch takes two words from a Mersenne Twister for each value, makes a uniform double u from 53 of their bits, and
// rounds -log(1 - u) to float32. The loops here are plain, for the compiler to vectorise.
#include <stdint.h>
#include <string.h>

#define WORDS 624  // of the twister's state
#define OFFSET 397

static inline uint32_t twisted(uint32_t word, uint32_t next, uint32_t far) {
    uint32_t mixed = (word & 0x80000000u) | (next & 0x7fffffffu);
    return far ^ (mixed >> 1) ^ (-(next & 1) & 0x9908b0dfu);
}

static void twist(uint32_t *state) {
    for (int i = 0; i < WORDS - OFFSET; i++) state[i] = twisted(state[i], state[i + 1], state[i + OFFSET]);
    for (int i = WORDS - OFFSET; i < WORDS - 1; i++) state[i] = twisted(state[i], state[i + 1], state[i + OFFSET - WORDS]);
    state[WORDS - 1] = twisted(state[WORDS - 1], state[0], state[OFFSET - 1]);
}

static inline uint32_t tempered(uint32_t word) {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680u;
    word ^= (word << 15) & 0xefc60000u;
    return word ^ (word >> 18);
}

static inline double from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// -log(x) for a normal x. With x = m * 2^e and m near 1, log(m) is twice the series of atanh((m - 1) / (m + 1)).
static inline double negative_log(double x) {
    const uint64_t root_half = 0x3fe6a09e667f3bcd, one = 0x3ff0000000000000, two_to_52 = 0x4330000000000000;
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits += one - root_half;
    double exponent = from_bits(two_to_52 | bits >> 52) - (0x1p52 + 1023);
    double m = from_bits((bits & 0x000fffffffffffff) + root_half);
    double s = (m - 1) / (m + 1), z = s * s, sum = 1. / 19;
#pragma GCC unroll 9
    for (int odd = 17; odd > 0; odd -= 2) sum = sum * z + 1. / odd;
    return 0 - (exponent * 0.6931471805599453 + 2 * s * sum);
}

// Fills `out`. `used` words of the state have been taken already, an even number. The new number is returned.
long exponential(uint32_t *state, long used, float *out, long count) {
    while (count) {
        if (used == WORDS) twist(state), used = 0;
        long now = (WORDS - used) / 2 < count ? (WORDS - used) / 2 : count;
        int32_t words[WORDS];
        for (long i = 0; i < 2 * now; i++) words[i] = tempered(state[used + i]);
        for (long i = 0; i < now; i++) {
            double low = (int32_t)(words[2 * i + 1] ^ 0x80000000u) + 0x1p31;  // as unsigned, which few processors convert
            double uniform = ((words[2 * i] & 0x1fffff) * 0x1p32 + low) * 0x1p-53;
            out[i] = negative_log(1 - uniform);
        }
        used += 2 * now, out += now, count -= now;
    }
    return used;
}
