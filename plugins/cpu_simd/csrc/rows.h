// What both kernels do with a row: read its query and mask, adjust its scores, and write its result.
#pragma once

#include "dtypes.h"
#include "keys.h"

namespace attn {
namespace {

// One query in one query head.
struct Row {
  int64_t query, head;
};

// A task's rows, by KV head and row.
void unfold(const Layer& layer, const Task& task, std::vector<Row>& rows) {
  const Row first{task.rows.begin / layer.group, task.rows.begin % layer.group};
  rows.resize(task.kv_heads.size() * task.rows.size());
  Row* to = rows.data();
  for (int64_t kv_head = task.kv_heads.begin; kv_head < task.kv_heads.end; ++kv_head) {
    auto [query, member] = first;
    for (int64_t row = 0; row < task.rows.size(); ++row) {
      *to++ = {query, kv_head * layer.group + member};
      if (++member == layer.group) ++query, member = 0;
    }
  }
}

INLINE const char* query_row(const Problem& problem, const Sequence& sequence, Row row) {
  return problem.at.q + byte_offset(problem.q, sequence.batch, sequence.q_start + row.query, row.head);
}

// In the LSE, and among the output's rows.
INLINE int64_t output_index(const Problem& problem, const Sequence& sequence, Row row) {
  return (sequence.batch * problem.q.size[1] + sequence.q_start + row.query) * problem.layer.heads + row.head;
}

// With this, a query's product with a stored key is the score, or under a soft cap twice the argument of tanh.
INLINE float query_factor(const Problem& problem, int64_t kv_head) {
  const Layer& layer = problem.layer;
  const double k_scale = problem.at.k_scales ? problem.at.k_scales[kv_head] : problem.k_scale;
  return static_cast<float>(layer.scale * k_scale * (layer.softcap ? 2 / layer.softcap : 1));
}

INLINE float value_factor(const Problem& problem, Row row) {
  return problem.at.v_scales ? problem.at.v_scales[row.head / problem.layer.group] : problem.v_scale;
}

INLINE const char* mask_row(const Problem& problem, const Sequence& sequence, Row row) {
  return problem.at.mask + byte_offset(problem.mask, sequence.batch, row.head, row.query);
}

// As floats to add, with -inf up to the next whole vector.
template <int kCapacity, int kWovenCapacity>
INLINE void read_mask(const Problem& problem, const char* row, const KeyBlock<kCapacity, kWovenCapacity>& block,
                      Range keys, float* to) {
  const int64_t bytes = item_size(problem.mask.dtype), step = problem.mask.stride[3] * bytes;
  if (block.irregular) {
    // Only the dense form has masks, and it has no trees, so these positions are indices.
    const int32_t* positions = block.position + (keys.begin - block.keys.begin);
    alignas(double) char entries[kCapacity * sizeof(double)];
    for (int64_t at = 0; at < keys.size(); ++at) std::memcpy(entries + at * bytes, row + positions[at] * step, bytes);
    kReaders[static_cast<int>(problem.mask.dtype)](entries, 1, keys.size(), to);
  } else {
    read(problem.mask, row + keys.begin * step, keys.size(), to);
  }
  if (const int64_t used = keys.size() % kLanes) {
    float* last = to + keys.size() - used;
    store(last, lane_numbers(EachLane{}) < splat_int(used) ? load(last) : splat(-kInfinity));
  }
}

// Whether these whole vectors of a mask are all -inf.
INLINE bool hides_all(const float* bias, int64_t count) {
  Ints shown{};
  for (int64_t at = 0; at < count; at += kLanes) shown |= load(bias + at) != -kInfinity;
  return !any(shown);
}

// For each lane of a vector of scores: where its query sits, the positions that it sees, its place in a tree's order,
// and its head's ALiBi slope.
struct Queries {
  Ints position, begin, end, order;
  Floats slope;

  INLINE Ints descend_from(Ints start, Ints stop) const { return (start <= order) & (order < stop); }
};

// The steps from a product of q and k to the softmax's input.
class Scoring {
 public:
  explicit Scoring(const Problem& problem)
      : softcap_(static_cast<float>(problem.layer.softcap)), alibi_(problem.at.slopes), masked_(problem.at.mask) {}

