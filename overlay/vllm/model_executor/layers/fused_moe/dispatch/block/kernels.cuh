// SPDX-License-Identifier: Apache-2.0
// A MoE block on up to 64 tokens, in up to four kernels. A visit is one expert with up to eight of
// the tokens that chose it.
//
//   gate  The router's logits. A block takes four experts' rows for eight tokens.
//   plan  Top-k, and the list of visits. One block, whose warps take the tokens.
//   up    Gate and up projections, and the activation. A block takes 32 rows for one visit.
//   down  The down projection. A block takes 16 output columns, and its warps share the visits.
//
// They overlap through programmatic dependent launch. None calls launch_dependents before all that
// precedes the block has finished, so all but the first may read `x` at once, unless the first
// computes it with a norm. `up` calls it only
// once the routing is known, so `down` reads the plan and fetches weights before it waits.
#pragma once

#include <routing.cuh>

constexpr bool kHasShared = Shared::kWidth > 0;
constexpr bool kHasGateKernel = Block::kHasGate || Block::kHasSharedGate;
// For one token, each block routes for itself, which is quicker than another kernel.
constexpr bool kHasPlanKernel = Block::kTokens > 1;
constexpr int kVisitTokens = Block::kTokens < kMmaTokens ? Block::kTokens : kMmaTokens;
using VisitTokens = Tokens<kVisitTokens>;

struct Plan {
  int count;
  Visit visits[Block::kVisits];
};

inline int token_groups(const Arguments& arguments) {
  return Block::kTokens <= kMmaTokens ? 1 : (int(arguments.tokens) + 7) / 8;
}

inline const T* token_row(const u8* x, int token) { return pointer<T>(x, token * Block::kHidden); }

using GateNorm = Normalizing<T, Block::kHidden, Block::kGateWarps>;

inline void wait_and_launch_dependents() { griddepcontrol_wait(), griddepcontrol_launch_dependents(); }

template <bool kNormalizes, class Layout, int kTileRows, class Logit>
void gate_rows(const Arguments& arguments, const u8* tokens, const Matrix& matrix, int tile, int width,
               void* logits) {
  __shared__ Rows<Layout, 1, Block::kHidden, Block::kGateWarps, Block::kGateSteps> rows;
  const int first = blockIdx.y * 8;
  const VisitTokens own = {min(int(arguments.tokens) - first, 8)};
  const int index = threadIdx.x % kTileRows, token = threadIdx.x / kTileRows;
  const int row = Layout::row(tile, index);
  Affine<Layout> finish;
  finish.fetch(matrix, 0, row);
  const auto ready = [] { wait_and_launch_dependents(); };
  if constexpr (kNormalizes) {
    const GateNorm norm(arguments.norm, first + own.own());
    rows.multiply(matrix, 0, {tile}, own, norm, norm.x, ready);
    norm.share(own);
  } else {
    rows.multiply(matrix, 0, {tile}, own, Plain<T>{}, token_row(tokens, first + own.own()), ready);
  }
  __syncthreads();
  if (token >= own.count) return;
  const float factor = kNormalizes ? GateNorm::factor(arguments.norm, token) : 1;
  const float logit = finish.apply(rows.sum(0, index, token) * factor, token);
  Logit& to = static_cast<Logit*>(logits)[(first + token) * width + row];
  if constexpr (sizeof(Logit) == 4) to = logit;
  else to = Logit::round(logit);
}

constexpr int kGateTiles = Block::kHasGate ? Router::kExperts / Block::kGateRows : 0;

template <bool kNormalizes>
void gate(const Arguments& arguments) {
  if (int(blockIdx.x) < kGateTiles)
    gate_rows<kNormalizes, Block::Gate, Block::kGateRows, Router::Logit>(
        arguments, arguments.x, arguments.gate, blockIdx.x, Router::kExperts, arguments.logits);
  else if (Block::kHasSharedGate)
    gate_rows<kNormalizes, Block::SharedGate, 1, float>(arguments, arguments.shared_x, arguments.shared_gate,
                                                        0, 1, arguments.shared_logits);
}

extern "C" __global__ void __launch_bounds__(32 * Block::kGateWarps, 1)
moe_block_gate(const Arguments arguments) {
  gate<false>(arguments);
}

