// The prefill kernel's matrix product, in register tiles.
#pragma once

#include "keys.h"

namespace attn {
namespace {

// The register tile is 6 by kPanelVectors.
constexpr int kPanelVectors = kRegisters / 8, kPanelRows = kPanelVectors * kLanes;

constexpr int64_t kPrefillKeys = 96;

// Fetches the next block, and the next panel's mask, while this one is computed: a few rows between two tiles.
struct Prefetcher {
  const Problem* problem;
  const KeyBlock<kPrefillKeys>* block;
  int64_t step, done = 0;
  const char* mask_rows[kPanelRows] = {};
  int64_t mask_rows_left = 0;
  Range mask_bytes{};

  INLINE void advance() {
    for (int row = 0; row < kPanelRows / 8 && mask_rows_left; ++row)
      prefetch_bytes(mask_rows[--mask_rows_left], mask_bytes);
    for (const int64_t end = std::min(done + step, block->keys.size()); done < end; ++done) {
      prefetch_row(problem->k, block->k[done]);
      if (!problem->layer.latent) prefetch_row(problem->v, block->v[done]);
    }
  }
};

// c[i] = c[i] * keep + the sum over j of a[i][j] * b[j], where b[j], c[i] and keep are panels.
struct Product {
  const float* a;
  int64_t i_stride, j_stride, depth;
  const float* b;
  float* c;
  const Floats* keep;  // Null overwrites c.
};

template <int kHeight, int kVectors>
INLINE void multiply_tile(const Product& product, int64_t top) {
  Floats sums[kHeight][kVectors] = {};
  const float *a = product.a + top * product.i_stride, *b = product.b;
  UNROLL(4)
  for (int64_t j = 0; j < product.depth; ++j, a += product.j_stride, b += kPanelRows) {
    Floats panel[kVectors];
    UNROLL(4)
    for (int v = 0; v < kVectors; ++v) panel[v] = load(b + v * kLanes);
    UNROLL(12)
    for (int i = 0; i < kHeight; ++i) {
      const Floats element = splat(a[i * product.i_stride]);
      UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[i][v] = fma(element, panel[v], sums[i][v]);
    }
  }
  UNROLL(12)
  for (int i = 0; i < kHeight; ++i) {
    UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      float* c = product.c + (top + i) * kPanelRows + v * kLanes;
      store(c, product.keep ? fma(load(c), product.keep[v], sums[i][v]) : sums[i][v]);
    }
  }
}

template <int kVectors>
INLINE void multiply(const Product& product, int64_t height, Prefetcher& ahead) {
  int64_t top = 0;
  // A tile needs enough sums to hide the latency of an FMA. So a single vector takes 12 rows, and none is left with 2.
  for (; kVectors == 1 && top + 12 <= height && top + 14 != height; top += 12) {
    ahead.advance();
    ahead.advance();
    multiply_tile<12, 1>(product, top);
  }
  for (; top + 6 <= height && top + 8 != height; top += 6) {
    ahead.advance();
    multiply_tile<6, kVectors>(product, top);
  }
  for (; top + 4 <= height; top += 4) multiply_tile<4, kVectors>(product, top);
  for (; top < height; ++top) multiply_tile<1, kVectors>(product, top);
}

}  // namespace
}  // namespace attn
