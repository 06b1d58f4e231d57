/* All code that depends on the instruction set. Other files use the compiler's vector types. */

#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#define THREADED 16384 /* with fewer values, waking other threads costs more than it saves */

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define VECTOR(bytes) __attribute__((vector_size(bytes), aligned(2), may_alias))
#define ALIGNED __attribute__((aligned(64)))

typedef int64_t i64;
typedef float floats VECTOR(4 * LANES);
typedef int32_t ints VECTOR(4 * LANES);
typedef int16_t shorts VECTOR(4 * LANES);
typedef int8_t bytes VECTOR(4 * LANES);
typedef uint16_t halves VECTOR(2 * LANES);

/* ---- Narrow types -------------------------------------------------------------------------- */

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* DOT adds to each 32-bit lane the four products of its unsigned and signed bytes. A CPU without
 * it may have PAIRS, which gives two 16-bit sums of two products, and JOIN, which adds those. */
#if defined(__AVX512VNNI__) && LANES == 16
#define DOT(sums, u, s) _mm512_dpbusd_epi32((__m512i)sums, (__m512i)u, (__m512i)s)
#elif LANES == 16
#define PAIRS(u, s) _mm512_maddubs_epi16((__m512i)u, (__m512i)s)
#define JOIN(pairs) _mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1))
#elif defined(__AVXVNNI__)
#define DOT(sums, u, s) _mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)u, (__m256i)s)
#elif defined(__AVX2__)
#define PAIRS(u, s) _mm256_maddubs_epi16((__m256i)u, (__m256i)s)
#define JOIN(pairs) _mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1))
#elif defined(__ARM_FEATURE_DOTPROD)
#define DOT(sums, u, s) vdotq_s32((int32x4_t)sums, (int8x16_t)u, (int8x16_t)s)
#define ZERO_POINT 0 /* this instruction takes two signed operands */
#endif

#ifdef __AVX512BF16__ /* Add to each lane the two products of its bfloat16 halves. */
#define DOT_BFLOAT16(sums, a, b) _mm512_dpbf16_ps((__m512)sums, (__m512bh)a, (__m512bh)b)
#endif

#if LANES == 16
#define FROM_FLOAT16(values) _mm512_cvtph_ps((__m256i)values)
#elif defined(__F16C__)
#define FROM_FLOAT16(values) _mm256_cvtph_ps((__m128i)values)
#elif defined(__aarch64__)
#define FROM_FLOAT16(values) vcvt_f32_f16((float16x4_t)values)
#endif

#ifndef ZERO_POINT
#define ZERO_POINT 128 /* added to make an int8 activation unsigned */
#endif
#if !defined(DOT) && !defined(PAIRS)
#define PAIRS(u, s) \
    (((shorts)u & 255) * ((shorts)s << 8 >> 8) + ((shorts)u >> 8 & 255) * ((shorts)s >> 8))
#define JOIN(pairs) ((pairs << 16 >> 16) + (pairs >> 16))
#endif

/* `dot` accumulates into a partial sum, which has only 16 bits without DOT. `whole` converts a
 * partial sum to int32. */
#ifdef DOT
INLINE ints dot(ints partial, ints u, ints s) { return (ints)DOT(partial, u, s); }
INLINE ints whole(ints partial) { return partial; }
#else
INLINE ints dot(ints partial, ints u, ints s) {
    return (ints)((shorts)partial + (shorts)PAIRS(u, s));
}
INLINE ints whole(ints partial) { return (ints)JOIN(partial); }
#endif

/* Without DOT, the products of two words are summed in 16 bits. The int8 quantizer guarantees that
 * they fit. */
INLINE ints add_two_dots(ints sums, ints u0, ints s0, ints u1, ints s1) {
#ifdef DOT
    return dot(dot(sums, u0, s0), u1, s1);
#else
    return sums + whole(dot(dot((ints){0}, u0, s0), u1, s1));
#endif
}

/* Replace each byte of `codes`, which is under 16, with that byte of the table. Every 16 bytes of
 * `table` hold a copy of it. */
