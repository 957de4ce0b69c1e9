// Vector arithmetic of any width. The file that includes it has defined:
//
//   kLanes, kRegisters   floats in a vector, and vector registers
//   Floats, Shorts       kLanes floats, and kLanes 16-bit patterns
//   fma(a, b, c)         a * b + c
//   max(a, b)            which is NaN if b is
//   from_half, to_half   between float16 patterns and floats, rounding to even
//   load_bfloat          kLanes bfloat16 values, as floats
//   load_bytes           kLanes bytes, each with its sign extended
#pragma once

namespace attn {
namespace {

using Ints = Vector<int32_t, kLanes>;
using Bits = Vector<uint32_t, kLanes>;
using EachLane = std::make_index_sequence<kLanes>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

template <class To>
INLINE To load_as(const void* from) {
  To values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

INLINE Floats load(const float* from) { return load_as<Floats>(from); }

// Unlike memcpy, this tells the compiler that only floats change.
INLINE void store(float* to, Floats values) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Floats)), aligned(alignof(float))));
  *reinterpret_cast<Unaligned*>(to) = values;
}

// GCC would rather repeat a load in each x86 instruction that uses it, and so run out of load slots.
INLINE Floats in_register(Floats values) {
#if defined(__x86_64__) && !defined(__clang__)
  asm("" : "+v"(values));
#endif
  return values;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat_int(int64_t value) { return static_cast<int32_t>(value) + Ints{}; }
INLINE Floats abs(Floats values) { return (Floats)((Bits)values & 0x7fffffff); }

template <size_t... kLane>
INLINE Ints lane_numbers(std::index_sequence<kLane...>) {
  return Ints{kLane...};
}

template <int... kSource>
INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Ints{kSource...});
#endif
}

template <int kDistance, size_t... kLane>
INLINE Floats swap_lanes(Floats values, std::index_sequence<kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(values, values);
}

INLINE void scale(float* values, int64_t count, Floats factor) {
  for (int64_t at = 0; at < count; at += kLanes) store(values + at, load(values + at) * factor);
}

// Each lane gets the largest of all.
template <int kDistance = kLanes / 2>
INLINE Floats max_of_lanes(Floats values) {
  values = max(values, swap_lanes<kDistance>(values, EachLane{}));
  if constexpr (kDistance > 1) return max_of_lanes<kDistance / 2>(values);
  return values;
}

// Of a comparison's result.
INLINE bool any(Ints holds) { return max_of_lanes(__builtin_convertvector(-holds, Floats))[0] != 0; }

INLINE float sum_of_lanes(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// Stages 1 and 2 unzip the lanes inside each 128 bits, and later ones unzip whole runs of 128 bits. Either is one
// instruction on every target.
constexpr int unzip_source(int stage, int odd, int lane) {
  if (stage < 4) return lane / 4 * 4 + lane % 2 * 2 + odd + (lane & 2 ? kLanes : 0);
  return (lane / 4 * 2 + odd) * 4 + lane % 4;
}

template <int kStage, int kOdd, size_t... kLane>
INLINE Floats unzip(Floats a, Floats b, std::index_sequence<kLane...>) {
  return shuffle<unzip_source(kStage, kOdd, kLane)...>(a, b);
}

// Lane i of the result is the sum of vectors[i].
template <int kStage = 1>
INLINE Floats sum_each(const Floats* vectors) {
  Floats sums[kLanes / kStage / 2];
  UNROLL(16)
  for (int at = 0; at < kLanes / kStage / 2; ++at) {
    const Floats a = vectors[2 * at], b = vectors[2 * at + 1];
    sums[at] = unzip<kStage, 0>(a, b, EachLane{}) + unzip<kStage, 1>(a, b, EachLane{});
  }
  if constexpr (2 * kStage < kLanes) return sum_each<2 * kStage>(sums);
  return sums[0];
}

template <int kStage = 1>
INLINE void transpose(Floats (&square)[kLanes]) {
  Floats next[kLanes];
  UNROLL(16)
  for (int at = 0; at < kLanes / 2; ++at) {
    next[at] = unzip<kStage, 0>(square[2 * at], square[2 * at + 1], EachLane{});
    next[at + kLanes / 2] = unzip<kStage, 1>(square[2 * at], square[2 * at + 1], EachLane{});
  }
  UNROLL(16)
  for (int at = 0; at < kLanes; ++at) square[at] = next[at];
  if constexpr (2 * kStage < kLanes) transpose<2 * kStage>(square);
}

// Lays kLanes rows of whole vectors into the lanes of `to`, times a factor.
INLINE void rows_to_lanes(const float* const (&rows)[kLanes], int64_t columns, float factor, float* to,
                          int64_t stride) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    Floats square[kLanes];
    UNROLL(16)
    for (int at = 0; at < kLanes; ++at) square[at] = load(rows[at] + column) * factor;
    transpose(square);
    UNROLL(16)
    for (int at = 0; at < kLanes; ++at) store(to + (column + at) * stride, square[at]);
  }
}

// The reverse, with a factor for each row.
INLINE void lanes_to_rows(const float* from, int64_t stride, int64_t columns, Floats factors,
                          float* const (&rows)[kLanes]) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    Floats square[kLanes];
    UNROLL(16)
    for (int at = 0; at < kLanes; ++at) square[at] = load(from + (column + at) * stride) * factors;
    transpose(square);
    UNROLL(16)
    for (int at = 0; at < kLanes; ++at) store(rows[at] + column, square[at]);
  }
}

// e^x is power * (1 + rest), where power is a power of 2.
struct Exponential {
  Floats power, rest;
};

// For x <= 0. From -88 down, the power is exactly 0.
INLINE Exponential exponential(Floats x) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits, with the exponent's bias of 127.
  const Floats log2e = splat(1.44269504f), rounder = splat(0x1.8p23f + 127);
  x = max(splat(-88), x);
  const Floats whole = fma(x, log2e, rounder), fraction = fma(x, log2e, rounder - whole);
  // The minimax fit of (2^f - 1) / f on [-0.5, 0.5], with a relative error of 4.4e-7.
  Floats series = fma(splat(0.00133335385f), fraction, splat(0.00966624542f));
  series = fma(series, fraction, splat(0.0555050021f));
  series = fma(series, fraction, splat(0.240223513f));
  series = fma(series, fraction, splat(0.693147144f));
  return {(Floats)((Bits)whole << 23), series * fraction};
}

INLINE Floats exp(Floats x) {
  const auto [power, rest] = exponential(x);
  return fma(power, rest, power);
}

// tanh(x / 2). Going through e^x - 1 keeps it accurate near 0, where a large soft cap puts every score.
INLINE Floats tanh_of_half(Floats x) {
  const auto [power, rest] = exponential(-abs(x));
  const Floats below_one = fma(power, rest, power - 1.0f);
  return (Floats)((Bits)abs(below_one / (below_one + 2.0f)) | ((Bits)x & 0x80000000));
}

}  // namespace
}  // namespace attn
