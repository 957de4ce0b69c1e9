// Cuts a call into tasks, which threads take from one queue.
#pragma once

#include <atomic>
#include <deque>

#include "sequences.h"

namespace attn {

constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

constexpr int64_t item_size(Dtype dtype) {
  constexpr int64_t kBytes[] = {4, 2, 2, 1, 1, 8, 1, 4, 8};
  return kBytes[static_cast<int>(dtype)];
}

// The results of tasks that share their rows and divide the keys. The last one to finish merges them.
struct Split {
  Split(int64_t count, int64_t floats) : parts(count), unfinished(count), results(count * floats) {}

  // A row's maximum, its sum of weights, and its weighted values in whole vectors of any width.
  static int64_t row_floats(const Layer& layer) { return 2 + round_up(layer.head_size_v, 16); }

  const int64_t parts;
  std::atomic<int64_t> unfinished;
  std::vector<float> results;  // (part, KV head, row, row_floats)
};

// The query heads that share a KV head are folded into rows: row r is query r / group, and head r % group of them.
struct Task {
  Sequence sequence;
  Range kv_heads, rows, keys;
  bool few_rows;  // For the decode kernel. The prefill kernel takes one KV head.
  bool gathers;   // Its rows are one query's, and `keys` counts entries of that query's selected keys.
  double cost;    // Roughly, in multiply-adds.
  Split* split = nullptr;
  int64_t part = 0;
};

struct Schedule {
  std::vector<Task> tasks;
  std::deque<Split> splits;
  int threads = 1;
  int64_t used_tokens = 0;  // Later rows of q are padding.
};

// Only sequences with up to `few_rows` rows go to the decode kernel. Throws BadInput.
Schedule make_schedule(const Problem& problem, int threads, int64_t few_rows);

// What the threads of one call share.
struct Job {
  const Problem& problem;
  const std::vector<Task>& tasks;
  std::atomic<size_t> next{0};

  const Task* take() {
    const size_t at = next.fetch_add(1, std::memory_order_relaxed);
    return at < tasks.size() ? &tasks[at] : nullptr;
  }
};

// The kernels, as compiled for one instruction set.
struct Kernels {
  void (*work)(Job&);
  int64_t few_rows;
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace attn
