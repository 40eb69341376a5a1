// SPDX-License-Identifier: Apache-2.0
// Attention in which a request's queries share one pass over its keys, in 16 bits or FP8.
//
// A row is one query head of one token, and a unit is up to kRows rows of one request and KV head.
// The units share a KV head's blocks in proportion to their keys. A block copies stages of 64 keys
// to shared memory with cp.async, some stages ahead. Each warp has 16 rows and a part of each stage.
#pragma once

#include <paged.cuh>

constexpr int kRows = 16 * kRowTiles, kSplits = kWarps / kRowTiles;
constexpr int kStageKeys = 64, kWarpKeys = kStageKeys / kSplits;
// A key is kPieces pieces of 16 bytes, and each piece is kSteps MMAs' worth of it.
constexpr int kPieces = kSize * sizeof(Kv) / 16, kSteps = kIsFp8 ? 4 : 2;
// 16-bit queries beside an FP8 cache. They have no scale.
constexpr bool kHasWideQueries = sizeof(Query) > sizeof(Kv);

struct Arguments {
  Cache cache;
  const Query* queries;
  T* output;
  const int *query_starts, *lengths, *pages;
  // A query sees this many keys before its own, and after it.
  i64 query_stride, output_stride, pages_stride, tokens, requests, blocks, before, after;
  double scale;
  const Sink* sinks;
  Scales query_scales, key_scales, value_scales;
  // By KV head and block, and then by row.
  Four (*sums)[kRows][kSize / 4];
  Norm (*norms)[kRows];
};

// Row r of the batch is head r % kGroup of token r / kGroup. Padding is in no unit.
struct Unit {
  // A token's index plus `shift` is the position of its own key.
  int request, first_row, rows, shift, begin, end, first_block, blocks;

  // Lane n computes unit n. There are at most 32, and no more than blocks.
  static Unit of_lane(const Arguments& arguments) {
    const int requests = arguments.requests, tokens = arguments.tokens, at = min(lane(), requests - 1);
    const int own_start = min(arguments.query_starts[at], tokens);
    const int own_stop = min(arguments.query_starts[at + 1], tokens), own_length = arguments.lengths[at];
    const int own_units = lane() < requests ? ((own_stop - own_start) * kGroup + kRows - 1) / kRows : 0;
    const int units_through = running_sum(own_units);
    int request = 0;
    NO_UNROLL for (int n = 0; n < requests; ++n) request += __shfl_sync(kAllLanes, units_through, n) <= lane();
    const auto of = [&](int own) { return __shfl_sync(kAllLanes, own, request); };

    const int stop = of(own_stop), length = of(own_length), shift = length - stop;
    const int first_row = of(own_start) * kGroup + (lane() - of(units_through - own_units)) * kRows;
    const int rows = request < requests ? min(stop * kGroup - first_row, kRows) : 0;
    const int begin = max(first_row / kGroup + shift - int(arguments.before), 0);
    const int end = min((first_row + rows - 1) / kGroup + shift + int(arguments.after) + 1, length);

    const u32 stages = rows && end > begin ? (end - begin / kTile * kTile + kStageKeys - 1) / kStageKeys : 0;
    // Each unit has one block, and its part of the others.
    const u32 through = running_sum(stages), total = max(__shfl_sync(kAllLanes, through, 31), 1u);
    const u32 others = arguments.blocks - __shfl_sync(kAllLanes, units_through, 31);
    const u32 low = (others * (through - stages) + total / 2) / total;
    const u32 high = (others * through + total / 2) / total;
    return {request, first_row, rows, shift, begin, end, int(lane() + low), int(min(1 + high - low, stages))};
  }

  // That of the one lane where `is_chosen` holds. If there is none, it has no blocks.
  Unit where(bool is_chosen) const {
    const u32 chosen = __ballot_sync(kAllLanes, is_chosen);
    const auto of = [&](int own) { return __shfl_sync(kAllLanes, own, __popc(chosen - 1)); };
    const int count = of(blocks);
    return {of(request), of(first_row), of(rows), of(shift), of(begin), of(end), of(first_block), chosen ? count : 0};
  }
};

