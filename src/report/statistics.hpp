#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace dpo {

// Each leaves out values that are not finite, and gives NaN if none is left. A comparison with NaN is false, so a
// finding needs no check for a series that the run lacks.

inline double mean(std::span<const double> values) {
  double sum = 0, count = 0;
  for (const double value : values) {
    if (std::isfinite(value)) sum += value, ++count;
  }
  return count > 0 ? sum / count : NAN;
}

inline double total(std::span<const double> values) {
  double sum = NAN;
  for (const double value : values) {
    if (std::isfinite(value)) sum = std::isnan(sum) ? value : sum + value;
  }
  return sum;
}

inline double highest(std::span<const double> values) {
  double most = NAN;
  for (const double value : values) {
    if (std::isfinite(value)) most = std::fmax(most, value);
  }
  return most;
}

/// Of an even count, the lower of the middle two.
inline double median(std::span<const double> values) {
  std::vector<double> finite(values.begin(), values.end());
  std::erase_if(finite, [](double value) { return !std::isfinite(value); });
  if (finite.empty()) return NAN;
  const auto middle = finite.begin() + (std::ssize(finite) - 1) / 2;
  std::nth_element(finite.begin(), middle, finite.end());
  return *middle;
}

inline double first_of(std::span<const double> values) { return values.empty() ? NAN : values.front(); }
inline std::span<const double> first_quarter(std::span<const double> values) {
  return values.first((values.size() + 3) / 4);
}
inline std::span<const double> last_quarter(std::span<const double> values) {
  return values.last((values.size() + 3) / 4);
}

/// Part `index` of `count` nearly equal ones.
inline std::span<const double> part_of(std::span<const double> values, std::size_t index, std::size_t count) {
  const std::size_t first = values.size() * index / count;
  return values.subspan(first, values.size() * (index + 1) / count - first);
}

}  // namespace dpo
