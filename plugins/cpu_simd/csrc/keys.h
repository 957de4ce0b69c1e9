// Finds a task's keys in memory, a block at a time.
#pragma once

#include "memory.h"

namespace attn {
namespace {

// A query sees a key if the key's position is in its range, and its own place in a tree's order is in [start, end).
struct Place {
  int64_t position;
  int32_t start, end;
};

INLINE Place place_of(const Sequence& sequence, int64_t key) {
  if (!sequence.tree || key < sequence.prefix()) return {key, 0, std::numeric_limits<int32_t>::max()};
  const Node node = sequence.tree[key - sequence.prefix()];
  return {sequence.prefix() + node.depth, node.start, node.end};
}

// A core draws more from memory in several long streams than in one. So where the order of keys does not matter, a
// block of them can be woven: it is cut into streams, which give a key each in turn.
constexpr int64_t kStreams = 8;

// Some of a task's keys, with the address of each one's K and V row in the task's first head. Past the last key, its
// addresses repeat. A woven block has a multiple of kCapacity keys, up to kWovenCapacity.
template <int kCapacity, int kWovenCapacity = kCapacity>
struct KeyBlock {
  // Their indices. A task that gathers numbers them from the entry of its list at which the block starts.
  Range keys;
  int64_t next;  // Where the following block starts.
  const char *k[kWovenCapacity], *v[kWovenCapacity];
  // Whether positions differ from those numbers. Only then are the places filled in, with -1 past the last key.
  bool irregular;
  bool woven;  // Its addresses are not in the order of its keys.
  int32_t position[kCapacity], start[kCapacity], end[kCapacity];

  // `unordered` is whole blocks that may be woven. Throws BadInput.
  void locate(const Problem& problem, const Task& task, int64_t first, Range unordered = {}) {
    woven = unordered.contains(first);
    if (woven) return weave(problem, task, first, unordered);
    task.gathers ? gather(problem, task, first) : walk(problem, task, first);
    if (keys.empty()) return;
    for (int64_t at = keys.size(); at < kCapacity; ++at) k[at] = k[at - 1], v[at] = v[at - 1];
    for (int64_t at = keys.size(); irregular && at < kCapacity; ++at) set_place(at, {-1, 0, 0});
  }

 private:
  void walk(const Problem& problem, const Task& task, int64_t first) {
    keys = Range{first, first + kCapacity} & task.keys;
    next = keys.end;
    if (keys.empty()) return;
    const Sequence& sequence = task.sequence;
    for (int64_t at = 0; at < keys.size();) at += set_rows(problem, task, at, keys.begin + at, keys.size() - at);
    irregular = sequence.tree && keys.end > sequence.prefix();
    for (int64_t at = 0; irregular && at < keys.size(); ++at) set_place(at, place_of(sequence, keys.begin + at));
  }

  void weave(const Problem& problem, const Task& task, int64_t first, Range unordered) {
    keys = Range{first, first + kWovenCapacity} & unordered;
    next = keys.end;
    irregular = false;
    const int64_t run = keys.size() / kStreams;
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      const int64_t key = first + stream * run;
      for (int64_t at = 0; at < run;)
        at += set_rows(problem, task, at * kStreams + stream, key + at, run - at, kStreams);
    }
  }

  // Takes those of one query's selected keys that it sees. The others, and padding, are never read.
  void gather(const Problem& problem, const Task& task, int64_t first) {
    const Sequence& sequence = task.sequence;
    const int64_t query = task.rows.begin / problem.layer.group, order = sequence.order(query);
    const Range visible = visible_positions(problem.layer, sequence, sequence.position(query));
    const Integers selected = selected_keys(problem, sequence, query);
    int64_t count = 0;
    for (next = first; next < task.keys.end && count < kCapacity; ++next) {
      const int64_t key = selected[next];
      if (key < 0 || key >= sequence.kv_len) continue;
      const Place place = place_of(sequence, key);
      if (!visible.contains(place.position) || order < place.start || order >= place.end) continue;
      set_place(count, place);
      count += set_rows(problem, task, count, key, 1);
    }
    keys = {first, first + count};
    irregular = true;
  }

  // For up to `most` keys from `key` on, as far as their page goes. Returns how many.
  INLINE int64_t set_rows(const Problem& problem, const Task& task, int64_t at, int64_t key, int64_t most,
                          int64_t step = 1) {
    int64_t page = task.sequence.batch, token = task.sequence.kv_start + key;
    if (problem.layer.form == Form::kPaged) {
      const int64_t page_size = problem.k.size[1];
      page = page_id(problem, task.sequence, key / page_size);
      token = key % page_size;
      most = std::min(most, page_size - token);
    }
    const char* k_row = problem.at.k + byte_offset(problem.k, page, token, task.kv_heads.begin);
    const char* v_row = problem.at.v + byte_offset(problem.v, page, token, task.kv_heads.begin);
    const int64_t k_step = byte_offset(problem.k, 0, 1, 0), v_step = byte_offset(problem.v, 0, 1, 0);
    for (int64_t row = 0; row < most; ++row, at += step) k[at] = k_row + row * k_step, v[at] = v_row + row * v_step;
    return most;
  }

  INLINE void set_place(int64_t at, Place place) {
    position[at] = static_cast<int32_t>(place.position), start[at] = place.start, end[at] = place.end;
  }
};

}  // namespace
}  // namespace attn
