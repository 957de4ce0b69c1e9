// Scratch buffers, the addresses of keys and values, and fetching them ahead of their use.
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

// A run of a task's keys, with the address of each one's K and V row in the task's first head.
template <int kCapacity>
struct KeyBlock {
  Range keys;
  const char *k[kCapacity], *v[kCapacity];

  // Past the end, the last key's addresses repeat.
  void locate(const Problem& problem, const Task& task, int64_t first) {
    keys = Range{first, first + kCapacity} & task.keys;
    if (keys.empty()) return;
    const Sequence& sequence = task.sequence;
    const bool paged = problem.layer.form == Form::kPaged;
    const int64_t count = keys.size(), page_size = problem.k.size[1];
    const int64_t k_step = byte_offset(problem.k, 0, 1, 0), v_step = byte_offset(problem.v, 0, 1, 0);
    int64_t column = paged ? keys.begin / page_size : 0, token = sequence.kv_start + keys.begin - column * page_size;
    for (int64_t at = 0; at < count; ++column, token = 0) {
      // The ids have been checked. The clamp is for a table that another thread changes during the call.
      const int64_t page = paged
                               ? std::clamp<int64_t>(page_id(problem, sequence.index, column), 0, problem.k.size[0] - 1)
                               : sequence.batch;
      const char* k_row = problem.at.k + byte_offset(problem.k, page, token, task.kv_heads.begin);
      const char* v_row = problem.at.v + byte_offset(problem.v, page, token, task.kv_heads.begin);
      for (int64_t row = 0, rows = std::min(count - at, page_size - token); row < rows; ++row, ++at) {
        k[at] = k_row + row * k_step;
        v[at] = v_row + row * v_step;
      }
    }
    for (int64_t at = count; at < kCapacity; ++at) k[at] = k[at - 1], v[at] = v[at - 1];
  }
};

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