// Each row is padded, so that its loads meet no bank twice.
struct Stage {
  Words<4> keys[kStageKeys][kPieces | 4], values[kStageKeys][kPieces + 1];
};

union Shared {
  Stage stages[kStages];
  struct {
    Four sums[kWarps][16][kSize / 4 + 2];
    Norm norms[kWarps][16];
  } results;
};
static_assert(sizeof(Shared) == kSharedBytes);

// A piece's n-th pair of values. FP8 widens to FP16 exactly.
inline u32 pair_of(const Words<4>& piece, int n) {
  return kIsFp8 ? cvt_f16x2_e4m3x2(piece.at[n / 2] >> n % 2 * 16) : piece.at[n];
}

// The n-th pair of the queries that meet a piece of a key. Wide ones saturate in FP16.
inline u32 query_pair(const Words<4> (&pieces)[1 + kHasWideQueries], int n) {
  if constexpr (kHasWideQueries) {
    const auto value = [](u16 bits) {
      const float wide = float(T{bits});
      return wide > 65504 ? 65504 : wide < -65504 ? -65504 : wide;
    };
    const u32 pair = pieces[n / 4].at[n % 4];
    return Operand::pack(value(pair), value(pair >> 16));
  } else {
    return pair_of(pieces[0], n);
  }
}

// A warp's softmax so far. Lane 4g + t has rows g + 8h, and its own part of their totals.
struct Running {
  Words<4> query[kSize / 16];
  // The first and the last key that each row sees.
  int low[2], high[2];
  Norm norms[2] = {{kLowest, 0}, {kLowest, 0}};
  // sums[n][2h + c] is for column_of(n, c).
  float sums[kSize / 8][4] = {};

  static int column_of(int n, int c) {
    return kIsFp8 ? n / 2 * 16 + 4 * lane_run() + 2 * c + n % 2 : 8 * n + 2 * lane_run() + c;
  }

  // Rows past the unit's end repeat its last. Queries and keys take their columns in the same order.
  void start(const Arguments& arguments, const Unit& unit, int first_row) {
    UNROLL for (int h = 0; h < 2; ++h) {
      const int row = unit.first_row + min(first_row + lane_row() + 8 * h, unit.rows - 1), token = row / kGroup;
      low[h] = max(token + unit.shift - int(arguments.before), unit.begin);
      high[h] = min(token + unit.shift + int(arguments.after), unit.end - 1);
      const Query* from = arguments.queries + token * arguments.query_stride + (blockIdx.y * kGroup + row % kGroup) * kSize;
      UNROLL for (int i = 0; i < kPieces / 4; ++i) {
        Words<4> pieces[1 + kHasWideQueries];
        UNROLL for (int n = 0; n <= kHasWideQueries; ++n)
          pieces[n] = reinterpret_cast<const Words<4>*>(from)[(1 + kHasWideQueries) * (4 * i + lane_run()) + n];
        UNROLL for (int n = 0; n < 2 * kSteps; ++n) query[i * kSteps + n / 2].at[n % 2 * 2 + h] = query_pair(pieces, n);
      }
    }
  }

