// SPDX-License-Identifier: Apache-2.0
// How each backend stores a matrix, and how a warp turns that into MMA operands.
//
// A warp reads a tile of 16 rows, in steps of 64 columns: four MMAs. Lane 4g + t holds
// rows g and g + 8 of the tile. An MMA is indifferent to the order of rows and columns,
// so each layout takes the order in which its bytes lie. A layout has:
//
//   kRun      Lane t holds columns in runs of this many, every fourth run from the t-th.
//   kGroups   The number of scales in one row of a step.
//   kNextRow  How far apart two adjacent rows of the matrix are in a tile.
//   row       The matrix's row for a row of a tile.
//   fetch     A lane's share of step `first + n`, as stored. `n` is known when compiling.
//   operand   One MMA's weights from that, exact and unscaled.
//   scale     A group's scale, for the lane's first or second row.
//   kLift     If it has one, its operands are too small by the square of this power of two. The
//             activations and the row's scale each make up for half, which takes fewer products.
#pragma once

#include <warp.cuh>

constexpr int kStepColumns = 64;

struct Matrix {
  const u8 *values, *scales, *zero_points, *row_scales, *biases;
};

inline int lane_row() { return lane() / 4; }
inline int lane_run() { return lane() % 4; }
constexpr u32 twice(u32 half) { return half * 0x10001; }
inline u32 shift_left(u32 word, int bits) { return bits < 0 ? word >> -bits : word << bits; }

// The first group of kColumns in a step. A shift lets the steps of a burst share a pointer.
template <int kColumns>
int group_of(int step) {
  if constexpr (kColumns <= kStepColumns) return step * (kStepColumns / kColumns);
  else return group_of<kColumns / 2>(step) >> 1;
}

template <class Value>
const Value* pointer(const u8* base, i64 index) {
  return reinterpret_cast<const Value*>(base) + index;
}

struct E8m0 {
  u8 bits;
  explicit operator float() const { return __uint_as_float(bits << 23); }
};

struct E4m3 {
  u8 bits;
  explicit operator float() const {
    return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120f;
  }
};

// Marlin's form of NVFP4's scales: the top of a positive FP16 value.
struct E5m3 {
  u8 bits;
  explicit operator float() const { return float(Fp16{u16(bits << 7)}); }
};

// A narrow float whose bits have been moved under T's is too small by the difference
// of their exponent biases.
template <class T, int kNarrowBias>
u32 rebias(u32 pair) {
  return T::multiply(pair, twice((2 * T::kBias - kNarrowBias) << T::kMantissa));
}

// The low or the high two of a word's four E4M3 values.
template <class T>
u32 e4m3_pair(u32 word, bool is_high) {
  const u32 extended = prmt(word, 0, is_high ? 0xb3a2 : 0x9180);
  constexpr int kShift = T::kMantissa - 3;
  return rebias<T, 7>(extended << kShift & twice(0x8000 | 0x7f << kShift));
}

struct AdjacentRows {
  static constexpr int kNextRow = 1;
  static int row(int tile, int index) { return tile * 16 + index; }
};

// A checkpoint's layouts. A small matrix can repeat kTileRows rows, to get more tiles.
template <int kRows, int kRowBytes, int kTileRows>
struct RowMajor {
  static constexpr int kNextRow = 1;
  static int row(int tile, int index) { return tile * kTileRows + index % kTileRows; }

  // `first` and `n` count 64 bytes of each row.
  static void fetch_line(Words<4> (&to)[2], const Matrix& matrix, int expert, int tile, int first, int n) {
    const i64 line = i64(expert * kRows + row(tile, lane_row())) * (kRowBytes / 16);
    const auto words = pinned(pointer<Words<4>>(matrix.values, line + (4 * first + lane_run())));
    to[0] = ld_no_allocate(words + 4 * n);
    to[1] = kTileRows > 8 ? ld_no_allocate(words + 4 * n + kRowBytes / 2) : to[0];
  }
};

