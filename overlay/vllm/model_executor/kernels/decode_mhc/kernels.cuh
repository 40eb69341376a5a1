// SPDX-License-Identifier: Apache-2.0
// Between two sublayers: mix the first one's output into the four residual streams, project those
// to the next mixing weights, and collapse them into the second one's normalised input.
#pragma once

#include <warp.cuh>

constexpr int kStreams = 4, kColumns = 64, kSplits = kHidden / kColumns;
// The 24 projections: four for the collapse, four for the next output, and a 4 x 4 matrix.
constexpr int kCollapse = 0, kPost = 4, kMatrix = 8;

struct Arguments {
  const Bf16 *x, *residual;
  const float *post, *matrix, *projection, *scales, *biases;
  const Bf16* norm;
  Bf16* new_residual;
  float *new_post, *new_matrix;
  Bf16* input;
  // For each token and split, eight times three projections and the sum of squares.
  float* parts;
  float rms_eps, collapse_eps, sinkhorn_eps, post_scale, iterations, norm_eps;
};

// A block takes 64 columns of one token's streams, and each of its warps three projections. The
// weights are fetched while the kernel before it ends.
extern "C" __global__ void __launch_bounds__(kStreams * kColumns) mhc_project(const Arguments arguments) {
  __shared__ Words<4> mixed[kStreams * kColumns / 4];
  const int token = blockIdx.y, warp = threadIdx.x / 32, first = blockIdx.x * kColumns;
  Words<4> weights[3][2];
  UNROLL for (int n = 0; n < 3; ++n)
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = (3 * warp + n) * kStreams + 2 * half + lane() / 16;
      weights[n][half] = ld_no_allocate(
          reinterpret_cast<const Words<4>*>(arguments.projection + row * kHidden + first) + lane() % 16);
    }
  griddepcontrol_wait(), griddepcontrol_launch_dependents();

  const int stream = threadIdx.x / kColumns, column = first + threadIdx.x % kColumns, row = token * kStreams;
  float sum = arguments.post[row + stream] * float(arguments.x[token * kHidden + column]);
  UNROLL for (int from = 0; from < kStreams; ++from)
    sum += arguments.matrix[(row + from) * kStreams + stream] * float(arguments.residual[(row + from) * kHidden + column]);
  const Bf16 rounded = Bf16::round(sum);
  arguments.new_residual[(row + stream) * kHidden + column] = rounded;
  mixed[threadIdx.x / 4].at[threadIdx.x % 4] = rounded.bits << 16;
  __syncthreads();

  float sums[4] = {};
  UNROLL for (int half = 0; half < 2; ++half) {
    const Words<4> values = mixed[32 * half + lane()];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float value = __uint_as_float(values.at[i]);
      UNROLL for (int n = 0; n < 3; ++n) sums[n] += value * __uint_as_float(weights[n][half].at[i]);
      sums[3] += value * value;
    }
  }
  Words<4> part;
  UNROLL for (int n = 0; n < 4; ++n) part.at[n] = __float_as_uint(warp_sum(sums[n]));
  if (lane() == 0) reinterpret_cast<Words<4>*>(arguments.parts)[(token * kSplits + blockIdx.x) * 8 + warp] = part;
}

// A token's 32 sums are spread over a warp: three projections, then a sum of squares, and so on.
inline float of_projection(float own, int n) { return __shfl_sync(kAllLanes, own, n + n / 3); }
inline float of_lane(float own, int n) { return __shfl_sync(kAllLanes, own, n); }
inline float element(const Words<4>& pairs, int n) { return __uint_as_float(n % 2 ? pairs.at[n / 2] & 0xffff0000 : pairs.at[n / 2] << 16); }

// Lane n has row n and column n of the matrix. Sinkhorn's steps change only a divisor for each,
// which keeps the chain of dependent instructions short.
struct Sinkhorn {
  float row[kStreams], column[kStreams];

  Sinkhorn(float logit, float eps) {
    const int own = lane() % kStreams;
    UNROLL for (int n = 0; n < kStreams; ++n) {
      row[n] = of_projection(logit, kMatrix + own * kStreams + n);
      column[n] = of_projection(logit, kMatrix + n * kStreams + own);
    }
    const float largest = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
    float total = 0;
    UNROLL for (float& value : row) total += value = __expf(value - largest);
    const float inverse = rcp_approx(total);
    UNROLL for (int n = 0; n < kStreams; ++n) {
      row[n] = row[n] * inverse + eps;
      column[n] = __expf(column[n] - of_lane(largest, n)) * of_lane(inverse, n) + eps;
    }
  }

