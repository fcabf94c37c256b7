#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "src/config/option_table.hpp"
#include "src/config/options.hpp"

namespace dpo {

struct SchedulerNumber {
  std::string_view name;
  std::optional<double> SchedulerKwargs::*member;
  Range range;
};

struct SchedulerShape {
  std::string_view name;
  std::string SchedulerKwargs::*member;
};

/// The keys of `lr_scheduler_kwargs`.
inline constexpr std::array<SchedulerNumber, 10> kSchedulerNumbers = {{
    {"num_cycles", &SchedulerKwargs::num_cycles, {.low = 0, .high = 1e9}},
    {"power", &SchedulerKwargs::power, {.low = 0}},
    {"lr_end", &SchedulerKwargs::lr_end, {.low = 0}},
    {"timescale", &SchedulerKwargs::timescale, {.low = 0, .excludes_low = true}},
    {"min_lr", &SchedulerKwargs::min_lr, {.low = 0}},
    {"min_lr_rate", &SchedulerKwargs::min_lr_rate, {.low = 0, .high = 1}},
    {"warmup_lr_rate", &SchedulerKwargs::warmup_lr_rate, {.low = 0, .high = 1}},
    {"min_lr_ratio", &SchedulerKwargs::min_lr_ratio, {.low = 0, .high = 1}},
    {"num_decay_steps", &SchedulerKwargs::num_decay_steps, {.low = 0}},
    {"num_stable_steps", &SchedulerKwargs::num_stable_steps, {.low = 0}},
}};

inline constexpr std::array<SchedulerShape, 2> kSchedulerShapes = {{
    {"warmup_type", &SchedulerKwargs::warmup_type},
    {"decay_type", &SchedulerKwargs::decay_type},
}};

}  // namespace dpo
