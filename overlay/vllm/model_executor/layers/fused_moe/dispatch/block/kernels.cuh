// SPDX-License-Identifier: Apache-2.0
// A MoE block on up to 64 tokens, in up to four kernels. A visit is one expert with up to eight of
// the tokens that chose it.
//
//   gate  The router's logits. A block takes four experts' rows for eight tokens.
//   plan  Top-k, and the list of visits. One block, whose warps take the tokens.
//   up    Gate and up projections, and the activation. A block takes 32 rows for one visit.
//   down  The down projection. The warps of one or more blocks share the visits to 16 output columns.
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
    const GateNorm norm(arguments.norm);
    rows.multiply(matrix, 0, {tile}, own, norm, token_row(arguments.norm.x, 0), ready);
    norm.share();
  } else {
    rows.multiply(matrix, 0, {tile}, own, Plain<T>{}, token_row(tokens, first + own.own()), ready);
  }
  __syncthreads();
  if (token >= own.count) return;
  const float factor = kNormalizes ? GateNorm::factor(arguments.norm) : 1;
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

// For one token. The last block writes the norm's own outputs.
extern "C" __global__ void __launch_bounds__(32 * Block::kGateWarps, 1)
moe_block_gate_after_norm(const Arguments arguments) {
  if constexpr (Block::kNormalizes) {
    if (blockIdx.x < gridDim.x - 1) gate<true>(arguments);
    else normalize_token<T, GateNorm::kPieces>(arguments.norm, 0, Block::kHidden, [] { wait_and_launch_dependents(); });
  }
}

extern "C" __global__ void __launch_bounds__(32 * (Block::kTokens < 32 ? Block::kTokens : 32))
moe_block_plan(const Arguments arguments) {
  if constexpr (kHasPlanKernel) {
    if (!kHasGateKernel) griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    Plan& plan = *reinterpret_cast<Plan*>(arguments.plan);
    Routing<Router>::plan_many(arguments, plan.visits, &plan.count, [] { griddepcontrol_wait(); });
    if constexpr (Block::kDownSplits > 1)
      NO_UNROLL for (int n = threadIdx.x; n < Block::kHidden / 16; n += blockDim.x) arguments.ended[n] = 0;
  }
}

