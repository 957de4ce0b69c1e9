// The kernel for few rows, which is bound by reading K and V.
//
// A head's elements lie in the vector lanes. K and V are read where they lie, converted in registers, and used for up
// to four rows at once. Both products take a group of keys through all heads before the next group. That reads memory
// in several streams, from which a core draws more than from one.
#pragma once

#include "rows.h"

namespace attn {
namespace {

constexpr int64_t kFewRows = 16 + kLanes / 2;
constexpr int kTileRows = 4, kGroupKeys = std::max(kLanes, 8), kDecodeKeys = 64;
// Streams break off between K and V, so woven blocks are longer. Others prefetch a whole block, which must stay small.
// With a power of two, the streams would all fall into the same sets of the cache.
constexpr int kWovenKeys = 9 * kDecodeKeys, kScoreStride = kWovenKeys;

// Keys, or vectors of V, that a tile takes at once.
constexpr int tile_width(int rows) { return rows == 4 && kRegisters == 16 ? 2 : 4; }

// Tiles are all of one height, which leaves the fewest spare rows.
constexpr int64_t tile_height(int64_t rows) {
  return rows <= kTileRows ? rows : round_up(rows, 3) < round_up(rows, kTileRows) ? 3 : kTileRows;
}

// A group of keys in one head. Key j's row starts at rows[j] + offset.
struct Group {
  const char* const* rows;
  int64_t offset;
  int64_t keys;  // Later rows repeat the last key.

  template <class T>
  INLINE const T* row(int64_t key) const {
    return reinterpret_cast<const T*>(rows[key] + offset);
  }
};

// One block of K or V.
struct Operand {
  const char* const* rows;  // Of each key, in the first head.
  int64_t keys, heads, head_bytes;
  int64_t size;  // Of a row, and at least kLanes. A row's last vector ends with it, so it may overlap the one before.
  // The rows to prefetch, and by how many heads the prefetching leads.
  const char* const* later_rows;
  int64_t lead;

  INLINE Group group(int64_t first, int64_t head) const {
    return {rows + first, head * head_bytes, std::min<int64_t>(kGroupKeys, keys - first)};
  }

