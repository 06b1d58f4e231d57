/* The int8 product of model/quant, for x86 with AVX2. native.c includes this file. */

#include <immintrin.h>

#define INT8_PANEL 16
#define INT8_TILE_ROWS 4

/* Rotate a row by a block-diagonal Hadamard matrix (`size` is at least 8), and round it to at most
 * `levels`. `flip` 0x80 adds 128, for unsigned codes. Returns the scale. */
static float quantize_row(const float *x, int8_t *codes, i64 inputs, i64 size, i64 levels,
                          int flip) {
    float rotated[inputs], top = 1e-30f;
    const __m256 by1 = {1, -1, 1, -1, 1, -1, 1, -1}, by2 = {1, 1, -1, -1, 1, 1, -1, -1},
                 by4 = {1, 1, 1, 1, -1, -1, -1, -1};
    for (i64 i = 0; i < inputs; i += 8) {
        __m256 v = _mm256_loadu_ps(x + i);
        v = v * by1 + _mm256_permute_ps(v, 0xb1);
        v = v * by2 + _mm256_permute_ps(v, 0x4e);
        _mm256_storeu_ps(rotated + i, v * by4 + _mm256_permute2f128_ps(v, v, 1));
    }
    for (i64 apart = 8; apart < size; apart *= 2)
        for (float *block = rotated; block < rotated + inputs; block += 2 * apart)
            for (i64 i = 0; i < apart; i += 8) {
                __m256 a = _mm256_loadu_ps(block + i), b = _mm256_loadu_ps(block + apart + i);
                _mm256_storeu_ps(block + i, a + b);
                _mm256_storeu_ps(block + apart + i, a - b);
            }
    __m256 tops = {0}, poison = {0}; /* NaN if any input is not finite, which max would hide */
    for (i64 i = 0; i < inputs; i += 8) {
        __m256 v = _mm256_loadu_ps(rotated + i);
        tops = _mm256_max_ps(tops, _mm256_max_ps(v, -v));
        poison = _mm256_or_ps(poison, v - v);
    }
    float invalid = 0;
    for (int lane = 0; lane < 8; lane++) {
        top = tops[lane] > top ? tops[lane] : top;
        invalid += poison[lane];
    }
    for (i64 i = 0; i < inputs; i += 8) {
        __m256i whole = _mm256_cvtps_epi32(_mm256_loadu_ps(rotated + i) * (levels / top));
        __m128i half = _mm_packs_epi32(_mm256_castsi256_si128(whole),
                                       _mm256_extracti128_si256(whole, 1));
        _mm_storel_epi64((__m128i *)(codes + i), _mm_packs_epi16(half, half) ^ _mm_set1_epi8(flip));
    }
    return top / levels / sqrtf(size) + invalid;
}

void quantize(const float *x, int8_t *codes, float *scales, i64 rows, i64 inputs, i64 size,
              i64 levels) {
#pragma omp parallel for if (rows * inputs > THREADED)
    for (i64 row = 0; row < rows; row++)
        scales[row] = quantize_row(x + row * inputs, codes + row * inputs, inputs, size, levels, 0);
}

typedef int32_t ints8 __attribute__((vector_size(32), aligned(4), may_alias));

/* Adds to each 32-bit sum the products of the unsigned `x` and signed `w` bytes in its place, for
 * two words. Without VNNI they meet in 16 bits, where the quantizer has made sure that they fit. */
INLINE ints8 add_products(ints8 sums, __m256i x0, __m256i w0, __m256i x1, __m256i w1) {
#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
    return (ints8)_mm256_dpbusd_epi32(_mm256_dpbusd_epi32((__m256i)sums, x0, w0), x1, w1);
#elif defined(__AVXVNNI__)
    return (ints8)_mm256_dpbusd_avx_epi32(_mm256_dpbusd_avx_epi32((__m256i)sums, x0, w0), x1, w1);
#else
    __m256i both = _mm256_add_epi16(_mm256_maddubs_epi16(x0, w0), _mm256_maddubs_epi16(x1, w1));
    return sums + (ints8)_mm256_madd_epi16(both, _mm256_set1_epi16(1));
#endif
}

