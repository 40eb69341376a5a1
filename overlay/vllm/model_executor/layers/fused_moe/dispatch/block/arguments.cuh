// SPDX-License-Identifier: Apache-2.0
// What a MoE block's kernels are given, at compile time and in each call.
#pragma once

// kGiven: vLLM has routed. kLogit: the top logits, and then their softmax.
enum class Scoring { kGiven, kSoftmax, kLogit, kSigmoid, kSigmoidByTanh, kSqrtSoftplus };

// Where the gate and up rows of the first projection are. kUpFirstBy32 alternates them.
enum class Pairing { kGateFirst, kUpFirst, kUpFirstBy32, kInterleaved, kNoGate };

enum class Function { kSilu, kGelu, kGeluTanh, kRelu2 };

struct Mlp {
  Matrix up, down;
  // The activations between the two, for each token of each visit.
  u8* inner;
  u8* output;
};

struct Arguments {
  // torch.compile may give the shared expert its own copy of the tokens.
  const u8 *x, *shared_x;
  // `visits` is the most that the tokens can make.
  i64 tokens, visits, token_id_bytes, logit_bytes;
  Matrix gate, shared_gate;
  u8* logits;
  float* shared_logits;
  const float* score_biases;
  const u8 *token_ids, *expert_ids;
  const float* expert_weights;
  const bool* is_padding;
  const int* expert_map;
  u8* plan;
  // If blocks of `down` share a tile: their sums, and for each tile how many have ended.
  float* parts;
  u32* ended;
  Mlp routed, shared;
  // If it is wanted, the sum of both outputs.
  u8* total;
  // If `moe_block_gate_after_norm` runs, `x` is this one's output.
  RmsNorm norm;
};
