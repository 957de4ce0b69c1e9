// A call's sequences, and the keys that each of their queries sees.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "problem.h"

namespace attn {

// Half-open.
struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool contains(int64_t at) const { return begin <= at && at < end; }
  bool operator==(Range other) const { return begin == other.begin && end == other.end; }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  // With all that lies between the two.
  Range operator|(Range other) const { return {std::min(begin, other.begin), std::max(end, other.end)}; }
};

// A key's index is its place in its sequence. Its position is the same, except in a tree, where it is the prefix plus
// its depth. Windows, chunks and ALiBi go by position.
struct Sequence {
  int64_t index;
  int64_t batch;              // Its place on the first axis of q. 0 unless dense.
  int64_t q_start, kv_start;  // Its first tokens in packed tensors.
  int64_t q_len, kv_len;
  const Span *spans = nullptr, *spans_end = nullptr;
  const Node* tree = nullptr;  // One for each query, or null for a chain.

  int64_t prefix() const { return kv_len - q_len; }
  int64_t position(int64_t query) const { return prefix() + (tree ? tree[query].depth : query); }
  // The query's place in its tree's depth-first order.
  int32_t order(int64_t query) const { return tree ? tree[query].start : 0; }
};

// The positions that a query sees. Neither end ever falls as its own position rises.
inline Range visible_positions(const Layer& layer, const Sequence& sequence, int64_t position) {
  Range keys{0, sequence.kv_len};
  if (layer.left >= 0) keys.begin = position - layer.left;
  if (layer.right >= 0) keys.end = std::max<int64_t>(position + layer.right + 1, 0);
  if (sequence.spans != sequence.spans_end) {
    const Span* span = std::partition_point(sequence.spans, sequence.spans_end,
                                            [position](const Span& each) { return each.end <= position; });
    if (span != sequence.spans_end && span->start <= position) keys = keys | Range{span->start, span->end};
  }
  if (layer.chunk > 0) {
    const int64_t start = position / layer.chunk * layer.chunk;
    keys = keys & (position < 0 ? Range{0, 0} : Range{start, start + layer.chunk});
  }
  return keys & Range{0, sequence.kv_len};
}

// A run of indices that holds every key which these queries see.
inline Range reached_keys(const Layer& layer, const Sequence& sequence, Range queries) {
  int64_t first = sequence.position(queries.begin);
  for (int64_t query = queries.begin; sequence.tree && query < queries.end; ++query) {
    first = std::min(first, sequence.position(query));
  }
  const int64_t begin = visible_positions(layer, sequence, first).begin;
  const int64_t end = visible_positions(layer, sequence, sequence.prefix() + queries.end - 1).end;
  return {begin, std::max(begin, end)};
}

// A row of an int32 or int64 tensor. Its values may be anything.
class Integers {
 public:
  Integers(const Layout& layout, const char* data, int64_t batch, int64_t row)
      : data_(data),
        first_(batch * layout.stride[1] + row * layout.stride[2]),
        step_(layout.stride[3]),
        wide_(layout.dtype == Dtype::kInt64) {}

  int64_t operator[](int64_t column) const {
    const int64_t at = first_ + column * step_;
    return wide_ ? reinterpret_cast<const int64_t*>(data_)[at] : reinterpret_cast<const int32_t*>(data_)[at];
  }

 private:
  const char* const data_;
  const int64_t first_, step_;
  const bool wide_;
};

inline Integers selected_keys(const Problem& problem, const Sequence& sequence, int64_t query) {
  return {problem.key_indices, problem.at.key_indices, sequence.batch, sequence.q_start + query};
}

// What is wrong with the caller's index tensors.
struct BadInput {
  std::string message;
};

[[noreturn]] void reject_page(const Problem& problem, int64_t sequence, int64_t column, int64_t page);

// Each id is checked as it is used, so unused ones cost nothing and may hold anything. Throws BadInput.
inline int64_t page_id(const Problem& problem, const Sequence& sequence, int64_t column) {
  const int64_t page = Integers(problem.page_table, problem.at.page_table, 0, sequence.index)[column];
  if (page < 0 || page >= problem.k.size[0]) reject_page(problem, sequence.index, column, page);
  return page;
}

// The sequences that have queries. Each length is read once, so it cannot change after its check. Throws BadInput.
std::vector<Sequence> read_sequences(const Problem& problem);

}  // namespace attn
