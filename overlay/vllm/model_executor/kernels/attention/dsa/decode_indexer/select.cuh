// SPDX-License-Identifier: Apache-2.0
// An exact top-k of each row of scores, a block for a row.
//
// If at least K tiles have a maximum above some bound, then so have the best K scores. So a long row
// finds such a bound, reads only those tiles, and searches among the few scores that reach it.
// The search is a radix select on the floats' bits. Output positions come from prefix sums
// and not from atomics, so equal inputs give equal outputs.
#pragma once

#include <warp.cuh>

// The histogram has a bin for each thread.
constexpr int kBinBits = 10, kThreads = 1 << kBinBits, kWarps = kThreads / 32, kTileKeys = 16;
// Taking a few tiles too many spares the search its second pass.
constexpr int kMostTiles = kTopK + kThreads / 4, kMostKeys = kMostTiles * kTileKeys;
static_assert(kMostKeys <= 1 << 16);

struct Arguments {
  const float* scores;
  const int* lengths;
  int* indices;
  i64 row_stride, width;
};

struct Shared {
  u16 tiles[kMostTiles];
  // Places among the keys of `tiles`.
  u16 candidates[kMostKeys];
  // One more bin takes all that is out of range, which spares a branch.
  u32 counts[kThreads + 1], of_warp[2][32];
  // The bin that has the last wanted value, how many lie in the bins before it, and how many in it.
  u32 bin, before, inside;
  // That bin's items, if they are few: each a rank, and below it a place.
  u32 num_last;
  u64 last[32];
};
inline Shared& shared() { return dynamic_shared<Shared>(); }

// Integers in the order of the floats. 0 is left for padding.
inline u32 to_rank(u32 bits) { return bits ^ (int(bits) >> 31 | 0x80000000); }
inline float to_score(u32 rank) { return __uint_as_float(rank ^ (int(~rank) >> 31 | 0x80000000)); }

// A thread holds four neighbours from each run of 4 * kThreads items. This is its n-th.
inline int place(u32 n) { return n / 4 * 4 * kThreads + 4 * threadIdx.x + n % 4; }

// Call `visit` with the first n of each four, as far as any lane of the warp has one of `count` items.
template <int kItems, class Visitor>
void each_four(int count, Visitor visit) {
  UNROLL for (int n = 0; n < kItems; n += 4) {
    if (n * kThreads + int(threadIdx.x / 32) * 128 >= count) break;
    visit(n);
  }
}

// Given each warp's total, the sum over the warps before this one, and over all.
struct Sums {
  u32 before, total;

  explicit Sums(u32 of_warp) {
    if (lane() == 0) shared().of_warp[0][threadIdx.x / 32] = of_warp;
    __syncthreads();
    const u32 each = lane() < kWarps ? shared().of_warp[0][lane()] : 0;
    before = __reduce_add_sync(kAllLanes, lane() < threadIdx.x / 32 ? each : 0);
    total = __reduce_add_sync(kAllLanes, each);
  }
};

// A bit for each of a thread's items.
template <int kItems>
struct Marks {
  static constexpr int kWords = (kItems + 31) / 32;
  u32 words[kWords] = {};

  void set(int n, bool holds) {
    if (holds) words[n / 32] |= 1u << n % 32;
  }

  // Number the block's marked items, and call `take(number, n)` for the thread's own. Returns how
  // many there are. A barrier has to follow before `of_warp` is written again.
  template <class Taker>
  int number(Taker take) const {
    u32 own = 0;
    UNROLL for (u32 word : words) own += __popc(word);
    const u32 through = running_sum(own);
    const Sums sums(__shfl_sync(kAllLanes, through, 31));
    int next = sums.before + through - own;
    UNROLL for (int word = 0; word < kWords; ++word)
      NO_UNROLL for (u32 left = words[word]; left;) {
        const int bit = 31 - __clz(left);
        left ^= 1u << bit;
        take(next++, 32 * word + bit);
      }
    return sums.total;
  }
};

// The ranks from `high` down to `high - span`.
struct Range {
  u32 high, span;
  u32 low() const { return high - span; }
};

template <int kItems>
struct Ranks {
  u32 at[kItems];
  int count;

  void load(const float* values, int length) {
    count = length;
    UNROLL for (int n = 0; n < kItems; n += 4) {
      Words<4> four = {};
      if (place(n) < count) four = *reinterpret_cast<const Words<4>*>(values + place(n));
      UNROLL for (int i = 0; i < 4; ++i) at[n + i] = four.at[i];
    }
    each_four<kItems>(count, [&](int n) {
      UNROLL for (int i = n; i < n + 4; ++i) at[i] = place(i) < count ? to_rank(at[i]) : 0;
    });
  }

  template <class Visitor>
  void each(Visitor visit) const {
    each_four<kItems>(count, [&](int n) {
      UNROLL for (int i = n; i < n + 4; ++i) visit(i, at[i]);
    });
  }

  Range find_range() const {
    u32 high = 0, below = ~0u;
    each([&](int, u32 rank) { high = max(high, rank), below = min(below, rank - 1); });
    high = __reduce_max_sync(kAllLanes, high), below = __reduce_min_sync(kAllLanes, below);
    auto& shown = shared().of_warp;
    if (lane() == 0) shown[0][threadIdx.x / 32] = high, shown[1][threadIdx.x / 32] = below;
    __syncthreads();
    high = __reduce_max_sync(kAllLanes, shown[0][lane() % kWarps]);
    return {high, high - 1 - __reduce_min_sync(kAllLanes, shown[1][lane() % kWarps])};
  }

