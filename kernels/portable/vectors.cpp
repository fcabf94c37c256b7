#include "kernels/portable/vectors.hpp"

#include <cmath>

#include "kernels/math/exponential.hpp"

namespace dpo::portable {
namespace {

float largest_of(const float* values, std::int64_t count) {
  float largest = values[0];
#pragma omp simd reduction(max : largest)
  for (std::int64_t i = 0; i < count; ++i) largest = values[i] > largest ? values[i] : largest;
  return largest;
}

}  // namespace

DPO_WIDEST_VECTORS Exponentials exponentiate(float* values, std::int64_t count) {
  const float largest = largest_of(values, count);
  double sum = 0, squares = 0, times_gaps = 0, gaps = 0;
#pragma omp simd reduction(+ : sum, squares, times_gaps, gaps)
  for (std::int64_t i = 0; i < count; ++i) {
    const float gap = values[i] - largest;
    const float weight = values[i] = math::exponential(gap);
    sum += weight;
    squares += weight * weight;
    times_gaps += weight * gap;
    gaps += gap;
  }
  return {largest, sum, squares, times_gaps, gaps};
}

DPO_WIDEST_VECTORS float softmax(float* values, std::int64_t count) {
  const float largest = largest_of(values, count);
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) sum += values[i] = math::exponential(values[i] - largest);
  const float inverse = 1 / sum;
  for (std::int64_t i = 0; i < count; ++i) values[i] *= inverse;
  return largest + std::log(sum);
}

}  // namespace dpo::portable