// The last blocks write the norm's own outputs, a token each.
extern "C" __global__ void __launch_bounds__(32 * Block::kGateWarps, 1)
moe_block_gate_after_norm(const Arguments arguments) {
  if constexpr (Block::kNormalizes) {
    const int own = blockIdx.x - (kGateTiles + Block::kHasSharedGate), token = 8 * blockIdx.y + own;
    if (own < 0) gate<true>(arguments);
    else if (token < arguments.tokens)
      normalize_token<T, GateNorm::kPieces>(arguments.norm, token, Block::kHidden, wait_and_launch_dependents);
  }
}

// With short runs, a lane would load a step of its token in up to eight pieces.
inline void merge_token(const Arguments& arguments, int token) {
  const u32* from = pointer<u32>(arguments.x, token * Block::kHidden / 2);
  u32* to = reinterpret_cast<u32*>(arguments.merged) + token * Block::kHidden / 2;
  griddepcontrol_wait();
  NO_UNROLL for (int first = threadIdx.x; first < Block::kHidden / 2; first += 4 * blockDim.x) {
    u32 pairs[4];
    const auto own = [&](int n) { return min(int(first + n * blockDim.x), Block::kHidden / 2 - 1); };
    UNROLL for (int n = 0; n < 4; ++n) pairs[n] = from[own(n)];
    UNROLL for (int n = 0; n < 4; ++n) to[Merged<Routed::Up>::position(2 * own(n)) / 2] = pairs[n];
  }
}

// After the first block comes one for each token that is to be merged.
extern "C" __global__ void __launch_bounds__(32 * (Block::kTokens < 32 ? Block::kTokens : 32))
moe_block_plan(const Arguments arguments) {
  if constexpr (kHasPlanKernel) {
    if (!kHasGateKernel) griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if (Block::kMerges && blockIdx.x) return merge_token(arguments, blockIdx.x - 1);
    Plan& plan = *reinterpret_cast<Plan*>(arguments.plan);
    Routing<Router>::plan_many(arguments, plan.visits, &plan.count, [] { griddepcontrol_wait(); });
  }
}

// One thread brings a part of an expert's matrix to the L2.
template <class Bytes>
void prefetch_expert(const Matrix& matrix, int expert, u32 part, u32 parts) {
  prefetch_part(matrix.values + i64(expert) * Bytes::kValues, Bytes::kValues, part, parts);
  if (Bytes::kScales >= 128 * parts)
    prefetch_part(matrix.scales + i64(expert) * Bytes::kScales, Bytes::kScales, part, parts);
}

template <class Expert>
float function(float x) {
  constexpr Function kFunction = Expert::kFunction;
  if constexpr (kFunction == Function::kSilu) return __fdividef(x, 1 + __expf(-Expert::kAlpha * x));
  else if constexpr (kFunction == Function::kGelu) return 0.5f * x * (1 + erff(0.70710678f * x));
  else if constexpr (kFunction == Function::kGeluTanh)
    return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
  else return x < 0 ? 0 : x * x;
}

template <class Expert>
float activate(float gate, float up) {
  if constexpr (Expert::kLimit > 0) {
    // Not fminf, which would hide a NaN.
    constexpr float kLimit = Expert::kLimit;
    gate = gate > kLimit ? kLimit : gate;
    up = up > kLimit ? kLimit : up < -kLimit ? -kLimit : up;
  }
  return function<Expert>(gate) * (up + Expert::kBeta);
}

