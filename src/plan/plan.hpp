#pragma once

#include <optional>
#include <string>

#include "src/config/parts/layout.hpp"
#include "src/plan/buffers.hpp"

namespace dpo {

/// One layout of one job, sized.
struct Phase {
  Layout layout;
  Footprint footprint;
  std::int64_t gpu_bytes = 0;   ///< a rank, the libraries' own included
  std::int64_t host_bytes = 0;  ///< a node, likewise
  double step_seconds = 0;
  bool fits = false;
};

struct Plan {
  Phase main;
  /// Scores an own copy of the reference, and frees it before `main` starts.
  std::optional<Phase> reference;

  [[nodiscard]] bool fits() const { return main.fits && (!reference || reference->fits); }
  [[nodiscard]] std::int64_t gpu_bytes() const {
    return std::max(main.gpu_bytes, reference ? reference->gpu_bytes : 0);
  }
  [[nodiscard]] std::int64_t host_bytes() const {
    return std::max(main.host_bytes, reference ? reference->host_bytes : 0);
  }
};

/// The fastest layout that fits among those that `options` allow, or else the one that comes nearest.
Plan make_plan(const Job& job, const Workload& workload, const Hardware& hardware, const LayoutOptions& options);

/// `options`, with each `auto` of the layout that has a plain answer settled.
LayoutOptions resolved(LayoutOptions options, const Job& job, const Plan& plan, const Hardware& hardware);

}  // namespace dpo
