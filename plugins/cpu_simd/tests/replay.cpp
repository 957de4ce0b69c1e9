// Serves attn_attend over a pipe, so that builds which Python cannot load run the same tests. builds.py is the client.
//
// A request is the thread count, a Problem, and for each address a byte count and the bytes. Each tensor gets an
// allocation of exactly that size, so that a sanitizer sees any stray access. The reply is the error, the output and
// the LSE, each after its byte count.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "problem.h"

namespace {

template <class T>
bool receive(T* to, size_t count = 1) {
  return count == 0 || std::fread(to, sizeof(T), count, stdin) == count;
}

void send(const char* bytes, int64_t count) {
  std::fwrite(&count, sizeof count, 1, stdout);
  if (count) std::fwrite(bytes, 1, count, stdout);
}

int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*run)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t at = begin; at < end; ++at) threads.emplace_back(run, at, at + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

}  // namespace

int main() {
  constexpr int kTensors = sizeof(attn::Addresses) / sizeof(char*), kOut = 3, kLse = 4;
  int64_t threads;
  attn::Problem problem;
  while (receive(&threads) && receive(&problem)) {
    std::vector<char> tensors[kTensors];
    char* addresses[kTensors];
    for (int at = 0; at < kTensors; ++at) {
      int64_t count;
      if (!receive(&count)) return EXIT_FAILURE;
      tensors[at].resize(count);
      if (!receive(tensors[at].data(), count)) return EXIT_FAILURE;
      addresses[at] = count ? tensors[at].data() : nullptr;
    }
    std::memcpy(&problem.at, addresses, sizeof addresses);
    const char* error = attn_attend(&problem, parallel_for, static_cast<int>(threads));
    send(error, error ? std::strlen(error) : 0);
    for (const int at : {kOut, kLse}) send(tensors[at].data(), tensors[at].size());
    std::fflush(stdout);
  }
}