  // kKeys of a stage's keys from its `index`-th on, which is the request's `key`-th.
  template <int kKeys>
  void add(const Stage& stage, int index, int key, float scale) {
    float scores[kKeys / 8][4] = {};
    UNROLL for (int i = 0; i < kPieces / 4; ++i)
      UNROLL for (int j = 0; j < kKeys / 8; ++j) {
        const Words<4> piece = stage.keys[index + 8 * j + lane_row()][4 * i + lane_run()];
        UNROLL for (int n = 0; n < kSteps; ++n)
          Operand::mma(scores[j], query[i * kSteps + n], pair_of(piece, 2 * n), pair_of(piece, 2 * n + 1));
      }

    UNROLL for (int h = 0; h < 2; ++h) {
      const auto score = [&](int n) -> float& { return scores[n / 2][2 * h + n % 2]; };
      float largest = norms[h].largest;
      UNROLL for (int n = 0; n < kKeys / 4; ++n) {
        const int own = key + n / 2 * 8 + 2 * lane_run() + n % 2;
        score(n) = own < low[h] || own > high[h] ? 2 * kLowest : score(n) * scale;
        largest = fmaxf(largest, score(n));
      }
      UNROLL for (int bit = 1; bit < 4; bit *= 2) largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, bit));
      const float factor = exp2f(norms[h].largest - largest);
      norms[h] = {largest, norms[h].total * factor};
      UNROLL for (int n = 0; n < kSize / 4; ++n) sums[n / 2][2 * h + n % 2] *= factor;
      UNROLL for (int n = 0; n < kKeys / 4; ++n) norms[h].total += score(n) = exp2f(score(n) - largest);
    }

    UNROLL for (int j = 0; j < kKeys / 16; ++j) {
      Words<4> weights;
      UNROLL for (int n = 0; n < 4; ++n)
        weights.at[n] = Operand::pack(scores[2 * j + n / 2][n % 2 * 2], scores[2 * j + n / 2][n % 2 * 2 + 1]);
      UNROLL for (int i = 0; i < kPieces; i += 2) {
        Words<4> values = ldmatrix_trans(&stage.values[index + 16 * j + lane() % 16][i + lane() / 16]);
        UNROLL for (int n = 0; n < 2; ++n) {
          if constexpr (kIsFp8) {
            // A word has two columns of two keys, and an operand is one column of both.
            UNROLL for (int k = 2 * n; k < 2 * n + 2; ++k) values.at[k] = prmt(values.at[k], 0, 0x3120);
            UNROLL for (int c = 0; c < 2; ++c)
              Operand::mma(sums[2 * (i + n) + c], weights, pair_of(values, 4 * n + c), pair_of(values, 4 * n + 2 + c));
          } else {
            Operand::mma(sums[i + n], weights, values.at[2 * n], values.at[2 * n + 1]);
          }
        }
      }
    }
  }
};

// Merge the warps that have the same rows, and store the block's result.
inline void store_block(const Running& running, const Arguments& arguments, int rows) {
  auto& results = dynamic_shared<Shared>().results;
  const int warp = threadIdx.x / 32;
  const float scale = arguments.value_scales.of(blockIdx.y);
  __syncthreads();
  UNROLL for (int h = 0; h < 2; ++h) {
    Norm own = running.norms[h];
    UNROLL for (int bit = 1; bit < 4; bit *= 2) own.total += __shfl_xor_sync(kAllLanes, own.total, bit);
    if (lane_run() == 0) results.norms[warp][lane_row() + 8 * h] = own;
    float* to = results.sums[warp][lane_row() + 8 * h][0].at;
    UNROLL for (int n = 0; n < kSize / 4; ++n) to[Running::column_of(n / 2, n % 2)] = running.sums[n / 2][2 * h + n % 2] * scale;
  }
  __syncthreads();
  const int block = blockIdx.y * int(arguments.blocks) + blockIdx.x;
  for (int index = threadIdx.x; index < rows * (kSize / 4); index += 32 * kWarps) {
    const int row = index / (kSize / 4), piece = index % (kSize / 4);
    Part parts[kSplits], all;
    UNROLL for (int n = 0; n < kSplits; ++n) {
      const int from = n * kRowTiles + row / 16;
      parts[n] = {results.sums[from][row % 16][piece], results.norms[from][row % 16]};
    }
    all.add(parts);
    arguments.sums[block][row][piece] = all.sums;
    // A row of padding may see no key at all, and must not come out as NaN.
    if (piece == 0) arguments.norms[block][row] = {all.norm.largest, fmaxf(all.norm.total, 1e-30f)};
  }
}

