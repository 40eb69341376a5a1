// SPDX-License-Identifier: Apache-2.0
// y = Finish(W * Prologue(x)) for up to kMostTokens tokens.
//
// A block takes one tile of rows, its warps split the columns, and shared memory adds their sums.
// It fetches weights while the previous kernel ends, and reads `x` after griddepcontrol.wait.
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
const auto& multiply(const Arguments& arguments, int tile, auto ready) {
  const int count = arguments.tokens;
  const Input* x = arguments.x + blockIdx.y * arguments.group_stride;
  if constexpr (kMost == kMmaTokens) {
    __shared__ Rows<Weights, 1, kColumns, kWarps, kSteps> rows;
    const auto with = [&](auto tokens) {
      rows.multiply(arguments.matrix, 0, {tile}, tokens, Prologue{}, x + tokens.own() * arguments.x_stride, ready);
    };
    if (count <= kFewTokens) with(Tokens<kFewTokens>{count});
    else with(Tokens<kMmaTokens>{count});
    return rows;
  } else {
    __shared__ WideRows<Weights, kColumns, kWarps, kSteps, kMost> rows;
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
  const int tile = blockIdx.y * u32(arguments.tiles) + blockIdx.x, count = arguments.tokens;
  const int index = threadIdx.x % kTileRows, row = Weights::row(tile, index);
  Finish finish;
  finish.fetch(arguments.matrix, 0, row);
  const auto ready = [&] {
    griddepcontrol_wait(), griddepcontrol_launch_dependents();
    finish.load(arguments, row);
  };
  const auto& rows = multiply<kMostTokens>(arguments, tile, ready);
  finish.share();
  __syncthreads();
  NO_UNROLL for (int token = threadIdx.x / kTileRows; token < count; token += 32 * kWarps / kTileRows) {
    const float value = finish.apply(rows.sum(0, index, token), token);
    if (arguments.has_fp32_output) static_cast<float*>(arguments.output)[token * kRows + row] = value;
    else static_cast<T*>(arguments.output)[token * kRows + row] = T::round(value);
  }
}
