#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/check.hpp"
#include "kernels/device.hpp"

namespace dpo::cuda {

constexpr int kThreads = 256;

template <typename Formula>
__global__ void __launch_bounds__(kThreads) each_kernel(std::int64_t count, const __grid_constant__ Formula formula) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) formula(index);
}

template <typename Formula>
__global__ void __launch_bounds__(kThreads)
    grid_kernel(std::uint64_t count, std::uint64_t columns, const __grid_constant__ Formula formula) {
  const std::uint64_t index = std::uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) formula(index / columns, index % columns);
}

/// Runs formulas with a thread for each call.
class Launcher {
 public:
  static constexpr int kWidth = 8;

  explicit Launcher(const std::array<cudaStream_t, kStreams>& streams) : streams_(streams) {}

  template <typename Formula>
  void each(const char* label, std::int64_t count, const Formula& formula, Stream stream = Stream::compute) const {
    if (count == 0) return;
    each_kernel<<<ceil_div(count, kThreads), kThreads, 0, of(stream)>>>(count, formula);
    check(cudaGetLastError(), label);
  }

  template <typename Formula>
  void grid(const char* label, std::int64_t rows, std::int64_t columns, const Formula& formula) const {
    if (rows * columns == 0) return;
    grid_kernel<<<ceil_div(rows * columns, kThreads), kThreads, 0, of(Stream::compute)>>>(rows * columns, columns,
                                                                                          formula);
    check(cudaGetLastError(), label);
  }

 private:
  [[nodiscard]] cudaStream_t of(Stream stream) const { return streams_[static_cast<int>(stream)]; }

  std::array<cudaStream_t, kStreams> streams_;
};

}  // namespace dpo::cuda
