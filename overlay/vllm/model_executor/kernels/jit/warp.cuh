// SPDX-License-Identifier: Apache-2.0
// A thread's place in its warp, and sums over the warp.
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
