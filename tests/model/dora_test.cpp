// A linear module with DoRA against PEFT's formula, written out. No golden case can have dropout, whose masks differ.

#include <gtest/gtest.h>

#include <array>

#include "kernels/math/hash.hpp"
#include "src/model/linear.hpp"
#include "tests/kernels/workbench.hpp"

namespace dpo::test {
namespace {

constexpr std::int64_t kTokens = 9, kInputs = 24, kOutputs = 32, kSpare = 64;
// Of different ranks and scales, with rows between them that have no adapter.
constexpr std::array kParts = {AdaptedProjection{0, 12, 3, 2}, AdaptedProjection{20, 12, 2, 0.5F}};
constexpr std::int64_t kRanks = 5, kValuesOfB = 60, kAdaptedRows = 24;

using Floats = std::vector<float>;

void check(Backend& backend, DType type, float probability, double tolerance) {
  Workbench bench(backend, type);
  const Tensor x = bench.values(kTokens, kInputs, kSpare), dy = bench.values(kTokens, kOutputs, kSpare);
  const Tensor addend = bench.values(kTokens, kOutputs);
  const ModuleTensors weights{.weight = bench.random(type, kOutputs + kSpare, kInputs, kSpare, 0.2F).top(kOutputs),
                              .bias = bench.values(kOutputs),
                              .lora_a = bench.random(type, kRanks, kInputs, 0, 0.2F),
                              .lora_b = bench.random(type, kValuesOfB, 1, 0, 0.2F),
                              .magnitudes = bench.random(DType::float32, kAdaptedRows)};
  const ModuleTensors gradients{.lora_a = bench.zeros(DType::float32, kRanks, kInputs),
                                .lora_b = bench.zeros(DType::float32, kValuesOfB),
                                .magnitudes = bench.zeros(DType::float32, kAdaptedRows)};
  const Tensor keys = bench.upload(DType::int32, std::vector<std::int32_t>{1, 2, 3, 4, 5, 6, 7, 8, 9});
  std::optional<LoraDropout> dropout;
  if (probability > 0) dropout = {{keys, 1, probability}, bench.zeros(type, kTokens, kInputs)};
  const auto take = [&](Arena& arena) {
    return take_dora_buffers(arena, arena, {linear_module({{"all", kOutputs}}, kInputs, true)},
                             {.type = type,
                              .lora_columns = kSpare,
                              .chunk = {.tokens = kTokens},
                              .has_backward = true,
                              .has_dropout = true});
  };
  Arena counting;
  take(counting);
  Arena arena(backend, counting.footprint());
  const Linear linear(backend, weights, {kParts.begin(), kParts.end()}, 0, {}, take(arena).data());
  const Tensor y = bench.zeros(type, kTokens, kOutputs), dx = bench.zeros(type, kTokens, kInputs);
  linear.forward(x, y, addend, dropout);
  linear.backward(x, dy, dx, gradients, dropout);

  const Floats xs = bench.floats(x), dys = bench.floats(dy), w = bench.floats(weights.weight),
               a = bench.floats(weights.lora_a), b = bench.floats(weights.lora_b), m = bench.floats(weights.magnitudes),
               bias = bench.floats(weights.bias);
  Floats ys = bench.floats(addend), dxs(xs.size()), da(a.size()), db(b.size()), dm(m.size());
  for (std::int64_t t = 0; t < kTokens; ++t) {
    for (std::int64_t j = 0; j < kOutputs; ++j) {
      ys[t * kOutputs + j] += bias[j];
      for (std::int64_t i = 0; i < kInputs; ++i) {
        ys[t * kOutputs + j] += xs[t * kInputs + i] * w[j * kInputs + i];
        dxs[t * kInputs + i] += dys[t * kOutputs + j] * w[j * kInputs + i];
      }
    }
  }
  std::int64_t first_rank = 0, row_of_b = 0, magnitude = 0, index = 0;
  for (const AdaptedProjection& part : kParts) {
    const Tensor masks = bench.zeros(DType::float32, kTokens, kInputs);
    backend.drop(masks, bench.upload(DType::float32, Floats(xs.size(), 1), kInputs), {},
                 {keys, math::hash(1, index++), probability});
    const Floats mask = bench.floats(masks);
    for (std::int64_t j = part.first_output; j < part.first_output + part.outputs; ++j) {
      Floats v(&w[j * kInputs], &w[j * kInputs] + kInputs);  // the row of W + scale B A
      float square = 0;
      for (std::int64_t i = 0; i < kInputs; ++i) {
        for (std::int64_t k = 0; k < part.rank; ++k)
          v[i] += part.scale * b[row_of_b + k] * a[(first_rank + k) * kInputs + i];
        square += v[i] * v[i];
      }
      const float norm = std::sqrt(square), gain = m[magnitude] / norm;
      for (std::int64_t at = 0; at < kTokens * kInputs; ++at) {
        const std::int64_t i = at % kInputs, output = at / kInputs * kOutputs + j;
        const float dropped = mask[at] * xs[at], change = gain * v[i] - w[j * kInputs + i];
        ys[output] += dropped * change;
        dxs[at] += dys[output] * mask[at] * change;
        dm[magnitude] += dys[output] * dropped * v[i] / norm;
        for (std::int64_t k = 0; k < part.rank; ++k) {
          const float dv = dys[output] * dropped * gain * part.scale;
          da[(first_rank + k) * kInputs + i] += dv * b[row_of_b + k];
          db[row_of_b + k] += dv * a[(first_rank + k) * kInputs + i];
        }
      }
      row_of_b += part.rank;
      ++magnitude;
    }
    first_rank += part.rank;
  }
  EXPECT_LT(relative_error(bench.floats(y), ys), tolerance);
  EXPECT_LT(relative_error(bench.floats(dx), dxs), tolerance);
  EXPECT_LT(relative_error(bench.floats(gradients.lora_a), da), tolerance);
  EXPECT_LT(relative_error(bench.floats(gradients.lora_b), db), tolerance);
  EXPECT_LT(relative_error(bench.floats(gradients.magnitudes), dm), tolerance);
}

TEST(DoraLinear, FollowsPeftsFormula) {
  for (const float probability : {0.0F, 0.3F}) check(*make_portable_backend(1), DType::float32, probability, 1e-5);
}

TEST(DoraLinear, FollowsPeftsFormulaOnAGpu) {
  if (std::string why_none; visible_gpus(why_none).empty()) GTEST_SKIP() << why_none;
  for (const float probability : {0.0F, 0.3F}) {
    check(*make_cuda_backend(0), DType::float32, probability, 1e-5);
    check(*make_cuda_backend(0), DType::bfloat16, probability, 2e-2);  // a few roundings to 8 bits
  }
}

}  // namespace
}  // namespace dpo::test