  INLINE Group later_group(int64_t first, int64_t head) const {
    const bool wraps = head + lead >= heads;
    return {later_rows + first + wraps * kGroupKeys, (head + lead - wraps * heads) * head_bytes, kGroupKeys};
  }
};

// Prefetches a line for each that starts in the next `kBytes` bytes, from each row of the group in turn.
template <int kBytes>
INLINE void prefetch_across(Group group, size_t& done) {
  if (kBytes >= kCacheLine || done % kCacheLine == 0) {
    UNROLL(4)
    for (int at = 0; at < kBytes; at += kCacheLine) {
      const size_t line = done / kCacheLine + at / kCacheLine;
      prefetch(group.rows[line % kGroupKeys], group.offset + line / kGroupKeys * kCacheLine);
    }
  }
  done += kBytes;
}

// sums[r][j] += queries[r] * k[j], lane by lane, for one vector of each.
template <class T, int kRows, int kKeys>
INLINE void multiply_vectors(const float* queries, int64_t stride, const T* const (&k)[kKeys], int64_t at,
                             Floats (&sums)[kRows][kKeys]) {
  Floats query[kRows];
  UNROLL(4)
  for (int r = 0; r < kRows; ++r) query[r] = in_register(load(queries + r * stride));
  UNROLL(4)
  for (int j = 0; j < kKeys; ++j) {
    const Floats elements = in_register(load(k[j] + at));
    UNROLL(4)
    for (int r = 0; r < kRows; ++r) sums[r][j] = fma(query[r], elements, sums[r][j]);
  }
}

// scores[r][j] = queries[r] . k[j], for a group of keys in one head.
template <class T, int kRows>
INLINE void score_group(const float* queries, Group k, Group later, int64_t size, float* scores) {
  constexpr int kKeys = tile_width(kRows);
  const int64_t stride = round_up(size, kLanes), last = size - kLanes;
  Floats products[kRows][kGroupKeys];
  size_t done = 0;
  for (int key = 0; key < kGroupKeys; key += kKeys) {
    Floats sums[kRows][kKeys] = {};
    const T* rows[kKeys];
    UNROLL(4)
    for (int j = 0; j < kKeys; ++j) rows[j] = k.row<T>(key + j);
    for (int64_t at = 0; at < last; at += kLanes) {
      prefetch_across<kKeys * kLanes * sizeof(T)>(later, done);
      multiply_vectors(queries + at, stride, rows, at, sums);
    }
    prefetch_across<kKeys * kLanes * sizeof(T)>(later, done);
    multiply_vectors(queries + stride - kLanes, stride, rows, last, sums);
    UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      UNROLL(4)
      for (int j = 0; j < kKeys; ++j) products[r][key + j] = sums[r][j];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int key = 0; key < kGroupKeys; key += kLanes)
      store(scores + r * kScoreStride + key, sum_each(products[r] + key));
  }
}

// values[r] += the sum over j of weights[r][j] * v[j], for kVectors vectors of V from element `at` on.
template <class T, int kRows, int kVectors>
INLINE void add_vectors(const float* weights, Group v, Group later, int64_t at, float* values, int64_t stride) {
  Floats sums[kRows][kVectors];
  UNROLL(4)
  for (int r = 0; r < kRows; ++r) {
    UNROLL(4)
    for (int c = 0; c < kVectors; ++c) sums[r][c] = load(values + r * stride + c * kLanes);
  }
  UNROLL(2)
  for (int64_t key = 0; key < v.keys; ++key) {
    UNROLL(4)
    for (size_t line = 0; line < kVectors * kLanes * sizeof(T); line += kCacheLine) {
      prefetch(later.rows[key], later.offset + at * sizeof(T) + line);
    }
    Floats weight[kRows];
    UNROLL(4)
    for (int r = 0; r < kRows; ++r) weight[r] = splat(weights[r * kScoreStride + key]);
    UNROLL(4)
    for (int c = 0; c < kVectors; ++c) {
      const Floats elements = in_register(load(v.row<T>(key) + at + c * kLanes));
      UNROLL(4)
      for (int r = 0; r < kRows; ++r) sums[r][c] = fma(weight[r], elements, sums[r][c]);
    }
  }
  UNROLL(4)
  for (int r = 0; r < kRows; ++r) {
    UNROLL(4)
    for (int c = 0; c < kVectors; ++c) store(values + r * stride + c * kLanes, sums[r][c]);
  }
}

// The same for whole rows.
template <class T, int kRows>
INLINE void add_group(const float* weights, Group v, Group later, int64_t size, float* values) {
  constexpr int kVectors = tile_width(kRows);
  const int64_t stride = round_up(size, kLanes);
  int64_t at = 0;
  for (; at + kVectors * kLanes <= size; at += kVectors * kLanes) {
    add_vectors<T, kRows, kVectors>(weights, v, later, at, values + at, stride);
  }
  for (; at < size; at += kLanes)
    add_vectors<T, kRows, 1>(weights, v, later, std::min(at, size - kLanes), values + at, stride);
}

// Each head has `rows` rows of queries, scores and values, which is a multiple of kRows.
template <class T, int kRows>
void score_keys(const float* queries, const Operand k, int64_t rows, float* scores) {
  const int64_t stride = round_up(k.size, kLanes);
  for (int64_t first = 0; first < k.keys; first += kGroupKeys) {
    for (int64_t head = 0; head < k.heads; ++head) {
      const Group group = k.group(first, head), later = k.later_group(first, head);
      for (int64_t row = head * rows; row < (head + 1) * rows; row += kRows) {
        score_group<T, kRows>(queries + row * stride, group, later, k.size, scores + row * kScoreStride + first);
      }
    }
  }
}

template <class T, int kRows>
void add_values(const float* weights, const Operand v, int64_t rows, float* values) {
  const int64_t stride = round_up(v.size, kLanes);
  for (int64_t first = 0; first < v.keys; first += kGroupKeys) {
    for (int64_t head = 0; head < v.heads; ++head) {
      const Group group = v.group(first, head), later = v.later_group(first, head);
      for (int64_t row = head * rows; row < (head + 1) * rows; row += kRows) {
        add_group<T, kRows>(weights + row * kScoreStride + first, group, later, v.size, values + row * stride);
      }
    }
  }
}

// Both products for one dtype, by the rows of a tile less one.
struct Products {
  decltype(&score_keys<float, 1>) score[kTileRows], add[kTileRows];
};

template <class T>
constexpr Products kProductsOf{{score_keys<T, 1>, score_keys<T, 2>, score_keys<T, 3>, score_keys<T, 4>},
                               {add_values<T, 1>, add_values<T, 2>, add_values<T, 3>, add_values<T, 4>}};

// In the order of Dtype.
constexpr Products kProducts[] = {kProductsOf<float>, kProductsOf<BFloat16>, kProductsOf<Float16>,
                                  kProductsOf<Float8E4M3>, kProductsOf<Float8E5M2>};

// K or V as the products read it: in place if its rows are contiguous and fill a vector, and otherwise from a copy.
class Source {
 public:
  explicit Source(const Layout& layout)
      : layout_(layout), in_place_(layout.stride[3] == 1 && layout.size[3] >= kLanes) {}

