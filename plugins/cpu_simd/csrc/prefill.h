// The kernel for many rows, which is bound by arithmetic.
//
// Rows lie in the vector lanes, in panels of a few vectors. Both products then broadcast single elements of K or V,
// which need no transposing, and the softmax never looks across lanes.
#pragma once

#include "multiply.h"
#include "selection.h"

namespace attn {
namespace {

// Copying keys prefetches this many ahead. Nothing that copies does so if q and k are in the cache already.
constexpr int64_t kRowsAhead = 8, kCachedElements = 64 << 10;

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
        v_stride_(layer_.latent ? k_stride_ : odd_lines(size_v_)),
        only_divides_(problem.q.dtype == Dtype::kFloat32 && size_v_ == layer_.head_size_v && !problem.at.sinks &&
                      !problem.at.lse) {}

  void run(const Task& task) {
    start(task);
    Block first, second;
    first.locate(problem_, task, task.keys.begin);
    second.locate(problem_, task, first.next);
    second.keys.empty() ? run_by_panels(task, first, second) : run_by_blocks(task, &first, &second);
  }

 private:
  using Block = KeyBlock<kPrefillKeys>;

  // The allocator is compiled for the baseline CPU, and would not know how wide vectors must be aligned.
  struct alignas(kCacheLine) Panel {
    Range rows;  // Among the task's.
    Range seen_by_any, seen_by_all;
    float* queries;                // (head size, kPanelRows)
    float* values;                 // (V's head size, kPanelRows)
    bool started;                  // Until then, `values` holds nothing.
    Queries lanes[kPanelVectors];  // Unset if no rule looks at positions.
    Floats maximum[kPanelVectors], sum[kPanelVectors];
    const char* mask_rows[kPanelRows];
    bool one_mask_row;

    int64_t vectors() const { return ceil_div(rows.size(), kLanes); }
  };

  // Each block is copied once, and goes through all panels.
  void run_by_blocks(const Task& task, Block* block, Block* next) {
    const int64_t count = ceil_div(task.rows.size(), kPanelRows);
    const int64_t tiles = count * ((kPrefillKeys + layer_.head_size_v) / 6);
    reserve_panels(count);
    for (int64_t at = 0; at < count; ++at) start(task, panels_[at], at);
    while (!block->keys.empty()) {
      ahead_ = {&problem_, next, ceil_div(kPrefillKeys, tiles)};
      copied_ = false;
      for (Panel& panel : panels_) attend(task, panel, *block);
      std::swap(block, next);
      next->locate(problem_, task, block->next);
    }
    for (const Panel& panel : panels_) finish(task, panel);
  }

  // With a single block, each panel is finished before the next starts, and all use the same few cache lines.
  void run_by_panels(const Task& task, const Block& block, const Block& none) {
    reserve_panels(1);
    ahead_ = {&problem_, &none, 0};
    copied_ = false;
    for (int64_t at = 0; at * kPanelRows < task.rows.size(); ++at) {
      start(task, panels_[0], at);
      if (!block.keys.empty()) attend(task, panels_[0], block);
      finish(task, panels_[0]);
    }
  }

  void start(const Task& task) {
    const int64_t keys = round_up(std::min(task.keys.size(), kPrefillKeys), kLanes);
    unfold(layer_, task, rows_);
    selecting_ = problem_.selects_keys() && !task.gathers;
    if (selecting_) selection_.mark(problem_, task, rows_);
    k_.reserve(keys * k_stride_);
    if (!layer_.latent) v_.reserve(keys * v_stride_);
    scores_.reserve(keys * kPanelRows);
    bias_.reserve(keys * kPanelRows);
    staging_.reserve(kLanes * std::max({size_, size_v_, kPrefillKeys}));
  }

  void reserve_panels(int64_t count) {
    panels_.resize(count);
    queries_.reserve(count * size_ * kPanelRows);
    values_.reserve(count * size_v_ * kPanelRows);
    for (int64_t at = 0; at < count; ++at) {
      panels_[at].queries = queries_ + at * size_ * kPanelRows;
      panels_[at].values = values_ + at * size_v_ * kPanelRows;
    }
  }

  // Spare lanes repeat the last row.
  Row row_of(const Panel& panel, int64_t at) const {
    return rows_[std::min(panel.rows.begin + at, panel.rows.end - 1)];
  }

  void start(const Task& task, Panel& panel, int64_t number) {
    const Sequence& sequence = task.sequence;
    panel.rows = {number * kPanelRows, std::min((number + 1) * kPanelRows, task.rows.size())};
    panel.started = false;
    const Range queries{rows_[panel.rows.begin].query, rows_[panel.rows.end - 1].query + 1};
    panel.seen_by_any = task.gathers ? task.keys : reached_keys(layer_, sequence, queries);
    const bool sees_everything = layer_.left < 0 && layer_.right < 0 && layer_.chunk < 0;
    if (sees_everything && !task.gathers && !problem_.at.slopes) {
      panel.seen_by_all = panel.seen_by_any;
    } else {
      place_rows(sequence, panel);
    }
    panel.one_mask_row = true;
    for (int64_t at = 0; problem_.at.mask && at < panel.vectors() * kLanes; ++at) {
      panel.mask_rows[at] = mask_row(problem_, sequence, row_of(panel, at));
      panel.one_mask_row &= panel.mask_rows[at] == panel.mask_rows[0];
    }
    for (int v = 0; v < panel.vectors(); ++v) {
      read_queries(task, panel, v);
      panel.maximum[v] = splat(kLowest);
      panel.sum[v] = Floats{};
    }
  }

