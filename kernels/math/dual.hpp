#pragma once

#include <cmath>

#include "kernels/tensor.hpp"

namespace dpo::math {

/// A value with its derivatives by the two answers' log-probabilities, so that a loss is written once, forward.
struct Dual {
  double value = 0;
  double by_chosen = 0;
  double by_rejected = 0;

  DPO_HOST_DEVICE Dual(double constant = 0, double chosen = 0, double rejected = 0)  // NOLINT(*-explicit-*)
      : value(constant), by_chosen(chosen), by_rejected(rejected) {}

  /// f(this), given f and f' here.
  [[nodiscard]] DPO_HOST_DEVICE Dual through(double result, double slope) const {
    return {result, slope * by_chosen, slope * by_rejected};
  }
};

DPO_HOST_DEVICE Dual operator-(const Dual& x) { return x.through(-x.value, -1); }
DPO_HOST_DEVICE Dual operator+(const Dual& x, const Dual& y) {
  return {x.value + y.value, x.by_chosen + y.by_chosen, x.by_rejected + y.by_rejected};
}
DPO_HOST_DEVICE Dual operator-(const Dual& x, const Dual& y) { return x + -y; }
DPO_HOST_DEVICE Dual operator*(const Dual& x, const Dual& y) {
  return x.through(x.value * y.value, y.value) + y.through(0, x.value);
}
DPO_HOST_DEVICE Dual operator/(const Dual& x, double divisor) { return x.through(x.value / divisor, 1 / divisor); }

DPO_HOST_DEVICE Dual square(const Dual& x) { return x * x; }
DPO_HOST_DEVICE Dual exponential(const Dual& x) { return x.through(exp(x.value), exp(x.value)); }
DPO_HOST_DEVICE Dual logistic(const Dual& x) {
  const double result = 1 / (1 + exp(-x.value));
  return x.through(result, result * (1 - result));
}
DPO_HOST_DEVICE Dual log_logistic(const Dual& x) {
  return x.through(fmin(x.value, 0.0) - log1p(exp(-fabs(x.value))), 1 / (1 + exp(x.value)));
}

}  // namespace dpo::math
