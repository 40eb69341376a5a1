// SPDX-License-Identifier: Apache-2.0
// A residual add and an RMSNorm, by itself or as the prologue of a product:
//
//   summed = x + addend + residual
//   normed = summed * (weight + offset) / sqrt(mean(summed^2) + epsilon)
#pragma once

#include <product.cuh>

// Each token's row is dense. There may be no addend.
struct RmsNorm {
  const u8 *x, *addend, *residual, *weight;
  u8 *normed, *summed;
  float epsilon, offset;
};

template <class T>
float half_of(u32 pair, int half) {
  return float(T{u16(pair >> 16 * half)});
}

// One token, by a whole block. A thread takes kPieces times eight columns.
template <class T, int kPieces>
void normalize_token(const RmsNorm& norm, int token, int columns, auto ready) {
  __shared__ float totals[32];
  const int pieces = columns / 8, first = token * pieces;
  const auto piece = [](int n) { return int(threadIdx.x + n * blockDim.x); };
  const auto load = [&](const u8* row, int first, int n) {
    return ld_no_allocate(pointer<Words<4>>(row, first + min(piece(n), pieces - 1)));
  };
  Words<4> weights[kPieces];
  UNROLL for (int n = 0; n < kPieces; ++n) weights[n] = load(norm.weight, 0, n);
  ready();

  float values[kPieces][8], squares = 0;
  UNROLL for (int n = 0; n < kPieces; ++n) {
    const Words<4> x = load(norm.x, first, n), residual = load(norm.residual, first, n);
    const Words<4> addend = norm.addend ? load(norm.addend, first, n) : Words<4>{};
    UNROLL for (int i = 0; i < 8; ++i) {
      const auto of = [&](const Words<4>& words) { return half_of<T>(words.at[i / 2], i % 2); };
      // Rounded as a kernel of its own would, so that it does not matter which one adds.
      values[n][i] = float(T::round(of(x) + of(addend))) + of(residual);
      if (piece(n) < pieces) squares += values[n][i] * values[n][i];
    }
  }
  squares = warp_sum(squares);
  if (lane() == 0) totals[threadIdx.x / 32] = squares;
  __syncthreads();
  const float scale = rsqrtf(warp_sum(lane() < blockDim.x / 32 ? totals[lane()] : 0) / columns + norm.epsilon);

  UNROLL for (int n = 0; n < kPieces; ++n) {
    Words<4> summed, normed;
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto of = [&](int half) {
        return values[n][2 * i + half] * scale * (half_of<T>(weights[n].at[i], half) + norm.offset);
      };
      summed.at[i] = T::pack(values[n][2 * i], values[n][2 * i + 1]), normed.at[i] = T::pack(of(0), of(1));
    }
    if (piece(n) >= pieces) continue;
    reinterpret_cast<Words<4>*>(norm.summed)[first + piece(n)] = summed;
    reinterpret_cast<Words<4>*>(norm.normed)[first + piece(n)] = normed;
  }
}

// The prologue for one token, with no addend. The square root comes last, as a factor of the
// product, so the operands are not normalised and need BF16's range.
template <class T, int kColumns, int kWarps>
struct Normalizing : Plain<T> {
  // For the block that runs `normalize_token` meanwhile.
  static constexpr int kPieces = (kColumns / 8 + 32 * kWarps - 1) / (32 * kWarps);
  const RmsNorm& norm;
  mutable float squares = 0;

  explicit Normalizing(const RmsNorm& norm) : norm(norm) {
    NO_UNROLL for (int n = 32 * threadIdx.x; n < 2 * kColumns; n += 1024 * kWarps) prefetch_to_l1(norm.weight + n);
  }

  template <int kRun>
  void read(Words<8>& to, const T* x, int step, bool is_new) const {
    const int column = x - pointer<T>(norm.x, 0);
    Words<8> residual, weights;
    Plain<T>::template read<kRun>(to, x, step);
    Plain<T>::template read<kRun>(residual, pointer<T>(norm.residual, column), step);
    Plain<T>::template read<kRun>(weights, pointer<T>(norm.weight, column), step);
    float own = 0;
    UNROLL for (int n = 0; n < 8; ++n) {
      float pair[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        const float value = half_of<T>(to.at[n], half) + half_of<T>(residual.at[n], half);
        own += value * value;
        pair[half] = value * (half_of<T>(weights.at[n], half) + norm.offset);
      }
      to.at[n] = T::pack(pair[0], pair[1]);
    }
    if (is_new) squares += own;
  }

  // After the product, and before a barrier. An MMA's columns hold the token twice.
  void share() const {
    const float sum = warp_sum(squares) / kFewTokens;
    if (lane() == 0) totals()[threadIdx.x / 32] = sum;
  }

  // After that barrier.
  static float factor(const RmsNorm& norm) {
    float sum = 0;
    UNROLL for (int warp = 0; warp < kWarps; ++warp) sum += totals()[warp];
    return rsqrtf(sum / kColumns + norm.epsilon);
  }

  static float* totals() {
    __shared__ float each[kWarps];
    return each;
  }
};