  bool in_place() const { return in_place_; }
  // Of a row of queries or values, in whole vectors.
  int64_t size() const { return round_up(layout_.size[3], kLanes); }
  const Products& products() const { return kProducts[static_cast<int>(in_place_ ? layout_.dtype : Dtype::kFloat32)]; }

  // Moves a query's last elements to the lanes where K's last vector has them, with zeros in the overlap.
  void align_tail(float* query) const {
    if (!overlaps()) return;
    const Floats tail = load(query + layout_.size[3] - kLanes);
    store(query + size() - kLanes, lane_numbers(EachLane{}) < splat_int(size() - layout_.size[3]) ? Floats{} : tail);
  }

  // Moves the sums of V's last vector to their place in the row.
  void restore_tail(float* values) const {
    if (overlaps()) store(values + layout_.size[3] - kLanes, load(values + size() - kLanes));
  }

  // Consecutive short tokens are a single stream. With the very shortest, arithmetic is the limit all the same.
  bool gains_by_weaving(int64_t heads) const {
    return in_place_ && Range{kShortToken, kLongToken}.contains(heads * size() * item_size(layout_.dtype));
  }

  // `next` is the following block's rows.
  Operand operand(const char* const* rows, const char* const* next, int64_t keys, int64_t heads, bool woven) {
    const int64_t head_bytes = byte_offset(layout_, 0, 0, 1), row_bytes = size() * item_size(layout_.dtype);
    if (!in_place_) return copy(rows, next, keys, heads, head_bytes);
    if (woven || heads * row_bytes >= kLongToken) {
      // Each token of a group is a stream, and prefetching runs a little ahead in it.
      std::copy_n(next, kGroupKeys, std::copy_n(rows, woven ? keys : kDecodeKeys, addresses_));
      return {
          rows, keys, heads, head_bytes, layout_.size[3], addresses_, std::min(heads, ceil_div(kLeadBytes, row_bytes))};
    }
    // To make several streams all the same, each group prefetches rows from all over the next block.
    constexpr int kGroups = kDecodeKeys / kGroupKeys;
    for (int at = 0; at < kDecodeKeys; ++at) addresses_[at] = next[at % kGroupKeys * kGroups + at / kGroupKeys];
    return {rows, keys, heads, head_bytes, layout_.size[3], addresses_, 0};
  }

 private:
  static constexpr int64_t kShortToken = 256, kLongToken = 2048, kLeadBytes = 512;

  bool overlaps() const { return in_place_ && layout_.size[3] % kLanes; }

