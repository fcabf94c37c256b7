#pragma once

#include <array>
#include <string>

#include "src/config/parts/model.hpp"
#include "src/config/parts/objective.hpp"
#include "src/plan/plan.hpp"

namespace dpo {

/// By Part.
inline constexpr std::array<const char*, kParts> kPartNames = {"weights",   "reference",   "gradients",
                                                               "optimizer", "activations", "scratch"};

/// Such as "91.2 GiB" or "340 MiB".
std::string in_units(std::int64_t bytes);

/// A few lines on the layout and its memory.
std::string describe(const Plan& plan, const Job& job, const Workload& workload, const Hardware& hardware);

/// The sizes of a plan that does not fit, and the nearest settings that do.
std::string explain_refusal(const Plan& plan, const Job& job, const Workload& workload, const Hardware& hardware,
                            const LayoutOptions& layout, const ModelOptions& model, const ObjectiveOptions& objective,
                            std::int64_t eval_samples);

}  // namespace dpo
