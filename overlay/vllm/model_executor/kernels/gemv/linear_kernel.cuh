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
  // In place of `x`, for `linear_gemv_after_norm`.
  RmsNorm norm;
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

// `product` multiplies, and returns a function that gives a row's sum for a token after a barrier.
void compute_tile(const Arguments& arguments, int tile, auto product) {
  const int count = arguments.tokens, index = threadIdx.x % kTileRows, row = Weights::row(tile, index);
  Finish finish;
  finish.fetch(arguments.matrix, 0, row);
  const auto sum = product([&] {
    griddepcontrol_wait(), griddepcontrol_launch_dependents();
    finish.load(arguments, row);
  });
  finish.share();
  __syncthreads();
  NO_UNROLL for (int token = threadIdx.x / kTileRows; token < count; token += 32 * kWarps / kTileRows) {
    const float value = finish.apply(sum(index, token), token);
    if (arguments.has_fp32_output) static_cast<float*>(arguments.output)[token * kRows + row] = value;
    else static_cast<T*>(arguments.output)[token * kRows + row] = T::round(value);
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps) linear_gemv(const Arguments arguments) {
  const int tile = blockIdx.y * u32(arguments.tiles) + blockIdx.x;
  compute_tile(arguments, tile, [&](auto ready) {
    const auto* rows = &multiply<kMostTokens>(arguments, tile, ready);
    return [=](int index, int token) { return rows->sum(0, index, token); };
  });
}

template <int kMost>
void normalize_and_multiply(const Arguments& arguments) {
  if constexpr (kMost > 0) {
    using Norm = Normalizing<T, kColumns, kWarps>;
    const int count = arguments.tokens, tile = blockIdx.x - count;
    if (tile < 0)
      return normalize_token<T, Norm::kPieces>(arguments.norm, blockIdx.x, kColumns,
                                               [] { griddepcontrol_wait(), griddepcontrol_launch_dependents(); });
    compute_tile(arguments, tile, [&](auto ready) {
      __shared__ Rows<Weights, 1, kColumns, kWarps, kSteps> rows;
      const auto with = [&](auto tokens) {
        const Norm norm(arguments.norm, tokens.own());
        rows.multiply(arguments.matrix, 0, {tile}, tokens, norm, norm.x, ready);
        norm.share(tokens);
      };
      if (kMost <= kFewTokens || count <= kFewTokens) with(Tokens<kFewTokens>{count});
      else with(Tokens<kMost>{count});
      return [&](int index, int token) { return rows.sum(0, index, token) * Norm::factor(arguments.norm, token); };
    });
  }
}

// The first blocks write the norm's own outputs, a token each.
extern "C" __global__ void __launch_bounds__(32 * kWarps) linear_gemv_after_norm(const Arguments arguments) {
  normalize_and_multiply<kNormalizedTokens>(arguments);
}
