#include "sequences.h"

#include <limits>
#include <sstream>

namespace attn {
namespace {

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

// The host has checked the spans and trees themselves, but under a device plan not against the lengths.
Range table_rows(const int32_t* offsets, int64_t index, int64_t rows) {
  return offsets ? Range{offsets[index], offsets[index + 1]} & Range{0, rows} : Range{0, 0};
}

void add_tree(const Problem& problem, Sequence& sequence) {
  const Range rows = table_rows(problem.at.tree_offsets, sequence.index, problem.tree_rows);
  if (rows.size() != sequence.q_len) return;
  if (sequence.prefix() < 0) {
    reject("tree[", sequence.index, "] has ", sequence.q_len, " tokens, but kv_lens[", sequence.index, "] is ",
           sequence.kv_len, ". Count the new tokens in kv_lens.");
  }
  sequence.tree = problem.at.tree + rows.begin;
}

void add_spans(const Problem& problem, Sequence& sequence) {
  const Range rows = table_rows(problem.at.span_offsets, sequence.index, problem.span_rows);
  if (rows.empty()) return;
  const auto [start, end] = problem.at.spans[rows.end - 1];
  if (end > sequence.kv_len) {
    reject("spans[", sequence.index, "] has (", start, ", ", end, "), which is past its request's ", sequence.kv_len,
           " keys. Its tokens see each other, so bring them all in one step.");
  }
  if (sequence.tree && end > sequence.prefix()) {
    reject("spans[", sequence.index, "] has (", start, ", ", end, "), which reaches the new tokens of tree[",
           sequence.index, "]. Run the span's tokens in an earlier step.");
  }
  sequence.spans = problem.at.spans + rows.begin;
  sequence.spans_end = problem.at.spans + rows.end;
}

}  // namespace

void reject_page(const Problem& problem, int64_t sequence, int64_t column, int64_t page) {
  reject("page_table[", sequence, ", ", column, "] is ", page, ", but the cache has ", problem.k.size[0],
         " pages. Every entry that a query reaches must name one of them.");
}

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
    } else {
      queries = packed_tokens("cu_seqlens_q", problem.at.cu_seqlens_q, index, queries.end, q_tokens);
      keys = form == Form::kPaged ? Range{0, paged_length(problem, index)}
                                  : packed_tokens("cu_seqlens_k", problem.at.cu_seqlens_k, index, keys.end, kv_tokens);
      if (queries.empty()) continue;
      sequences.push_back({index, 0, queries.begin, keys.begin, queries.size(), keys.size()});
    }
    add_tree(problem, sequences.back());
    add_spans(problem, sequences.back());
  }
  return sequences;
}

}  // namespace attn
