#pragma once

#include <cstdint>

// One binary serves every x86-64, so the inner loops come in two widths. Clang cannot clone a template.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__CUDACC__)
#define DPO_WIDEST_VECTORS __attribute__((target_clones("avx2", "default"), flatten))
#else
#define DPO_WIDEST_VECTORS
#endif

namespace dpo::portable {

/// Sums over a row of e^gap, where a gap is a value less the row's largest.
struct Exponentials {
  float largest = 0;
  double sum = 0, squares = 0;
  double times_gaps = 0, gaps = 0;
};

/// Replaces each value with e^gap.
Exponentials exponentiate(float* values, std::int64_t count);
/// Replaces the values with their softmax, and returns the log of what it divided e^value by.
float softmax(float* values, std::int64_t count);

}  // namespace dpo::portable
