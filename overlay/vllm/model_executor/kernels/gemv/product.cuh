// SPDX-License-Identifier: Apache-2.0
// A warp's product of a tile of weights with up to eight tokens, on the tensor cores.
//
// The lanes 4g to 4g + 3 supply token g. Lane 4g + t ends with sums[2h + c] for row
// g + 8h and token 2t + c.
//
// One or two tokens would leave most of an MMA's columns idle. So those hold the same tokens'
// next three steps, and lane 4g + t counts only step t of the four. A burst's activations
// then take a quarter of the loads and registers, and arrive in one trip.
#pragma once

#include <epilogue.cuh>
#include <prologue.cuh>

constexpr int kMmaTokens = 8, kFewTokens = 2;

// Those of one product. There are at most kMost.
template <int kMost>
struct Tokens {
  static constexpr bool kAreFew = kMost <= kFewTokens;
  static constexpr int kColumns = kAreFew ? kFewTokens : kMmaTokens;
  int count;

  // The one that this lane supplies.
  int own() const { return kMost == 1 ? 0 : min(lane_row() % kColumns, count - 1); }

  // Add up what the lanes have counted apart.
  static void gather(float (&sums)[4]) {
    if (!kAreFew) return;
    UNROLL for (int n = 0; n < 4; n += kMost == 1 ? 2 : 1)
      UNROLL for (int bit = 1; bit < 4; bit *= 2) sums[n] += __shfl_xor_sync(kAllLanes, sums[n], bit);
  }
};

// Activations that we write ourselves are stored so that short runs merge into long.
template <class Layout>
struct Merged {
  static constexpr int kRun = Layout::kRun < 8 ? 8 : Layout::kRun;

  static int position(int column) {
    constexpr int kShort = Layout::kRun;
    if (kShort == kRun) return column;
    const int run = column % 32 / kShort;
    return column / 32 * 32 + run % 4 * 8 + run / 4 * kShort + column % kShort;
  }
};

// The steps whose loads a warp issues together, before it uses the first.
template <class Layout, int kSteps>
struct Burst {
  typename Layout::Step steps[kSteps];

  void fetch(const Matrix& matrix, int expert, int tile, int index) {
    UNROLL for (int n = 0; n < kSteps; ++n)
      steps[n] = Layout::fetch(matrix, expert, tile, index * kSteps, n);
  }

  template <class T>
  void multiply(int n, const Words<8>& x, bool counts, float (&sums)[4]) const {
    constexpr int kMmas = 4 / Layout::kGroups;
    UNROLL for (int group = 0; group < Layout::kGroups; ++group) {
      float part[4] = {};
      UNROLL for (int mma = group * kMmas; mma < (group + 1) * kMmas; ++mma)
        T::mma(part, Layout::operand(steps[n], mma), x.at[2 * mma], x.at[2 * mma + 1]);
      UNROLL for (int i = 0; i < 4; ++i) {
        const float sum = sums[i] + part[i] * Layout::scale(steps[n], group, i / 2);
        sums[i] = counts ? sum : sums[i];
      }
    }
  }
};

// `x` is where the bursts begin in the lane's own token.
template <int kRun, class Tokens, class Layout, int kSteps, int kTiles, class Prologue>
void multiply_bursts(const Burst<Layout, kSteps> (&bursts)[kTiles], const Prologue& prologue,
                     const typename Prologue::Input* x, float (&sums)[kTiles][4]) {
  using T = typename Prologue::Operand;
  constexpr int kAtOnce = kMmaTokens / Tokens::kColumns;
  UNROLL for (int first = 0; first < kSteps; first += kAtOnce) {
    const int count = min(kSteps - first, kAtOnce);
    Words<8> values;
    const int own = lane_row() / Tokens::kColumns;
    prologue.template read<kRun>(values, x + min(own, count - 1) * kStepColumns, first, own < count);
    UNROLL for (int step = 0; step < count; ++step)
      UNROLL for (int n = 0; n < kTiles; ++n)
        bursts[n].template multiply<T>(first + step, values, kAtOnce == 1 || lane_run() == step, sums[n]);
  }
}

// Work through the units `unit`, `unit + stride`, ... below `end`. Each is fetched
// before `ready` is called.
template <class Fetcher, class Ready, class User>
void stream(int unit, int stride, int end, Fetcher fetch, Ready ready, User use) {
  if (unit >= end) return ready();
  NO_UNROLL do {
    const auto fetched = fetch(unit);
    ready();
    // Or ptxas would save registers by issuing each load just before its use.
    __syncwarp();
    use(fetched, unit);
  } while ((unit += stride) < end);
}

