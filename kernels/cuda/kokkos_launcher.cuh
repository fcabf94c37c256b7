#pragma once

#include <Kokkos_Core.hpp>
#include <array>

#include "kernels/device.hpp"

namespace dpo::cuda {

template <typename Formula>
struct ByRowAndColumn {
  Formula formula;
  std::uint64_t columns;

  __device__ void operator()(std::uint64_t index) const { formula(index / columns, index % columns); }
};

/// Runs formulas as Kokkos kernels, where Kokkos has its CUDA back end.
class Launcher {
 public:
  static constexpr int kWidth = 8;

  explicit Launcher(const std::array<cudaStream_t, kStreams>& streams) {
    for (int index = 0; index < kStreams; ++index) spaces_[index] = Kokkos::Cuda(streams[index]);
  }

  template <typename Formula>
  void each(const char* label, std::int64_t count, const Formula& formula, Stream stream = Stream::compute) const {
    using Policy = Kokkos::RangePolicy<Kokkos::Cuda, Kokkos::IndexType<std::int64_t>>;
    Kokkos::parallel_for(label, Policy(spaces_[static_cast<int>(stream)], 0, count), formula);
  }

  template <typename Formula>
  void grid(const char* label, std::int64_t rows, std::int64_t columns, const Formula& formula) const {
    each(label, rows * columns, ByRowAndColumn<Formula>{formula, static_cast<std::uint64_t>(columns)});
  }

 private:
  std::array<Kokkos::Cuda, kStreams> spaces_;
};

}  // namespace dpo::cuda