template <class T, int kRows, int kColumns, int kTileRows = 16>
struct Unquantized : RowMajor<kRows, 2 * kColumns, kTileRows> {
  static constexpr int kRun = 8, kGroups = 1;
  struct Step {
    Words<4> lines[2][2];
  };

  static Step fetch(const Matrix& matrix, int expert, int tile, int first, int n) {
    Step to;
    UNROLL for (int i = 0; i < 2; ++i)
      Unquantized::fetch_line(to.lines[i], matrix, expert, tile, 2 * first, 2 * n + i);
    return to;
  }

  static Words<4> operand(const Step& step, int mma) {
    const auto& rows = step.lines[mma / 2];
    const int n = mma % 2 * 2;
    return {rows[0].at[n], rows[1].at[n], rows[0].at[n + 1], rows[1].at[n + 1]};
  }

  static float scale(const Step&, int, int) { return 1; }
};

// E4M3 with a scale for each square of kBlock, or with none if kBlock is 0.
template <class T, int kRows, int kColumns, int kBlock, class Scale, int kTileRows = 16>
struct Fp8 : RowMajor<kRows, kColumns, kTileRows> {
  static constexpr int kRun = 16, kGroups = 1;
  struct Step {
    Words<4> rows[2];
    Scale scale;
  };

  static Step fetch(const Matrix& matrix, int expert, int tile, int first, int n) {
    Step to;
    Fp8::fetch_line(to.rows, matrix, expert, tile, first, n);
    if constexpr (kBlock > 0) {
      constexpr int kHigh = (kRows + kBlock - 1) / kBlock, kWide = (kColumns + kBlock - 1) / kBlock;
      const int line = (expert * kHigh + u32(tile) * kTileRows / kBlock) * kWide;
      const int group = group_of<kBlock>(first);
      const auto scales = pinned(pointer<Scale>(matrix.scales, line + group));
      to.scale = scales[group_of<kBlock>(first + n) - group];
    }
    return to;
  }

  static Words<4> operand(const Step& step, int mma) {
    Words<4> pairs;
    UNROLL for (int n = 0; n < 4; ++n) pairs.at[n] = e4m3_pair<T>(step.rows[n % 2].at[mma], n >= 2);
    return pairs;
  }

  static float scale(const Step& step, int, int) { return kBlock ? float(step.scale) : 1; }
};

// MXFP4 as triton_kernels swizzles it for Hopper, with eight warps. A word is one MMA's
// share, and three of its four pairs are a shift away from being BF16, but for its exponent bias.
template <int kRows, int kColumns>
struct SwizzledMxfp4 : AdjacentRows {
  static constexpr int kRun = 2, kGroups = 2;
  static constexpr float kLift = 0x1p63f;
  struct Step {
    Words<4> words;
    u32 scales;
  };

  static Step fetch(const Matrix& matrix, int expert, int tile, int first, int n) {
    constexpr int kScaleRows = (kRows + 255) / 256 * 8, kScaleWords = (kColumns + 127) / 128 * 32;
    const i64 line = i64(expert * (kRows / 4) + tile * 4 + lane() / 8) * (kColumns / 8);
    const int scale_line = (expert * kScaleRows + u32(tile) / 16 * 8 + tile % 8u) * kScaleWords;
    const auto words = pointer<Words<4>>(matrix.values, line + (first * 8 + lane() % 8));
    const auto scales = pointer<u32>(matrix.scales, scale_line + first * 16 + (tile & 8) + lane_row());
    return {ld_no_allocate(pinned(words) + n * 8), pinned(scales)[n * 16]};
  }

  static Words<4> operand(const Step& step, int mma) {
    constexpr u32 kBits = twice(0x81c0);
    const u32 word = step.words.at[mma];
    const u32 last = lop3_and_or(word << 1, twice(0x8000),
                             lop3_and_or(word >> 3, twice(0x180), word >> 7 & twice(0x40)));
    return {word & kBits, word << 3 & kBits, word << 6 & kBits, last};
  }

