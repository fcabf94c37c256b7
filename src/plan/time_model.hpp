#pragma once

#include <string>

#include "src/plan/buffers.hpp"

namespace dpo {

/// Floating-point operations that a step cannot do without: the prompt once, the head on scored tokens, a live
/// reference, and nothing computed twice.
double needed_operations(const Job& job, const ForwardWork& work);

/// An estimate of a mean step. It ranks layouts, and is what `plan` reports.
double step_seconds(const Job& job, const JobUnits& units, const Layout& layout, const Workload& workload,
                    const Hardware& hardware);

/// The speeds that the estimate takes for granted.
std::string assumed_speeds(const Hardware& hardware);

}  // namespace dpo
