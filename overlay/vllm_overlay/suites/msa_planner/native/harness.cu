// SPDX-License-Identifier: Apache-2.0
// A C interface to either copy of plan.cuh, for library.py.
#include <cstddef>
#include <cstdint>

enum class Path : int { stock, uniform, waves, adaptive };

struct Trace {
  Path path;
  int waves;
};

static __device__ Trace trace;
#define FAST_PLAN_TRACE(name, count) \
  if (threadIdx.x == 0) trace = {Path::name, count}

#include "plan.cuh"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define RETURN_IF_FAILED(call) \
  if (const cudaError_t error = (call); error != cudaSuccess) return cudaGetErrorString(error)

// Both are in the order of case.py.
struct Scalars {
  int qo_tile, kv_tile, batch, heads, buckets, causal, splits, pack_factor;
};
enum { kSegments, kQoLens, kKvLens, kQoOffsets, kRange, kInfo, kBegin, kEnd, kSplit, kRows, kCost, kArrays };

// The arrays are on the device. Each function returns null, or what went wrong.
EXPORT const char* launch(const Scalars* s, void** arrays, cudaStream_t stream) {
  auto ints = [&](int which) { return static_cast<int*>(arrays[which]); };
  auto words = [&](int which) { return static_cast<uint64_t*>(arrays[which]); };
#ifdef Q8KV4
  RETURN_IF_FAILED(flashinfer::plan_kernel_wrapper(
      ints(kSegments), ints(kQoLens), ints(kKvLens), words(kRange), words(kInfo), s->qo_tile,
      s->kv_tile, s->batch, s->heads, s->buckets, s->causal, ints(kQoOffsets), stream, s->splits,
      ints(kBegin), ints(kEnd), ints(kSplit), ints(kRows), nullptr, 0, s->pack_factor));
#else
  RETURN_IF_FAILED(flashinfer::plan_kernel_wrapper(
      ints(kSegments), ints(kQoLens), ints(kKvLens), words(kRange), words(kInfo), s->qo_tile,
      s->kv_tile, s->batch, s->heads, s->buckets, s->causal, ints(kQoOffsets), true, stream,
      s->splits, ints(kBegin), ints(kEnd), ints(kSplit), 0, static_cast<float*>(arrays[kCost]),
      ints(kRows), nullptr, 0, s->pack_factor));
#endif
  return nullptr;
}

// The arrays are on the host. Each gets an allocation of its own, for memcheck to guard.
EXPORT const char* run(const Scalars* s, void** arrays, const size_t* bytes, Trace* traced) {
  // Keeps the driver from unmapping its pool after every run.
  static void* anchor = nullptr;
  if (!anchor) RETURN_IF_FAILED(cudaMalloc(&anchor, 1));
  void* copies[kArrays] = {};
  for (int n = 0; n < kArrays; ++n) {
    if (!bytes[n]) continue;
    RETURN_IF_FAILED(cudaMalloc(&copies[n], bytes[n]));
    RETURN_IF_FAILED(cudaMemcpy(copies[n], arrays[n], bytes[n], cudaMemcpyHostToDevice));
  }
  *traced = {};
  RETURN_IF_FAILED(cudaMemcpyToSymbol(trace, traced, sizeof(Trace)));
  if (const char* error = launch(s, copies, nullptr)) return error;
  RETURN_IF_FAILED(cudaMemcpyFromSymbol(traced, trace, sizeof(Trace)));
  for (int n = 0; n < kArrays; ++n) {
    if (!bytes[n]) continue;
    if (n >= kRange) RETURN_IF_FAILED(cudaMemcpy(arrays[n], copies[n], bytes[n], cudaMemcpyDeviceToHost));
    RETURN_IF_FAILED(cudaFree(copies[n]));
  }
  return nullptr;
}
