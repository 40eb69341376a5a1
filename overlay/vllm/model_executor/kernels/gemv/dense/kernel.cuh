// SPDX-License-Identifier: Apache-2.0
// A linear layer on up to eight tokens. A block takes one tile of rows, and its warps share
// the columns. It fetches weights while the kernel before it ends, and only then reads `x`.
//
// `kernel.py` declares T, Weights, kRows, kColumns, kTileRows, kWarps and kSteps before this file.
#pragma once

struct Arguments {
  const T* x;
  i64 tokens, x_stride;
  const T* biases;
  T* output;
  Matrix matrix;
};

extern "C" __global__ void __launch_bounds__(32 * kWarps) linear_gemv(const Arguments arguments) {
  __shared__ Rows<Weights, 1, kColumns, kWarps, kSteps> rows;
  const int tile = blockIdx.x, tokens = arguments.tokens;
  const T* x = arguments.x + min(lane_row(), tokens - 1) * arguments.x_stride;
  rows.multiply(arguments.matrix, 0, {tile}, x, [] { await_previous_kernel(), start_next_kernel(); });
  __syncthreads();
  for (int n = threadIdx.x; n < kTileRows * tokens; n += 32 * kWarps) {
    const int index = n % kTileRows, token = n / kTileRows, row = Weights::row(tile, index);
    const float bias = arguments.biases ? float(arguments.biases[row]) : 0;
    const float scale = Weights::row_scale(arguments.matrix, 0, row);
    arguments.output[token * kRows + row] = T::round(rows.sum(0, index, token) * scale + bias);
  }
}
