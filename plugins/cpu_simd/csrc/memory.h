// Scratch buffers, the addresses of rows, and fetching them ahead of their use.
#pragma once

#include "vectors.h"

namespace attn {
namespace {

constexpr int64_t kCacheLine = 64;

// Uninitialised floats that start on a cache line.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { operator delete(data_, std::align_val_t{kCacheLine}); }

  // Growing discards the contents.
  void reserve(int64_t count) {
    if (count <= capacity_) return;
    void* larger = operator new(count * sizeof(float), std::align_val_t{kCacheLine});
    operator delete(data_, std::align_val_t{kCacheLine});
    data_ = static_cast<float*>(larger);
    capacity_ = count;
  }

  operator float*() const { return data_; }

 private:
  float* data_ = nullptr;
  int64_t capacity_ = 0;
};

INLINE int64_t byte_offset(const Layout& layout, int64_t first, int64_t second, int64_t third) {
  return (first * layout.stride[0] + second * layout.stride[1] + third * layout.stride[2]) * item_size(layout.dtype);
}

// Into the L2 cache. The address may lie outside the tensor, since a prefetch never faults.
INLINE void prefetch(const char* row, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(row) + offset), 0, 2);
}

INLINE void prefetch_bytes(const char* row, Range bytes) {
  for (int64_t at = bytes.begin; at < bytes.end; at += kCacheLine) prefetch(row, at);
}

INLINE void prefetch_row(const Layout& layout, const char* row) {
  prefetch_bytes(row, {0, layout.size[3] * item_size(layout.dtype)});
}

}  // namespace
}  // namespace attn