  static float scale(const Step& step, int group, int half) {
    return __uint_as_float(shift_left(step.scales, 23 - 16 * group - 8 * half) & 0x7f800000);
  }
};

// What a lane loads to get a scale or a zero point for its two rows. It serves 2^kShared
// pairs of rows.
template <class Value>
struct alignas(2 * sizeof(Value)) Pair {
  static constexpr int kShared = 0;
  Value at[2];
  Value of(int half) const { return at[half]; }
};

struct NibblePair {
  static constexpr int kShared = 0;
  u8 bits;
  u32 of(int half) const { return bits >> 4 * half & 15; }
};

// Marlin's narrow ones: the low half of a word has the first row of each pair.
template <class Value, int kBits = 8>
struct Interleaved {
  static constexpr int kShared = kBits == 4 ? 2 : 1;
  u32 word;
  Value of(int half) const {
    return {u8(word >> (16 * half + lane_row() % (1 << kShared) * kBits) & ((1 << kBits) - 1))};
  }
};

// The two nibbles 16 bits apart at the bottom of a word, less a zero point.
template <class T>
u32 integer_pair(u32 word, u32 zero) {
  // The smallest number whose last mantissa bit counts 1.
  constexpr u32 kBase = twice((T::kBias + T::kMantissa) << T::kMantissa);
  return T::subtract(lop3_and_or(word, twice(15), kBase), kBase + twice(zero));
}

// INT4 as we store it ourselves: by tile, step and lane, with a scale for each row of a step.
template <class T, int kColumns>
struct TiledInt4 : AdjacentRows {
  static constexpr int kRun = 8, kGroups = 1;
  struct Step {
    Words<4> words;
    Pair<Bf16> scales;
  };

  static Step fetch(const Matrix& matrix, int, int tile, int first, int n) {
    const i64 step = i64(tile) * (kColumns / kStepColumns) + first;
    return {ld_no_allocate(pinned(pointer<Words<4>>(matrix.values, 32 * step + lane())) + 32 * n),
            pinned(pointer<Pair<Bf16>>(matrix.scales, 8 * step + lane_row()))[8 * n]};
  }

  static Words<4> operand(const Step& step, int mma) {
    Words<4> pairs;
    UNROLL for (int n = 0; n < 4; ++n) pairs.at[n] = integer_pair<T>(step.words.at[mma] >> 4 * n, 8);
    return pairs;
  }

  static float scale(const Step& step, int, int half) { return float(step.scales.of(half)); }
};

// Humming turns symmetric INT4 into a sign and a size if no weight is -8.
enum class Nibbles { kE2m1, kSignAndSize, kOffsetBy8, kZeroPoints };

// Humming's and Marlin's 4-bit layout for 16-bit activations: blocks of 64 rows by 16
// columns. Here a tile is one cache line of each block, so its rows are spread over those 64.
template <class T, int kRows, int kColumns, Nibbles kNibbles, int kGroup, class Scales, class ZeroPoints>
struct Fragments {
  static constexpr int kRun = 2, kNextRow = 4, kGroups = kGroup < 64 ? 64 / kGroup : 1;
  struct Step {
    u32 words[4];
    Scales scales[kGroups];
    ZeroPoints zero_points[kGroups];
  };

  static int row(int tile, int index) {
    return tile / 4 * 64 + index % 4 * 16 + index / 8 * 8 + tile % 4 * 2 + index % 8 / 4;
  }

  template <class Load>
  static Load for_pair(const u8* values, i64 pair, int offset) {
    return pinned(pointer<Load>(values, pair >> Load::kShared))[offset >> Load::kShared];
  }

