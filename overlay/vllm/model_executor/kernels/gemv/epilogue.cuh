// SPDX-License-Identifier: Apache-2.0
// An epilogue turns a row's FP32 sum into its output, through a list of operations. Each has:
//
//   fetch  Read weights. This may run before griddepcontrol.wait.
//   load   Read what the previous kernel may have written.
//   share  Store to shared memory. A barrier follows.
//   apply  Transform one token's sum.
#pragma once

#include <layouts.cuh>

struct Operation {
  void fetch(const Matrix&, int expert, int row) {}
  void load(const auto& arguments, int row) {}
  void share() const {}
};

template <class... Each>
struct Epilogue : Each... {
  void fetch(const Matrix& matrix, int expert, int row) { (static_cast<Each&>(*this).fetch(matrix, expert, row), ...); }
  void load(const auto& arguments, int row) { (static_cast<Each&>(*this).load(arguments, row), ...); }
  void share() const { (static_cast<const Each&>(*this).share(), ...); }
  float apply(float sum, int token) const { return ((sum = Each::apply(sum, token)), ...); }
};

template <class Weights>
struct RowScale : Operation {
  float scale;
  void fetch(const Matrix& matrix, int expert, int row) { scale = Weights::row_scale(matrix, expert, row); }
  float apply(float sum, int) const { return sum * scale; }
};

template <class Weights>
struct RowBias : Operation {
  float bias;
  void fetch(const Matrix& matrix, int expert, int row) { bias = Weights::bias(matrix, expert, row); }
  float apply(float sum, int) const { return sum + bias; }
};

// What a matrix's own scales and biases ask for.
template <class Weights>
using Affine = Epilogue<RowScale<Weights>, RowBias<Weights>>;

// `arguments.biases`, if the call has any. Humming and Marlin store them in an order of their own.
template <class T, bool kIsPermuted>
struct CallBias : Operation {
  T bias = {};
  void load(const auto& arguments, int row) {
    if (arguments.biases) bias = arguments.biases[kIsPermuted ? in_hummings_order(row) : row];
  }
  float apply(float sum, int) const { return sum + float(bias); }
};

// `arguments.token_scales`, for up to kMost tokens. With a stride of 0, they share one.
template <int kMost>
struct TokenScale : Operation {
  // A block may have only one warp.
  static constexpr int kThreads = kMost < 32 ? kMost : 32;
  float own[kMost / kThreads] = {};
  static float* all() {
    __shared__ float scales[kMost];
    return scales;
  }
  void load(const auto& arguments, int) {
    UNROLL for (int n = 0; n < kMost / kThreads; ++n) {
      const u32 token = threadIdx.x + n * kThreads;
      if (token < arguments.tokens) own[n] = arguments.token_scales[token * arguments.token_scale_stride];
    }
  }
  void share() const {
    UNROLL for (int n = 0; n < kMost / kThreads; ++n)
      if (threadIdx.x < kThreads) all()[threadIdx.x + n * kThreads] = own[n];
  }
  float apply(float sum, int token) const { return sum * all()[token]; }
};
