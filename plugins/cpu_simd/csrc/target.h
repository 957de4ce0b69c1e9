// What a file needs before it compiles the kernels for one instruction set.
//
// Shared headers come before BEGIN_TARGET, and all that follows it has internal linkage. Otherwise the linker could
// keep the AVX-512 copy of an inline function, and hand it to a CPU without AVX-512.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

#include "schedule.h"

#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(GCC unroll times)
#define INLINE [[gnu::always_inline]] inline

#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace attn {

template <class Element, int kCount>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(kCount * sizeof(Element))));
};

template <class Element, int kCount>
using Vector = typename VectorOf<Element, kCount>::Type;

}  // namespace attn
