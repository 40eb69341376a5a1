// SPDX-License-Identifier: Apache-2.0
// From router logits to a list of visits: each an expert, and the tokens that chose it.
#pragma once

// An expert with more tokens than an MMA takes has several visits.
struct alignas(16) Visit {
  int expert, count;
  u8 tokens[kMmaTokens];
  float weights[kMmaTokens];
};

// Lane n of a warp holds a token's n-th choice. Its expert is -1 if there is none.
struct Choice {
  int expert;
  float weight;
};

// Unsigned integers in the order of the floats. No number gives 0.
inline u32 to_key(float value) {
  const u32 bits = __float_as_uint(value + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

inline float from_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// A key for each of up to 32 * kEach candidates. Candidate n is in lane n % 32.
template <int kEach>
struct Keys {
  u32 at[kEach];

  u32 largest() const {
    u32 own = at[0];
    UNROLL for (int n = 1; n < kEach; ++n) own = max(own, at[n]);
    return __reduce_max_sync(kAllLanes, own);
  }

  // Remove the candidate with the largest key, and return it. Ties go to the first.
  int take() {
    const u32 key = largest();
    u32 own = kAllLanes;
    UNROLL for (int n = kEach - 1; n >= 0; --n) own = at[n] == key ? n * 32 + lane() : own;
    const int first = __reduce_min_sync(kAllLanes, own);
    UNROLL for (int n = 0; n < kEach; ++n) at[n] = n * 32 + lane() == first ? 0 : at[n];
    return first;
  }
};

template <class Router>
struct Routing {
  static constexpr int kEach = (Router::kExperts + 31) / 32;
  static constexpr Scoring kScoring = Router::kScoring;
  static constexpr bool kIsSoftmax = kScoring == Scoring::kSoftmax || kScoring == Scoring::kLogit;

  // The formulas of vLLM's kernels, so that the same logits saturate and tie.
  static float score(float logit, float largest) {
    float value;
    if constexpr (kIsSoftmax) value = expf(logit - largest);
    if constexpr (kScoring == Scoring::kSigmoid) value = __fdividef(1.f, 1.f + __expf(-logit));
    if constexpr (kScoring == Scoring::kSigmoidByTanh) value = 0.5f * tanhf(0.5f * logit) + 0.5f;
    if constexpr (kScoring == Scoring::kSqrtSoftplus)
      value = sqrt_approx(logit > 20.f ? logit : __logf(1.f + __expf(logit)));
    return fabsf(value) < __uint_as_float(0x7f800000) ? value : 0;
  }

  // Clear the keys outside the best groups. A group counts its two best keys.
  static void keep_best_groups(Keys<kEach>& keys) {
    constexpr int kSize = Router::kExperts / Router::kGroups;
    Keys<1> groups = {};
    UNROLL for (int group = 0; group < Router::kGroups; ++group) {
      Keys<kEach> members;
      UNROLL for (int n = 0; n < kEach; ++n)
        members.at[n] = (n * 32 + lane()) / kSize == group ? keys.at[n] : 0;
      const float best = from_key(members.largest());
      members.take();
      const u32 key = to_key(best + from_key(members.largest()));
      if (lane() == group) groups.at[0] = key;
    }
    u32 kept = 0;
    UNROLL for (int n = 0; n < Router::kTopGroups; ++n) kept |= 1u << groups.take();
    UNROLL for (int n = 0; n < kEach; ++n)
      if (!(kept >> min((n * 32 + lane()) / kSize, 31) & 1)) keys.at[n] = 0;
  }

  static Choice score_and_choose(const Arguments& arguments, int token) {
    // A model that computes the logits itself may give them in FP32, whatever it told vLLM.
    const bool are_fp32 = !Block::kHasGate && arguments.logit_bytes == 4;
    float values[kEach], biases[kEach];
    Keys<kEach> keys;
    const auto load = [&](const auto* logits) {
      UNROLL for (int n = 0; n < kEach; ++n) {
        const int expert = min(n * 32 + lane(), Router::kExperts - 1);
        values[n] = float(logits[expert]);
        biases[n] = Router::kHasBias ? arguments.score_biases[expert] : 0;
        keys.at[n] = to_key(values[n]);
      }
    };
    if (are_fp32) load(pointer<float>(arguments.logits, token * Router::kExperts));
    else load(pointer<typename Router::Logit>(arguments.logits, token * Router::kExperts));
    const float largest = kIsSoftmax ? from_key(keys.largest()) : 0;
    float total = 0;
    UNROLL for (int n = 0; n < kEach; ++n) {
      const bool exists = n * 32 + lane() < Router::kExperts;
      values[n] = exists ? score(values[n], largest) : 0;
      total += values[n];
      if constexpr (kScoring != Scoring::kLogit) keys.at[n] = to_key(values[n] + biases[n]);
      if (!exists) keys.at[n] = 0;
    }

    int expert = -1;
    if constexpr (Router::kIsHashed) {
      // The low half of a 64-bit id comes first.
      const i64 id = *pointer<int>(arguments.token_ids + token * arguments.token_id_bytes, 0);
      if (lane() < Router::kTopK)
        expert = *pointer<typename Router::Id>(arguments.expert_ids, id * Router::kTopK + lane());
    } else {
      if constexpr (Router::kGroups > 1) keep_best_groups(keys);
      NO_UNROLL for (int n = 0; n < Router::kTopK; ++n) {
        const int best = keys.take();
        if (lane() == n) expert = best;
      }
    }

    float weight = 0;
    UNROLL for (int n = 0; n < kEach; ++n) {
      const float value = __shfl_sync(kAllLanes, values[n], expert & 31);
      if (expert >> 5 == n) weight = value;
    }
    if constexpr (Router::kRenormalizes || kIsSoftmax) {
      total = warp_sum(Router::kRenormalizes ? weight : total);
      weight = __fdividef(weight, total > 0 ? total : 1);
    }
    return {expert, weight * Router::kFactor};
  }

  // Called by a whole warp. The experts are this rank's.
  static Choice choose(const Arguments& arguments, int token) {
    const bool is_padding = arguments.is_padding && arguments.is_padding[token];
    Choice choice = {-1, 0};
    if constexpr (kScoring == Scoring::kGiven) {
      const int route = token * Router::kTopK + lane();
      if (lane() < Router::kTopK)
        choice = {int(*pointer<typename Router::Id>(arguments.expert_ids, route)),
                  arguments.expert_weights[route]};
    } else if (!(Router::kIsHashed && is_padding)) {  // A padding token's id may be any number.
      choice = score_and_choose(arguments, token);
    }
    if (is_padding || u32(choice.expert) >= Router::kExperts) choice.expert = -1;
    if (arguments.expert_map && choice.expert >= 0) choice.expert = arguments.expert_map[choice.expert];
    return choice;
  }

  // One token's visits, by one warp. Returns how many there are.
  static int plan_one(const Arguments& arguments, Visit* visits) {
    const Choice choice = choose(arguments, 0);
    const u32 routed = __ballot_sync(kAllLanes, choice.expert >= 0);
    if (choice.expert >= 0) {
      Visit& visit = visits[__popc(routed & ((1u << lane()) - 1))];
      visit.expert = choice.expert, visit.count = 1;
      visit.tokens[0] = 0, visit.weights[0] = choice.weight;
    }
    return __popc(routed);
  }

  // A token can name an expert twice. The first mention gets both weights.
  static Choice without_repeats(const Choice own) {
    Choice choice = own;
    if constexpr (Router::kIsHashed || kScoring == Scoring::kGiven)
      UNROLL for (int n = 0; n < Router::kTopK; ++n) {
        const float weight = __shfl_sync(kAllLanes, own.weight, n);
        if (__shfl_sync(kAllLanes, own.expert, n) != own.expert) continue;
        if (n < lane()) choice.expert = -1;
        if (n > lane()) choice.weight += weight;
      }
    return choice;
  }

  // The tokens' visits, in the order of the experts. Warp n takes the tokens n and n + 32.
  template <class Ready>
  static void plan_many(const Arguments& arguments, Visit* visits, int* count, Ready ready) {
    constexpr int kRounds = (Block::kTokens + 31) / 32;
    __shared__ u32 tokens_of[kRounds][32 * kEach];
    for (int n = threadIdx.x; n < 32 * kEach; n += blockDim.x)
      UNROLL for (int round = 0; round < kRounds; ++round) tokens_of[round][n] = 0;
    __syncthreads();
    ready();
    const int warp = threadIdx.x / 32;
    Choice choices[kRounds];
    UNROLL for (int round = 0; round < kRounds; ++round) {
      const int token = 32 * round + warp;
      choices[round] = token < arguments.tokens ? without_repeats(choose(arguments, token)) : Choice{-1, 0};
      if (choices[round].expert >= 0) atomicOr(&tokens_of[round][choices[round].expert], 1u << warp);
    }
    __syncthreads();

    // How many tokens of the first rounds chose it.
    const auto tokens = [&](int expert, int rounds) {
      int sum = 0;
      UNROLL for (int round = 0; round < kRounds; ++round) sum += round < rounds ? __popc(tokens_of[round][expert]) : 0;
      return sum;
    };
    // Each warp counts for itself, which spares another barrier.
    const auto visits_of = [&](int expert) { return (tokens(expert, kRounds) + 7) / 8; };
    int own = 0;
    UNROLL for (int n = 0; n < kEach; ++n) own += visits_of(lane() * kEach + n);
    const int through = running_sum(own);
    if (threadIdx.x == 31) *count = through;
    UNROLL for (int round = 0; round < kRounds; ++round) {
      const int expert = max(choices[round].expert, 0);
      int first = __shfl_sync(kAllLanes, through - own, expert / kEach);
      if (choices[round].expert < 0) continue;
      UNROLL for (int n = 0; n < kEach; ++n)
        if (n < expert % kEach) first += visits_of(expert / kEach * kEach + n);

      const int rank = tokens(expert, round) + __popc(tokens_of[round][expert] & ((1u << warp) - 1));
      Visit& visit = visits[first + rank / 8];
      visit.tokens[rank % 8] = 32 * round + warp, visit.weights[rank % 8] = choices[round].weight;
      if (rank % 8 == 0) visit.expert = expert, visit.count = min(tokens(expert, kRounds) - rank, 8);
    }
  }
};
