// The part of CUDA's runtime that launchers commonly use. Device memory is the host's.
#pragma once
#include "standard.h"

enum cudaError { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration = 9, cudaErrorIllegalAddress = 700 };
using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 2, cudaDevAttrMaxThreadsPerBlock = 1024 };  // each is its answer
struct cudaDeviceProp { int multiProcessorCount = 2, maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048, warpSize = 32; };

extern "C" int gpukit_launch(char* (*entry)(const char*), const char* arguments, const unsigned* geometry);

namespace emulator {
static cudaError_t last_error;
static thread_local char anchor;

// kernel<<<sizes>>>(arguments) is rewritten as Launch(sizes) = [&] { kernel(arguments); }.
struct Launch {
  unsigned sizes[8];
  Launch(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = nullptr, unsigned cluster = 1)
      : sizes{grid.x, grid.y, grid.z, block.x, block.y, block.z, unsigned(shared), cluster} {}

  template <class F>
  void operator=(F thread) {
    const auto entry = [](const char* work) { return work ? (*(F*)work)(), &anchor : &anchor; };
    const auto threads = 1ull * sizes[3] * sizes[4] * sizes[5];
    const bool fits = threads && threads <= 1024 && sizes[0] && sizes[1] - 1 < 65535 && sizes[2] - 1 < 65535;
    if (!fits || sizes[6] > 227 * 1024 || sizes[7] > 16) last_error = cudaErrorInvalidConfiguration;
    else if (gpukit_launch(entry, (const char*)&thread, sizes)) last_error = cudaErrorIllegalAddress;
  }
};
}  // namespace emulator

inline cudaError_t cudaPeekAtLastError() { return emulator::last_error; }
inline cudaError_t cudaGetLastError() { const auto was = emulator::last_error; return emulator::last_error = cudaSuccess, was; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress         ? "a stray or misaligned access, a failed assertion or a barrier that is never reached"
         : error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
         : error                                  ? "invalid argument" : "no error";
}
inline cudaError_t cudaDeviceSynchronize() { return emulator::last_error == cudaErrorIllegalAddress ? emulator::last_error : cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return *value = which, cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int) { return *found = {}, cudaSuccess; }
inline cudaError_t cudaGetSymbolAddress(void** address, const void* symbol) { return *address = (void*)symbol, cudaSuccess; }
template <class F> cudaError_t cudaFuncSetAttribute(F, cudaFuncAttribute, int bytes) { return bytes > 227 * 1024 ? cudaErrorInvalidValue : cudaSuccess; }
template <class V> cudaError_t cudaMalloc(V** made, size_t bytes) { return *made = (V*)memset(malloc(bytes), 0xff, bytes), cudaSuccess; }
inline cudaError_t cudaFree(void* made) { return free(made), cudaSuccess; }
inline cudaError_t cudaMemset(void* to, int byte, size_t bytes, cudaStream_t = nullptr) { return memset(to, byte, bytes), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t = nullptr) {
  return memmove(to, from, bytes), cudaSuccess;
}
template <class V> cudaError_t cudaMemcpyToSymbol(V& to, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind = {}, cudaStream_t = nullptr) {
  return memmove((char*)&to + offset, from, bytes), cudaSuccess;
}
template <class V> cudaError_t cudaMallocHost(V** made, size_t bytes, unsigned = 0) { return cudaMalloc(made, bytes); }
inline cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidValue : cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaDeviceReset() { return cudaSuccess; }

// Every launch has ended when it returns, so streams and events have nothing to order. There is no time to give.
using cudaEvent_t = struct CUevent_st*;
enum { cudaStreamDefault, cudaStreamNonBlocking, cudaEventDefault = 0, cudaEventDisableTiming = 2 };
inline cudaError_t cudaStreamCreate(cudaStream_t* made, unsigned = 0) { return *made = nullptr, cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned = 0) { return cudaSuccess; }
inline cudaError_t cudaEventCreate(cudaEvent_t* made, unsigned = 0) { return *made = nullptr, cudaSuccess; }
inline cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t = nullptr) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return *ms = __builtin_nanf(""), cudaSuccess; }
#define cudaStreamCreateWithFlags cudaStreamCreate
#define cudaEventCreateWithFlags cudaEventCreate
#define cudaMallocManaged cudaMallocHost
#define cudaFreeHost cudaFree
#define cudaMemsetAsync cudaMemset
#define cudaMemcpyAsync cudaMemcpy
#define cudaMemcpyToSymbolAsync cudaMemcpyToSymbol
