#pragma once

// The steps around an exchange of tokens between ranks. ExpertKernels documents each.

#include "kernels/experts.hpp"
#include "kernels/math/activations.hpp"

namespace dpo::math {

struct KeepChoices {
  Routing to, from;
  std::int64_t first, end;

  DPO_HOST_DEVICE void operator()(std::int64_t token, std::int64_t k) const {
    const std::int32_t expert = token < from.choices.rows ? from.choices.row<std::int32_t>(token)[k] : -1;
    const bool is_kept = expert >= first && expert < end;
    to.choices.row<std::int32_t>(token)[k] = is_kept ? expert : -1;
    to.weights.row<float>(token)[k] = is_kept ? from.weights.row<float>(token)[k] : 0;
  }
};

template <typename T, int Width>
struct AddRuns {
  Tensor out, input;
  std::int64_t run_rows;
  Tensor addend;

  DPO_HOST_DEVICE void operator()(std::int64_t row, std::int64_t run) const {
    auto sum = addend.data ? load<Width>(addend.row<T>(row) + run * Width) : Floats<Width>{};
    for (std::int64_t source = row; source < input.rows; source += run_rows) {
      const auto values = load<Width>(input.row<T>(source) + run * Width);
      for (int i = 0; i < Width; ++i) sum.at[i] += values.at[i];
    }
    store(out.row<T>(row) + run * Width, sum);
  }
};

}  // namespace dpo::math