// From two tiles of the first projection, 16 activations for each token of a visit, or with no gate 32.
template <class Expert, bool kIsMerged>
void project_up(const Mlp& mlp, int number, int slice, int expert, int count, const T* x, void* memory,
                auto ready, auto done) {
  using Up = typename Expert::Up;
  using Product = Rows<Up, 2, Block::kHidden, Block::kUpWarps, Expert::kUpSteps,
                       kIsMerged ? Merged<Up>::kRun : Up::kRun, Block::kUpTwice>;
  constexpr Pairing kPairing = Expert::kPairing;
  constexpr int kSlices = Expert::kBlocks, kNext = Up::kNextRow;
  int tiles[2] = {slice, slice + kSlices};
  if (kPairing == Pairing::kUpFirst) tiles[0] = slice + kSlices, tiles[1] = slice;
  if (kPairing == Pairing::kUpFirstBy32) tiles[1] = slice / 2 * 2 + slice, tiles[0] = tiles[1] + 2;
  if (kPairing == Pairing::kInterleaved) tiles[0] = 2 * slice, tiles[1] = 2 * slice + 1;

  // The two rows that this thread will finish.
  const int own = threadIdx.x % 16;
  int tile[2] = {0, 1}, index[2] = {own, own}, channel = Up::row(slice, own);
  if (kPairing == Pairing::kInterleaved) {
    tile[0] = tile[1] = own / 8;
    index[0] = own % 8 / kNext * 2 * kNext + own % kNext, index[1] = index[0] + kNext;
    channel = Up::row(tiles[0] + tile[0], index[0]) / 2;
  }
  Affine<Up> finish[2];
  UNROLL for (int n = 0; n < 2; ++n) finish[n].fetch(mlp.up, expert, Up::row(tile[n] ? tiles[1] : tiles[0], index[n]));

  Product& rows = *static_cast<Product*>(memory);
  rows.multiply(mlp.up, expert, tiles, VisitTokens{count}, Plain<T>{}, x, ready);
  done();
  __syncthreads();

  const auto position = [](int channel) { return Merged<typename Expert::Down>::position(channel); };
  T* inner = reinterpret_cast<T*>(mlp.inner);
  NO_UNROLL for (int column = threadIdx.x / 16; column < count; column += 2 * Block::kUpWarps) {
    float values[2];
    UNROLL for (int n = 0; n < 2; ++n) values[n] = finish[n].apply(rows.sum(tile[n], index[n], column), column);
    T* to = inner + (number * kVisitTokens + column) * Expert::kWidth;
    if constexpr (kPairing == Pairing::kNoGate)
      UNROLL for (int n = 0; n < 2; ++n) to[position(Up::row(tiles[n], own))] = T::round(function<Expert>(values[n]));
    else to[position(channel)] = T::round(activate<Expert>(values[0], values[1]));
  }
}

// The shared expert's blocks come first, because they need no routing.
extern "C" __global__ void __launch_bounds__(32 * Block::kUpWarps, Block::kUpBlocks)
moe_block_up(const Arguments arguments) {
  __shared__ float memory[Block::kUpWarps][2][16][kMmaTokens];
  if (!kHasGateKernel && !kHasPlanKernel) griddepcontrol_wait();
  const int block = blockIdx.x - token_groups(arguments) * Shared::kBlocks;
  if (kHasShared && block < 0) {
    constexpr int kSlices = kHasShared ? Shared::kBlocks : 1;
    griddepcontrol_launch_dependents();
    const int group = blockIdx.x / kSlices, count = min(int(arguments.tokens) - 8 * group, 8);
    const T* x = token_row(arguments.shared_x, 8 * group + VisitTokens{count}.own());
    const auto ready = [&] {
      if (Block::kNormalizes && arguments.norm.x) griddepcontrol_wait();
    };
    return project_up<Shared, false>(arguments.shared, group, blockIdx.x % kSlices, 0, count, x, memory, ready, [] {});
  }

  constexpr u32 kSlices = Routed::kBlocks;
  const int number = block / kSlices, slice = block % kSlices;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  // The activations' first use would otherwise wait for the L2.
  if (!kHasPlanKernel)
    NO_UNROLL for (int n = threadIdx.x * 16; n < Block::kHidden; n += 512 * Block::kUpWarps)
      prefetch_to_l1(token_row(arguments.x, 0) + n);
  int expert, count = 1, token = 0, later = -1;
  bool is_late = true;
  if constexpr (kHasPlanKernel) {
    const Plan& plan = *reinterpret_cast<const Plan*>(arguments.plan);
    // Load the visit together with the count, which saves a round trip to the L2.
    const u32 visits = ld_no_allocate(reinterpret_cast<const u32*>(&plan.count));
    const Words<4> head = ld_no_allocate(reinterpret_cast<const Words<4>*>(&plan.visits[number]));
    if (Block::kUpAhead > 0) later = plan.visits[min(number + Block::kUpAhead, int(arguments.visits) - 1)].expert;
    __syncwarp();
    if (number >= visits) return;
    if (Block::kUpAhead == 0) later = head.at[0];
    if (number + Block::kUpAhead >= visits) later = -1;
    is_late = visits <= Block::kDownFirst;
    expert = head.at[0], count = head.at[1];
    token = prmt(head.at[2], head.at[3], VisitTokens{count}.own()) & 0xff;
  } else {
    __shared__ int chosen;
    if (threadIdx.x < 32) {
      const Choice choice = Routing<Router>::choose(arguments, 0);
      const u32 routed = __ballot_sync(kAllLanes, choice.expert >= 0);
      const bool is_ours = choice.expert >= 0 && __popc(routed & ((1u << lane()) - 1)) == number;
      const int found = __reduce_max_sync(kAllLanes, is_ours ? choice.expert + 1u : 0u);
      if (threadIdx.x == 0) chosen = found - 1;
    }
    __syncthreads();
    if ((expert = chosen) < 0) return;
  }
  const T* x = token_row(Block::kMerges ? arguments.merged : arguments.x, token);
  bool is_first = threadIdx.x == 0;
  const auto down = [&] {
    if (is_late) prefetch_expert<Routed::DownBytes>(arguments.routed.down, expert, slice, kSlices);
  };
  const auto ready = [&] {
    if (!is_first) return;
    is_first = false;
    if (Block::kUpAhead >= 0 && !kHasPlanKernel) later = expert;
    if (Block::kUpAhead >= 0 && later >= 0) prefetch_expert<Routed::UpBytes>(arguments.routed.up, later, slice, kSlices);
    if (Block::kDownWhen == 1) down();
  };
  project_up<Routed, Block::kMerges>(arguments.routed, number, slice, expert, count, x, memory, ready, [&] {
    if (Block::kDownWhen == 2 && threadIdx.x == 0) down();
  });
}

