// The kernels for AVX-512F. vectors.h says what each primitive must do.
#ifdef __x86_64__
#include <immintrin.h>

#include "target.h"

BEGIN_TARGET("avx512f,avx2,fma,f16c")

namespace attn {
namespace {

constexpr int kLanes = 16, kRegisters = 32;
using Floats = Vector<float, kLanes>;
using Shorts = Vector<uint16_t, kLanes>;

// The unmasked intrinsics compile to the same instructions, but make GCC 12 warn about its own header.
constexpr __mmask16 kAll = 0xffff;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }
INLINE Floats from_half(Shorts bits) { return _mm512_maskz_cvtph_ps(kAll, (__m256i)bits); }
INLINE Shorts to_half(Floats values) { return (Shorts)_mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT); }

INLINE Shorts load_bytes(const void* from) {
  return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from));
}

INLINE Floats load_bfloat(const void* from) {
  const __m512i wide = _mm512_maskz_cvtepu16_epi32(kAll, _mm256_loadu_si256((const __m256i*)from));
  return (Floats)((Vector<uint32_t, kLanes>)wide << 16);
}

}  // namespace
}  // namespace attn

#include "worker.h"

END_TARGET

const attn::Kernels attn::kAvx512Kernels{work, kFewRows};
#endif
