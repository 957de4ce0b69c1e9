"""FlashInfer's own prefill scheduler, cut out of its header and compiled for a card of 132 SMs."""

import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <vector>
#include "allocator.h"
using cudaStream_t = void *;
enum cudaError_t { cudaSuccess };
enum { cudaDevAttrMultiProcessorCount = 132, cudaDevAttrMaxSharedMemoryPerBlockOptin = 232448, cudaMemcpyHostToDevice };
void cudaGetDevice(int *) {}
void cudaDeviceGetAttribute(int *value, int attribute, int) { *value = attribute; }
void cudaMemcpyAsync(...) {}
#define FLASHINFER_CUDA_CALL(call) call
namespace flashinfer {
template <typename A, typename B> A ceil_div(A a, B b) { return (a + b - 1) / b; }
std::pair<int, int> GetCudaComputeCapability() { return {9, 0}; }
UPSTREAM
}
extern "C" size_t workspace(int *queries, int *pages, int rows, int size, int heads, int kv_heads, int qk, int vo,
                            int page_size, int graph, int window, int unsplit, int uniform, int always_uniform) {
    size_t floats, ints;
    flashinfer::PrefillPlanWorkspaceSize<int>(floats, ints, queries, pages, rows, size, heads, kv_heads, qk, vo,
        page_size, graph, 2, window, -1, unsplit, 0, uniform, always_uniform, nullptr);
    return floats;
}
"""
PARTS = """
    FA2DetermineCtaTileQ PrefillBinarySearchKVChunkSize PrefillSplitQOKVIndptr PrefillPlanInfo PrefillPlanImpl
    PrefillPlanWorkspaceSize
"""
NUMBERS = """
    total_num_rows batch_size num_qo_heads num_kv_heads head_dim_qk head_dim_vo page_size enable_cuda_graph window_left
    disable_split_kv uniform_q_len fixed_uniform_q_len
"""


def build():
    """A function from the arguments of a plan to the bytes of float workspace that it takes."""
    include = Path(sys.modules["flashinfer"].__file__).parent / "data/include/flashinfer"
    text = (include / "utils.cuh").read_text() + (include / "attention/scheduler.cuh").read_text()
    definition = r"^(?:template <[^\n]*>\n)?(?:inline \w+|struct) {}\b.*?^}};?$"
    parts = [re.search(definition.format(name), text, re.M | re.S)[0] for name in PARTS.split()]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "c++",
            "-std=c++20",
            "-w",
            "-shared",
            "-fPIC",
            f"-I{include}",
            "-xc++",
            "-",
            "-o",
            f"{folder}/plan.so",
        ]
        subprocess.run(command, input=PROGRAM.replace("UPSTREAM", "\n".join(parts)), text=True, check=True)
        workspace = ctypes.CDLL(f"{folder}/plan.so").workspace
    workspace.restype = ctypes.c_size_t

    def scheduler(a):
        offsets = (ctypes.c_void_p(each.data_ptr()) for each in (a.qo_indptr, a.kv_indptr))
        return workspace(*offsets, *(int(getattr(a, name)) for name in NUMBERS.split()))

    return scheduler