using TokenSums = float[Block::kTokens][16];

// One warp's share of a tile of the second projection, over all visits, added to `sums`.
template <class Expert>
void project_down(const Mlp& mlp, const Visit* visits, int count, int warp, TokenSums& sums, auto ready) {
  using Down = typename Expert::Down;
  constexpr int kSteps = Expert::kDownSteps;
  constexpr u32 kBursts = Expert::kWidth / kStepColumns / kSteps;
  struct Unit {
    Burst<Down, kSteps> burst[1];
    float scales[2], biases[2];
  };
  const auto fetch = [&](int number) {
    const int expert = visits[number / kBursts].expert;
    Unit unit;
    unit.burst[0].fetch(mlp.down, expert, blockIdx.x, number % kBursts);
    if (Expert::kDownAhead > 0 && number % kBursts == 0 && number / kBursts + Expert::kDownAhead < count && lane() == 0)
      prefetch_expert<typename Expert::DownBytes>(mlp.down, visits[number / kBursts + Expert::kDownAhead].expert,
                                                  blockIdx.x, Block::kHidden / 16);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = Down::row(blockIdx.x, lane_row() + 8 * half);
      unit.scales[half] = Down::row_scale(mlp.down, expert, row);
      unit.biases[half] = Down::bias(mlp.down, expert, row);
    }
    return unit;
  };
  const auto use = [&](const Unit& unit, int number) {
    const Visit& visit = visits[number / kBursts];
    const VisitTokens tokens = {visit.count};
    const int row = number / kBursts * kVisitTokens + tokens.own();
    const T* x = pointer<T>(mlp.inner, row * Expert::kWidth + number % kBursts * kSteps * kStepColumns);
    float parts[1][4] = {};
    multiply_bursts<Merged<Down>::kRun, VisitTokens>(unit.burst, Plain<T>{}, x, parts);
    tokens.gather(parts[0]);
    UNROLL for (int n = 0; n < 4; n += kVisitTokens > 1 ? 1 : 2) {
      const int column = 2 * lane_run() + n % 2, half = n / 2;
      if (column >= visit.count) continue;
      const float value = parts[0][n] * unit.scales[half] + (number % kBursts ? 0 : unit.biases[half]);
      sums[visit.tokens[column]][lane_row() + 8 * half] += value * visit.weights[column];
    }
  };
  stream<Block::kDownTwice>(warp, Expert::kDownWarps, count * kBursts, fetch, [&] { griddepcontrol_wait(), ready(); }, use);
}

