#pragma once

#include <array>
#include <string>
#include <vector>

#include "src/report/run_log.hpp"

namespace dpo {

struct Finding {
  std::string kind;  ///< a fixed name, for scripts
  std::string title;
  std::string evidence;
  std::string advice;
};

/// What went wrong in the run: first with the model, then with the data, then with the speed.
std::vector<Finding> findings_of(const RunLog& run);

/// The tables under /ranks that add up to a step's time.
inline constexpr std::array kTimeParts = {"compute", "collective_wait", "copy_wait", "optimizer", "data"};

/// Each rank's mean seconds a step in one of kTimeParts; empty if the run did not log it.
std::vector<double> seconds_by_rank(const RunLog& run, std::string_view part);

}  // namespace dpo
