// SPDX-License-Identifier: Apache-2.0
// A thread's place in its warp, sums over the warp, and a block's part of a prefetch.
#pragma once

constexpr u32 kAllLanes = 0xffffffff;

inline int lane() { return threadIdx.x % 32; }

// Over this lane and those before it.
inline u32 running_sum(u32 value) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const u32 before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += before;
  }
  return value;
}

inline float warp_sum(float value) {
  UNROLL for (int bit = 16; bit; bit /= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

// One thread brings a part of some bytes to the L2. Before sm_90, that takes too many instructions.
inline void prefetch_part(const u8* data, u32 bytes, u32 part, u32 parts) {
#if __CUDA_ARCH__ >= 900
  const u32 size = (bytes / parts + 127) / 128 * 128, first = part * size;
  if (first + 16 <= bytes) prefetch_to_l2(data + first, min(size, (bytes - first) / 16 * 16));
#endif
}
