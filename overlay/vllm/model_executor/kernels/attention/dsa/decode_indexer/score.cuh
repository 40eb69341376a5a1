// SPDX-License-Identifier: Apache-2.0
// Score keys where they lie in the cache, for a group of rows that share their pages.
//
// A block keeps a group's queries in shared memory, in panels of 64 heads. Each of its warpgroups
// takes a page at a time, from global memory straight into the registers that the tensor cores read.
// Lane 4g + t of a warp holds keys g and g + 8 of the warp's 16, which are one tile.
#pragma once

#include <warp.cuh>

constexpr int kPageKeys = 64, kDims = 128, kTileKeys = 16;
// The cache may hold a page in two blocks, of which each warp reads one.
constexpr int kPageBlocks = kPageKeys / kBlockKeys;
constexpr int kThreads = 128 * kWarpgroups, kPanelHeads = 64;
constexpr int kPanels = (kRows * kHeads + kPanelHeads - 1) / kPanelHeads;

struct Arguments {
  const Words<4>* queries;
  const float* weights;
  const u8* cache;
  const int *table, *lengths;
  float* scores;
  i64 block_stride, table_stride, row_stride, width, top_k, groups, groups_per_request, blocks;
};

struct Shared {
  u32 queries[kPanels * kPanelHeads][kDims / 4];
  // For each 16 heads, the four that each lane of a quad multiplies.
  Words<4> weights[kRows * kHeads / 16][4];
  int lengths[kRows + 1];
};

// The lane's first key in a page, and the one whose score it ends with.
inline int first_key() { return threadIdx.x % 128 / 32 * kTileKeys + lane() / 4; }
inline int own_key() { return first_key() + lane() % 2 * 8; }

struct Page {
  Words<4> keys[2][2];
  u32 scale;

  void fetch(const u8* block) {
    const int skipped = kPageBlocks == 1 ? 0 : first_key() / kBlockKeys * kBlockKeys;
    const auto words = reinterpret_cast<const Words<4>*>(block + (first_key() - skipped) * kDims) + lane() % 4;
    UNROLL for (int key = 0; key < 2; ++key)
      UNROLL for (int half = 0; half < 2; ++half) keys[key][half] = ld_cs(words + 64 * key + 4 * half);
    scale = ld_no_allocate(reinterpret_cast<const u32*>(block + kBlockKeys * kDims) + (own_key() - skipped));
  }

  // A product is indifferent to the order of dimensions, so a lane supplies those that it loaded.
  Words<4> operand(int step) const {
    const auto &upper = keys[0][step / 2].at, &lower = keys[1][step / 2].at;
    const int word = step % 2 * 2;
    return {upper[word], lower[word], upper[word + 1], lower[word + 1]};
  }
};

// A thread's share of what a group keeps in shared memory.
struct Queries {
  static constexpr int kVectors = kRows * kHeads * kDims / 16;
  static constexpr int kTurns = (kVectors + kThreads - 1) / kThreads;
  static_assert(kRows * kHeads <= kThreads);
  Words<4> vectors[kTurns];
  u32 weight;
  int length;

  Queries(const Arguments& arguments, i64 row) {
    UNROLL for (int n = 0; n < kTurns; ++n)
      vectors[n] = ld_no_allocate(
          arguments.queries + row * (kVectors / kRows) + min(int(n * kThreads + threadIdx.x), kVectors - 1));
    weight = __float_as_uint(arguments.weights[row * kHeads + threadIdx.x % (kRows * kHeads)]);
    length = arguments.lengths[row + threadIdx.x % kRows];
  }

  void store(Shared& shared) const {
    UNROLL for (int n = 0; n < kTurns; ++n) {
      const u32 index = n * kThreads + threadIdx.x, head = index / 8;
      if (index >= kVectors) break;
      // In the order of `Page::operand`, and swizzled.
      UNROLL for (int word = 0; word < 4; ++word)
        shared.queries[head][((index & 4) + word ^ head % 8) * 4 + index % 4] = vectors[n].at[word];
    }
    const u32 head = threadIdx.x;
    if (head < kRows * kHeads) shared.weights[head / 16][head / 2 % 4].at[head / 8 % 2 * 2 + head % 2] = weight;
    if (head <= kRows) shared.lengths[head] = length;
    fence_proxy_async();
  }
};

// A step of a reduce-scatter between lanes that differ in `bit`: one gets the sum of `low`, the other of `high`.
inline float reduce_pair(float low, float high, int bit) {
  const bool is_high = lane() & bit;
  return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, bit);
}

// Store two rows' scores and their tile's maximum. They are -inf past a row's end and nowhere else.
inline void store_scores(const Arguments& arguments, float* scores, int page, int pair, const float (&sums)[2][2],
                         float scale) {
  const int row = 2 * pair + lane() / 2 % 2, key = page * kPageKeys + own_key();
  const float sum = reduce_pair(reduce_pair(sums[0][0], sums[0][1], 1), reduce_pair(sums[1][0], sums[1][1], 1), 2);
  // This maximum also turns a NaN into the lowest score.
  const float score = key < dynamic_shared<Shared>().lengths[row] ? fmaxf(sum * scale, -3.4e38f)
                                                                  : __uint_as_float(0xff800000);
  float best = score;
  UNROLL for (int bit = 1; bit < 32; bit *= 2)
    if (bit != 2) best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, bit));
  if (row >= kRows) return;
  const int start = row * int(arguments.row_stride);
  scores[start + key] = score;
  if ((lane() & ~2) == 0) scores[start + int(arguments.width) + u32(key) / kTileKeys] = best;
}

