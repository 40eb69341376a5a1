// SPDX-License-Identifier: Apache-2.0
// A linear layer on up to eight tokens. A block takes one tile of rows, and its warps share
// the columns. It fetches weights while the kernel before it ends, and only then reads `x`.
//
// `kernel.py` declares T, Weights, kRows, kColumns, kTileRows, kWarps and kSteps before this file.
#pragma once

struct Arguments {
  const T* x;
  // The rows come in gridDim.y groups of `tiles`, and each group has its own part of `x`.
  i64 tokens, x_stride, group_stride, tiles, has_fp32_output;
  const T* biases;
  void* output;
  Matrix matrix;
};

extern "C" __global__ void __launch_bounds__(32 * kWarps) linear_gemv(const Arguments arguments) {
  __shared__ Rows<Weights, 1, kColumns, kWarps, kSteps> rows;
  const int tile = blockIdx.y * u32(arguments.tiles) + blockIdx.x, count = arguments.tokens;
  const int index = threadIdx.x % kTileRows, row = Weights::row(tile, index);
  const T bias = arguments.biases ? arguments.biases[row] : T{};
  const float scale = Weights::row_scale(arguments.matrix, 0, row);
  const auto multiply = [&](auto tokens) {
    const T* x = arguments.x + blockIdx.y * arguments.group_stride + tokens.own() * arguments.x_stride;
    rows.multiply(arguments.matrix, 0, {tile}, tokens, x, [] { await_previous_kernel(), start_next_kernel(); });
  };
  if (count <= kFewTokens) multiply(Tokens<kFewTokens>{count});
  else multiply(Tokens<kMmaTokens>{count});
  __syncthreads();
  NO_UNROLL for (int token = threadIdx.x / kTileRows; token < count; token += 32 * kWarps / kTileRows) {
    const float sum = rows.sum(0, index, token) * scale + float(bias);
    if (arguments.has_fp32_output) static_cast<float*>(arguments.output)[token * kRows + row] = sum;
    else static_cast<T*>(arguments.output)[token * kRows + row] = T::round(sum);
  }
}