  // Divide a line by its sum plus `eps`, given the inverses of the divisors across it.
  static float step(const float (&line)[kStreams], float across, float eps, float& divisor) {
    divisor *= eps;
    UNROLL for (int n = 0; n < kStreams; ++n) divisor += line[n] * of_lane(across, n);
    return rcp_approx(divisor);
  }

  Words<4> own_row(int iterations, float eps) const {
    float row_divisor = 1, column_divisor = 1, of_row = 1, of_column = step(column, of_row, eps, column_divisor);
    NO_UNROLL for (int n = 1; n < iterations; ++n) {
      of_row = step(row, of_column, eps, row_divisor);
      of_column = step(column, of_row, eps, column_divisor);
    }
    Words<4> result;
    UNROLL for (int n = 0; n < kStreams; ++n) result.at[n] = __float_as_uint(of_row * row[n] * of_lane(of_column, n));
    return result;
  }
};

// A block for each token. A thread collapses eight columns, and one more warp makes the mixing weights.
constexpr int kWarps = kHidden / 256;
extern "C" __global__ void __launch_bounds__(32 * kWarps + 32) mhc_collapse(const Arguments arguments) {
  __shared__ float parts[kWarps][32], squares[kWarps];
  const int token = blockIdx.x, warp = threadIdx.x / 32, vector = threadIdx.x % (kHidden / 8);
  const int own = min(lane() - lane() / 4, 23);
  const float scale = arguments.scales[min(own / kStreams, 2)], bias = arguments.biases[own];
  const Words<4> norm = ld_no_allocate(reinterpret_cast<const Words<4>*>(arguments.norm) + vector);
  griddepcontrol_wait(), griddepcontrol_launch_dependents();

  float sum = 0;
  UNROLL for (int n = 0; n < kSplits / kWarps; ++n) sum += arguments.parts[(token * kSplits + n * kWarps + warp % kWarps) * 32 + lane()];
  Words<4> streams[kStreams];
  UNROLL for (int n = 0; n < kStreams; ++n)
    streams[n] = ld_no_allocate(
        reinterpret_cast<const Words<4>*>(arguments.new_residual + (token * kStreams + n) * kHidden) + vector);
  if (warp < kWarps) parts[warp][lane()] = sum;
  __syncthreads();
  sum = 0;
  UNROLL for (int n = 0; n < kWarps; ++n) sum += parts[n][lane()];
  const float logit = sum * rsqrtf(of_lane(sum, 3) * (1.f / (kStreams * kHidden)) + arguments.rms_eps) * scale + bias;
  const float sigmoid = rcp_approx(1 + __expf(-logit));

  if (warp == kWarps) {
    const float post = of_projection(sigmoid, kPost + lane() % kStreams) * arguments.post_scale;
    const Sinkhorn matrix(logit, arguments.sinkhorn_eps);
    const Words<4> row = matrix.own_row(arguments.iterations, arguments.sinkhorn_eps);
    if (lane() >= kStreams) return;
    arguments.new_post[token * kStreams + lane()] = post;
    reinterpret_cast<Words<4>*>(arguments.new_matrix)[token * kStreams + lane()] = row;
    return;
  }
  float values[8] = {}, square = 0;
  UNROLL for (int stream = 0; stream < kStreams; ++stream) {
    const float share = of_projection(sigmoid, kCollapse + stream) + arguments.collapse_eps;
    UNROLL for (int n = 0; n < 8; ++n) values[n] += share * element(streams[stream], n);
  }
  UNROLL for (float value : values) square += value * value;
  square = warp_sum(square);
  if (lane() == 0) squares[warp] = square;
  bar_sync(32 * kWarps);
  square = 0;
  UNROLL for (int n = 0; n < kWarps; ++n) square += squares[n];
  const float inverse = rsqrtf(square * (1.f / kHidden) + arguments.norm_eps);
  UNROLL for (int n = 0; n < 8; ++n) values[n] *= inverse * element(norm, n);
  Words<4> pairs;
  UNROLL for (int n = 0; n < 4; ++n) pairs.at[n] = Bf16::pack(values[2 * n], values[2 * n + 1]);
  reinterpret_cast<Words<4>*>(arguments.input + token * kHidden)[vector] = pairs;
}