  static Step fetch(const Matrix& matrix, int expert, int tile, int first, int n) {
    Step to;
    const int word = tile * 32 + lane() / 16 * 16 + lane_run() * 4 + lane_row() % 4;
    const i64 line = i64(expert * (kColumns / 64) + first) * (8 * kRows);
    const auto words = pinned(pointer<u32>(matrix.values, line + word)) + n * 8 * kRows;
    UNROLL for (int i = 0; i < 4; ++i) to.words[i] = ld_no_allocate(words + i * 2 * kRows);
    const int group = group_of<kGroup>(first);
    const i64 pair = i64(expert * (kColumns / kGroup) + group) * (kRows / 2) + (tile * 8 + lane_row());
    UNROLL for (int i = 0; i < kGroups; ++i) {
      const int offset = (group_of<kGroup>(first + n) - group + i) * (kRows / 2);
      to.scales[i] = for_pair<Scales>(matrix.scales, pair, offset);
      if constexpr (kNibbles == Nibbles::kZeroPoints)
        to.zero_points[i] = for_pair<ZeroPoints>(matrix.zero_points, pair, offset);
    }
    return to;
  }

  static Words<4> operand(const Step& step, int mma) {
    Words<4> pairs;
    UNROLL for (int n = 0; n < 4; ++n) {
      const u32 word = step.words[mma];
      const int half = n % 2, bit = 8 * half + n / 2 * 4;
      if constexpr (kNibbles == Nibbles::kE2m1 || kNibbles == Nibbles::kSignAndSize) {
        // An integer size becomes a subnormal, and comes out divided by 8.
        constexpr int kShift = T::kMantissa - (kNibbles == Nibbles::kE2m1 ? 1 : 3);
        u32 spread;
        if constexpr (kShift <= 8) {
          // One product puts a nibble in two places: one for its sign, and one for its size.
          const int low = bit % 8;
          const u32 nibbles = word >> 8 * half & twice(15 << low);
          spread = nibbles * ((1 << 12 | 1 << kShift) >> low) & twice(0x8000 | 7 << kShift);
        } else {
          spread = lop3_and_or(word << (12 - bit), twice(0x8000), shift_left(word, kShift - bit) & twice(7 << kShift));
        }
        pairs.at[n] = rebias<T, 1>(spread);
      } else {
        u32 zero = 8;
        if constexpr (kNibbles == Nibbles::kZeroPoints)
          zero = step.zero_points[mma * kGroups / 4].of(half);
        pairs.at[n] = integer_pair<T>(word >> bit, zero);
      }
    }
    return pairs;
  }

  static float scale(const Step& step, int group, int half) {
    return float(step.scales[group].of(half)) * (kNibbles == Nibbles::kSignAndSize ? 8 : 1);
  }
};

// Humming's MXFP4 layout for FP8 activations: blocks of 16 rows by 64 columns. A word's
// eight sizes are in order and its signs are interleaved. A scale is a small exponent.
template <int kRows, int kColumns>
struct HummingForFp8 : AdjacentRows {
  static constexpr int kRun = 4, kGroups = 2;
  struct Step {
    Words<4> words;
    u16 exponents[2];
  };

  static Step fetch(const Matrix& matrix, int expert, int tile, int first, int n) {
    const i64 line = i64(expert * (kColumns / 64) + first) * kRows;
    const auto words = pinned(pointer<Words<4>>(matrix.values, 2 * line + (tile * 32 + lane())));
    const int pair = u32(tile) / 4 * 32 + tile % 4u + lane_row() * 4;
    const auto pairs = pinned(pointer<u16>(matrix.scales, line + pair)) + n * kRows;
    return {ld_no_allocate(words + n * 2 * kRows), {pairs[0], pairs[kRows / 2]}};
  }

