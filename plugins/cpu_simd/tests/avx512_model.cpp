// avx512.cpp for a CPU with AVX2: each of its 512-bit intrinsics is done as two halves, and the compiler splits the
// plain vector code. It shows the lane logic to be right, and says nothing of the code for real AVX-512.
#include <immintrin.h>

#include "target.h"

namespace {

template <class Half, class Whole>
Half half(Whole whole, int which) {
  Half part;
  std::memcpy(&part, reinterpret_cast<const char*>(&whole) + which * sizeof part, sizeof part);
  return part;
}

template <class Whole, class Function>
Whole by_halves(Function function) {
  const decltype(function(0)) halves[] = {function(0), function(1)};
  Whole whole;
  static_assert(sizeof whole == sizeof halves);
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

}  // namespace

#define HALVES(Whole, expression) by_halves<Whole>([&](int i) { return expression; })
#undef _mm512_maskz_cvtps_ph
#define _mm512_fmadd_ps(a, b, c) \
  HALVES(__m512, _mm256_fmadd_ps(half<__m256>(a, i), half<__m256>(b, i), half<__m256>(c, i)))
#define _mm512_maskz_max_ps(all, a, b) HALVES(__m512, _mm256_max_ps(half<__m256>(a, i), half<__m256>(b, i)))
#define _mm512_maskz_cvtph_ps(all, a) HALVES(__m512, _mm256_cvtph_ps(half<__m128i>(a, i)))
#define _mm512_maskz_cvtps_ph(all, a, mode) HALVES(__m256i, _mm256_cvtps_ph(half<__m256>(a, i), mode))
#define _mm512_maskz_cvtepu16_epi32(all, a) HALVES(__m512i, _mm256_cvtepu16_epi32(half<__m128i>(a, i)))

// No register holds 512 bits here, and the file is compiled for AVX2 as a whole.
#define asm(...)
#undef BEGIN_TARGET
#undef END_TARGET
#define BEGIN_TARGET(features)
#define END_TARGET
// Inlining the model would take the compiler minutes.
#undef INLINE
#define INLINE inline

#include "avx512.cpp"
