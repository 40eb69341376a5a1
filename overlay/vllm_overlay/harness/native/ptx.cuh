// SPDX-License-Identifier: Apache-2.0
// The GEMV kernels' ptx.cuh, and the CUDA built-ins that they use, for a CPU.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "cta.h"

#define UNROLL
#define NO_UNROLL
#define __builtin_assume(condition)
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using std::max;
using std::min;

inline struct {
  unsigned x, y, z;
} blockIdx;

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 at[kCount];
};

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline int __popc(u32 bits) { return std::popcount(bits); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf
#define approximate_root sqrtf
inline void atomicOr(u32* target, u32 bits) { *target |= bits; }

inline void __syncthreads() { cta::barrier.join(blockDim.x, threadIdx.x, 0); }

template <class Value>
const Value* of_all_lanes(Value own) {
  auto& shown = cta::warps[threadIdx.x / 32].join(32, threadIdx.x % 32, std::bit_cast<int>(own));
  return reinterpret_cast<const Value*>(shown.values);
}
inline void __syncwarp() { of_all_lanes(0); }
auto __shfl_sync(u32, auto value, int lane) { return of_all_lanes(value)[lane % 32]; }
auto __shfl_xor_sync(u32, auto value, int bits) { return of_all_lanes(value)[threadIdx.x % 32 ^ bits]; }
auto __shfl_up_sync(u32, auto value, u32 distance) {
  const u32 lane = threadIdx.x % 32;
  return of_all_lanes(value)[lane < distance ? lane : lane - distance];
}
inline u32 __reduce_max_sync(u32, u32 value) {
  const u32* values = of_all_lanes(value);
  return *std::max_element(values, values + 32);
}
inline u32 __reduce_min_sync(u32 mask, u32 value) { return ~__reduce_max_sync(mask, ~value); }
inline u32 __ballot_sync(u32, u32 holds) {
  const u32* values = of_all_lanes(holds);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(values[lane] != 0) << lane;
  return bits;
}

template <int kMantissaBits, int kExponentBias>
struct Half {
  static constexpr int kMantissa = kMantissaBits, kBias = kExponentBias;
  u16 bits;

  explicit operator float() const {
    return kMantissa == 7 ? __uint_as_float(bits << 16) : float(std::bit_cast<_Float16>(bits));
  }
  static Half round(float value) {
    if (kMantissa != 7) return std::bit_cast<Half>(_Float16(value));
    const u32 wide = __float_as_uint(value);
    return {u16(value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }
  static float part(u32 pair, int n) { return float(Half{u16(pair >> 16 * n)}); }
  static u32 pack(float low, float high) { return round(low).bits | u32(round(high).bits) << 16; }
  static u32 multiply(u32 a, u32 b) { return pack(part(a, 0) * part(b, 0), part(a, 1) * part(b, 1)); }
  static u32 subtract(u32 a, u32 b) { return pack(part(a, 0) - part(b, 0), part(a, 1) - part(b, 1)); }

  // The fragments are laid out as the PTX manual says for mma.m16n8k16.
  static void mma(float (&c)[4], const Words<4>& a, u32 b0, u32 b1) {
    static struct {
      float a[16][16], b[8][16];
    } operands[cta::kMaxThreads / 32][2];
    const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    auto& to = operands[warp][cta::warps[warp].generation % 2];
    for (int n = 0; n < 2; ++n) {
      for (int i = 0; i < 4; ++i) to.a[group + i % 2 * 8][column + i / 2 * 8 + n] = part(a.at[i], n);
      to.b[group][column + n] = part(b0, n), to.b[group][column + 8 + n] = part(b1, n);
    }
    __syncwarp();
    for (int i = 0; i < 4; ++i)
      for (int k = 0; k < 16; ++k) c[i] += to.a[group + i / 2 * 8][k] * to.b[column + i % 2][k];
  }
};
using Bf16 = Half<7, 127>;
using Fp16 = Half<10, 15>;

inline u32 pick_bytes(u32 low, u32 high, u32 choice) {
  u32 result = 0;
  for (int n = 0; n < 4; ++n, choice >>= 4) {
    const u8 byte = (choice & 4 ? high : low) >> choice % 4 * 8;
    result |= u32(choice & 8 ? (byte >> 7) * 0xff : byte) << 8 * n;
  }
  return result;
}
inline u32 mask_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }

// A GPU faults on a misaligned load.
template <class Value>
Value read_once(const Value* from) {
  if (reinterpret_cast<size_t>(from) % sizeof(Value)) std::abort();
  return *from;
}

auto pinned(auto pointer) { return pointer; }
inline void prefetch_to_l1(const void*) {}
inline void prefetch_to_l2(const void*, u32) {}
inline void await_previous_kernel() {}
inline void start_next_kernel() {}

// Run a kernel that takes one struct, block after block.
extern "C" void launch(void (*kernel)(), unsigned x, unsigned y, unsigned threads, const void* words) {
  struct Large {
    i64 words[64];
  };
  for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x)
      cta::run(threads, [=] { reinterpret_cast<void (*)(Large)>(kernel)(*static_cast<const Large*>(words)); });
}
