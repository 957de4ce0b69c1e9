#include "schedule.h"

namespace attn {
namespace {

// A prefill task copies each of its keys once, for this many rows. The step is a multiple of every panel.
constexpr int64_t kPrefillRows = 512, kRowStep = 64;
// A decode task's queries and outputs stay near the core while its keys stream past.
constexpr int64_t kDecodeFloats = 16 << 10;
// Fetching a key costs about as much as multiplying it with this many rows.
constexpr int64_t kFetchRows = 4;
// The same for a key that is gathered.
constexpr int64_t kGatherRows = 6;
// Less work than this does not pay for waking a thread.
constexpr double kCostPerThread = 100e3;
// Several tasks for each thread even out their speeds, but a part of a split must repay its merging.
constexpr int64_t kTasksPerThread = 4, kFewestKeys = 128;

// A sequence's rows that go through the same keys: all of them, or one query's if it gathers.
struct Rows {
  const Sequence& sequence;
  Range range;
  bool gathers;
};

Task make_task(const Problem& problem, const Rows& all, Range kv_heads, Range rows, bool few_rows) {
  const Layer& layer = problem.layer;
  const Range queries{rows.begin / layer.group, ceil_div(rows.end, layer.group)};
  const Range keys = all.gathers ? Range{0, problem.key_indices.size[3]} : reached_keys(layer, all.sequence, queries);
  const double pairs = static_cast<double>(rows.size() + kFetchRows) * (keys.size() + kFetchRows);
  const double cost = pairs * kv_heads.size() * (layer.head_size + layer.head_size_v);
  return {all.sequence, kv_heads, rows, keys, few_rows, all.gathers, cost};
}

// Whether each query reads its own selected keys. Where they select much of the whole, it is faster to read every key
// once for many queries, and hide the others.
bool should_gather(const Problem& problem, const Sequence& sequence, int64_t few_rows) {
  if (!problem.selects_keys()) return false;
  const int64_t group = problem.layer.group, keys = reached_keys(problem.layer, sequence, {0, sequence.q_len}).size();
  return sequence.q_len == 1 || sequence.q_len * group <= few_rows ||
         group * keys > (group + kGatherRows) * problem.key_indices.size[3];
}

std::vector<Rows> group_rows(const Problem& problem, const std::vector<Sequence>& sequences, int64_t few_rows) {
  const int64_t group = problem.layer.group;
  std::vector<Rows> groups;
  groups.reserve(sequences.size());
  for (const Sequence& each : sequences) {
    const bool gathers = should_gather(problem, each, few_rows);
    for (int64_t query = 0, step = gathers ? 1 : each.q_len; query < each.q_len; query += step) {
      groups.push_back({each, {query * group, (query + step) * group}, gathers});
    }
  }
  return groups;
}

// `wanted` is the number of tasks that would keep all threads busy if all such rows gave as many.
void add_decode_tasks(const Problem& problem, const Rows& rows, int64_t wanted, std::vector<Task>& tasks) {
  const Layer& layer = problem.layer;
  const int64_t floats = rows.range.size() * (layer.head_size + layer.head_size_v);
  // Where a token's heads lie side by side, one task takes them together, and reads memory in order.
  const bool interleaved = problem.k.stride[2] < problem.k.stride[1] || problem.k.size[1] == 1;
  int64_t groups = interleaved ? ceil_div(layer.kv_heads * floats, kDecodeFloats) : layer.kv_heads;
  const int64_t keys = make_task(problem, rows, {0, 1}, rows.range, true).keys.size();
  groups = std::max(groups, ceil_div(wanted, std::max<int64_t>(1, keys / kFewestKeys)));
  for (int64_t head = 0, step = ceil_div(layer.kv_heads, groups); head < layer.kv_heads; head += step) {
    tasks.push_back(make_task(problem, rows, {head, std::min(head + step, layer.kv_heads)}, rows.range, true));
  }
}

void add_prefill_tasks(const Problem& problem, const Rows& rows, int64_t wanted, std::vector<Task>& tasks) {
  const Layer& layer = problem.layer;
  const int64_t count = rows.range.size(), fewest = ceil_div(wanted, layer.kv_heads);
  const int64_t for_balance = std::min(ceil_div(wanted * kTasksPerThread, layer.kv_heads), count / (kPrefillRows / 2));
  const int64_t blocks = std::max({ceil_div(count, kPrefillRows), fewest, for_balance});
  int64_t step = round_up(ceil_div(count, blocks), kRowStep);
  // A latent row is read once for all heads, so threads divide the keys instead.
  if (layer.latent) step = round_up(step, layer.group);
  for (int64_t head = 0; head < layer.kv_heads; ++head) {
    for (int64_t row = rows.range.begin; row < rows.range.end; row += step) {
      tasks.push_back(make_task(problem, rows, {head, head + 1}, rows.range & Range{row, row + step}, false));
    }
  }
}

// Divides the keys of each task that costs more than `share`.
void split_keys(const Layer& layer, double share, Schedule& schedule) {
  for (size_t at = 0, count = schedule.tasks.size(); at < count; ++at) {
    const Task whole = schedule.tasks[at];
    // Each part reads all the queries and writes all the outputs, so it needs several keys for each row.
    // A latent query's heads count as one, since nothing else can spread them over threads.
    const int64_t rows = layer.latent ? whole.rows.size() / layer.group : whole.rows.size();
    const int64_t most = whole.keys.size() / std::max(kFewestKeys, 8 * rows);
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

  const std::vector<Rows> groups = group_rows(problem, sequences, few_rows);
  double estimate = 0;
  for (const Rows& rows : groups) estimate += make_task(problem, rows, {0, layer.kv_heads}, rows.range, false).cost;
  threads = static_cast<int>(std::clamp<double>(estimate / kCostPerThread, 1, threads));
  const int64_t wanted = ceil_div(threads, groups.size());
  for (const Rows& rows : groups) {
    // Over a short run of keys, copying them costs the prefill kernel less than the decode kernel loses on its sums.
    if (rows.range.size() <= std::clamp(rows.sequence.kv_len / 2, few_rows / 2, few_rows)) {
      add_decode_tasks(problem, rows, wanted, schedule.tasks);
    } else {
      add_prefill_tasks(problem, rows, wanted, schedule.tasks);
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
