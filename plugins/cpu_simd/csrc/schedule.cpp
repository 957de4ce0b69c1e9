#include "schedule.h"

#include <limits>
#include <sstream>

namespace attn {
namespace {

// A prefill task copies each of its keys once, for this many rows. The step is a multiple of every panel.
constexpr int64_t kPrefillRows = 512, kRowStep = 64;
// A decode task's queries and outputs stay near the core while its keys stream past.
constexpr int64_t kDecodeFloats = 16 << 10;
// Fetching a key costs about as much as multiplying it with this many rows.
constexpr int64_t kFetchRows = 4;
// Less work than this does not pay for waking a thread.
constexpr double kCostPerThread = 100e3;
// Several tasks for each thread even out their speeds, but a part of a split must repay its merging.
constexpr int64_t kTasksPerThread = 4, kFewestKeys = 128;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw BadInput{message.str()};
}

Range packed_tokens(const char* name, const int32_t* offsets, int64_t index, int64_t start, int64_t tokens) {
  if (index == 0 && offsets[0] != 0) reject(name, " must start at 0, not at ", offsets[0], ".");
  const int64_t end = offsets[index + 1];
  if (end < start) reject(name, " falls from ", start, " to ", end, " at entry ", index + 1, ". Pass running totals.");
  if (end > tokens) reject(name, "[", index + 1, "] is ", end, ", but its tensor has only ", tokens, " tokens.");
  return {start, end};
}

int64_t paged_length(const Problem& problem, int64_t index) {
  const int64_t length = problem.at.kv_lens[index], columns = problem.page_table.size[3], size = problem.k.size[1];
  if (length < 0) reject("kv_lens[", index, "] is ", length, ". A length must be at least 0.");
  if (length > columns * size) {
    reject("kv_lens[", index, "] is ", length, ", but page_table has room for ", columns, " pages of ", size,
           " tokens. Pass a wider table.");
  }
  return length;
}

// From the first key of the first query to the last key of the last.
Range reached_keys(const Layer& layer, const Sequence& sequence, Range queries) {
  const int64_t begin = visible_keys(layer, sequence.position(queries.begin), sequence.kv_len).begin;
  const int64_t end = visible_keys(layer, sequence.position(queries.end - 1), sequence.kv_len).end;
  return {begin, std::max(begin, end)};
}

void check_pages(const Problem& problem, const Sequence& sequence) {
  const Range keys = reached_keys(problem.layer, sequence, {0, sequence.q_len});
  const int64_t pages = problem.k.size[0], size = problem.k.size[1];
  if (keys.empty()) return;
  for (int64_t column = keys.begin / size, end = ceil_div(keys.end, size); column < end; ++column) {
    const int64_t page = page_id(problem, sequence.index, column);
    if (page < 0 || page >= pages) {
      reject("page_table[", sequence.index, ", ", column, "] is ", page, ", but the cache has ", pages,
             " pages. Every entry that a query reaches must name one of them.");
    }
  }
}

// The sequences that have queries. Each length is read once, so it cannot change after its check.
std::vector<Sequence> read_sequences(const Problem& problem) {
  const Form form = problem.layer.form;
  const int64_t q_tokens = problem.q.size[1], kv_tokens = problem.k.size[1];
  if (form == Form::kDense && std::max(q_tokens, kv_tokens) > std::numeric_limits<int32_t>::max()) {
    reject("A sequence has ", std::max(q_tokens, kv_tokens), " tokens, and positions have 32 bits. Split it.");
  }
  std::vector<Sequence> sequences;
  Range queries{0, 0}, keys{0, 0};
  for (int64_t index = 0; index < problem.sequences; ++index) {
    if (form == Form::kDense) {
      sequences.push_back({index, index, 0, 0, q_tokens, kv_tokens});
      continue;
    }
    queries = packed_tokens("cu_seqlens_q", problem.at.cu_seqlens_q, index, queries.end, q_tokens);
    keys = form == Form::kPaged ? Range{0, paged_length(problem, index)}
                                : packed_tokens("cu_seqlens_k", problem.at.cu_seqlens_k, index, keys.end, kv_tokens);
    if (queries.empty()) continue;
    sequences.push_back({index, 0, queries.begin, keys.begin, queries.size(), keys.size()});
    if (form == Form::kPaged) check_pages(problem, sequences.back());
  }
  return sequences;
}

Task make_task(const Layer& layer, const Sequence& sequence, Range kv_heads, Range rows, bool few_rows) {
  const Range keys = reached_keys(layer, sequence, {rows.begin / layer.group, ceil_div(rows.end, layer.group)});
  const double pairs = static_cast<double>(rows.size() + kFetchRows) * (keys.size() + kFetchRows);
  return {sequence, kv_heads, rows, keys, few_rows, pairs * kv_heads.size() * (layer.head_size + layer.head_size_v)};
}

// `wanted` is the number of tasks that would keep all threads busy if each sequence gave as many.
void add_decode_tasks(const Problem& problem, const Sequence& sequence, int64_t wanted, std::vector<Task>& tasks) {
  const Layer& layer = problem.layer;
  const int64_t rows = sequence.q_len * layer.group, floats = rows * (layer.head_size + layer.head_size_v);
  // Where a token's heads lie side by side, one task takes them together, and reads memory in order.
  const bool interleaved = problem.k.stride[2] < problem.k.stride[1] || problem.k.size[1] == 1;
  int64_t groups = interleaved ? ceil_div(layer.kv_heads * floats, kDecodeFloats) : layer.kv_heads;
  const int64_t parts = std::max<int64_t>(1, reached_keys(layer, sequence, {0, sequence.q_len}).size() / kFewestKeys);
  groups = std::max(groups, ceil_div(wanted, parts));
  for (int64_t head = 0, step = ceil_div(layer.kv_heads, groups); head < layer.kv_heads; head += step) {
    tasks.push_back(make_task(layer, sequence, {head, std::min(head + step, layer.kv_heads)}, {0, rows}, true));
  }
}

void add_prefill_tasks(const Layer& layer, const Sequence& sequence, int64_t wanted, std::vector<Task>& tasks) {
  const int64_t rows = sequence.q_len * layer.group;
  const int64_t fewest = ceil_div(wanted, layer.kv_heads);
  const int64_t for_balance = std::min(ceil_div(wanted * kTasksPerThread, layer.kv_heads), rows / (kPrefillRows / 2));
  const int64_t blocks = std::max({ceil_div(rows, kPrefillRows), fewest, for_balance});
  const int64_t step = round_up(ceil_div(rows, blocks), kRowStep);
  for (int64_t head = 0; head < layer.kv_heads; ++head) {
    for (int64_t row = 0; row < rows; row += step) {
      tasks.push_back(make_task(layer, sequence, {head, head + 1}, {row, std::min(row + step, rows)}, false));
    }
  }
}

// Divides the keys of each task that costs more than `share`.
void split_keys(const Layer& layer, double share, Schedule& schedule) {
  for (size_t at = 0, count = schedule.tasks.size(); at < count; ++at) {
    const Task whole = schedule.tasks[at];
    // Each part reads all the queries and writes all the outputs, so it needs several keys for each row.
    const int64_t most = whole.keys.size() / std::max(kFewestKeys, 8 * whole.rows.size());
    const int64_t wanted = std::min(static_cast<int64_t>(whole.cost / share + 0.5), most);
    if (wanted < 2) continue;
    const int64_t step = round_up(ceil_div(whole.keys.size(), wanted), 32), parts = ceil_div(whole.keys.size(), step);
    Task task = whole;
    task.split =
        &schedule.splits.emplace_back(parts, whole.kv_heads.size() * whole.rows.size() * Split::row_floats(layer));
    for (; task.part < parts; ++task.part) {
      const int64_t begin = whole.keys.begin + task.part * step;
      task.keys = whole.keys & Range{begin, begin + step};
      task.cost = whole.cost * task.keys.size() / whole.keys.size();
      (task.part ? schedule.tasks.emplace_back() : schedule.tasks[at]) = task;
    }
  }
}

}  // namespace