inline void score_page(const Arguments& arguments, float* scores, int page, const Words<4> (&keys)[4], float scale) {
  const Shared& shared = dynamic_shared<Shared>();
  float products[32], sums[kRows + 1][2] = {};
  const auto start = [&](int panel) {
    if (panel < kPanels) wgmma_async(products, keys, shared.queries[panel * kPanelHeads]);
  };
  start(0);
  UNROLL for (int panel = 0; panel < kPanels; ++panel) {
    wgmma_wait(products);
    const int end = min((panel + 1) * kPanelHeads, kRows * kHeads);
    UNROLL for (int head = panel * kPanelHeads; head < end; head += 16) {
      const Words<4> weights = shared.weights[head / 16][lane() % 4];
      UNROLL for (int n = 0; n < 8; ++n) {
        // Twice the ReLU. An addition runs at twice the rate of a maximum.
        const float product = products[head % kPanelHeads / 2 + n];
        sums[head / kHeads][n / 2 % 2] += (product + fabsf(product)) * __uint_as_float(weights.at[n / 4 * 2 + n % 2]);
      }
    }
    start(panel + 1);
    if (end % (2 * kHeads) == 0 || end == kRows * kHeads) {
      const int pair = (end - 1) / (2 * kHeads);
      const auto &upper = sums[2 * pair], &lower = sums[2 * pair + 1];
      store_scores(arguments, scores, page, pair, {{upper[0], upper[1]}, {lower[0], lower[1]}}, scale / 2);
    }
  }
}

inline int longest_of(const Arguments& arguments, int group) {
  int longest = 0;
  if (group < arguments.groups)
    UNROLL for (int row = 0; row < kRows; ++row) longest = max(longest, arguments.lengths[group * kRows + row]);
  return min(longest, int(arguments.width));
}

// The whole block calls this for a group's pages from `first` to before `end`.
inline void score_pages(const Arguments& arguments, int group, int first, int end) {
  const int* table = arguments.table + u32(group) / u32(arguments.groups_per_request) * arguments.table_stride;
  float* scores = arguments.scores + i64(group) * kRows * arguments.row_stride;
  int page = first + __shfl_sync(kAllLanes, int(threadIdx.x / 128), 0);
  // The table may have nothing for the second half of the last page.
  const int last_block = (longest_of(arguments, group) - 1) / kBlockKeys;
  const auto block_at = [&](int at) {
    const int column = min(at * kPageBlocks + first_key() / kBlockKeys, last_block);
    return at < end ? table[kPageBlocks == 1 ? at : column] : 0;
  };
  int block = block_at(page), next_block = block_at(page + kWarpgroups);
  // The lengths and the table are older than the kernel before this one, which may still be writing
  // queries and keys.
  griddepcontrol_wait(), griddepcontrol_launch_dependents();
  const Queries queries(arguments, i64(group) * kRows);
  Page next;
  if (page < end) next.fetch(arguments.cache + block * arguments.block_stride);
  __syncthreads();
  queries.store(dynamic_shared<Shared>());
  __syncthreads();

  // Fetching further ahead, also only into the L2, is slower.
  NO_UNROLL for (; page < end; page += kWarpgroups) {
    const Words<4> keys[4] = {next.operand(0), next.operand(1), next.operand(2), next.operand(3)};
    const float scale = __uint_as_float(next.scale);
    if (page + kWarpgroups < end) next.fetch(arguments.cache + next_block * arguments.block_stride);
    next_block = block_at(page + 2 * kWarpgroups);
    score_page(arguments, scores, page, keys, scale);
  }
}

// A group whose rows keep all their keys needs no scores.
inline int pages_of(const Arguments& arguments, int group) {
  const int longest = longest_of(arguments, group);
  return longest > arguments.top_k ? (longest + kPageKeys - 1) / kPageKeys : 0;
}

// A block takes an equal share of all the groups' pages, however unequal the groups are.
extern "C" __global__ void __launch_bounds__(kThreads, 1) indexer_score(const Arguments arguments) {
  const int groups = arguments.groups;
  u32 total = 0;
  NO_UNROLL for (int base = 0; base < groups; base += 32)
    total += __reduce_add_sync(kAllLanes, pages_of(arguments, base + lane()));
  if (!total) return griddepcontrol_wait(), griddepcontrol_launch_dependents();
  const int share = (total - 1) / u32(arguments.blocks) + 1;
  // Where the block's share begins, counted from the first page of group `base`.
  int begin = blockIdx.x * share;
  NO_UNROLL for (int base = 0; base < groups && begin + share > 0; base += 32) {
    const int pages = pages_of(arguments, base + lane()), through = running_sum(pages);
    const int first = max(begin - through + pages, 0), end = min(begin + share - through + pages, pages);
    for (u32 left = __ballot_sync(kAllLanes, first < end); left;) {
      const int n = 31 - __clz(left);
      left ^= 1u << n;
      score_pages(arguments, base + n, __shfl_sync(kAllLanes, first, n), __shfl_sync(kAllLanes, end, n));
    }
    begin -= __shfl_sync(kAllLanes, through, 31);
  }
}