  Operand copy(const char* const* rows, const char* const* next, int64_t keys, int64_t heads, int64_t head_bytes) {
    copy_.reserve(keys * heads * size());
    for (int64_t key = 0; key < kDecodeKeys; ++key) {
      float* to = copy_ + std::min(key, keys - 1) * heads * size();
      addresses_[key] = reinterpret_cast<const char*>(to);
      for (int64_t head = 0; key < keys && head < heads; ++head) {
        prefetch_row(layout_, next[key] + head * head_bytes);
        read(layout_, rows[key] + head * head_bytes, layout_.size[3], to + head * size());
      }
    }
    return {addresses_, keys, heads, size() * item_size(Dtype::kFloat32), size(), addresses_, 0};
  }

  const Layout& layout_;
  const bool in_place_;
  Buffer copy_;
  const char* addresses_[kWovenKeys + kGroupKeys];
};

class Decode {
 public:
  explicit Decode(const Problem& problem) : problem_(problem), scoring_(problem), k_(problem.k), v_(problem.v) {}

  void run(const Task& task) {
    // Spare rows repeat a head's last.
    const int64_t heads = task.kv_heads.size(), height = tile_height(task.rows.size());
    const int64_t rows = round_up(task.rows.size(), height);
    start(task, rows);
    Block blocks[2], *block = &blocks[0], *next = &blocks[1];
    const Range unordered = k_.gains_by_weaving(heads) && v_.in_place() ? unordered_keys(task) : Range{};
    for (block->locate(problem_, task, task.keys.begin, unordered); !block->keys.empty(); std::swap(block, next)) {
      next->locate(problem_, task, block->next, unordered);
      if (problem_.at.mask && !read_bias(*block)) continue;
      const auto& later = next->keys.empty() ? *block : *next;
      const int64_t keys = block->keys.size();
      k_.products().score[height - 1](queries_, k_.operand(block->k, later.k, keys, heads, block->woven), rows,
                                      scores_);
      for (int64_t row = 0; row < heads * rows; ++row) softmax(row, *block);
      v_.products().add[height - 1](scores_, v_.operand(block->v, later.v, keys, heads, block->woven), rows, values_);
    }
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t row = 0, at = head * rows; row < task.rows.size(); ++row, ++at) {
        v_.restore_tail(values_ + at * v_.size());
        const Partial result{values_ + at * v_.size(), states_[at].maximum, sum_of_lanes(states_[at].sums)};
        finish_row(problem_, task, rows_, head * task.rows.size() + row, result);
      }
    }
  }

 private:
  using Block = KeyBlock<kDecodeKeys, kWovenKeys>;

  struct alignas(kCacheLine) RowState {
    Floats sums;  // Of the weights, lane by lane.
    float maximum, slope;
    int64_t position, order;
    Range visible;
    const char* mask;
    const float* bias;  // Rows with one row of the mask share its copy.
  };

  void start(const Task& task, int64_t rows) {
    const int64_t count = task.kv_heads.size() * rows;
    states_.resize(count);
    queries_.reserve(count * k_.size());
    values_.reserve(count * v_.size());
    scores_.reserve(count * kScoreStride);
    if (problem_.at.mask) bias_.reserve(count * kDecodeKeys);
    std::fill_n(&values_[0], count * v_.size(), 0.0f);
    unfold(problem_.layer, task, rows_);
    for (int64_t head = 0; head < task.kv_heads.size(); ++head) {
      for (int64_t row = 0; row < rows; ++row) {
        start(task.sequence, rows_[head * task.rows.size() + std::min(row, task.rows.size() - 1)], head * rows + row);
      }
      scale(queries_ + head * rows * k_.size(), rows * k_.size(),
            splat(query_factor(problem_, task.kv_heads.begin + head)));
    }
  }

  void start(const Sequence& sequence, Row row, int64_t at) {
    RowState& state = states_[at];
    state.sums = Floats{};
    state.maximum = kLowest;
    state.slope = problem_.at.slopes ? problem_.at.slopes[row.head] : 0;
    state.position = sequence.position(row.query);
    state.order = sequence.order(row.query);
    state.visible = visible_positions(problem_.layer, sequence, state.position);
    if (problem_.at.mask) {
      state.mask = mask_row(problem_, sequence, row);
      state.bias = at && state.mask == states_[at - 1].mask ? states_[at - 1].bias : bias_ + at * kDecodeKeys;
    }
    read(problem_.q, query_row(problem_, sequence, row), problem_.layer.head_size, queries_ + at * k_.size());
    k_.align_tail(queries_ + at * k_.size());
  }

  // The whole blocks that every row sees, and scores without regard to position.
  Range unordered_keys(const Task& task) const {
    if (task.gathers || problem_.at.mask || problem_.at.slopes) return {};
    Range keys = task.keys;
    if (task.sequence.tree) keys.end = std::min(keys.end, task.sequence.prefix());
    for (int64_t row = 0; row < task.rows.size(); ++row) keys = keys & states_[row].visible;
    const int64_t begin = task.keys.begin + round_up(keys.begin - task.keys.begin, kDecodeKeys);
    return {begin, begin + (keys.end - begin) / kDecodeKeys * kDecodeKeys};
  }

  // False if the mask hides all these keys from every row.
  bool read_bias(const Block& block) {
    const Range keys = block.keys;
    bool shown = false;
    for (size_t row = 0; row < states_.size(); ++row) {
      float* own = bias_ + row * kDecodeKeys;
      if (states_[row].bias != own) continue;
      read_mask(problem_, states_[row].mask, block, keys, own);
      std::fill(own + round_up(keys.size(), kLanes), own + round_up(keys.size(), kGroupKeys), -kInfinity);
      shown = shown || !hides_all(own, keys.size());
    }
    return shown;
  }

  INLINE void adjust(const RowState& state, Range keys, float* scores, int64_t count) const {
    const Range seen = state.visible & keys;
    const bool at_edge = seen.size() != count;
    if (!at_edge && scoring_.plain()) return;
    // Positions count from the block's first key.
    const Queries queries{splat_int(state.position - keys.begin), splat_int(seen.begin - keys.begin),
                          splat_int(seen.end - keys.begin), Ints{}, splat(state.slope)};
    for (int64_t at = 0; at < count; at += kLanes) {
      const Ints key = splat_int(at) + lane_numbers(EachLane{});
      store(scores + at, scoring_.adjust(load(scores + at), queries, key, state.bias, at, at_edge));
    }
  }

  void adjust_irregular(const RowState& state, const Block& block, float* scores, int64_t count) const {
    const Queries queries{splat_int(state.position), splat_int(state.visible.begin), splat_int(state.visible.end),
                          splat_int(state.order), splat(state.slope)};
    for (int64_t at = 0; at < count; at += kLanes) {
      const Floats score =
          scoring_.adjust(load(scores + at), queries, load_as<Ints>(block.position + at), state.bias, at, true);
      const Ints on_path = queries.descend_from(load_as<Ints>(block.start + at), load_as<Ints>(block.end + at));
      store(scores + at, on_path ? score : splat(-kInfinity));
    }
  }

  // Turns one row's scores into weights, and rescales all that was summed before.
  INLINE void softmax(int64_t row, const Block& block) {
    RowState& state = states_[row];
    float *scores = scores_ + row * kScoreStride, *values = values_ + row * v_.size();
    const int64_t count = round_up(block.keys.size(), kGroupKeys);
    block.irregular ? adjust_irregular(state, block, scores, count) : adjust(state, block.keys, scores, count);
    Floats highest = splat(state.maximum);
    for (int64_t at = 0; at < count; at += kLanes) highest = max(highest, load(scores + at));
    highest = max_of_lanes(highest);
    if (highest[0] != state.maximum) {
      const Floats keep = exp(state.maximum - highest);
      scale(values, v_.size(), keep);
      state.sums *= keep;
      state.maximum = highest[0];
    }
    Floats added{};
    for (int64_t at = 0; at < count; at += kLanes) {
      const Floats weights = exp(load(scores + at) - highest);
      store(scores + at, weights);
      added += weights;
    }
    state.sums += added;
  }

  const Problem& problem_;
  const Scoring scoring_;
  Source k_, v_;
  std::vector<Row> rows_;
  std::vector<RowState> states_;  // By KV head and row, spare ones included, as are the buffers.
  Buffer queries_, scores_, bias_, values_;
};

}  // namespace
}  // namespace attn
