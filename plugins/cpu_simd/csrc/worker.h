// One thread's part in a call.
#pragma once

#include "decode.h"
#include "prefill.h"

namespace attn {
namespace {

void work(Job& job) {
  Decode decode(job.problem);
  Prefill prefill(job.problem);
  while (const Task* task = job.take()) {
    task->few_rows ? decode.run(*task) : prefill.run(*task);
    if (task->split && task->split->unfinished.fetch_sub(1) == 1) merge_split(job.problem, *task);
  }
}

}  // namespace
}  // namespace attn
