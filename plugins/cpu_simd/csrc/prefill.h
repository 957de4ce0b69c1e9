// The kernel for many rows, which is bound by arithmetic.
//
// Rows lie in the vector lanes, in panels of a few vectors. Both products then broadcast single elements of K or V,
// which need no transposing, and the softmax never looks across lanes.
#pragma once

#include "selection.h"

namespace attn {
namespace {

// The register tile is 6 by kPanelVectors.
constexpr int kPanelVectors = kRegisters / 8, kPanelRows = kPanelVectors * kLanes;

constexpr int64_t kPrefillKeys = 96;
// Loops that only copy rows prefetch this many ahead, unless q and k are small enough to be in the cache already.
constexpr int64_t kRowsAhead = 8, kCachedElements = 64 << 10;

// Fetches the next block while this one is computed, a few keys between two tiles.
struct Prefetcher {
  const Problem* problem;
  const KeyBlock<kPrefillKeys>* block;
  int64_t step, done = 0;

  INLINE void advance() {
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
    UNROLL(8)
    for (int i = 0; i < kHeight; ++i) {
      const Floats element = splat(a[i * product.i_stride]);
      UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[i][v] = fma(element, panel[v], sums[i][v]);
    }
  }
  UNROLL(8)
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
  // Two tiles of 4 beat one of 6 and one of 2, which has too few sums to hide the latency of an FMA.
  for (; top + 6 <= height && top + 8 != height; top += 6) {
    ahead.advance();
    multiply_tile<6, kVectors>(product, top);
  }
  for (; top + 4 <= height; top += 4) multiply_tile<4, kVectors>(product, top);
  for (; top < height; ++top) multiply_tile<1, kVectors>(product, top);
}

// Rows an odd number of cache lines apart spread over all cache sets.
constexpr int64_t odd_lines(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

class Prefill {
 public:
  explicit Prefill(const Problem& problem)
      : problem_(problem),
        layer_(problem.layer),
        scoring_(problem),
        cold_(problem.q.elements() + problem.k.elements() > kCachedElements),
        size_(round_up(layer_.head_size, kLanes)),
        size_v_(round_up(layer_.head_size_v, kLanes)),
        k_stride_(odd_lines(size_)),
        v_stride_(layer_.latent ? k_stride_ : odd_lines(size_v_)) {}

  void run(const Task& task) {
    start(task);
    const int64_t tiles = panels_.size() * ((kPrefillKeys + layer_.head_size_v) / 6);
    Block blocks[2], *block = &blocks[0], *next = &blocks[1];
    block->locate(problem_, task, task.keys.begin);
    for (; !block->keys.empty(); std::swap(block, next)) {
      next->locate(problem_, task, block->next);
      ahead_ = {&problem_, next, ceil_div(kPrefillKeys, tiles)};
      attend_block(*block);
    }
    for (const Panel& panel : panels_) finish(task, panel);
  }

 private:
  using Block = KeyBlock<kPrefillKeys>;

  // The allocator is compiled for the baseline CPU, and would not know how wide vectors must be aligned.
  struct alignas(kCacheLine) Panel {
    Range rows;  // Among the task's.
    Range seen_by_any, seen_by_all;
    float* queries;  // (head size, kPanelRows)
    float* values;   // (V's head size, kPanelRows)
    bool started;    // Until then, `values` holds nothing.
    Queries lanes[kPanelVectors];
    Floats maximum[kPanelVectors], sum[kPanelVectors];
    const char* mask_rows[kPanelRows];
    bool one_mask_row;

    int64_t vectors() const { return ceil_div(rows.size(), kLanes); }
  };

  void start(const Task& task) {
    const int64_t count = ceil_div(task.rows.size(), kPanelRows);
    const int64_t keys = round_up(std::min(task.keys.size(), kPrefillKeys), kLanes);
    unfold(layer_, task, rows_);
    panels_.resize(count);
    selecting_ = problem_.selects_keys() && !task.gathers;
    if (selecting_) selection_.mark(problem_, task, rows_);
    queries_.reserve(count * size_ * kPanelRows);
    values_.reserve(count * size_v_ * kPanelRows);
    k_.reserve(keys * k_stride_);
    if (!layer_.latent) v_.reserve(keys * v_stride_);
    scores_.reserve(keys * kPanelRows);
    bias_.reserve(keys * kPanelRows);
    staging_.reserve(kLanes * std::max({size_, size_v_, kPrefillKeys}));
    for (int64_t at = 0; at < count; ++at) {
      Panel& panel = panels_[at];
      panel.rows = {at * kPanelRows, std::min((at + 1) * kPanelRows, task.rows.size())};
      panel.queries = queries_ + at * size_ * kPanelRows;
      panel.values = values_ + at * size_v_ * kPanelRows;
      start(task, panel);
    }
  }

  // Spare lanes repeat the last row.
  void start(const Task& task, Panel& panel) {
    const Sequence& sequence = task.sequence;
    panel.started = false;
    panel.one_mask_row = true;
    const Range queries{rows_[panel.rows.begin].query, rows_[panel.rows.end - 1].query + 1};
    panel.seen_by_any = task.gathers ? task.keys : reached_keys(layer_, sequence, queries);
    for (int64_t at = 0; at < panel.vectors() * kLanes; ++at) {
      const int64_t v = at / kLanes, lane = at % kLanes;
      const Row row = rows_[std::min(panel.rows.begin + at, panel.rows.end - 1)];
      const int64_t position = sequence.position(row.query);
      const Range keys = visible_positions(layer_, sequence, position);
      panel.seen_by_all = at ? panel.seen_by_all & keys : keys;
      panel.lanes[v].position[lane] = static_cast<int32_t>(position);
      panel.lanes[v].order[lane] = sequence.order(row.query);
      panel.lanes[v].begin[lane] = static_cast<int32_t>(keys.begin);
      panel.lanes[v].end[lane] = static_cast<int32_t>(keys.end);
      panel.lanes[v].slope[lane] = problem_.at.slopes ? problem_.at.slopes[row.head] : 0;
      if (problem_.at.mask) {
        panel.mask_rows[at] = mask_row(problem_, sequence, row);
        panel.one_mask_row &= panel.mask_rows[at] == panel.mask_rows[0];
      }
      if (const size_t later = panel.rows.begin + at + kRowsAhead; cold_ && later < rows_.size()) {
        prefetch_row(problem_.q, query_row(problem_, sequence, rows_[later]));
      }
      read(problem_.q, query_row(problem_, sequence, row), layer_.head_size, staging_ + lane * size_);
      if (lane == kLanes - 1) {
        transpose(staging_, size_, kLanes, size_, panel.queries + v * kLanes, kPanelRows, query_factor(problem_, task.kv_heads.begin));
        panel.maximum[v] = splat(kLowest);
        panel.sum[v] = Floats{};
      }
    }
  }

  void attend_block(const Block& block) {
    bool copied = false;
    for (Panel& panel : panels_) {
      Range keys = panel.seen_by_any & block.keys;
      if (block.irregular || selecting_) keys = trim(panel, block, keys);
      if (keys.empty() || (problem_.at.mask && !read_bias(panel, block, keys))) continue;
      if (!std::exchange(copied, true)) copy(block);
      attend<kPanelVectors>(panel, block, keys);
    }
  }

  // Drops the keys at both ends that no row sees, such as other branches of a tree.
  Range trim(const Panel& panel, const Block& block, Range keys) const {
    while (!keys.empty() && !sees(panel, block, keys.begin)) ++keys.begin;
    while (!keys.empty() && !sees(panel, block, keys.end - 1)) --keys.end;
    return keys;
  }

  bool sees(const Panel& panel, const Block& block, int64_t key) const {
    Ints seen{};
    for (int v = 0; v < panel.vectors(); ++v) seen |= shows(panel, v, block, key);
    return any(seen);
  }

  // The rows of a vector from which neither a tree nor their selection hides a key.
  INLINE Ints shows(const Panel& panel, int v, const Block& block, int64_t key) const {
    const Ints selected = selecting_ ? selection_.selects(panel.rows.begin + v * kLanes, key) : ~Ints{};
    if (!block.irregular) return selected;
    const int64_t at = key - block.keys.begin;
    return selected & panel.lanes[v].descend_from(splat_int(block.start[at]), splat_int(block.end[at]));
  }

  // Once for all panels, as floats. In place, rows 2 or 4 KB apart would share a few cache sets.
  void copy(const Block& block) {
    for (int64_t at = 0; at < block.keys.size(); ++at) {
      if (cold_ && at + kRowsAhead < block.keys.size()) {
        prefetch_row(problem_.k, block.k[at + kRowsAhead]);
        if (!layer_.latent) prefetch_row(problem_.v, block.v[at + kRowsAhead]);
      }
      read(problem_.k, block.k[at], layer_.head_size, k_ + at * k_stride_);
      if (!layer_.latent) read(problem_.v, block.v[at], layer_.head_size_v, v_ + at * v_stride_);
    }
  }

  // Lays the mask out as the scores are. False if it hides all these keys.
  bool read_bias(const Panel& panel, const Block& block, Range keys) {
    const int64_t count = keys.size(), padded = round_up(count, kLanes);
    if (panel.one_mask_row) {
      read_mask(problem_, panel.mask_rows[0], block, keys, staging_);
      for (int64_t key = 0; key < count; ++key) {
        for (int v = 0; v < kPanelVectors; ++v) store(bias_ + key * kPanelRows + v * kLanes, splat(staging_[key]));
      }
      return !hides_all(staging_, count);
    }
    // A full mask is as large as all the scores, so it comes from main memory.
    if (const Panel* next = &panel + 1; next != panels_.data() + panels_.size()) {
      const int64_t bytes = item_size(problem_.mask.dtype);
      for (int64_t row = 0; row < next->rows.size(); ++row) {
        prefetch_bytes(next->mask_rows[row], {keys.begin * bytes, keys.end * bytes});
      }
    }
    bool shown = false;
    for (int64_t v = 0; v < panel.vectors(); ++v) {
      for (int lane = 0; lane < kLanes; ++lane) {
        read_mask(problem_, panel.mask_rows[v * kLanes + lane], block, keys, staging_ + lane * padded);
      }
      shown = shown || !hides_all(staging_, kLanes * padded);
      transpose(staging_, padded, kLanes, padded, bias_ + v * kLanes, kPanelRows);
    }
    return shown;
  }

  template <int kVectors>
  [[gnu::noinline]] void attend(Panel& panel, const Block& block, Range keys) {
    if constexpr (kVectors > 1) {
      if (panel.vectors() < kVectors) return attend<kVectors - 1>(panel, block, keys);
    }
    const int64_t count = keys.size(), first = keys.begin - block.keys.begin;
    multiply<kVectors>({k_ + first * k_stride_, k_stride_, 1, layer_.head_size, panel.queries, scores_, nullptr}, count,
                       ahead_);
    Floats keep[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      block.irregular ? adjust_irregular(panel, v, block, keys) : adjust(panel, v, keys);
      if (block.irregular || selecting_) hide(panel, v, block, keys);
      keep[v] = softmax(scores_ + v * kLanes, count, panel.maximum[v], panel.sum[v]);
    }
    const float* values = layer_.latent ? k_ : v_;
    multiply<kVectors>(
        {values + first * v_stride_, 1, v_stride_, count, scores_, panel.values, panel.started ? keep : nullptr},
        layer_.head_size_v, ahead_);
    panel.started = true;
  }

  void adjust(const Panel& panel, int v, Range keys) {
    const Range inner = panel.seen_by_all & keys;
    if (inner.empty()) return adjust<true>(panel, v, keys, keys.begin);
    adjust<true>(panel, v, {keys.begin, inner.begin}, keys.begin);
    if (!scoring_.plain()) adjust<false>(panel, v, inner, keys.begin);
    adjust<true>(panel, v, {inner.end, keys.end}, keys.begin);
  }

  template <bool kAtEdge>
  INLINE void adjust(const Panel& panel, int v, Range keys, int64_t origin) {
    const Scoring scoring = scoring_;
    const Queries lanes = panel.lanes[v];
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const int64_t at = (key - origin) * kPanelRows + v * kLanes;
      store(scores_ + at, scoring.adjust(load(scores_ + at), lanes, splat_int(key), bias_, at, kAtEdge));
    }
  }

  void adjust_irregular(const Panel& panel, int v, const Block& block, Range keys) {
    const Scoring scoring = scoring_;
    const Queries lanes = panel.lanes[v];
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const int64_t at = (key - keys.begin) * kPanelRows + v * kLanes;
      const Ints position = splat_int(block.position[key - block.keys.begin]);
      store(scores_ + at, scoring.adjust(load(scores_ + at), lanes, position, bias_, at, true));
    }
  }

