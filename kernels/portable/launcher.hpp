#pragma once

#include <Kokkos_Core.hpp>
#include <cstdint>

#include "kernels/device.hpp"
#include "kernels/portable/threads.hpp"

namespace dpo::portable {

/// Runs formulas as Kokkos kernels on the host.
struct Launcher {
  static constexpr int kWidth = 1;  // the compiler vectorizes the loop over columns
  int threads = 1;

  /// `cost` is the elementary operations of one call.
  template <typename Formula>
  void tasks(const char* label, std::int64_t count, std::int64_t cost, const Formula& formula) const {
    using Space = Kokkos::DefaultHostExecutionSpace;
    const int ours = Space().concurrency() > 1 ? 1 : threads_for(count * cost, threads);
    split(ours, count, [&](int /*thread*/, std::int64_t begin, std::int64_t end) {
      Kokkos::parallel_for(label, Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>>(begin, end), formula);
    });
  }

  template <typename Formula>
  void each(const char* label, std::int64_t count, const Formula& formula, Stream /*stream*/ = Stream::compute) const {
    constexpr std::int64_t kRun = 4096;
    tasks(label, ceil_div(count, kRun), kRun, [=](std::int64_t run) {
      const Formula local = formula;  // a copy that no store can alias, so that the loop vectorizes
      const std::int64_t end = std::min(count, (run + 1) * kRun);
      for (std::int64_t index = run * kRun; index < end; ++index) local(index);
    });
  }

  template <typename Formula>
  void grid(const char* label, std::int64_t rows, std::int64_t columns, const Formula& formula) const {
    tasks(label, rows, columns, [=](std::int64_t row) {
      const Formula local = formula;
      for (std::int64_t column = 0; column < columns; ++column) local(row, column);
    });
  }
};

}  // namespace dpo::portable
