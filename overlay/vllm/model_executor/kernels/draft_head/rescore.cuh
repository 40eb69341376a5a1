// SPDX-License-Identifier: Apache-2.0
// Make the likeliest of a token's rough logits exact, with no top-k over the vocabulary.
//
// Row r is in segment r % kSegments, which parts tokens of nearby ids. A block finds the largest
// logit in each of eight segments, and then each of its warps recomputes one from the head itself.
#pragma once

constexpr int kWarps = 8;

struct Arguments {
  const T *x, *weights;
  T* logits;
  // Rows past `rows` are padding.
  i64 x_stride, logits_stride, rows;
};

extern "C" __global__ void __launch_bounds__(32 * kWarps) draft_head_rescore(const Arguments arguments) {
  __shared__ u32 found[kWarps][kWarps];
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int warp = threadIdx.x / 32, first = kWarps * blockIdx.x, rows = arguments.rows;
  T* logits = arguments.logits + blockIdx.y * arguments.logits_stride;

  // The high half orders as the logit does. The low half is its place in the segment, from 1.
  u32 best[kWarps] = {};
  for (int place = threadIdx.x; place * kSegments + first < rows; place += 32 * kWarps) {
    const int row = place * kSegments + first;
    const Words<4> piece = *reinterpret_cast<const Words<4>*>(logits + row);
    UNROLL for (int n = 0; n < kWarps; ++n) {
      const u32 bits = piece.at[n / 2] >> n % 2 * 16 << 16;
      const u32 key = (bits ^ (bits >> 31 ? 0xffff0000 : 0x80000000)) | place + 1;
      if (row + n < rows) best[n] = max(best[n], key);
    }
  }
  UNROLL for (int n = 0; n < kWarps; ++n) {
    const u32 own = __reduce_max_sync(kAllLanes, best[n]);
    if (lane() == 0) found[n][warp] = own;
  }
  __syncthreads();
  const int place = __reduce_max_sync(kAllLanes, found[warp][lane() % kWarps]) & 0xffff;
  if (!place) return;

  const int row = (place - 1) * kSegments + first + warp;
  const auto x = reinterpret_cast<const Words<4>*>(arguments.x + blockIdx.y * arguments.x_stride);
  const auto weights = reinterpret_cast<const Words<4>*>(arguments.weights + i64(row) * kColumns);
  float sum = 0;
  UNROLL for (int round = 0; round < (kColumns + 255) / 256; ++round) {
    const int piece = 32 * round + lane();
    if (piece >= kColumns / 8) continue;
    const Words<4> a = x[piece], b = weights[piece];
    UNROLL for (int n = 0; n < 8; ++n)
      sum += float(T{u16(a.at[n / 2] >> n % 2 * 16)}) * float(T{u16(b.at[n / 2] >> n % 2 * 16)});
  }
  sum = warp_sum(sum);
  if (lane() == 0) logits[row] = T::round(sum);
}