// As in single.cuh, keys only go as far as the L2 until the kernel before this one ends.
extern "C" __global__ void __launch_bounds__(32 * kWarps) decode_attention_attend(const Arguments arguments) {
  constexpr int kCopiedKeys = kStageKeys / kWarps, kKeys = kWarpKeys < 32 ? kWarpKeys : 32;
  const Unit each = Unit::of_lane(arguments);
  const Unit unit = each.where(blockIdx.x - each.first_block < u32(each.blocks));
  if (!unit.blocks) return griddepcontrol_wait();
  const Cache& cache = arguments.cache;
  const int warp = threadIdx.x / 32, last = unit.end - 1, step = unit.blocks * kStageKeys;
  const int first = unit.begin / kTile * kTile + (blockIdx.x - unit.first_block) * kStageKeys;
  const int* pages = arguments.pages + unit.request * arguments.pages_stride;
  const u32 page_size = cache.page_size;
  Stage* stages = dynamic_shared<Shared>().stages;

  // A warp copies kCopiedKeys keys of each stage, which lie in one page. Slots that the unit
  // does not see may hold NaN, so it takes its first or last key in their place.
  int next = first;
  const auto own_key = [&](int n) { return min(max(next + warp * kCopiedKeys + n, unit.begin), last); };
  int page = pages[own_key(0) / page_size];
  const auto copy = [&](Stage& to) {
    if (next <= last) {
      const int key = own_key(0);
      const Kv* base = cache.slot(page, blockIdx.y, key % page_size);
      UNROLL for (int i = 0; i < kCopiedKeys * 2 * kPieces / 32; ++i) {
        const int n = (32 * i + lane()) / (2 * kPieces), piece = (32 * i + lane()) % (2 * kPieces);
        const int row = warp * kCopiedKeys + n;
        cp_async(piece < kPieces ? &to.keys[row][piece] : &to.values[row][piece - kPieces],
                 reinterpret_cast<const Words<4>*>(base + (own_key(n) - key) * int(cache.slot_stride)) + piece);
      }
      next += step;
      page = pages[own_key(0) / page_size];
    }
    cp_async_commit_group();
  };
  if (lane() < kCopiedKeys)
    prefetch_to_l2(cache.slot(page, blockIdx.y, own_key(lane()) % page_size), 2 * kSize * sizeof(Kv));
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  NO_UNROLL for (int n = 0; n < kStages - 1; ++n) copy(stages[n]);
  const int first_row = warp % kRowTiles * 16, first_key = warp / kRowTiles * kWarpKeys;
  Running running;
  running.start(arguments, unit, first_row);
  const float query_scale = kHasWideQueries ? 1 : arguments.query_scales.of(blockIdx.y);
  const float scale = float(arguments.scale) * kLog2e * query_scale * arguments.key_scales.of(blockIdx.y);
  NO_UNROLL for (int key = first, n = 0; key <= last; key += step, n = (n + 1) % kStages) {
    cp_async_wait_group<kStages - 2>();
    __syncthreads();
    copy(stages[(n + kStages - 1) % kStages]);
    if (first_row >= unit.rows) continue;
    NO_UNROLL for (int index = first_key; index < first_key + kWarpKeys; index += kKeys)
      running.add<kKeys>(stages[n], index, key + index, scale);
  }
  store_block(running, arguments, unit.rows);
}

extern "C" __global__ void __launch_bounds__(2 * kSize) decode_attention_combine(const Arguments arguments) {
  griddepcontrol_launch_dependents();
  const int head = blockIdx.x, token = blockIdx.y, row = token * kGroup + head % kGroup;
  const Unit each = Unit::of_lane(arguments);
  const Unit unit = each.where(u32(row - each.first_row) < u32(each.rows));
  const int first = head / kGroup * int(arguments.blocks) + unit.first_block, own = row - unit.first_row;
  combine<3>(arguments, token, head, unit.blocks, [&](int index, int piece) {
    return Part{arguments.sums[first + index][own][piece], arguments.norms[first + index][own]};
  });
}
