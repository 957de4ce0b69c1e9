// The library's C interface. library.py packs a Problem, so each of its fields has eight bytes.
#pragma once

#include <cstdint>

namespace attn {

enum class InstructionSet : int64_t { kPortable, kAvx2, kAvx512 };
enum class Form : int64_t { kDense, kVarlen, kPaged };
enum class Dtype : int64_t { kFloat32, kBFloat16, kFloat16, kFloat8E4M3, kFloat8E5M2, kFloat64, kBool, kInt32, kInt64 };

// What the spec fixes.
struct Layer {
  InstructionSet instruction_set;
  Form form;
  int64_t heads, kv_heads, group, head_size, head_size_v;
  int64_t latent;              // V is the first columns of K.
  int64_t left, right, chunk;  // Negative is unbounded.
  double scale, softcap;       // A cap of 0 is none.
};

// A tensor, less its address. Strides count elements. Missing axes come first, with size 1, and a mask has stride 0
// along the axes that it broadcasts.
struct Layout {
  Dtype dtype;
  int64_t size[4], stride[4];

  int64_t elements() const { return size[0] * size[1] * size[2] * size[3]; }
};

// Half-open positions whose tokens see each other. A sequence's spans rise, and do not overlap.
struct Span {
  int32_t start, end;
};

// A token of a tree: its depth, and the half-open range that its subtree takes in a depth-first order.
struct Node {
  int32_t depth, start, end;
};

// An address is null where the call has no such tensor.
struct Addresses {
  const char *q, *k, *v;
  char* out;  // Contiguous, as is the LSE.
  float* lse;
  const char* mask;
  const float *sinks, *slopes;
  const int32_t *cu_seqlens_q, *cu_seqlens_k, *kv_lens;
  const char* page_table;
  const char* key_indices;
  const float *k_scales, *v_scales;  // For each KV head.
  const int32_t* span_offsets;       // Of each sequence's rows, and of their end.
  const Span* spans;
  const int32_t* tree_offsets;
  const Node* tree;
};

// One call. The caller vouches for shapes and addresses. The values in the index tensors are checked here.
struct Problem {
  Layer layer;
  Layout q, k, v;  // (batch or page, token, head, element)
  Layout mask;     // (batch, head, query, key)
  Layout page_table;
  Layout key_indices;  // (1, batch, query, entry), or all zeros
  int64_t sequences, span_rows, tree_rows;
  double k_scale, v_scale;
  Addresses at;

  // An empty list has no address, and selects nothing.
  bool selects_keys() const { return key_indices.size[0]; }
};

// The signature of torch_parallel_for, in torch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void*), void*);

}  // namespace attn

extern "C" {

// Bit i is set if this CPU runs instruction set i. The next two say that it multiplies bfloat16 and float16 itself.
[[gnu::visibility("default")]] int attn_cpu_features();

// Returns null, or a message that lasts until this thread's next call.
[[gnu::visibility("default")]] const char* attn_attend(const attn::Problem*, attn::ParallelFor, int threads);
}
