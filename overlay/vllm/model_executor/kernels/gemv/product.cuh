// SPDX-License-Identifier: Apache-2.0
// A warp's product of a tile of weights with up to eight tokens, on the tensor cores.
//
// The lanes 4g to 4g + 3 supply token g. Lane 4g + t ends with sums[2h + c] for row
// g + 8h and token 2t + c.
#pragma once

constexpr int kMmaTokens = 8;

// A lane's activations for one step, in the order of a layout's runs.
template <int kRun, class T>
void read_step(Words<8>& to, const T* x, int step) {
  constexpr int kWords = kRun < 8 ? kRun / 2 : 4;
  UNROLL for (int word = 0; word < 8; word += kWords) {
    const int column = step * kStepColumns + 2 * word / kRun * 4 * kRun + 2 * word % kRun;
    const auto piece = *reinterpret_cast<const Words<kWords>*>(pinned(x + lane_run() * kRun) + column);
    UNROLL for (int n = 0; n < kWords; ++n) to.at[word + n] = piece.at[n];
  }
}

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

// The steps that a warp has in flight at once.
template <class Layout, int kSteps>
struct Burst {
  typename Layout::Step steps[kSteps];

  void fetch(const Matrix& matrix, int expert, int tile, int index) {
    UNROLL for (int n = 0; n < kSteps; ++n)
      steps[n] = Layout::fetch(matrix, expert, tile, index * kSteps, n);
  }

  template <class T>
  void multiply(int n, const Words<8>& x, float (&sums)[4]) const {
    constexpr int kMmas = 4 / Layout::kGroups;
    UNROLL for (int group = 0; group < Layout::kGroups; ++group) {
      float part[4] = {};
      UNROLL for (int mma = group * kMmas; mma < (group + 1) * kMmas; ++mma)
        T::mma(part, Layout::operand(steps[n], mma), x.at[2 * mma], x.at[2 * mma + 1]);
      UNROLL for (int i = 0; i < 4; ++i) sums[i] += part[i] * Layout::scale(steps[n], group, i / 2);
    }
  }
};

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

  // `x` is the lane's token. Lanes with no token of their own may pass any.
  template <class T, class Ready>
  void multiply(const Matrix& matrix, int expert, const int (&tiles)[kTiles], const T* x, Ready ready) {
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
      UNROLL for (int step = 0; step < kSteps; ++step) {
        Words<8> values;
        read_step<Layout::kRun>(values, x + index * kSteps * kStepColumns, step);
        UNROLL for (int n = 0; n < kTiles; ++n) unit.tiles[n].template multiply<T>(step, values, sums[n]);
      }
    };
    stream(warp, kWarps, kColumns / kStepColumns / kSteps, fetch, ready, use);
    UNROLL for (int n = 0; n < kTiles; ++n)
      UNROLL for (int i = 0; i < 4; ++i)
        parts[warp][n][lane_row() + i / 2 * 8][2 * lane_run() + i % 2] = sums[n][i];
  }

  // Call this after a barrier.
  float sum(int tile, int index, int token) const {
    float total = 0;
    UNROLL for (int warp = 0; warp < kWarps; ++warp) total += parts[warp][tile][index][token];
    return total;
  }
};
