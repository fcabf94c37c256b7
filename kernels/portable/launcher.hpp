#pragma once

#include <Kokkos_Core.hpp>
#include <cstdint>
#include <string_view>

#include "kernels/device.hpp"
#include "kernels/portable/threads.hpp"
#include "kernels/portable/vectors.hpp"

namespace dpo::portable {

/// `formula` is a copy that no store can alias, so that the loop vectorizes.
template <typename Formula, typename... Row>
DPO_WIDEST_VECTORS void sweep(const Formula formula, std::int64_t begin, std::int64_t end, Row... row) {
  for (std::int64_t index = begin; index < end; ++index) formula(row..., index);
}

/// Runs formulas as Kokkos kernels on the host.
struct Launcher {
  static constexpr int kWidth = 1;  // the compiler vectorizes the loop over columns
  int threads = 1;

  /// `cost` is the elementary operations of one call.
  template <typename Formula>
  void tasks(const char* label, std::int64_t count, std::int64_t cost, const Formula& formula) const {
    using Space = Kokkos::DefaultHostExecutionSpace;
    const auto run = [&](int /*thread*/, std::int64_t begin, std::int64_t end) {
      Kokkos::parallel_for(label, Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>>(begin, end), formula);
    };
    if (std::string_view(Space::name()) != "Serial") return run(0, 0, count);  // it has threads of its own
    split(threads_for(count * cost, threads), count, run);
  }

  template <typename Formula>
  void each(const char* label, std::int64_t count, const Formula& formula, Stream /*stream*/ = Stream::compute) const {
    constexpr std::int64_t kRun = 4096;
    tasks(label, ceil_div(count, kRun), kRun,
          [=](std::int64_t run) { sweep(formula, run * kRun, std::min(count, (run + 1) * kRun)); });
  }

  template <typename Formula>
  void grid(const char* label, std::int64_t rows, std::int64_t columns, const Formula& formula) const {
    tasks(label, rows, columns, [=](std::int64_t row) { sweep(formula, 0, columns, row); });
  }
};

}  // namespace dpo::portable
