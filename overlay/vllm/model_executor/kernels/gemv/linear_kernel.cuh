// SPDX-License-Identifier: Apache-2.0
// y = Finish(W * Prologue(x)) for up to kMostTokens tokens.
//
// A block takes kTiles tiles of rows for kBlockTokens tokens. Its warps split the columns, and shared memory
// adds their sums. It fetches weights while the previous kernel ends, and reads `x` after griddepcontrol.wait.
#pragma once

struct Arguments {
  const Input* x;
  // The rows come in gridDim.y groups of `tiles`, and each group has its own part of `x`.
  i64 tokens, x_stride, group_stride, tiles, has_fp32_output;
  const T* biases;
  void* output;
  Matrix matrix;
  const float* token_scales;
  i64 token_scale_stride;
};

template <int kMost>
const auto& multiply(const Arguments& arguments, int tile, int first, int count, auto ready) {
  const Input* x = arguments.x + blockIdx.y * arguments.group_stride + first * arguments.x_stride;
  if constexpr (kMost == kMmaTokens && kTiles == 1) {
    __shared__ Rows<Weights, 1, kColumns, kWarps, kSteps> rows;
    const auto with = [&](auto tokens) {
      rows.multiply(arguments.matrix, 0, {tile}, tokens, Prologue{}, x + tokens.own() * arguments.x_stride, ready);
    };
    if (count <= kFewTokens) with(Tokens<kFewTokens>{count});
    else with(Tokens<kMmaTokens>{count});
    return rows;
  } else {
    __shared__ WideRows<Weights, kTiles, kColumns, kWarps, kSteps, kMost> rows;
    const auto with = [&]<int kTokens>(Tokens<kTokens>) {
      rows.template multiply<kTokens>(arguments.matrix, tile, count, Prologue{}, x, arguments.x_stride, ready);
    };
    if constexpr (kMost > 32) {
      if (count <= 32) with(Tokens<32>{});
      else with(Tokens<kMost>{});
    } else {
      with(Tokens<kMost>{});
    }
    return rows;
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps) linear_gemv(const Arguments arguments) {
  constexpr int kBlockRows = kTiles * kTileRows;
  // The blocks that read the same weights are neighbours.
  const u32 parts = kBlockTokens < kMostTokens ? (u32(arguments.tokens) + kBlockTokens - 1) / kBlockTokens : 1;
  const int tile = blockIdx.y * u32(arguments.tiles) + blockIdx.x / parts * kTiles;
  const int first = blockIdx.x % parts * kBlockTokens, count = min(int(arguments.tokens) - first, kBlockTokens);
  const int own = threadIdx.x % kBlockRows / kTileRows, index = threadIdx.x % kTileRows;
  const int row = Weights::row(tile + own, index);
  Finish finish;
  finish.fetch(arguments.matrix, 0, row);
  const auto ready = [&] {
    griddepcontrol_wait(), griddepcontrol_launch_dependents();
    finish.load(arguments, row);
  };
  const auto& rows = multiply<kBlockTokens>(arguments, tile, first, count, ready);
  finish.share();
  __syncthreads();
  static_assert(32 * kWarps % kBlockRows == 0);
  NO_UNROLL for (int n = threadIdx.x / kBlockRows; n < count; n += 32 * kWarps / kBlockRows) {
    const int token = first + n;
    const float value = finish.apply(rows.sum(own, index, n), token);
    if (arguments.has_fp32_output) static_cast<float*>(arguments.output)[token * kRows + row] = value;
    else static_cast<T*>(arguments.output)[token * kRows + row] = T::round(value);
  }
}
