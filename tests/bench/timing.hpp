#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

#include "kernels/backend.hpp"

namespace dpo::test {

/// The median of several batches of calls.
inline double milliseconds(Backend& gpu, const std::function<void()>& call) {
  constexpr int kCalls = 10;
  std::vector<double> times(7);
  for (double& time : times) {
    gpu.synchronize(Stream::compute);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCalls; ++i) call();
    gpu.synchronize(Stream::compute);
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() / kCalls;
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

}  // namespace dpo::test
