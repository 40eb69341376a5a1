// SPDX-License-Identifier: Apache-2.0
// Causal attention for up to kMostTokens tokens, each with its own pass over a 16-bit cache.
//
// `attend` gives each KV head kBlocks blocks, which the tokens share in proportion to their keys.
// A warp takes 16 keys at a time, straight from global memory, for all the query heads of its KV head.
#pragma once

#include <paged.cuh>

constexpr int kMmaHeads = 8;
constexpr int kChunks = kSize / 64;

struct Arguments {
  Cache cache;
  const T* queries;
  T* output;
  const int *query_starts, *lengths, *pages;
  i64 query_stride, output_stride, pages_stride, tokens, requests, window;
  double scale;
  const Sink* sinks;
  // By KV head, block and query head.
  Four (*sums)[kBlocks][kMmaHeads][kSize / 4];
  Norm (*norms)[kBlocks][kMmaHeads];
};

// A token's keys, and the blocks that take them. Padding has none of either.
struct Share {
  int request, begin, end, first_block, blocks;

  // Lane n computes the share of token n.
  static Share of_lane(const Arguments& arguments) {
    const int requests = arguments.requests, at = min(lane(), requests - 1);
    const int query_end = arguments.query_starts[at + 1], length = arguments.lengths[at];
    int request = 0;
    NO_UNROLL for (int n = 0; n < requests; ++n) request += __shfl_sync(kAllLanes, query_end, n) <= lane();
    const int later = __shfl_sync(kAllLanes, query_end, request) - 1 - lane();
    int end = max(__shfl_sync(kAllLanes, length, request) - later, 0);
    if (request == requests || lane() >= arguments.tokens) end = 0;
    const int begin = max(end - int(arguments.window), 0);

    const u32 tiles = (end + kTile - 1) / kTile - begin / kTile;
    u32 through = tiles;
    UNROLL for (int distance = 1; distance < kMostTokens; distance *= 2) {
      const u32 lower = __shfl_up_sync(kAllLanes, through, distance);
      if (lane() >= distance) through += lower;
    }
    // Each token has one block, and its part of the others.
    const u32 total = max(__shfl_sync(kAllLanes, through, kMostTokens - 1), 1u);
    const u32 others = kBlocks - arguments.tokens;
    const u32 low = (others * (through - tiles) + total / 2) / total;
    const u32 high = (others * through + total / 2) / total;
    return {request, begin, end, int(lane() + low), int(min(1 + high - low, tiles))};
  }

  Share of_token(int token) const {
    const auto of = [&](int own) { return __shfl_sync(kAllLanes, own, token); };
    return {of(request), of(begin), of(end), of(first_block), of(blocks)};
  }
};

// A warp's softmax so far. Lane 4g + t has `norm` for head g, with its own part of the total.
// Its sums[c][w][2h + n] is for head 2t + n and column 64c + 8g + 2w + h.
struct Running {
  Norm norm = {kLowest, 0};
  float sums[kChunks][4][4] = {};

  void raise_to(float largest) {
    const float factor = exp2f(norm.largest - largest);
    norm = {largest, norm.total * factor};
    UNROLL for (int n = 0; n < 2; ++n) {
      const float own = __shfl_sync(kAllLanes, factor, 8 * lane_run() + 4 * n);
      UNROLL for (int i = 0; i < 8 * kChunks; ++i) sums[i / 8][i / 2 % 4][i % 2 * 2 + n] *= own;
    }
  }

  // Of the tile's 16 slots, only those from `low` to `high` count. The others may hold NaN.
  void add(const Words<4> (&query)[kSize / 32], const T* tile, int stride, int low, int high, float scale) {
    const auto slot = [&](int index) {
      return reinterpret_cast<const Words<4>*>(tile + min(max(index, low), high) * stride);
    };
    const auto index_of = [](int n) { return n / 2 * 8 + 2 * lane_run() + n % 2; };
    Words<4> keys[2][kSize / 32], values[4][kChunks];
    UNROLL for (int n = 0; n < 2; ++n) {
      const auto from = pinned(slot(8 * n + lane_row()) + lane_run());
      UNROLL for (int i = 0; i < kSize / 32; ++i) keys[n][i] = ld_no_allocate(from + 4 * i);
    }
    UNROLL for (int n = 0; n < 4; ++n) {
      const auto from = pinned(slot(index_of(n)) + kSize / 8 + lane_row());
      UNROLL for (int i = 0; i < kChunks; ++i) values[n][i] = ld_no_allocate(from + 8 * i);
    }
    __syncwarp();

    // Q K^T. Eight heads fill half of an MMA's rows, so the other half takes their other columns.
    float products[2][2][4] = {}, scores[4], largest = norm.largest;
    UNROLL for (int i = 0; i < kSize / 32; ++i) {
      const Words<4> heads = {query[i].at[0], query[i].at[2], query[i].at[1], query[i].at[3]};
      UNROLL for (int n = 0; n < 4; ++n)
        T::mma(products[n / 2][n % 2], heads, keys[n / 2][i].at[n % 2 * 2], keys[n / 2][i].at[n % 2 * 2 + 1]);
    }
    UNROLL for (int n = 0; n < 4; ++n) {
      const float product = products[n / 2][0][n % 2] + products[n / 2][1][2 + n % 2];
      scores[n] = index_of(n) < low || index_of(n) > high ? 2 * kLowest : product * scale;
      largest = fmaxf(largest, scores[n]);
    }
    UNROLL for (int bit = 1; bit < 4; bit *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, bit));
    raise_to(largest);
    UNROLL for (int n = 0; n < 4; ++n) norm.total += scores[n] = exp2f(scores[n] - largest);

