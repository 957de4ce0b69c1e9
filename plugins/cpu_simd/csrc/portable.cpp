// The kernels for 128-bit vectors: NEON on Arm, and elsewhere what the compiler makes of plain vector code.
// vectors.h says what each primitive must do.
#include "target.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace attn {
namespace {

constexpr int kLanes = 4;
using Floats = Vector<float, kLanes>;
using Shorts = Vector<uint16_t, kLanes>;

#ifdef __aarch64__
constexpr int kRegisters = 32;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats from_half(Shorts bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
INLINE Shorts to_half(Floats values) { return vreinterpret_u16_f16(vcvt_f16_f32(values)); }
INLINE Floats load_bfloat(const void* from) { return (Floats)vshll_n_u16(vld1_u16((const uint16_t*)from), 16); }

INLINE Shorts load_bytes(const void* from) {
  uint32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return (Shorts)vget_low_s16(vmovl_s8(vcreate_s8(bytes)));
}
#else
constexpr int kRegisters = 16;
using Words = Vector<uint32_t, kLanes>;

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

INLINE Floats from_half(Shorts half) {
  const Words bits = __builtin_convertvector(half, Words), exponent = bits & 0x7c00;
  const Words normal = ((bits & 0x7fff) << 13) + ((127 - 15) << 23);
  // A subnormal is read with a leading 1, which is then taken off again.
  const Words subnormal = (Words)((Floats)(normal + (1 << 23)) - 0x1p-14f);
  const Words magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal | 0x7f800000 : normal;
  return (Floats)(magnitude | (bits & 0x8000) << 16);
}

INLINE Shorts to_half(Floats values) {
  const Words bits = (Words)values & 0x7fffffff;
  const Floats magnitude = (Floats)bits;
  // Floats near 0.5 are as far apart as subnormal halves, so the sum does the rounding.
  const Words subnormal = (Words)(magnitude + 0.5f) - 0x3f000000;
  const Words normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words special = magnitude == magnitude ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return __builtin_convertvector(half | ((Words)values >> 16 & 0x8000), Shorts);
}

INLINE Floats load_bfloat(const void* from) {
  Shorts bits;
  std::memcpy(&bits, from, sizeof bits);
  return (Floats)(__builtin_convertvector(bits, Words) << 16);
}

INLINE Shorts load_bytes(const void* from) {
  Vector<int8_t, kLanes> bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Shorts);
}
#endif

}  // namespace
}  // namespace attn

#include "worker.h"

const attn::Kernels attn::kPortableKernels{work, kFewRows};