  void place_rows(const Sequence& sequence, Panel& panel) const {
    for (int64_t at = 0; at < panel.vectors() * kLanes; ++at) {
      Queries& lanes = panel.lanes[at / kLanes];
      const Row row = row_of(panel, at);
      const int64_t lane = at % kLanes, position = sequence.position(row.query);
      const Range keys = visible_positions(layer_, sequence, position);
      panel.seen_by_all = at ? panel.seen_by_all & keys : keys;
      lanes.position[lane] = static_cast<int32_t>(position);
      lanes.order[lane] = sequence.order(row.query);
      lanes.begin[lane] = static_cast<int32_t>(keys.begin);
      lanes.end[lane] = static_cast<int32_t>(keys.end);
      lanes.slope[lane] = problem_.at.slopes ? problem_.at.slopes[row.head] : 0;
    }
  }

  void read_queries(const Task& task, Panel& panel, int v) {
    const bool in_place = problem_.q.dtype == Dtype::kFloat32 && problem_.q.stride[3] == 1 && size_ == layer_.head_size;
    const float* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      if (const size_t later = panel.rows.begin + v * kLanes + lane + kPanelRows; cold_ && later < rows_.size()) {
        prefetch_row(problem_.q, query_row(problem_, task.sequence, rows_[later]));
      }
      const char* row = query_row(problem_, task.sequence, row_of(panel, v * kLanes + lane));
      if (!in_place) read(problem_.q, row, layer_.head_size, staging_ + lane * size_);
      rows[lane] = in_place ? reinterpret_cast<const float*>(row) : staging_ + lane * size_;
    }
    rows_to_lanes(rows, size_, query_factor(problem_, task.kv_heads.begin), panel.queries + v * kLanes, kPanelRows);
  }

  void attend(const Task& task, Panel& panel, const Block& block) {
    Range keys = panel.seen_by_any & block.keys;
    if (block.irregular || selecting_) keys = trim(panel, block, keys);
    if (keys.empty() || (problem_.at.mask && !read_bias(task.sequence, panel, block, keys))) return;
    if (!std::exchange(copied_, true)) copy(block);
    attend<kPanelVectors>(panel, block, keys);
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
  bool read_bias(const Sequence& sequence, const Panel& panel, const Block& block, Range keys) {
    const int64_t count = keys.size(), padded = round_up(count, kLanes);
    if (panel.one_mask_row) {
      read_mask(problem_, panel.mask_rows[0], block, keys, staging_);
      for (int64_t key = 0; key < count; ++key) {
        for (int v = 0; v < kPanelVectors; ++v) store(bias_ + key * kPanelRows + v * kLanes, splat(staging_[key]));
      }
      return !hides_all(staging_, count);
    }
    // A full mask is as large as all the scores, so it comes from main memory.
    const int64_t bytes = item_size(problem_.mask.dtype);
    ahead_.mask_bytes = {keys.begin * bytes, keys.end * bytes};
    ahead_.mask_rows_left = std::min<int64_t>(kPanelRows, rows_.size() - panel.rows.end);
    for (int64_t row = 0; row < ahead_.mask_rows_left; ++row) {
      ahead_.mask_rows[row] = mask_row(problem_, sequence, rows_[panel.rows.end + row]);
    }
    bool shown = false;
    for (int64_t v = 0; v < panel.vectors(); ++v) {
      const float* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = staging_ + lane * padded;
        read_mask(problem_, panel.mask_rows[v * kLanes + lane], block, keys, staging_ + lane * padded);
      }
      shown = shown || !hides_all(staging_, kLanes * padded);
      rows_to_lanes(rows, padded, 1, bias_ + v * kLanes, kPanelRows);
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
    for (int v = 0; v < panel.vectors(); ++v) finish(task, panel, v);
  }

  void finish(const Task& task, const Panel& panel, int v) {
    const int64_t first = panel.rows.begin + v * kLanes, count = std::min<int64_t>(kLanes, panel.rows.end - first);
    const float factor = value_factor(problem_, rows_[first]);
    const bool in_place = only_divides_ && !task.split && factor != 0 && !any(panel.sum[v] == 0);
    float* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      if (const size_t later = first + lane + kPanelRows; cold_ && later < rows_.size()) {
        prefetch_output(problem_, task.sequence, rows_[later]);
      }
      rows[lane] = staging_ + lane * size_v_;
      if (in_place && lane < count) {
        rows[lane] = reinterpret_cast<float*>(output_row(problem_, task.sequence, rows_[first + lane]));
      }
    }
    lanes_to_rows(panel.values + v * kLanes, kPanelRows, size_v_, in_place ? factor / panel.sum[v] : splat(1), rows);
    for (int lane = 0; !in_place && lane < count; ++lane) {
      finish_row(problem_, task, rows_, first + lane, {rows[lane], panel.maximum[v][lane], panel.sum[v][lane]});
    }
  }

  const Problem& problem_;
  const Layer& layer_;
  const Scoring scoring_;
  const bool cold_;
  const int64_t size_, size_v_;  // In whole vectors.
  const int64_t k_stride_, v_stride_;
  const bool only_divides_;  // An output row is whole vectors of floats: its values over its sum.
  std::vector<Row> rows_;
  std::vector<Panel> panels_;
  Buffer queries_, values_, k_, v_, scores_, bias_, staging_;
  Prefetcher ahead_;
  bool copied_;     // Whether `k_` and `v_` hold the current block.
  bool selecting_;  // Whether `selection_` is this task's.
  Selection selection_;
};

}  // namespace
}  // namespace attn