// One thread brings a block's part of an expert's bytes to the L2.
template <u32 kBytes, u32 kParts>
void prefetch_part(const u8* experts, int expert, u32 part) {
  constexpr u32 kSize = kBytes / kParts / 16 * 16;
  if constexpr (kSize > 0 && kBytes % 16 == 0) prefetch_to_l2(experts + i64(expert) * kBytes + part * kSize, kSize);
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
template <class Expert>
void project_up(const Mlp& mlp, int number, int slice, int expert, int count, const T* x, void* memory,
                auto ready, auto done) {
  using Up = typename Expert::Up;
  using Product = Rows<Up, 2, Block::kHidden, Block::kUpWarps, Expert::kUpSteps>;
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
  rows.multiply(mlp.up, expert, tiles, VisitTokens{count}, Lifted<T, Up>{}, x, ready);
  done();
  __syncthreads();

  const auto position = [](int channel) { return Merged<typename Expert::Down>::position(channel); };
  const auto stored = [](float value) { return T::round(value * lift<typename Expert::Down>()); };
  T* inner = reinterpret_cast<T*>(mlp.inner);
  NO_UNROLL for (int column = threadIdx.x / 16; column < count; column += 2 * Block::kUpWarps) {
    float values[2];
    UNROLL for (int n = 0; n < 2; ++n) values[n] = finish[n].apply(rows.sum(tile[n], index[n], column), column);
    T* to = inner + (number * kVisitTokens + column) * Expert::kWidth;
    if constexpr (kPairing == Pairing::kNoGate)
      UNROLL for (int n = 0; n < 2; ++n) to[position(Up::row(tiles[n], own))] = stored(function<Expert>(values[n]));
    else to[position(channel)] = stored(activate<Expert>(values[0], values[1]));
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
    return project_up<Shared>(arguments.shared, group, blockIdx.x % kSlices, 0, count, x, memory, ready, [] {});
  }

  constexpr u32 kSlices = Routed::kBlocks;
  const int number = block / kSlices, slice = block % kSlices;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  // The activations' first use would otherwise wait for the L2.
  if (!kHasPlanKernel)
    NO_UNROLL for (int n = threadIdx.x * 16; n < Block::kHidden; n += 512 * Block::kUpWarps)
      prefetch_to_l1(token_row(arguments.x, 0) + n);
  int expert, count = 1, token = 0;
  if constexpr (kHasPlanKernel) {
    const Plan& plan = *reinterpret_cast<const Plan*>(arguments.plan);
    // Load the visit together with the count, which saves a round trip to the L2.
    const u32 visits = ld_no_allocate(reinterpret_cast<const u32*>(&plan.count));
    const Words<4> head = ld_no_allocate(reinterpret_cast<const Words<4>*>(&plan.visits[number]));
    __syncwarp();
    if (number >= visits) return;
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
  // `down` does not fit beside these blocks, and the memory would be idle until it starts.
  const auto prefetch = [&] {
    if (!Block::kPrefetchesDown || threadIdx.x) return;
    prefetch_part<Routed::kDownValueBytes, kSlices>(arguments.routed.down.values, expert, slice);
    prefetch_part<Routed::kDownScaleBytes, kSlices>(arguments.routed.down.scales, expert, slice);
  };
  project_up<Routed>(arguments.routed, number, slice, expert, count, token_row(arguments.x, token), memory, [] {}, prefetch);
}

using TokenSums = float[Block::kTokens][16];

// One warp's share of a tile of the second projection, over all visits, added to `sums`.
template <class Expert>
void project_down(const Mlp& mlp, const Visit* visits, int count, int warp, TokenSums& sums) {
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
  const int split = Block::kDownSplits > 1 ? blockIdx.y : 0;
  stream(split * Expert::kDownWarps + warp, Block::kDownSplits * Expert::kDownWarps, count * kBursts, fetch,
         [] { wait_and_launch_dependents(); }, use);
}

template <class Expert>
float sum_of_warps(const TokenSums* sums, int output) {
  float total = 0;
  UNROLL for (int warp = 0; warp < Expert::kDownWarps; ++warp) total += sums[warp][output / 16][output % 16];
  return total;
}

// Where blocks share a tile, the last to end has them all.
inline bool is_last_of_tile(const Arguments& arguments) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(arguments.ended + blockIdx.x, 1u) == Block::kDownSplits - 1;
    __threadfence();
  }
  __syncthreads();
  return is_last;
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

  if (warp < Routed::kDownWarps)
    project_down<Routed>(arguments.routed, plan.visits, plan.count, warp, sums[warp]);
  else if constexpr (kHasShared)
    project_down<Shared>(arguments.shared, shared_visits, token_groups(arguments),
                         warp - Routed::kDownWarps, sums[warp]);
  __syncthreads();

  const auto own = [&](bool is_shared, int n) {
    return is_shared ? sum_of_warps<Shared>(sums + Routed::kDownWarps, n) : sum_of_warps<Routed>(sums, n);
  };
  const auto part = [&](int split, bool is_shared, int n) {
    return arguments.parts + ((blockIdx.x * Block::kDownSplits + split) * (1 + kHasShared) + is_shared) * outputs + n;
  };
  if constexpr (Block::kDownSplits > 1) {
    NO_UNROLL for (int n = threadIdx.x; n < outputs; n += 32 * kDownWarps)
      UNROLL for (int is_shared = 0; is_shared <= kHasShared; ++is_shared) *part(blockIdx.y, is_shared, n) = own(is_shared, n);
    if (!is_last_of_tile(arguments)) return;
  }
  const auto total = [&](bool is_shared, int n) {
    if (Block::kDownSplits == 1) return own(is_shared, n);
    float sum = 0;
    UNROLL for (int split = 0; split < Block::kDownSplits; ++split) sum += *static_cast<volatile float*>(part(split, is_shared, n));
    return sum;
  };
  const auto store = [](u8* output, int n, int row, float value) {
    return float(reinterpret_cast<T*>(output)[n / 16 * Block::kHidden + row] = T::round(value));
  };
  NO_UNROLL for (int n = threadIdx.x; n < outputs; n += 32 * kDownWarps) {
    const int row = Routed::Down::row(blockIdx.x, n % 16);
    const float routed = store(arguments.routed.output, n, row, total(false, n));
    if constexpr (kHasShared) {
      const float shared = store(arguments.shared.output, n, Shared::Down::row(blockIdx.x, n % 16), total(true, n));
      if (arguments.total) store(arguments.total, n, row, routed + shared);
    }
  }
}