// Where in an output a row of this block's tile is.
template <class Expert>
int place_of(int token, int index) {
  return token * Block::kHidden + Expert::Down::row(blockIdx.x, index);
}

template <class Expert>
T store_sum(const Mlp& mlp, const TokenSums* sums, int token, int index) {
  float total = 0;
  UNROLL for (int warp = 0; warp < Expert::kDownWarps; ++warp) total += sums[warp][token][index];
  return reinterpret_cast<T*>(mlp.output)[place_of<Expert>(token, index)] = T::round(total);
}

constexpr int kDownWarps = Routed::kDownWarps + Shared::kDownWarps;

// A block computes 16 columns of both outputs. Its last warps are the shared expert's.
extern "C" __global__ void __launch_bounds__(32 * kDownWarps, Block::kDownBlocks)
moe_block_down(const Arguments arguments) {
  auto& sums = dynamic_shared<TokenSums[kDownWarps]>();
  __shared__ Visit shared_visits[(Block::kTokens + 7) / 8];
  // With a large top-k, the plan stays in global memory.
  constexpr bool kPlanFits = sizeof(Plan) <= 24 * 1024;
  static_assert(kPlanFits || kHasPlanKernel);
  __shared__ Words<4> copy[kPlanFits ? sizeof(Plan) / 16 : 1];
  Plan& plan = *(kPlanFits ? reinterpret_cast<Plan*>(copy) : reinterpret_cast<Plan*>(arguments.plan));
  const int warp = threadIdx.x / 32, outputs = (kHasPlanKernel ? int(arguments.tokens) : 1) * 16;
  NO_UNROLL for (int n = lane(); n < outputs; n += 32) sums[warp][n / 16][n % 16] = 0;
  if constexpr (kHasPlanKernel) {
    NO_UNROLL for (int n = threadIdx.x; kPlanFits && n < 1 + 3 * int(arguments.visits); n += 32 * kDownWarps)
      copy[n] = *pointer<Words<4>>(arguments.plan, n);
  } else if (warp == 0) {
    const int count = Routing<Router>::plan_one(arguments, plan.visits);
    if (lane() == 0) plan.count = count;
  }
  if (kHasShared && warp == kDownWarps - 1)
    NO_UNROLL for (int token = lane(); token < Block::kTokens; token += 32) {
      Visit& visit = shared_visits[token / 8];
      float weight = 1;
      if (Block::kHasSharedGate && token < arguments.tokens)
        weight = __fdividef(1, 1 + __expf(-arguments.shared_logits[token]));
      visit.tokens[token % 8] = token, visit.weights[token % 8] = weight;
      if (token % 8 == 0) visit.expert = 0, visit.count = min(int(arguments.tokens) - token, 8);
    }
  __syncthreads();

  // One token's weights have arrived by the time that `up` ends.
  bool prefetches = threadIdx.x == 0;
  const auto prefetch = [&] {
    if (prefetches) prefetch_part(arguments.next_weights, arguments.next_bytes, blockIdx.x, Block::kHidden / 16);
    prefetches = false;
  };
  if (warp < Routed::kDownWarps)
    project_down<Routed>(arguments.routed, plan.visits, plan.count, warp, sums[warp], [&] {
      if (!kHasPlanKernel) prefetch();
    });
  else if constexpr (kHasShared)
    project_down<Shared>(arguments.shared, shared_visits, token_groups(arguments),
                         warp - Routed::kDownWarps, sums[warp], [] {});
  prefetch();
  __syncthreads();

  NO_UNROLL for (int n = threadIdx.x; n < outputs; n += 32 * kDownWarps) {
    const T routed = store_sum<Routed>(arguments.routed, sums, n / 16, n % 16);
    if constexpr (kHasShared) {
      const T shared = store_sum<Shared>(arguments.shared, sums + Routed::kDownWarps, n / 16, n % 16);
      if (arguments.total)
        reinterpret_cast<T*>(arguments.total)[place_of<Routed>(n / 16, n % 16)] = T::round(float(routed) + float(shared));
    }
  }
}