// Whole rows of kTiles tiles times `x`, split among a block's warps by columns.
template <class Layout, int kTiles, int kColumns, int kWarps, int kSteps>
struct Rows {
  float parts[kWarps][kTiles][16][kMmaTokens];

  // `x` is the lane's own token.
  template <int kMost, class Prologue, class Ready>
  void multiply(const Matrix& matrix, int expert, const int (&tiles)[kTiles], Tokens<kMost> tokens,
                const Prologue& prologue, const typename Prologue::Input* x, Ready ready) {
    struct Unit {
      Burst<Layout, kSteps> tiles[kTiles];
    };
    const int warp = threadIdx.x / 32;
    __builtin_assume(warp < kWarps);
    float sums[kTiles][4] = {};
    const auto fetch = [&](int index) {
      Unit unit;
      UNROLL for (int n = 0; n < kTiles; ++n) unit.tiles[n].fetch(matrix, expert, tiles[n], index);
      return unit;
    };
    const auto use = [&](const Unit& unit, int index) {
      multiply_bursts<Layout::kRun, Tokens<kMost>>(unit.tiles, prologue, x + index * kSteps * kStepColumns, sums);
    };
    stream(warp, kWarps, kColumns / kStepColumns / kSteps, fetch, ready, use);
    UNROLL for (int n = 0; n < kTiles; ++n) {
      tokens.gather(sums[n]);
      UNROLL for (int i = 0; i < 4; i += kMost == 1 ? 2 : 1)
        parts[warp][n][lane_row() + i / 2 * 8][2 * lane_run() + i % 2] = sums[n][i];
    }
  }

  // Call this after a barrier.
  float sum(int tile, int index, int token) const {
    float total = 0;
    UNROLL for (int warp = 0; warp < kWarps; ++warp) total += parts[warp][tile][index][token];
    return total;
  }
};

// As `Rows`, for up to kMost tokens. A step's weights are decoded once for all the tokens, and a
// step's tokens are loaded once for all the tiles.
template <class Layout, int kTiles, int kColumns, int kWarps, int kSteps, int kMost>
struct WideRows {
  // Padded, so that a warp's stores meet no bank twice.
  float parts[kWarps][kMost][16 * kTiles + 4];

  // `tile` and `x` are the first. There are at most kTokens.
  template <int kTokens, class Prologue, class Ready>
  void multiply(const Matrix& matrix, int tile, int count, const Prologue& prologue,
                const typename Prologue::Input* x, int stride, Ready ready) {
    constexpr int kGroups = kTokens / kMmaTokens;
    struct Unit {
      Burst<Layout, kSteps> tiles[kTiles];
    };
    const int warp = threadIdx.x / 32;
    float sums[kTiles][kGroups][4] = {};
    const auto fetch = [&](int index) {
      Unit unit;
      UNROLL for (int n = 0; n < kTiles; ++n) unit.tiles[n].fetch(matrix, 0, tile + n, index);
      return unit;
    };
    const auto use = [&](const Unit& unit, int index) {
      UNROLL for (int step = 0; step < kSteps; ++step)
        UNROLL for (int group = 0; group < kGroups; ++group) {
          const int token = min(group * kMmaTokens + lane_row(), count - 1);
          Words<8> values;
          prologue.template read<Layout::kRun>(values, x + token * stride + index * kSteps * kStepColumns, step);
          UNROLL for (int n = 0; n < kTiles; ++n)
            unit.tiles[n].template multiply<typename Prologue::Operand>(step, values, true, sums[n][group]);
        }
    };
    stream(warp, kWarps, kColumns / kStepColumns / kSteps, fetch, ready, use);
    UNROLL for (int n = 0; n < kTiles; ++n)
      UNROLL for (int i = 0; i < 4 * kGroups; ++i)
        parts[warp][i / 4 * kMmaTokens + 2 * lane_run() + i % 2][16 * n + lane_row() + i / 2 % 2 * 8] = sums[n][i / 4][i % 4];
  }

  // Call this after a barrier.
  float sum(int tile, int index, int token) const {
    float total = 0;
    UNROLL for (int warp = 0; warp < kWarps; ++warp) total += parts[warp][token][16 * tile + index];
    return total;
  }
};
