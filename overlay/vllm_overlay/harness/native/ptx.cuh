// SPDX-License-Identifier: Apache-2.0
// The CUDA kernels' ptx.cuh, and the CUDA built-ins that they use, for a CPU.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "cta.h"
#include "early.h"

#define UNROLL
#define OFFSET __builtin_offsetof
#define NO_UNROLL
#define __builtin_assume(condition)
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using std::max;
using std::min;

inline struct {
  unsigned x, y, z;
} blockIdx, gridDim;

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 at[kCount];
};

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline int __popc(u32 bits) { return std::popcount(bits); }
inline int __clz(u32 bits) { return std::countl_zero(bits); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float rcp_approx(float value) { return 1 / value; }
inline u32 atomicAdd(u32* target, u32 amount) { return (*target += amount) - amount; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf
#define sqrt_approx sqrtf
inline void atomicOr(u32* target, u32 bits) { *target |= bits; }

inline void __threadfence() {}
inline void __syncthreads() { cta::barrier.join(blockDim.x, threadIdx.x, 0); }
inline void bar_sync(int count) {
  static cta::Meeting barrier;
  barrier.join(count, threadIdx.x, 0);
}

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
inline u32 __reduce_add_sync(u32, u32 value) {
  const u32* values = of_all_lanes(value);
  return std::accumulate(values, values + 32, 0u);
}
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
  UNCHECKED static void mma(float (&c)[4], const Words<4>& a, u32 b0, u32 b1) {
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

inline u32 prmt(u32 low, u32 high, u32 choice) {
  u32 result = 0;
  for (int n = 0; n < 4; ++n, choice >>= 4) {
    const u8 byte = (choice & 4 ? high : low) >> choice % 4 * 8;
    result |= u32(choice & 8 ? (byte >> 7) * 0xff : byte) << 8 * n;
  }
  return result;
}
inline u32 lop3_and_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }

// A GPU faults on a misaligned load.
template <class Value>
Value ld_no_allocate(const Value* from) {
  if (reinterpret_cast<size_t>(from) % sizeof(Value)) std::abort();
  return *from;
}

auto ld_cs(const auto* from) { return ld_no_allocate(from); }

// A launch gives it a size, and rubbish for contents.
inline u32 dynamic_size;
alignas(1024) inline u8 dynamic_bytes[227 << 10];
template <class Value>
Value& dynamic_shared() {
  if (sizeof(Value) > dynamic_size) std::abort();
  return *reinterpret_cast<Value*>(dynamic_bytes);
}

inline float from_e4m3(u8 bits) {
  if (bits % 128 == 127) return NAN;
  return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120f;
}

inline u32 cvt_f16x2_e4m3x2(u32 pair) { return Fp16::pack(from_e4m3(pair), from_e4m3(pair >> 8)); }

inline u8 to_e4m3(float value) {
  if (value != value) return 0x7f;
  const float size = min(fabsf(value), 448.f), unit = ldexpf(1, max(ilogbf(size), -6) - 3);
  return std::signbit(value) << 7 | __float_as_uint(rintf(size / unit) * unit * 0x1p-120f) >> 20;
}
inline u16 cvt_satfinite_e4m3x2(float low, float high) { return to_e4m3(low) | to_e4m3(high) << 8; }

// A copy spoils its target at once, and arrives only when a wait demands it.
struct Copies {
  struct Each {
    Words<4>*to, words;
    int group;
  };
  std::vector<Each> pending;
  int group;
};
inline Copies copies[cta::kMaxThreads];

inline void cp_async(Words<4>* to, const Words<4>* from) {
  Copies& own = copies[threadIdx.x];
  own.pending.push_back({to, ld_no_allocate(from), own.group});
  *to = {~0u, ~0u, ~0u, ~0u};
}
inline void cp_async_commit_group() { ++copies[threadIdx.x].group; }
template <int kPending>
void cp_async_wait_group() {
  Copies& own = copies[threadIdx.x];
  std::erase_if(own.pending, [&](const Copies::Each& each) {
    return each.group < own.group - kPending && (*each.to = each.words, true);
  });
}

// As the PTX manual says for ldmatrix.m8n8.x4.trans.
UNCHECKED inline Words<4> ldmatrix_trans(const Words<4>* row) {
  const int offset = reinterpret_cast<const u8*>(row) - dynamic_bytes;
  if (offset % 16 || offset + 16u > dynamic_size) std::abort();
  const int* rows = of_all_lanes(offset) + threadIdx.x % 4 * 2;
  const auto column = [&](int n) { return reinterpret_cast<u16*>(dynamic_bytes + rows[n])[threadIdx.x % 32 / 4]; };
  Words<4> to;
  for (int n = 0; n < 4; ++n) to.at[n] = column(8 * n) | u32(column(8 * n + 1)) << 16;
  return to;
}

// The fragments and the swizzle are as the PTX manual says for wgmma.m64n64k32.
UNCHECKED inline void wgmma_async(float (&c)[32], const Words<4> (&a)[4], const void* b) {
  static float rows[cta::kMaxThreads / 32][2][16][128], values[256];
  if (!values[1])
    for (int bits = 0; bits < 256; ++bits) values[bits] = from_e4m3(bits);
  if (reinterpret_cast<size_t>(b) % 1024) std::abort();
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, run = threadIdx.x % 4;
  auto& own = rows[warp][cta::warps[warp].generation % 2];
  for (int n = 0; n < 64; ++n) {
    const int step = n / 16, word = n / 4 % 4, byte = n % 4;
    own[group + word % 2 * 8][32 * step + word / 2 * 16 + 4 * run + byte] = values[u8(a[step].at[word] >> 8 * byte)];
  }
  __syncwarp();
  for (int n = 0; n < 32; ++n) {
    const int column = n / 4 * 8 + 2 * run + n % 2;
    const u8* line = static_cast<const u8*>(b) + 128 * column;
    float sum = 0;
    for (int k = 0; k < 128; ++k) sum += own[group + n / 2 % 2 * 8][k] * values[line[k ^ column % 8 * 16]];
    c[n] = sum;
  }
}
inline void wgmma_wait(float (&)[32]) {}
inline void fence_proxy_async() {}

auto pinned(auto pointer) { return pointer; }
inline void prefetch_to_l1(const void*) {}
inline void prefetch_to_l2(const void*, u32) {}
inline void griddepcontrol_wait() { early::is_checked[threadIdx.x] = false; }
inline void griddepcontrol_launch_dependents() {}

// Run a kernel that takes one struct, block after block. Returns `early::violation`.
extern "C" UNCHECKED uintptr_t launch(void (*kernel)(), unsigned x, unsigned y, unsigned threads,
                                      const void* words, unsigned shared_bytes,
                                      const early::Span* allowed, unsigned count) {
  struct Large {
    i64 words[80];
  };
  static Large arguments;
  arguments = *static_cast<const Large*>(words);
  gridDim = {x, y, 1};
  early::allowed = allowed, early::count = count, early::violation = 0;
  for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x) {
      std::memset(dynamic_bytes, 0xff, dynamic_size = shared_bytes);
      cta::run(threads, [kernel] {
        early::is_checked[threadIdx.x] = true;
        reinterpret_cast<void (*)(Large)>(kernel)(arguments);
        early::is_checked[threadIdx.x] = false;
      });
    }
  return early::violation;
}