  // Whether the keys that every query sees need no adjusting.
  bool plain() const { return !softcap_ && !alibi_ && !masked_; }

  // Hiding replaces the score, so that a hidden key may hold anything.
  INLINE Floats adjust(Floats score, const Queries& queries, Ints key, const float* bias, int64_t at,
                       bool at_edge) const {
    if (softcap_) score = tanh_of_half(score) * softcap_;
    if (alibi_) score = fma(-queries.slope, abs(__builtin_convertvector(queries.position - key, Floats)), score);
    if (masked_) score = load(bias + at) == -kInfinity ? splat(-kInfinity) : score + load(bias + at);
    if (at_edge) score = ((queries.begin <= key) & (key < queries.end)) ? score : splat(-kInfinity);
    return score;
  }

 private:
  const float softcap_;
  const bool alibi_, masked_;
};

// A softmax in progress: sums of weights e^(score - maximum), and of values times those weights. The maximum starts
// at kLowest, since -inf less -inf is NaN.
struct Partial {
  const float* values;
  float maximum, sum;
};

INLINE char* output_row(const Problem& problem, const Sequence& sequence, Row row) {
  return problem.at.out + output_index(problem, sequence, row) * problem.layer.head_size_v * item_size(problem.q.dtype);
}

INLINE void prefetch_output(const Problem& problem, const Sequence& sequence, Row row) {
  prefetch_bytes(output_row(problem, sequence, row), {0, problem.layer.head_size_v * item_size(problem.q.dtype)});
}

void write_result(const Problem& problem, const Sequence& sequence, Row row, Partial result) {
  const Layer& layer = problem.layer;
  float factor = value_factor(problem, row);
  if (problem.at.sinks) {
    const float sink = problem.at.sinks[row.head], maximum = std::max(result.maximum, sink);
    const float shrink = std::exp(result.maximum - maximum);
    result = {result.values, maximum, result.sum * shrink + std::exp(sink - maximum)};
    factor *= shrink;
  }
  char* out = output_row(problem, sequence, row);
  if (result.sum == 0 || factor == 0) {
    std::memset(out, 0, layer.head_size_v * item_size(problem.q.dtype));
  } else {
    kWriters[static_cast<int>(problem.q.dtype)](result.values, factor / result.sum, layer.head_size_v, out);
  }
  if (problem.at.lse) problem.at.lse[output_index(problem, sequence, row)] = result.maximum + std::log(result.sum);
}

// `at` counts rows as `unfold` does.
float* split_result(const Layer& layer, const Task& task, int64_t part, int64_t at) {
  return &task.split->results[(part * task.kv_heads.size() * task.rows.size() + at) * Split::row_floats(layer)];
}

// Writes the row's output, or keeps its part of a split.
void finish_row(const Problem& problem, const Task& task, const std::vector<Row>& rows, int64_t at, Partial result) {
  if (!task.split) return write_result(problem, task.sequence, rows[at], result);
  float* kept = split_result(problem.layer, task, task.part, at);
  kept[0] = result.maximum, kept[1] = result.sum;
  std::copy_n(result.values, problem.layer.head_size_v, kept + 2);
}

// In the order of the parts, so that the bits do not depend on which thread came last.
void merge_split(const Problem& problem, const Task& task) {
  const Layer& layer = problem.layer;
  std::vector<Row> rows;
  unfold(layer, task, rows);
  for (size_t at = 0; at < rows.size(); ++at) {
    float* values = split_result(layer, task, 0, at) + 2;
    Partial merged{values, kLowest, 0};
    for (int64_t part = 0; part < task.split->parts; ++part) {
      merged.maximum = std::max(merged.maximum, split_result(layer, task, part, at)[0]);
    }
    for (int64_t part = 0; part < task.split->parts; ++part) {
      const float* kept = split_result(layer, task, part, at);
      const float weight = std::exp(kept[0] - merged.maximum);
      merged.sum += weight * kept[1];
      for (int64_t column = 0; column < layer.head_size_v; column += kLanes) {
        store(values + column, fma(load(kept + 2 + column), splat(weight), part ? load(values + column) : Floats{}));
      }
    }
    write_result(problem, task.sequence, rows[at], merged);
  }
}

}  // namespace
}  // namespace attn