  static Words<4> operand(const Step& step, int mma) {
    Words<4> pairs;
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 word = step.words.at[mma / 2 * 2 + half];
      const u32 sizes = (word & 0x77777777) >> mma % 2 * 16;
      // The two bytes of each size in BF16, looked up four at a time.
      const u32 low = prmt(0xc0800000, 0xc0804000, sizes);
      const u32 high = lop3_and_or(mma % 2 ? word : word << 4, 0x80808080,
                               prmt(0x3f3f3f00, 0x40404040, sizes));
      pairs.at[half] = prmt(low, high, 0x5140);
      pairs.at[half + 2] = prmt(low, high, 0x7362);
    }
    return pairs;
  }

  static float scale(const Step& step, int group, int half) {
    return __uint_as_float(prmt(step.exponents[group], 0, 0x4440 + half) * (1 << 23) + (127 << 23));
  }
};

// Machete's INT4, of one matrix. A word is one MMA's share. It keeps each zero point
// multiplied by minus its scale.
template <class T, int kRows, int kColumns, int kGroup, bool kHasZeroPoints>
struct Machete : AdjacentRows {
  static constexpr int kRun = 2, kGroups = 1;
  struct Step {
    Words<4> words;
    T scales[2], offsets[2];
  };

  static Step fetch(const Matrix& matrix, int, int tile, int first, int n) {
    const auto words = pointer<Words<4>>(matrix.values, i64(first) * 2 * kRows + (tile * 32 + lane()));
    Step to = {ld_no_allocate(pinned(words) + n * 2 * kRows)};
    const int group = group_of<kGroup>(first), own = group * kRows + row(tile, lane_row());
    UNROLL for (int half = 0; half < 2; ++half) {
      const int offset = (group_of<kGroup>(first + n) - group) * kRows + 8 * half;
      to.scales[half] = pinned(pointer<T>(matrix.scales, own))[offset];
      if constexpr (kHasZeroPoints) to.offsets[half] = pinned(pointer<T>(matrix.zero_points, own))[offset];
    }
    return to;
  }

  static Words<4> operand(const Step& step, int mma) {
    Words<4> pairs;
    UNROLL for (int n = 0; n < 4; ++n) {
      u32 zero = 8;
      if constexpr (kHasZeroPoints)
        zero = fmaxf(0.5f - __fdividef(float(step.offsets[n % 2]), float(step.scales[n % 2])), 0);
      pairs.at[n] = integer_pair<T>(step.words.at[mma] >> 4 * n, zero);
    }
    return pairs;
  }

  static float scale(const Step& step, int, int half) { return float(step.scales[half]); }
};

// A value for each row or for each expert: a second scale, or a bias.
template <int kDefault>
struct Always {
  static float at(const u8*, int, int) { return kDefault; }
};

template <class Value, int kRows>
struct PerRow {
  static float at(const u8* values, int expert, int row) {
    return float(*pointer<Value>(values, expert * kRows + (kRows > 1 ? row : 0)));
  }
};

// Where Humming keeps a row's bias or scale. Marlin's biases are in this order too.
inline int in_hummings_order(int row) { return (row & ~30) + (row & 6) * 4 + (row & 24) / 4; }

template <class Value, int kRows>
struct HummingPerRow {
  static float at(const u8* values, int expert, int row) {
    return PerRow<Value, kRows>::at(values, expert, in_hummings_order(row));
  }
};

// Marlin's kernel does not rebias its NVFP4 weights, so their second scale is that much larger.
template <class T>
struct MarlinSecondScale {
  static float at(const u8* values, int expert, int) {
    return *pointer<float>(values, expert) * __uint_as_float((128 - T::kBias) << 23);
  }
};

template <class Layout>
constexpr float lift() {
  if constexpr (requires { Layout::kLift; }) return Layout::kLift;
  else return 1;
}

template <class Layout, class RowScales = Always<1>, class Biases = Always<0>>
struct Stored : Layout {
  static float row_scale(const Matrix& matrix, int expert, int row) {
    return RowScales::at(matrix.row_scales, expert, row) * lift<Layout>();
  }
  static float bias(const Matrix& matrix, int expert, int row) {
    return Biases::at(matrix.biases, expert, row);
  }
};
