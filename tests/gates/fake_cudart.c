/* Enough of the CUDA runtime for torch's attention gates to judge a made-up card. FAKE_SM names it. */
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

cudaError_t cudaGetDeviceCount(int *count) { *count = 1; return cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { *device = 0; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return cudaSuccess; }
cudaError_t cudaGetLastError(void) { return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    memset(card, 0, sizeof *card);
    card->major = atoi(getenv("FAKE_SM")) / 10;
    card->minor = atoi(getenv("FAKE_SM")) % 10;
    return cudaSuccess;
}