Schedule make_schedule(const Problem& problem, int threads, int64_t few_rows) {
  const Layer& layer = problem.layer;
  const std::vector<Sequence> sequences = read_sequences(problem);
  Schedule schedule;
  if (sequences.empty()) return schedule;
  schedule.used_tokens = sequences.back().q_start + sequences.back().q_len;

  double estimate = 0;
  for (const Sequence& each : sequences) {
    estimate += make_task(layer, each, {0, layer.kv_heads}, {0, each.q_len * layer.group}, false).cost;
  }
  threads = static_cast<int>(std::clamp<double>(estimate / kCostPerThread, 1, threads));
  const int64_t wanted = ceil_div(threads, sequences.size());
  for (const Sequence& each : sequences) {
    // Over a short run of keys, copying them costs the prefill kernel less than the decode kernel loses on its sums.
    if (each.q_len * layer.group <= std::clamp(each.kv_len / 2, few_rows / 2, few_rows)) {
      add_decode_tasks(problem, each, wanted, schedule.tasks);
    } else {
      add_prefill_tasks(layer, each, wanted, schedule.tasks);
    }
  }
  if (threads == 1) return schedule;

  double cost = 0;
  for (const Task& task : schedule.tasks) cost += task.cost;
  split_keys(layer, cost / (threads * kTasksPerThread), schedule);
  // With the longest first, the threads finish together.
  std::stable_sort(schedule.tasks.begin(), schedule.tasks.end(), [](auto& a, auto& b) { return a.cost > b.cost; });
  schedule.threads = static_cast<int>(std::min<size_t>(threads, schedule.tasks.size()));
  return schedule;
}

}  // namespace attn
