// SPDX-License-Identifier: Apache-2.0
// A linear layer on up to eight tokens. A block takes one tile of rows, and its warps share
// the columns. It fetches weights while the kernel before it ends, and only then reads `x`.
//
// `kernel.py` declares T, Weights and the constants before this file.
#pragma once

// An activation in E4M3, which becomes a T as it is read.
struct Fp8Activation {
  u8 bits;
  static void mma(float (&c)[4], const Words<4>& a, u32 b0, u32 b1) { T::mma(c, a, b0, b1); }
};

template <int kRun>
void read_step(Words<8>& to, const Fp8Activation* x, int step) {
  static_assert(kRun == 16);
  const auto run = *reinterpret_cast<const Words<4>*>(pinned(x + lane_run() * kRun) + step * kStepColumns);
  UNROLL for (int n = 0; n < 8; ++n) to.at[n] = e4m3_pair<T>(run.at[n / 2], n % 2);
}

template <bool kIsFp8> struct Input { using Activation = T; };
template <> struct Input<true> { using Activation = Fp8Activation; };
using Activation = Input<kTakesFp8>::Activation;

struct Arguments {
  const Activation* x;
  // The rows come in gridDim.y groups of `tiles`, and each group has its own part of `x`.
  i64 tokens, x_stride, group_stride, tiles, has_fp32_output;
  const T* biases;
  void* output;
  Matrix matrix;
  // Of tokens in FP8. With a stride of 0, they share one.
  const float* token_scales;
  i64 token_scale_stride;
};

extern "C" __global__ void __launch_bounds__(32 * kWarps) linear_gemv(const Arguments arguments) {
  __shared__ Rows<Weights, 1, kColumns, kWarps, kSteps> rows;
  const int tile = blockIdx.y * u32(arguments.tiles) + blockIdx.x, count = arguments.tokens;
  const int index = threadIdx.x % kTileRows, row = Weights::row(tile, index);
  const float scale = Weights::row_scale(arguments.matrix, 0, row);
  __shared__ float token_scales[kMmaTokens];
  float token_scale = 0;
  T bias = {};
  const auto ready = [&] {
    griddepcontrol_wait(), griddepcontrol_launch_dependents();
    // A call passes the bias, so the kernel before may have written it.
    if (arguments.biases) bias = arguments.biases[kHasHummingsBiases ? in_hummings_order(row) : row];
    if (kTakesFp8 && threadIdx.x < count) token_scale = arguments.token_scales[threadIdx.x * arguments.token_scale_stride];
  };
  const auto multiply = [&](auto tokens) {
    const Activation* x = arguments.x + blockIdx.y * arguments.group_stride + tokens.own() * arguments.x_stride;
    rows.multiply(arguments.matrix, 0, {tile}, tokens, x, ready);
  };
  if (count <= kFewTokens) multiply(Tokens<kFewTokens>{count});
  else multiply(Tokens<kMmaTokens>{count});
  if (kTakesFp8 && threadIdx.x < count) token_scales[threadIdx.x] = token_scale;
  __syncthreads();
  NO_UNROLL for (int token = threadIdx.x / kTileRows; token < count; token += 32 * kWarps / kTileRows) {
    const float sum = rows.sum(0, index, token) * (kTakesFp8 ? scale * token_scales[token] : scale) + float(bias);
    if (arguments.has_fp32_output) static_cast<float*>(arguments.output)[token * kRows + row] = sum;
    else static_cast<T*>(arguments.output)[token * kRows + row] = T::round(sum);
  }
}