  // Among the ranks from `high` down, find the bin that has the `wanted`-th.
  void find_bin(u32 high, int shift, u32 wanted) const {
    Shared& all = shared();
    each([&](int, u32 rank) { atomicAdd(&all.counts[min((high - rank) >> shift, u32(kThreads))], 1u); });
    __syncthreads();
    const u32 own = all.counts[threadIdx.x], of_warp = __reduce_add_sync(kAllLanes, own);
    all.counts[threadIdx.x] = 0;
    const u32 earlier = Sums(of_warp).before;
    if (wanted - 1 - earlier < of_warp) {
      const u32 before = earlier + running_sum(own) - own;
      if (wanted - 1 - before < own) all.bin = threadIdx.x, all.before = before, all.inside = own;
    }
    __syncthreads();
  }

  // Call `take(number, place)` for the highest ranks, at least kTopK and at most kRoom, and return
  // their number. They must lie in `range`, whose low end is then raised to just below them.
  template <int kRoom, class Taker>
  int keep_best(Range& range, Taker take) const {
    Range bin = range;
    u32 wanted = kTopK;
    bool fits, is_small;
    NO_UNROLL do {
      const int shift = max(32 - __clz(bin.span) - kBinBits, 0);
      find_bin(bin.high, shift, wanted);
      const u32 depth = shared().bin << shift, inside = shared().inside;
      bin = {bin.high - depth, min(bin.span - depth, (1u << shift) - 1)}, wanted -= shared().before;
      fits = kTopK - wanted + inside <= kRoom, is_small = kRoom == kTopK && inside <= 32;
    } while (!fits && !is_small && bin.span);
    range.span = range.high - bin.low();

    Marks<kItems> kept;
    const u32 least = fits ? bin.low() : bin.high + 1;
    each([&](int n, u32 rank) { kept.set(n, rank >= least); });
    if (!fits && is_small)
      each([&](int n, u32 rank) {
        if (bin.high - rank <= bin.span) shared().last[atomicAdd(&shared().num_last, 1u)] = u64(rank) << 32 | place(n);
      });
    const int above = kept.number([&](int number, int n) { take(number, place(n)); });
    if (fits) return above;
    const auto take_rest = [&](u32 number, int at) {
      if (number < wanted) take(above + number, at);
    };
    if (is_small) {
      // The last warp is the likeliest to have had nothing to take.
      const u32 own = kThreads - 1 - threadIdx.x, total = shared().num_last;
      if (own >= total) return kTopK;
      u32 higher = 0;
      for (u32 other = 0; other < total; ++other) higher += shared().last[other] > shared().last[own];
      take_rest(higher, u32(shared().last[own]));
    } else {
      __syncthreads();
      Marks<kItems> ties;
      each([&](int n, u32 rank) { ties.set(n, rank == bin.high); });
      ties.number([&](int number, int n) { take_rest(number, place(n)); });
    }
    return kTopK;
  }
};

inline int key_at(u32 place) { return shared().tiles[place / kTileKeys] * kTileKeys + place % kTileKeys; }

// Fill `candidates` with every key that may be among the best, and give their number and range.
inline int find_candidates(const float* scores, const float* maxima, int length, Range& range) {
  Ranks<kMaxKeys / kTileKeys / kThreads> ranks;
  ranks.load(maxima, (length + kTileKeys - 1) / kTileKeys);
  range = ranks.find_range();
  const int tiles = ranks.keep_best<kMostTiles>(range, [](int number, int tile) { shared().tiles[number] = tile; });
  __syncthreads();

  constexpr int kItems = kMostKeys / kThreads;
  const float bound = to_score(range.low());
  Marks<kItems> reach;
  UNROLL for (int n = 0; n < kItems; n += 4) {
    // Only the last four can lie past the tiles.
    const bool exists = n + 4 < kItems || place(n) < tiles * kTileKeys;
    Words<4> four = {};
    if (exists) four = *reinterpret_cast<const Words<4>*>(scores + key_at(place(n)));
    UNROLL for (int i = 0; i < 4; ++i) reach.set(n + i, exists & (__uint_as_float(four.at[i]) >= bound));
  }
  const int count = reach.number([](int number, int n) { shared().candidates[number] = place(n); });
  __syncthreads();
  return count;
}

// A short row has all its keys, and then -1.
extern "C" __global__ void __launch_bounds__(kThreads, 1) indexer_top_k(const Arguments arguments) {
  // The scoring kernel let this one start only after its own inputs were ready.
  const int length = min(arguments.lengths[blockIdx.x], int(arguments.width));
  const float* scores = arguments.scores + blockIdx.x * arguments.row_stride;
  int* indices = arguments.indices + i64(blockIdx.x) * kTopK;
  shared().counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) shared().num_last = 0;
  griddepcontrol_wait();
  if (length <= kTopK) {
    for (int n = threadIdx.x; n < kTopK; n += kThreads) indices[n] = n < length ? n : -1;
    return;
  }

  constexpr int kItems = kMostKeys / kThreads;
  const bool by_tile = length > kMostKeys;
  Ranks<kItems> ranks;
  Range range;
  if (by_tile) {
    ranks.count = find_candidates(scores, scores + arguments.width, length, range);
    each_four<kItems>(ranks.count, [&](int n) {
      UNROLL for (int i = n; i < n + 4; ++i) {
        const float score = scores[key_at(shared().candidates[min(place(i), ranks.count - 1)])];
        ranks.at[i] = place(i) < ranks.count ? to_rank(__float_as_uint(score)) : 0;
      }
    });
  } else {
    ranks.load(scores, length);
    range = ranks.find_range();
  }
  ranks.keep_best<kTopK>(range, [&](int number, int at) {
    indices[number] = by_tile ? key_at(shared().candidates[at]) : at;
  });
}
