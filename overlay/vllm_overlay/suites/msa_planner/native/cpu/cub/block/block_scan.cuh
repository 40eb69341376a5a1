// SPDX-License-Identifier: Apache-2.0
// The one use that stock makes of CUB.
#pragma once

namespace cub {

template <class Value, int kThreads>
struct BlockScan {
  struct TempStorage {};

  explicit BlockScan(TempStorage&) {}

  void ExclusiveSum(Value value, Value& sum) {
    const int* values = cta::barrier.join(kThreads, threadIdx.x, value).values;
    sum = std::accumulate(values, values + threadIdx.x, 0);
  }
};

}  // namespace cub
