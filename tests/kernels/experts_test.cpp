#include "kernels/math/experts.hpp"

#include <gtest/gtest.h>

#include <set>
#include <thread>

#include "tests/kernels/experts_problem.hpp"

namespace dpo::test {
namespace {

/// A GPU runs that definition in float32.
TEST(GroupedMatmul, ABlasCallAGroupEqualsTheDefinition) {
  const auto cpu = make_portable_backend(1);
  Workbench bench(*cpu, DType::float32), oracle(*cpu, DType::float32);
  const auto got = grouped_products(bench, kAwkwardGroups, std::bind_front(&Backend::grouped_matmul, cpu.get()));
  const auto wanted = grouped_products(oracle, kAwkwardGroups, [](const GroupedMatmul& product) {
    for (std::int64_t i = 0; i < product.out.elements(); ++i)
      math::GroupedProduct{product}(i / product.out.columns, i % product.out.columns);
  });
  for (std::size_t i = 0; i < got.size(); ++i)
    EXPECT_LT(relative_error(bench.floats(got[i]), oracle.floats(wanted[i])), 1e-6) << "result " << i;
}

/// So many groups, of sizes that go up to `most` and start again.
std::vector<std::int32_t> uneven(int groups, int most) {
  std::vector<std::int32_t> offsets = {0};
  for (int group = 1; group <= groups; ++group) offsets.push_back(offsets.back() + group * 101 % most);
  return offsets;
}

class GpuGroupedMatmul : public testing::TestWithParam<GroupedSizes> {};

TEST_P(GpuGroupedMatmul, BothTwinsAgreeWithPortableAndRepeat) {
  if (std::string why_none; visible_gpus(why_none).empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
  const auto run = [](const std::unique_ptr<Backend>& backend, DType type) {
    Workbench bench(*backend, type);
    std::vector<std::pair<DType, std::vector<float>>> results;
    for (const Tensor& out : grouped_products(bench, GetParam(), std::bind_front(&Backend::grouped_matmul, &bench.on)))
      results.emplace_back(out.type, bench.floats(out));
    return results;
  };
  const auto wanted = run(make_portable_backend(static_cast<int>(std::thread::hardware_concurrency())), DType::float32);
  const auto check = [&](const auto& got, const char* kernel) {
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_LT(relative_error(got[i].second, wanted[i].second), got[i].first == DType::float32 ? 2e-5 : 0x1p-8)
          << "result " << i << " of " << kernel;
    }
  };
  check(run(make_cuda_backend(0), DType::float32), "the definition");
  for (const Twin twin : {Twin::fastest, Twin::sm80}) {
    const auto gpu = make_cuda_backend(0, twin);
    const auto got = run(gpu, DType::bfloat16);
    check(got, twin == Twin::sm80 ? "sm80's" : "the fastest");
    EXPECT_TRUE(run(gpu, DType::bfloat16) == got);
  }
}

INSTANTIATE_TEST_SUITE_P(Sizes, GpuGroupedMatmul,
                         testing::Values(kAwkwardGroups, GroupedSizes{"tiny", {0, 3, 3, 40}, 16, 8, 4},
                                         GroupedSizes{"no_rows", {0, 0, 0}, 64, 64, 8},
                                         GroupedSizes{"one_takes_all", {0, 0, 2500, 2500}, 520, 328, 80},
                                         GroupedSizes{"many", uneven(160, 150), 24, 264, 24},
                                         GroupedSizes{"qwen3_30b", uneven(6, 580), 2048, 1536, 16},
                                         GroupedSizes{"gpt_oss", {0, 128, 577}, 2880, 2880, 8}),
                         [](const auto& named) { return named.param.name; });

TEST(Routing, GivesEachChoiceARowOfItsOwnWhateverTheLogits) {
  constexpr std::int64_t kTokens = 100, kExperts = 12, kTop = 3;
  const auto cpu = make_portable_backend(1);
  Workbench bench(*cpu, DType::float32);
  for (const RouterSpec& spec :
       {RouterSpec{kExperts, kTop},
        RouterSpec{.experts = kExperts, .top_k = kTop, .is_sigmoid = true, .groups = 4, .top_groups = 2}}) {
    const Tensor logits = bench.random(DType::float32, kTokens, kExperts);
    for (std::int64_t token = 0; const float value : {NAN, INFINITY, -INFINITY, 0.0F})
      std::fill_n(logits.row<float>(token++), kExperts, value);
    const Routed routed(bench, spec, logits);
    const auto* offsets = routed.rows.offsets.row<std::int32_t>();
    std::vector<std::int32_t> next(offsets, offsets + kExperts);
    for (std::int64_t token = 0; token < kTokens; ++token) {
      const auto* choices = routed.routing.choices.row<std::int32_t>(token);
      ASSERT_EQ(std::set(choices, choices + kTop).size(), kTop) << "token " << token;
      for (std::int64_t k = 0; k < kTop; ++k)
        EXPECT_EQ(routed.rows.places.row<std::int32_t>(token)[k], next.at(choices[k])++);
    }
    EXPECT_EQ(next, std::vector(offsets + 1, offsets + kExperts + 1));
  }
}

/// So the twin test's steps, which skip without a GPU, at least run.
TEST(ExpertSteps, InBf16RoundTheirFloat32Results) {
  const auto cpu = make_portable_backend(1);
  Workbench bench(*cpu, DType::bfloat16), oracle(*cpu, DType::float32);
  const std::vector<Tensor> got = expert_steps(bench), wanted = expert_steps(oracle);
  for (std::size_t i = 0; i < got.size(); ++i)
    EXPECT_LT(relative_error(bench.floats(got[i]), oracle.floats(wanted[i])), 0x1p-8) << "result " << i;
}

}  // namespace
}  // namespace dpo::test
