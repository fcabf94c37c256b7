// The mixers as sampling runs them, against the portable ones.

#include <gtest/gtest.h>

#include <numeric>
#include <string>

#include "tests/kernels/attention_problem.hpp"
#include "tests/kernels/deltanet_problem.hpp"

namespace dpo::test {
namespace {

struct Family {
  const char* name;
  AttentionSpec spec;
};

void PrintTo(const Family& given, std::ostream* out) { *out << given.name; }

/// Out and lse of the rows that have queries. The others must stay as they were.
std::array<std::vector<float>, 2> decode(Workbench& bench, const AttentionShape& shape,
                                         const std::vector<ExampleLengths>& examples) {
  const AttentionProblem problem(bench, shape, examples, Queries::as_in_sampling);
  const Tensor nans = bench.upload(DType::uint8, std::vector<std::uint8_t>(problem.workspace.bytes(), 0xFF));
  bench.on.copy(problem.workspace, nans, Stream::compute);
  const Tensor written[] = {problem.call.out, problem.call.lse};
  const std::vector<float> before[] = {bench.floats(written[0]), bench.floats(written[1])};
  problem.attention->forward(problem.call);
  std::array<std::vector<float>, 2> results;
  for (int i = 0; i < 2; ++i) {
    std::vector<float> after = bench.floats(written[i]);
    for (const Segment& segment : problem.segments) {
      const std::int64_t first = segment.first_query * written[i].columns, count = segment.queries * written[i].columns;
      std::copy_n(after.begin() + first, count, std::back_inserter(results.at(i)));
      std::copy_n(before[i].begin() + first, count, after.begin() + first);
    }
    EXPECT_TRUE(after == before[i]);
  }
  return results;
}

class GpuDecoding : public testing::TestWithParam<Family> {};

TEST_P(GpuDecoding, AgreesWithPortableAndWithItself) {
  if (std::string why_none; visible_gpus(why_none).empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
  const auto cpu = make_portable_backend(2), gpu = make_cuda_backend(0);
  const std::vector<ExampleLengths> one_chat = {{0, {1}}, {1700, {40}}};
  const std::vector<ExampleLengths> mixed = {
      {37, {1, 1, 1}}, {700, {300, 1, 64, 65, 129}}, {0, {257, 1}}, {1, {2}}, {90, std::vector<std::int32_t>(19, 7)}};
  const std::vector<ExampleLengths> more_than_a_launch(450, {2, {3}});
  for (const auto& examples : {one_chat, mixed, more_than_a_launch}) {
    const auto run = [&](Backend& backend, DType type, AttentionKernel kernel) {
      Workbench bench(backend, type);
      return decode(bench, {.spec = GetParam().spec, .kernel = kernel}, examples);
    };
    const auto wanted = run(*cpu, DType::float32, AttentionKernel::portable);
    const auto got = run(*gpu, DType::bfloat16, AttentionKernel::builtin);
    EXPECT_LT(relative_error(got[0], wanted[0]), 0x1p-8) << examples.size();
    EXPECT_LT(relative_error(got[1], wanted[1]), GetParam().spec.softcap == 0 ? 2e-5 : 0x1p-11) << examples.size();
    EXPECT_TRUE(run(*gpu, DType::bfloat16, AttentionKernel::builtin) == got);
  }
}

INSTANTIATE_TEST_SUITE_P(
    Real, GpuDecoding,
    testing::Values(Family{"llama", {8, 2, 128, 128, 0, 0.088F}}, Family{"qwen2", {14, 2, 64, 64, 0, 0.125F}},
                    Family{"phi3", {2, 2, 96, 96, 200, 0.1F}}, Family{"gpt_oss", {16, 2, 64, 64, 128, 0.125F, 0, true}},
                    Family{"deepseek", {2, 2, 192, 128, 0, 0.072F}},
                    Family{"gemma2", {4, 2, 256, 256, 300, 0.0625F, 5}}, Family{"gemma4", {4, 1, 512, 512, 0, 0.044F}},
                    Family{"more_heads_than_rows", {40, 2, 16, 8, 0, 0.25F, 0, true}}),
    [](const auto& named) { return named.param.name; });

/// In two calls: the prefix and the first rows of its completions, and then the rest of those.
std::vector<float> advance_in_two_calls(const DeltaNetProblem& problem) {
  Workbench& bench = problem.bench;
  const Tensor states = bench.random(DType::float32, std::ssize(problem.segments), problem.spec.kept_floats());
  for (const bool is_first : {true, false}) {
    std::vector<Segment> segments = problem.segments;
    std::vector<std::int32_t> slots;
    for (std::int32_t index = 0; index < std::ssize(segments); ++index) {
      Segment& segment = segments[index];
      const std::int32_t early = segment.prefix < 0 ? segment.keys : 1;
      segment.first_query = segment.first_key + (is_first ? 0 : early);
      segment.queries = is_first ? early : segment.keys - early;
      slots.insert(slots.end(), {is_first ? segment.prefix : index, index});
    }
    Convolution convolution = problem.convolution();
    DeltaRuleInputs inputs = problem.rule(problem.convolved);
    convolution.segments = inputs.segments = {segments, bench.upload(DType::int32, segments, kSegmentColumns)};
    problem.net->advance(convolution, problem.convolved, inputs, {states, bench.upload(DType::int32, slots, 2)},
                         problem.out);
  }
  return bench.floats(problem.out);
}

void check_advance(Backend& backend, DType type, bool is_gpu, double tolerance) {
  const auto cpu = make_portable_backend(1);
  const std::vector<Segment> segments = pack_examples({{21, 5, 1}, {1, 2}, {3}});
  for (const DeltaNetSpec spec : {DeltaNetSpec{2, 4, 128, 32, 4}, DeltaNetSpec{1, 3, 24, 8, 3}}) {
    Workbench bench(backend, type), oracle(*cpu, DType::float32);
    const DeltaNetProblem whole(oracle, spec, segments, false);
    whole.net->convolve(whole.convolution(), whole.convolved);
    whole.net->delta_rule(whole.rule(whole.convolved), whole.out);
    EXPECT_LT(relative_error(advance_in_two_calls({bench, spec, segments, is_gpu}), oracle.floats(whole.out)),
              tolerance);
  }
}

TEST(Advance, EqualsTheWholeSequence) { check_advance(*make_portable_backend(1), DType::float32, false, 2e-5); }

TEST(GpuAdvance, EqualsTheWholeSequence) {
  if (std::string why_none; visible_gpus(why_none).empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
  const auto cpu = make_portable_backend(1), gpu = make_cuda_backend(0);
  check_advance(*gpu, DType::float32, true, 2e-5);
  check_advance(*gpu, DType::bfloat16, true, 0x1p-7);  // q, k, v and the result are each rounded
}

}  // namespace
}  // namespace dpo::test
