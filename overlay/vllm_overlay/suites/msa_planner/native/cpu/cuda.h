// SPDX-License-Identifier: Apache-2.0
// As much of CUDA as the planner and the harness use, for a C++ compiler.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "cta.h"

#define __device__
#define __global__
#define __forceinline__ inline
// All coroutines are on one thread. Unlike `static`, this also goes with `extern`.
#define __shared__ thread_local

using std::max;
using std::min;

inline int __syncthreads_count(int value) {
  return cta::barrier.join(blockDim.x, threadIdx.x, value).nonzero;
}
inline int __syncthreads_or(int value) { return __syncthreads_count(value) > 0; }
inline void __syncthreads() { __syncthreads_count(0); }

inline const int* lanes(unsigned mask, int value) {
  return cta::warps[threadIdx.x / 32].join(__builtin_popcount(mask), threadIdx.x % 32, value).values;
}
inline int __shfl_xor_sync(unsigned mask, int value, int bits) {
  return lanes(mask, value)[threadIdx.x % 32 ^ bits];
}
inline int __shfl_up_sync(unsigned mask, int value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return lanes(mask, value)[lane < distance ? lane : lane - distance];
}
inline int __reduce_min_sync(unsigned mask, int value) {
  const int* values = lanes(mask, value);
  return *std::min_element(values, values + __builtin_popcount(mask));
}
inline int __reduce_add_sync(unsigned mask, int value) {
  const int* values = lanes(mask, value);
  return std::accumulate(values, values + __builtin_popcount(mask), 0);
}
inline int atomicAdd(int* target, int value) { return (*target += value) - value; }

namespace flashinfer {
// The dynamic shared memory, by the name that plan_kernel declares.
alignas(16) thread_local char __plan_smem[227 << 10];
}

// library.py turns kernel<<<grid, block, bytes, stream>>> into a call of this.
using cudaStream_t = void*;
template <class Kernel>
auto configure(Kernel kernel, int, int block, int bytes, cudaStream_t) {
  std::memset(flashinfer::__plan_smem, 0x5a, bytes);
  return [=](auto... arguments) { cta::run(block, [=] { kernel(arguments...); }); };
}

enum cudaError_t { cudaSuccess };
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaFuncAttributeMaxDynamicSharedMemorySize };
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline void cudaFuncSetAttribute(...) {}
inline cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = std::malloc(bytes);
  return cudaSuccess;
}
inline cudaError_t cudaFree(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int = 0) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
#define cudaMemcpyToSymbol(symbol, from, bytes) cudaMemcpy(&symbol, from, bytes)
#define cudaMemcpyFromSymbol(to, symbol, bytes) cudaMemcpy(to, &symbol, bytes)
