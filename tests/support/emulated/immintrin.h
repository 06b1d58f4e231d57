/* This stands in for the compiler's header, so that the kernels for instruction sets that this CPU
 * lacks run on SIMDe's portable versions of their intrinsics. */

#pragma push_macro("__AVX512BW__")
#pragma push_macro("__AVX512VNNI__")
#pragma push_macro("__AVX512BF16__")
#undef __AVX512BW__
#undef __AVX512VNNI__
#undef __AVX512BF16__
#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE /* or the unrolled tiles take minutes to compile */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/f16c.h>
#pragma pop_macro("__AVX512BW__")
#pragma pop_macro("__AVX512VNNI__")
#pragma pop_macro("__AVX512BF16__")

#undef _mm512_madd_epi16 /* whose alias has the wrong arguments in SIMDe 0.7 */
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define __m512bh simde__m512bh
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define __asm__(...) /* which would ask for registers that this CPU lacks */

static inline simde__m512 _mm512_cvtph_ps(simde__m256i values) {
    union { simde__m512 whole; simde__m256 halves[2]; } result;
    result.halves[0] = simde_mm256_cvtph_ps(simde_mm256_castsi256_si128(values));
    result.halves[1] = simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(values, 1));
    return result.whole;
}