  void hide(const Panel& panel, int v, const Block& block, Range keys) {
    float* scores = scores_ + v * kLanes;
    for (int64_t key = keys.begin; key < keys.end; ++key, scores += kPanelRows) {
      store(scores, shows(panel, v, block, key) ? load(scores) : splat(-kInfinity));
    }
  }

  // Turns one vector's scores into weights. Returns the factor for all that was summed before.
  static Floats softmax(float* scores, int64_t count, Floats& maximum, Floats& sum) {
    Floats even = maximum, odd = load(scores + (count - 1) * kPanelRows);
    for (int64_t key = 0; key + 1 < count; key += 2) {
      even = max(even, load(scores + key * kPanelRows));
      odd = max(odd, load(scores + (key + 1) * kPanelRows));
    }
    const Floats highest = max(even, odd), keep = exp(maximum - highest);
    Floats added{};
    UNROLL(2)
    for (int64_t key = 0; key < count; ++key) {
      const Floats weight = exp(load(scores + key * kPanelRows) - highest);
      store(scores + key * kPanelRows, weight);
      added += weight;
    }
    maximum = highest;
    sum = fma(sum, keep, added);
    return keep;
  }

  void finish(const Task& task, const Panel& panel) {
    if (!panel.started) std::fill_n(panel.values, size_v_ * kPanelRows, 0.0f);
    for (int64_t at = 0; at < panel.rows.size(); ++at) {
      const int64_t v = at / kLanes, lane = at % kLanes;
      if (lane == 0) transpose(panel.values + at, kPanelRows, size_v_, kLanes, staging_, size_v_);
      const size_t row = panel.rows.begin + at;
      if (cold_ && row + kRowsAhead < rows_.size()) prefetch_output(problem_, task.sequence, rows_[row + kRowsAhead]);
      const Partial result{staging_ + lane * size_v_, panel.maximum[v][lane], panel.sum[v][lane]};
      finish_row(problem_, task, rows_, row, result);
    }
  }

  const Problem& problem_;
  const Layer& layer_;
  const Scoring scoring_;
  const bool cold_;
  const int64_t size_, size_v_;  // In whole vectors.
  const int64_t k_stride_, v_stride_;
  std::vector<Row> rows_;
  std::vector<Panel> panels_;
  Buffer queries_, values_, k_, v_, scores_, bias_, staging_;
  Prefetcher ahead_;
  bool selecting_;  // Whether `selection_` is this task's.
  Selection selection_;
};

}  // namespace
}  // namespace attn