    // (P V)^T, since the scores are already laid out as an MMA's B operand.
    const u32 weights[2] = {T::pack(scores[0], scores[1]), T::pack(scores[2], scores[3])};
    UNROLL for (int i = 0; i < 4 * kChunks; ++i) {
      Words<4> columns;
      UNROLL for (int n = 0; n < 4; ++n)
        columns.at[n] = prmt(values[n / 2 * 2][i / 4].at[i % 4], values[n / 2 * 2 + 1][i / 4].at[i % 4],
                                   n % 2 ? 0x7632 : 0x5410);
      T::mma(sums[i / 4][i % 4], columns, weights[0], weights[1]);
    }
  }
};

// Merge the warps, and store the block's result.
inline void store_block(Running& running, const Arguments& arguments) {
  __shared__ Norm norms[kWarps][kMmaHeads];
  __shared__ Four sums[kWarps][4][32];
  const int warp = threadIdx.x / 32;
  Norm own = running.norm;
  UNROLL for (int bit = 1; bit < 4; bit *= 2) own.total += __shfl_xor_sync(kAllLanes, own.total, bit);
  if (lane_run() == 0) norms[warp][lane_row()] = own;
  __syncthreads();
  Norm all = {kLowest, 0};
  UNROLL for (int n = 0; n < kWarps; ++n) all.largest = fmaxf(all.largest, norms[n][lane_row()].largest);
  running.raise_to(all.largest);

  UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
    if (chunk) __syncthreads();
    UNROLL for (int n = 0; n < 4; ++n) {
      const auto &first = running.sums[chunk][n % 2 * 2], &second = running.sums[chunk][n % 2 * 2 + 1];
      sums[warp][n][lane()] = {first[n / 2], first[2 + n / 2], second[n / 2], second[2 + n / 2]};
    }
    __syncthreads();
    if (warp >= 4) continue;
    Four sum = {};
    UNROLL for (int n = 0; n < kWarps; ++n) {
      const Four part = sums[n][warp][lane()];
      UNROLL for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
    }
    const int head = 2 * lane_run() + warp / 2;
    if (head < kGroup) arguments.sums[blockIdx.y][blockIdx.x][head][16 * chunk + 2 * lane_row() + warp % 2] = sum;
  }
  if (warp < kWarps - 1 || lane_run()) return;
  UNROLL for (int n = 0; n < kWarps; ++n)
    all.total += norms[n][lane_row()].total * exp2f(norms[n][lane_row()].largest - all.largest);
  arguments.norms[blockIdx.y][blockIdx.x][lane_row()] = all;
}

// The lengths and the page table are older than the kernel before this one, which may still
// be writing the cache. So until it ends, keys only go as far as the L2.
extern "C" __global__ void __launch_bounds__(kBoundThreads, 1) decode_attention_attend(const Arguments arguments) {
  const Share each = Share::of_lane(arguments);
  const u32 owner = __ballot_sync(kAllLanes, blockIdx.x - each.first_block < u32(each.blocks));
  if (!owner) return griddepcontrol_wait();
  const int token = __popc(owner - 1);
  const Share share = each.of_token(token);
  const Cache& cache = arguments.cache;
  const int last = share.end - 1, step = share.blocks * kWarps * kTile;
  const int* pages = arguments.pages + share.request * arguments.pages_stride;
  const u32 page_size = cache.page_size;
  const auto page_of = [&](int key) { return pages[min(key, last) / page_size]; };

  int key = (share.begin / kTile + threadIdx.x / 32 * share.blocks + blockIdx.x - share.first_block) * kTile;
  int page = page_of(key);
  if (lane() < kTile && key + lane() <= last)
    prefetch_to_l2(cache.slot(page, blockIdx.y, key % page_size + lane()), 2 * kSize * sizeof(T));
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  const int head = blockIdx.y * kGroup + min(lane_row(), kGroup - 1);
  const T* row = arguments.queries + token * arguments.query_stride + head * kSize;
  Words<4> query[kSize / 32];
  UNROLL for (int n = 0; n < kSize / 32; ++n) query[n] = reinterpret_cast<const Words<4>*>(row)[4 * n + lane_run()];
  const float scale = float(arguments.scale) * kLog2e;
  Running running;
  NO_UNROLL for (; key <= last; key += step) {
    const T* tile = cache.slot(page, blockIdx.y, key % page_size);
    page = page_of(key + step);
    running.add(query, tile, cache.slot_stride, share.begin - key, last - key, scale);
  }
  store_block(running, arguments);
}

extern "C" __global__ void __launch_bounds__(2 * kSize) decode_attention_combine(const Arguments arguments) {
  griddepcontrol_launch_dependents();
  const int head = blockIdx.x, token = blockIdx.y;
  const Share share = Share::of_lane(arguments).of_token(token);
  combine<(kBlocks <= 16 || kMostTokens > 8) ? 2 : 5>(arguments, token, head, share.blocks, [&](int index, int piece) {
    const int block = share.first_block + index;
    return Part{arguments.sums[head / kGroup][block][head % kGroup][piece],
                arguments.norms[head / kGroup][block][head % kGroup]};
  });
}
