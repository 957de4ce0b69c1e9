// The entry points: picks the kernels, and runs a schedule on the caller's thread pool.
#include <cstring>
#include <exception>
#include <limits>
#include <new>

#include "schedule.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace attn {
namespace {

constexpr char kOutOfMemory[] =
    "There is no memory left for attention's scratch tiles. Free some, or use fewer threads.";

#ifdef __x86_64__
// Products of tiny weights would be subnormal, which costs some x86 cores over a hundred cycles each.
class FlushToZero {
 public:
  FlushToZero() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
};

int detect_features() {
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
  // AMX or AVX-512 arithmetic in each type. Not all compilers have names for these.
  const unsigned first = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ? edx : 0;
  const unsigned second = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) ? eax : 0;
  const bool bfloat16 = (first >> 22 | second >> 5) & 1, float16 = (first >> 23 | second >> 21) & 1;
  return 1 | avx2 << 1 | avx512 << 2 | bfloat16 << 3 | float16 << 4;
}

const Kernels* const kKernels[] = {&kPortableKernels, &kAvx2Kernels, &kAvx512Kernels};
#else
struct FlushToZero {};

int detect_features() { return 1; }

const Kernels* const kKernels[] = {&kPortableKernels};
#endif

struct Team {
  const Kernels& kernels;
  Job job;
  std::atomic<bool> failed{false};
  std::exception_ptr error{};  // The first thread's to fail.
};

// No exception may cross the thread pool.
void work(int64_t, int64_t, void* context) {
  Team& team = *static_cast<Team*>(context);
  [[maybe_unused]] const FlushToZero mode;
  try {
    team.kernels.work(team.job);
  } catch (...) {
    if (!team.failed.exchange(true)) team.error = std::current_exception();
  }
}

void fill_padding(const Problem& problem, int64_t used_tokens) {
  const int64_t begin = used_tokens * problem.layer.heads, end = problem.q.size[1] * problem.layer.heads;
  const int64_t bytes = problem.layer.head_size_v * item_size(problem.q.dtype);
  std::memset(problem.at.out + begin * bytes, 0, (end - begin) * bytes);
  if (problem.at.lse) std::fill(problem.at.lse + begin, problem.at.lse + end, -std::numeric_limits<float>::infinity());
}

const char* attend(const Problem& problem, ParallelFor parallel_for, int threads) {
  const Kernels& kernels = *kKernels[static_cast<int>(problem.layer.instruction_set)];
  const Schedule schedule = make_schedule(problem, threads, kernels.few_rows);
  fill_padding(problem, schedule.used_tokens);
  Team team{kernels, {problem, schedule.tasks}};
  if (schedule.threads == 1) {
    work(0, 1, &team);
  } else if (parallel_for(0, schedule.threads, 1, work, &team) != 0) {
    return "torch's thread pool did not run the call. Try torch.set_num_threads(1).";
  }
  if (team.error) std::rethrow_exception(team.error);
  return nullptr;
}

}  // namespace
}  // namespace attn

int attn_cpu_features() { return attn::detect_features(); }

const char* attn_attend(const attn::Problem* problem, attn::ParallelFor parallel_for, int threads) {
  try {
    return attn::attend(*problem, parallel_for, threads);
  } catch (attn::BadInput& error) {
    thread_local std::string message;
    message = std::move(error.message);
    return message.c_str();
  } catch (const std::bad_alloc&) {
    return attn::kOutOfMemory;
  }
}