INLINE ints look_up(ints table, ints codes) {
#if LANES == 16
    return (ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(__AVX2__)
    return (ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(__aarch64__)
    return (ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
    bytes found;
    _Pragma("GCC unroll 1") for (int i = 0; i < 4 * LANES; i++)
        found[i] = ((bytes)table)[((bytes)codes)[i]];
    return (ints)found;
#endif
}

#ifdef __aarch64__
#define VECTOR_REGISTER "+w"
#else
#define VECTOR_REGISTER "+v"
#endif
/* Pin an accumulator to its register. Otherwise gcc reorders integer adds and spills them all. */
#if defined(__AVX2__) || defined(DOT)
#define PIN(sum) __asm__("" : VECTOR_REGISTER(sum))
#else
#define PIN(sum)
#endif

/* ---- Arithmetic ---------------------------------------------------------------------------- */

#define ROUNDER 12582912.0f /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */

INLINE floats splat(float value) { return value - (floats){0}; }
INLINE ints splat_word(int32_t word) { return word - (ints){0}; }
INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }
INLINE floats pick(ints when, floats a, floats b) {
    return (floats)((when & (ints)a) | (~when & (ints)b));
}
#if LANES == 16
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
#elif LANES == 8
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
#else
INLINE floats larger(floats a, floats b) { return pick(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return pick(a < b, a, b); }
#endif
INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

INLINE ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ints *)numbers;
}

/* Swap each lane with the lane at a distance of `apart`, which must be a power of two. */
INLINE floats swapped(floats x, const int apart) {
#ifdef __clang__ /* clang turns this loop into a shuffle */
    floats y;
    UNROLLED for (int lane = 0; lane < LANES; lane++) y[lane] = x[lane ^ apart];
    return y;
#else
    return __builtin_shuffle(x, lane_numbers() ^ apart);
#endif
}

INLINE float sum_of_lanes(floats x) {
    UNROLLED for (int apart = 1; apart < LANES; apart *= 2) x += swapped(x, apart);
    return x[0];
}

INLINE float largest_lane(floats x) {
    UNROLLED for (int apart = 1; apart < LANES; apart *= 2) x = larger(swapped(x, apart), x);
    return x[0];
}

/* These two access at most `count` values, so a row need not be a whole number of vectors. */
INLINE floats load(const float *from, i64 count, float filler) {
    if (count >= LANES) return *(const floats *)from;
    floats values = splat(filler);
    memcpy(&values, from, count * sizeof *from);
    return values;
}

INLINE void store(float *to, i64 count, floats values) {
    if (count >= LANES) *(floats *)to = values;
    else memcpy(to, &(floats[]){values}, count * sizeof *to);
}

INLINE float inner_product(const float *a, const float *b, i64 count) {
    floats sums[4] = {0}; /* four, so that no addition waits for the one before */
    i64 i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        for (int n = 0; n < 4; n++)
            sums[n] += ((const floats *)(a + i))[n] * ((const floats *)(b + i))[n];
    for (; i < count; i += LANES) sums[0] += load(a + i, count - i, 0) * load(b + i, count - i, 0);
    return sum_of_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

/* Return e^x for x <= 0, as 2^n times a Taylor series of the remainder. */
INLINE floats exp_negative(floats x) {
    floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2, in two parts */
    floats r2 = r * r; /* in pairs, for a shorter chain of dependent steps */
    floats high = (r * (1.0f / 5040) + 1.0f / 720) * r2 + (r * (1.0f / 120) + 1.0f / 24);
    floats series = (high * r2 + (r * (1.0f / 6) + 0.5f)) * r2 + (r + 1.0f);
    return pick(x < -80.0f, splat(0), series * (floats)(((ints)shifted + 127) << 23));
}

/* Return act(gate) * up, with act(x) = x * sigmoid(y). For SiLU, y is x. For tanh GELU, y is a
 * cubic in x. */
INLINE floats gated(floats gate, floats up, int is_gelu) {
    floats y = gate;
    if (is_gelu) y *= 1.5957691216f + 0.0713548163f * gate * gate;
    floats e = exp_negative(-magnitude(y));
    return gate * pick(gate < 0, e, splat(1)) / (1 + e) * up;
}
