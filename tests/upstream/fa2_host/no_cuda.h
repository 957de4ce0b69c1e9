// Enough of CUDA for FlashAttention-2's host code to run on CPU tensors. FAKE_SM names the card.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/functional.h>
#include <torch/python.h>

#include <cstdlib>

using cudaStream_t = void *;
enum cudaError_t { cudaSuccess };
enum Attribute { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor, cudaDevAttrMultiProcessorCount };

inline const char *cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int *value, Attribute which, int) {
    const int sm = std::atoi(std::getenv("FAKE_SM")), values[] = {sm / 10, sm % 10, 108};
    return *value = values[which], cudaSuccess;
}

namespace cutlass {
struct half_t {};
struct bfloat16_t {};
}  // namespace cutlass

namespace at {
struct PhiloxCudaState { uint64_t seed; };
struct CUDAGeneratorImpl : CPUGeneratorImpl {
    PhiloxCudaState philox_cuda_state(uint64_t) { return {random()}; }
};
namespace cuda {
struct CUDAGuard { Device device; };
struct Stream { cudaStream_t stream() { return nullptr; } };
inline Stream getCurrentCUDAStream() { return {}; }
namespace detail { inline const Generator &getDefaultCUDAGenerator() { return at::detail::getDefaultCPUGenerator(); } }
namespace philox { inline std::tuple<uint64_t, uint64_t> unpack(PhiloxCudaState state) { return {state.seed, 0}; } }
}  // namespace cuda
}  // namespace at

#define is_cuda is_cpu
#define kCUDA kCPU