typedef struct {
    const ints8 *weights; /* [word][half] */
    const float *scales;
    const ints8 *sums; /* of each column's weights, to take the activations' 128 out again */
    i64 words, outputs, add;
} Int8Panel;

/* A row of `x` is `words` of four codes, then its scale. */
INLINE void tile_int8(const int rows, const Int8Panel *p, const int32_t *x, float *y,
                      const char *ahead, i64 pace) {
    ints8 sums[INT8_TILE_ROWS][2];
    const i64 words = p->words;
    for (int r = 0; r < rows; r++) sums[r][0] = p->sums[0] * -128, sums[r][1] = p->sums[1] * -128;
    for (i64 k = 0; k < words; k += 2) {
        const ints8 *w = p->weights + 2 * k;
        __builtin_prefetch(ahead + k * pace);
        for (int r = 0; r < rows; r++) {
            __m256i x0 = _mm256_set1_epi32(x[r * (words + 1) + k]);
            __m256i x1 = _mm256_set1_epi32(x[r * (words + 1) + k + 1]);
            sums[r][0] = add_products(sums[r][0], x0, (__m256i)w[0], x1, (__m256i)w[2]);
            sums[r][1] = add_products(sums[r][1], x0, (__m256i)w[1], x1, (__m256i)w[3]);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int half = 0; half < 2; half++) {
            float scale, *out = y + r * p->outputs + 8 * half;
            memcpy(&scale, x + r * (words + 1) + words, sizeof scale);
            __m256 before = p->add ? _mm256_loadu_ps(out) : _mm256_setzero_ps();
            __m256 scales = _mm256_loadu_ps(p->scales + 8 * half) * scale;
            _mm256_storeu_ps(out, before + _mm256_cvtepi32_ps((__m256i)sums[r][half]) * scales);
        }
}

static __attribute__((noinline)) void product_int8(i64 rows, const Int8Panel *p, const int32_t *x,
                                                   float *y) {
    const char *next = (const char *)(p->weights + 2 * p->words);
    i64 pace = CEIL_DIV(4 * INT8_PANEL, CEIL_DIV(rows, INT8_TILE_ROWS));
    for (i64 r = 0; r < rows; r += INT8_TILE_ROWS, next += pace * p->words) {
#define TILE_INT8(n) tile_int8(n, p, x + r * (p->words + 1), y + r * p->outputs, next, pace)
        switch (rows - r) {
        case 1: TILE_INT8(1); break;
        case 2: TILE_INT8(2); break;
        case 3: TILE_INT8(3); break;
        default: TILE_INT8(4);
        }
    }
}

/* As `linear`, with weights packed as [panel][inputs / 4][INT8_PANEL][4]. */
void linear_int8(const float *x, int32_t *scratch, const ints8 *weights, const float *scales,
                 const ints8 *sums, float *y, i64 add, i64 rows, i64 inputs, i64 outputs,
                 i64 hadamard_size) {
    i64 words = inputs / 4;
#pragma omp parallel if (rows * inputs * outputs > 16 * THREADED)
    {
#pragma omp for
        for (i64 row = 0; row < rows; row++) {
            int32_t *codes = scratch + row * (words + 1);
            float scale =
                quantize_row(x + row * inputs, (int8_t *)codes, inputs, hadamard_size, 127, 0x80);
            memcpy(codes + words, &scale, sizeof scale);
        }
        for (i64 row = 0; row < rows; row += ROW_BLOCK) {
#pragma omp for schedule(guided) nowait
            for (i64 n = 0; n < outputs / INT8_PANEL; n++) {
                Int8Panel panel = {weights + n * 2 * words, scales + n * INT8_PANEL, sums + 2 * n,
                                   words, outputs, add};
                product_int8(MIN(ROW_BLOCK, rows - row), &panel, scratch + row * (words + 1),
                             y + row * outputs + n * INT8_PANEL);
            }
        }
    }
}
