// SPDX-License-Identifier: Apache-2.0
// A prologue turns what is stored of the activations into a lane's MMA operands for one step.
// One that transforms them derives from another, and calls that one's `read` first. Its last
// argument is false in a lane that only repeats another step.
#pragma once

#include <layouts.cuh>

// 16-bit activations, in the order of a layout's runs.
template <class T>
struct Plain {
  using Input = T;
  using Operand = T;

  template <int kRun>
  void read(Words<8>& to, const T* x, int step, bool = true) const {
    constexpr int kWords = kRun < 8 ? kRun / 2 : 4;
    UNROLL for (int word = 0; word < 8; word += kWords) {
      const int column = step * kStepColumns + 2 * word / kRun * 4 * kRun + 2 * word % kRun;
      const auto piece = *reinterpret_cast<const Words<kWords>*>(pinned(x + lane_run() * kRun) + column);
      UNROLL for (int n = 0; n < kWords; ++n) to.at[word + n] = piece.at[n];
    }
  }
};

// The same, times a layout's kLift if it has one.
template <class T, class Layout>
struct Lifted : Plain<T> {
  template <int kRun>
  void read(Words<8>& to, const T* x, int step, bool = true) const {
    Plain<T>::template read<kRun>(to, x, step);
    if constexpr (lift<Layout>() != 1)
      UNROLL for (u32& pair : to.at) pair = T::multiply(pair, T::pack(lift<Layout>(), lift<Layout>()));
  }
};

// As `Plain`, from whole 16-byte loads, for runs of two. Each load of `Plain` takes a pass of the L1
// for every token, and there are eight a step. Here there are two, and four lanes trade their words.
template <class T>
struct Transposed : Plain<T> {
  template <int kRun>
  void read(Words<8>& to, const T* x, int step, bool = true) const {
    static_assert(kRun == 2);
    Plain<T>::template read<8>(to, x, step);
    UNROLL for (int bit = 1; bit < 4; bit *= 2)
      UNROLL for (int n = 0; n < 8; ++n) {
        if (n & bit) continue;
        const bool is_high = lane() & bit;
        const u32 other = __shfl_xor_sync(kAllLanes, is_high ? to.at[n] : to.at[n + bit], bit);
        to.at[n] = is_high ? other : to.at[n];
        to.at[n + bit] = is_high ? to.at[n + bit] : other;
      }
  }
};

// E4M3 activations, widened exactly. `TokenScale` applies their scale to the sum.
template <class T>
struct FromE4m3 {
  using Input = u8;
  using Operand = T;

  template <int kRun>
  void read(Words<8>& to, const u8* x, int step, bool = true) const {
    static_assert(kRun == 16);
    const auto run = *reinterpret_cast<const Words<4>*>(pinned(x + lane_run() * kRun) + step * kStepColumns);
    UNROLL for (int n = 0; n < 8; ++n) to.at[n] = e4m3_pair<T>(run.at[n / 2], n % 2);
  }
};
