// Selected keys for a task whose queries share their reads, instead of each gathering its own.
#pragma once

#include "rows.h"

namespace attn {
namespace {

// A bit for each row and key of one task. Such a task has only a few times as many keys as a query selects.
class Selection {
 public:
  void mark(const Problem& problem, const Task& task, const std::vector<Row>& rows) {
    // The tasks of other KV heads tend to follow, and need the same bits.
    if (marked_ && marked_->sequence.index == task.sequence.index && marked_->rows == task.rows &&
        marked_->keys == task.keys)
      return;
    marked_ = &task;
    const Range keys = task.keys;
    width_ = ceil_div(keys.size(), kBits);
    words_.assign(round_up(rows.size(), kLanes) * width_, 0);
    for (size_t row = 0; row < rows.size(); ++row) {
      if (row && rows[row].query == rows[row - 1].query) {
        for (int64_t word = 0; word < width_; ++word) words_[index(row, word)] = words_[index(row - 1, word)];
        continue;
      }
      uint32_t* words = words_.data() + index(row, 0);
      const Integers selected = selected_keys(problem, task.sequence, rows[row].query);
      for (int64_t entry = 0, count = problem.key_indices.size[3]; entry < count; ++entry) {
        const int64_t key = selected[entry];
        if (!keys.contains(key)) continue;
        const size_t bit = key - keys.begin;
        words[bit / kBits * kLanes] |= 1u << bit % kBits;
      }
    }
  }

  // For the vector of rows that starts at `row`.
  INLINE Ints selects(int64_t row, int64_t key) const {
    const size_t bit = key - marked_->keys.begin;
    return (load_as<Bits>(&words_[index(row, bit / kBits)]) & 1u << bit % kBits) != 0;
  }

 private:
  static constexpr int64_t kBits = 32;

  INLINE size_t index(size_t row, size_t word) const { return (row / kLanes * width_ + word) * kLanes + row % kLanes; }

  const Task* marked_ = nullptr;
  int64_t width_;
  std::vector<uint32_t> words_;  // (vector of rows, word, lane)
};

}  // namespace
}  // namespace attn
