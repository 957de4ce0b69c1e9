// The kernels for AVX2, with FMA and F16C. vectors.h says what each primitive must do.
#ifdef __x86_64__
#include <immintrin.h>

#include "target.h"

BEGIN_TARGET("avx2,fma,f16c")

namespace attn {
namespace {

constexpr int kLanes = 8, kRegisters = 16;
using Floats = Vector<float, kLanes>;
using Shorts = Vector<uint16_t, kLanes>;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats from_half(Shorts bits) { return _mm256_cvtph_ps((__m128i)bits); }
INLINE Shorts to_half(Floats values) { return (Shorts)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
INLINE Shorts load_bytes(const void* from) { return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)); }

// The broadcast is part of the load, so this takes one vector operation where widening and shifting take two.
INLINE Floats load_bfloat(const void* from) {
  const __m256i order = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,  //
                                          -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from)), order);
}

}  // namespace
}  // namespace attn

#include "worker.h"

END_TARGET

const attn::Kernels attn::kAvx2Kernels{work, kFewRows};
#endif
