// Reads and writes rows of each dtype as floats.
#pragma once

#include "vectors.h"

namespace attn {
namespace {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8E4M3 : uint8_t {};
enum class Float8E5M2 : uint8_t {};
enum class Bool : uint8_t {};

INLINE Floats load(const BFloat16* from) { return load_bfloat(from); }
INLINE Floats load(const Float16* from) { return from_half(load_as<Shorts>(from)); }
INLINE Floats load(const Float8E5M2* from) { return from_half(load_bytes(from) << 8); }

// As a float16 whose exponent is 8 too low. Only NaN, with all seven bits set, carries into the exponent's top bit.
INLINE Floats load(const Float8E4M3* from) {
  const Shorts bits = (load_bytes(from) << 7) & 0xbfff;
  return from_half(bits | ((bits + 0x80) & 0x4000)) * 256.0f;
}

// A boolean mask, as an additive one: 0 or -inf.
INLINE Floats load(const Bool* from) { return from_half((Shorts)(load_bytes(from) == 0) & 0xfc00); }

// A float64 mask. A finite entry stays finite, because only -inf hides a key.
INLINE Floats load(const double* from) {
  Floats values{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const double value = from[lane];
    values[lane] = static_cast<float>(std::isfinite(value) ? std::clamp<double>(value, kLowest, -kLowest) : value);
  }
  return values;
}

INLINE void store(Float16* to, Floats values) {
  const Shorts bits = to_half(values);
  std::memcpy(to, &bits, sizeof bits);
}

INLINE void store(BFloat16* to, Floats values) {
  const Bits bits = (Bits)values, to_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Shorts rounded = __builtin_convertvector(values == values ? to_even : Bits{} + 0x7fc0, Shorts);
  std::memcpy(to, &rounded, sizeof rounded);
}

// Fills `to` up to a whole vector, as if with elements of 0, and reads nothing past the row's last element.
template <class T>
void read_row(const char* row, int64_t stride, int64_t count, float* to) {
  const T* from = reinterpret_cast<const T*>(row);
  int64_t at = 0;
  if (stride == 1) {
    for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at));
    if (at == count) return;
    if (at > 0) {
      store(to + at, Floats{});
      return store(to + count - kLanes, load(from + count - kLanes));
    }
  }
  // Many at a time, because a vector load must wait for the single stores just before it.
  constexpr int64_t kBatch = 64;
  for (T gathered[kBatch]; at < count; at += kBatch) {
    const int64_t batch = std::min(kBatch, count - at);
    std::memset(gathered + (batch - 1) / kLanes * kLanes, 0, kLanes * sizeof(T));
    for (int64_t each = 0; each < batch; ++each) gathered[each] = from[(at + each) * stride];
    for (int64_t each = 0; each < batch; each += kLanes) store(to + at + each, load(gathered + each));
  }
}

// Reads whole vectors of `from`, and writes nothing past the row's last element.
template <class T>
void write_row(const float* from, float factor, int64_t count, char* row) {
  T* to = reinterpret_cast<T*>(row);
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at) * factor);
  if (at < count) {
    T rest[kLanes];
    store(rest, load(from + at) * factor);
    std::memcpy(to + at, rest, (count - at) * sizeof(T));
  }
}

// In the order of Dtype.
constexpr decltype(&read_row<float>) kReaders[] = {
    read_row<float>,      read_row<BFloat16>, read_row<Float16>, read_row<Float8E4M3>,
    read_row<Float8E5M2>, read_row<double>,   read_row<Bool>,
};
constexpr decltype(&write_row<float>) kWriters[] = {write_row<float>, write_row<BFloat16>, write_row<Float16>};

// Reads along a tensor's last axis.
INLINE void read(const Layout& layout, const char* row, int64_t count, float* to) {
  kReaders[static_cast<int>(layout.dtype)](row, layout.stride[3], count, to);
}

}  // namespace
}  // namespace attn
