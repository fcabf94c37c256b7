#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/kernels/deltanet_problem.hpp"

namespace dpo::test {
namespace {

using Examples = std::vector<std::vector<int>>;
using Results = std::map<std::string, std::vector<float>>;
constexpr DType kFloat = DType::float32;
constexpr DeltaNetSpec kSmall{
    .key_heads = 2, .value_heads = 4, .key_size = 8, .value_size = 16, .convolution_width = 4};
/// Prefixes and completions shorter than the convolution, no prefix, and a prefix whose last chunk is one row.
const Examples kAwkward = {{5, 7, 2}, {1, 1, 4, 3}, {6}, {65, 3, 66}, {2, 5}};

float& at(const Tensor& tensor, std::int64_t row, std::int64_t column = 0) { return tensor.row<float>(row)[column]; }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// The rows of a segment's whole sequence.
std::vector<int> rows_of(const DeltaNetProblem& problem, const Segment& segment) {
  std::vector<int> rows;
  for (const Segment& part : {segment.prefix < 0 ? Segment{} : problem.segments[segment.prefix], segment}) {
    for (int i = 0; i < part.keys; ++i) rows.push_back(part.first_key + i);
  }
  return rows;
}

/// The convolution and the delta rule from their definitions, in double, on one sequence that shares nothing.
class Definition {
 public:
  Definition(const DeltaNetProblem& problem, std::vector<int> rows) : problem_(problem), rows_(std::move(rows)) {}

  void write_head(std::int64_t head, const Tensor& out) const {
    const DeltaNetSpec& spec = problem_.spec;
    const std::int64_t key = head / spec.group() * spec.key_size, value = head * spec.value_size;
    std::vector<std::vector<double>> columns(spec.value_size, std::vector<double>(spec.key_size));
    for (int token = 0; token < std::ssize(rows_); ++token) {
      const int row = rows_[token];
      const std::vector<double> q = unit_vector(token, key), k = unit_vector(token, problem_.keys() + key);
      const double step = std::log1p(std::exp(double{at(problem_.ab, row, head)} + at(problem_.dt_bias, head)));
      const double decay = std::exp(-std::exp(double{at(problem_.a_log, head)}) * step);
      const double beta = sigmoid(at(problem_.ab, row, spec.value_heads + head));
      for (int j = 0; j < spec.value_size; ++j) {
        double error = convolved(token, 2 * problem_.keys() + value + j), result = 0;
        for (int i = 0; i < spec.key_size; ++i) error -= (columns[j][i] *= decay) * k[i];
        for (int i = 0; i < spec.key_size; ++i) result += (columns[j][i] += beta * k[i] * error) * q[i];
        at(out, row, value + j) = static_cast<float>(result / std::sqrt(spec.key_size));
      }
    }
  }

 private:
  [[nodiscard]] double convolved(int token, std::int64_t channel) const {
    const std::int64_t width = problem_.spec.convolution_width;
    double sum = 0;
    for (int back = 0; back < width && back <= token; ++back) {
      sum += double{at(problem_.weight, channel, width - 1 - back)} * at(problem_.qkv, rows_[token - back], channel);
    }
    return sum * sigmoid(sum);
  }
  [[nodiscard]] std::vector<double> unit_vector(int token, std::int64_t first) const {
    std::vector<double> vector(problem_.spec.key_size);
    double squares = 1e-6;
    for (int i = 0; i < std::ssize(vector); ++i) squares += std::pow(vector[i] = convolved(token, first + i), 2);
    for (double& element : vector) element /= std::sqrt(squares);
    return vector;
  }

  const DeltaNetProblem& problem_;
  std::vector<int> rows_;
};

void convolve_and_apply_rule(const DeltaNetProblem& problem) {
  problem.net->convolve(problem.convolution(), problem.convolved);
  problem.net->delta_rule(problem.rule(problem.convolved), problem.out);
}

TEST(DeltaNet, ASharedPrefixGivesWhatWholeSequencesDo) {
  const auto cpu = make_portable_backend(2);
  for (const int width : {4, 2}) {
    Workbench bench(*cpu, kFloat);
    DeltaNetSpec spec = kSmall;
    spec.convolution_width = width;
    const DeltaNetProblem problem(bench, spec, pack_examples(kAwkward, 1), false);
    const Tensor wanted = bench.upload(kFloat, bench.floats(problem.out), problem.out.columns);  // with the gaps
    for (const Segment& segment : problem.segments) {
      const Definition definition(problem, rows_of(problem, segment));
      for (int head = 0; head < spec.value_heads; ++head) definition.write_head(head, wanted);
    }
    convolve_and_apply_rule(problem);
    EXPECT_LT(relative_error(bench.floats(problem.out), bench.floats(wanted)), 1e-6) << "width " << width;
  }
}

TEST(DeltaNet, GradientsMatchFiniteDifferences) {
  const auto cpu = make_portable_backend(2);
  for (const int width : {4, 3}) {
    Workbench bench(*cpu, kFloat);
    DeltaNetSpec spec = kSmall;
    spec.convolution_width = width;
    const DeltaNetProblem problem(bench, spec, pack_examples(kAwkward), false, 1);
    const auto forward = [&] {
      convolve_and_apply_rule(problem);
      return bench.floats(problem.out);
    };
    forward();
    for (const Tensor& sums : {problem.d_weight, problem.d_a_log, problem.d_dt_bias}) cpu->zero(sums, Stream::compute);
    for (int time = 0; time < 2; ++time) {  // the weights' gradients add up, and the others do not
      problem.net->delta_rule_backward(problem.rule(problem.convolved), problem.gradients(problem.d_convolved));
      problem.net->convolve_backward(problem.convolution(), problem.d_convolved, problem.d_qkv, problem.d_weight);
    }

    // Along the gradient, and along a random direction, which shows a part that is missing from it.
    const auto check = [&](const std::string& name, const Tensor& input, const Tensor& gradient, double times) {
      const std::vector<float> start = bench.floats(input), derivatives = bench.floats(gradient),
                               weights = bench.floats(problem.d_out);
      double length = 0;
      for (const float derivative : derivatives) length += std::pow(derivative / times, 2);
      for (const std::vector<float>& direction : {derivatives, bench.floats(bench.values(input.elements()))}) {
        double squares = 0, wanted = 0, got = 0;
        for (const float element : direction) squares += double{element} * element;
        const double step = 0.01 / std::sqrt(squares);
        const auto moved = [&](double by) {
          for (std::int64_t i = 0; i < input.elements(); ++i) {
            at(input, i / input.columns, i % input.columns) = static_cast<float>(start[i] + by * direction[i]);
          }
          return by == 0 ? std::vector<float>{} : forward();
        };
        const std::vector<float> up = moved(step), down = moved(-step);
        moved(0);
        for (std::size_t i = 0; i < up.size(); ++i) wanted += (double{up[i]} - down[i]) * weights[i] / 0.02;
        for (std::size_t i = 0; i < derivatives.size(); ++i)
          got += derivatives[i] / times * direction[i] / std::sqrt(squares);
        EXPECT_NEAR(got, wanted, 1e-3 * std::sqrt(length) + 1e-4) << name << ", width " << width;
      }
    };
    for (const Segment& segment : problem.segments) {
      const auto rows = [&](const Tensor& all) { return all.row_range(segment.first_key, segment.keys); };
      check("qkv from row " + std::to_string(segment.first_key), rows(problem.qkv), rows(problem.d_qkv), 1);
    }
    check("a", problem.a_of(problem.ab), problem.a_of(problem.d_ab), 1);
    check("b", problem.b_of(problem.ab), problem.b_of(problem.d_ab), 1);
    check("weight", problem.weight, problem.d_weight, 2);
    check("a_log", problem.a_log, problem.d_a_log, 2);
    check("dt_bias", problem.dt_bias, problem.d_dt_bias, 2);
  }
}

/// Runs each operation on the problem's own inputs, which are exact in either type.
Results run_each(const DeltaNetProblem& problem) {
  Workbench& bench = problem.bench;
  DeltaNet& net = *problem.net;
  Results results;
  net.convolve(problem.convolution(), problem.convolved);
  net.convolve_backward(problem.convolution(), problem.d_convolved, problem.d_qkv, problem.d_weight);
  results["convolved"] = bench.floats(problem.convolved);
  results["d_input"] = bench.floats(problem.d_qkv);
  results["d_weight"] = bench.floats(problem.d_weight);

  // Zeros, so that rows between the segments do not thin out an error.
  for (const Tensor& result : {problem.out, problem.d_qkv, problem.d_ab, problem.d_a_log, problem.d_dt_bias}) {
    bench.on.zero(result, Stream::compute);
  }
  const DeltaRuleGradients gradients = problem.gradients(problem.d_qkv);
  net.delta_rule_backward(problem.rule(problem.qkv), gradients);
  net.delta_rule(problem.rule(problem.qkv), problem.out);
  const std::map<std::string, Tensor> of_rule = {{"out", problem.out},           {"d_q", gradients.d_q},
                                                 {"d_k", gradients.d_k},         {"d_v", gradients.d_v},
                                                 {"d_a", gradients.d_a},         {"d_b", gradients.d_b},
                                                 {"d_a_log", gradients.d_a_log}, {"d_dt_bias", gradients.d_dt_bias}};
  for (const auto& [name, tensor] : of_rule) results["rule " + name] = bench.floats(tensor);

  const std::vector<float> a = bench.floats(problem.a_of(problem.ab)), bias = bench.floats(problem.dt_bias);
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double x = a[i] + bias[i % bias.size()];
    results["rule g d_g"].push_back(static_cast<float>(results["rule d_a"][i] * std::log1p(std::exp(x)) / sigmoid(x)));
  }
  return results;
}

TEST(DeltaNet, ThreadsDoNotChangeTheBits) {
  const auto run = [](int threads) {
    const auto cpu = make_portable_backend(threads);
    Workbench bench(*cpu, kFloat);
    return run_each(DeltaNetProblem(bench, kSmall, pack_examples(kAwkward), false, threads));
  };
  EXPECT_TRUE(run(1) == run(3));
}

TEST(DeltaNet, RefusesACallBeyondItsShape) {
  const auto cpu = make_portable_backend(1);
  Workbench bench(*cpu, kFloat);
  DeltaNetProblem problem(bench, kSmall, pack_examples({{3, 4}}), false);
  ++problem.segments.back().keys;
  EXPECT_THROW(convolve_and_apply_rule(problem), std::logic_error);
}

/// Goes forward and back through a sequence whose runs end at `ends`.
Results run_in_runs(Workbench bench, const DeltaNetSpec& spec, bool is_gpu, const std::vector<int>& ends) {
  DeltaNetProblem problem(bench, spec, pack_examples({{ends.back()}}), is_gpu);
  const Tensor states = bench.zeros(kFloat, std::ssize(ends) + 1, spec.kept_floats());
  const Tensor d_states = bench.zeros(kFloat, states.rows, states.columns);
  const auto take = [&](std::int64_t run) {
    const int first = run == 0 ? 0 : ends[run - 1];
    problem.segments = {{0, 0, first, ends[run] - first}};
    problem.on_device = bench.upload(DType::int32, problem.segments, kSegmentColumns);
    if (ends.size() > 1) problem.carry = {.before = states.row<float>(run)};
  };
  for (std::int64_t run = 0; run < std::ssize(ends); ++run) {
    take(run);
    problem.carry.after = states.row<float>(run + 1);
    convolve_and_apply_rule(problem);
  }
  for (std::int64_t run = std::ssize(ends); run-- > 0;) {
    take(run);
    problem.carry = {problem.carry.before, nullptr, d_states.row<float>(run + 1), d_states.row<float>(run)};
    problem.net->delta_rule_backward(problem.rule(problem.convolved), problem.gradients(problem.d_convolved));
    problem.net->convolve_backward(problem.convolution(), problem.d_convolved, problem.d_qkv, problem.d_weight);
  }
  return {{"out", bench.floats(problem.out)},
          {"d_qkv", bench.floats(problem.d_qkv)},
          {"d_ab", bench.floats(problem.d_ab)},
          {"d_weight", bench.floats(problem.d_weight)}};
}

void expect_runs_to_equal_the_whole(Backend& backend, DType type, const DeltaNetSpec& spec, bool is_gpu, double error) {
  const Results whole = run_in_runs({backend, type}, spec, is_gpu, {150});
  for (const auto& [name, values] : run_in_runs({backend, type}, spec, is_gpu, {70, 71, 73, 138, 150}))
    EXPECT_LT(relative_error(values, whole.at(name)), error) << name;
}

TEST(DeltaNet, ACarryJoinsRunsIntoOneSequence) {
  expect_runs_to_equal_the_whole(*make_portable_backend(1), kFloat, kSmall, false, 1e-5);
}

TEST(GpuDeltaNetCarry, JoinsRunsIntoOneSequence) {
  if (std::string why_none; visible_gpus(why_none).empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
  const auto gpu = make_cuda_backend(0);
  expect_runs_to_equal_the_whole(*gpu, kFloat, kSmall, true, 2e-5);
  for (const std::int64_t key_size : {64, 128})  // their chunks start elsewhere, so they round differently
    expect_runs_to_equal_the_whole(*gpu, DType::bfloat16, {2, 4, key_size, 128, 4}, true, 0x1p-5);
}

/// The state after a run and the gradient before it, from the run's summaries and from its carry.
void expect_summaries_to_give_the_carry(Backend& backend, DType type, const DeltaNetSpec& spec, bool is_gpu,
                                        double error) {
  Workbench bench(backend, type);
  DeltaNetProblem problem(bench, spec, pack_examples({{70}}), is_gpu);
  const auto state = [&] { return bench.random(kFloat, spec.state_floats()); };
  const Tensor before = state(), after = state(), d_after = state(), d_before = state();
  DeltaRuleInputs inputs = problem.rule(problem.qkv);
  inputs.segments.carry = {.before = before.row<float>(), .after = after.row<float>()};
  problem.net->delta_rule(inputs, problem.out);
  inputs.segments.carry = {before.row<float>(), nullptr, d_after.row<float>(), d_before.row<float>()};
  problem.net->delta_rule_backward(inputs, problem.gradients(problem.d_qkv));

  const Tensor summary = bench.random(kFloat, spec.summary_floats()), end = summary.top(spec.state_floats());
  const auto expect_to_follow = [&](const Tensor& start, const Tensor& wanted) {
    EXPECT_GT(relative_error(bench.floats(end), bench.floats(wanted)), 4 * error) << "the start must matter";
    problem.net->follow(summary, start, Stream::compute);
    EXPECT_LT(relative_error(bench.floats(end), bench.floats(wanted)), error)
        << spec.key_size << " x " << spec.value_size;
  };
  problem.net->summarize(problem.rule(problem.qkv), summary);
  expect_to_follow(before, after);
  problem.net->summarize_backward(problem.rule(problem.qkv), problem.gradients(problem.d_qkv), summary);
  expect_to_follow(d_after, d_before);
}

const std::vector<DeltaNetSpec> kSummarized = {
    {2, 4, 128, 128, 4}, {1, 3, 128, 64, 4}, {2, 2, 64, 128, 4}, {1, 2, 56, 24, 4}};

TEST(DeltaNet, ASummaryGivesWhatARunMakesOfAnyState) {
  for (const DeltaNetSpec& spec : kSummarized)
    expect_summaries_to_give_the_carry(*make_portable_backend(2), kFloat, spec, false, 1e-5);
}

TEST(GpuDeltaNetCarry, ASummaryGivesWhatARunMakesOfAnyState) {
  if (std::string why_none; visible_gpus(why_none).empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
  const auto cpu = make_portable_backend(1), gpu = make_cuda_backend(0);
  for (const DeltaNetSpec& spec : kSummarized) {
    expect_summaries_to_give_the_carry(*gpu, kFloat, spec, true, 2e-5);
    expect_summaries_to_give_the_carry(*gpu, DType::bfloat16, spec, true, 0x1p-6);
  }
}

struct GpuCase {
  std::string name;
  DeltaNetSpec spec;
  Examples examples;
  std::function<void(DeltaNetProblem&)> change = [](DeltaNetProblem& /*problem*/) {};
};

/// Rounded to bf16 in either type.
void set(DeltaNetProblem& problem, const Tensor& tensor, const std::function<float(int, int, float)>& value) {
  Workbench& bench = problem.bench;
  std::vector<float> values = bench.floats(tensor);
  const auto columns = static_cast<int>(tensor.columns);
  for (int i = 0; i < std::ssize(values); ++i) values[i] = value(i / columns, i % columns, values[i]);
  const Tensor rounded = bench.zeros(DType::bfloat16, tensor.rows, columns);
  bench.on.convert(rounded, bench.upload(kFloat, values, columns));
  bench.on.convert(tensor, rounded);
}

/// As after SiLU: all keys lean the same way, so that a chunk's tokens depend strongly on each other.
void align_keys(DeltaNetProblem& problem) {
  set(problem, problem.k_of(problem.qkv), [](int /*row*/, int /*column*/, float value) { return 1 + value; });
}

void saturate_gates(DeltaNetProblem& problem) {
  set(problem, problem.ab, [](int row, int /*column*/, float value) { return row % 7 == 3 ? 50 * value : value; });
  set(problem, problem.qkv, [](int row, int /*column*/, float value) { return row % 11 == 5 ? 0 : value; });
}

/// The gradients of a_log and dt_bias are a few sums over all tokens, which may cancel by chance. So their errors are
/// measured against their terms, where those are larger.
double error_of(const std::string& name, const std::vector<float>& got, const Results& wanted) {
  const std::map<std::string, std::string> terms = {{"rule d_a_log", "rule g d_g"}, {"rule d_dt_bias", "rule d_a"}};
  const auto length = [&](const std::string& of) {
    return std::sqrt(std::inner_product(wanted.at(of).begin(), wanted.at(of).end(), wanted.at(of).begin(), 0.0));
  };
  const double error = relative_error(got, wanted.at(name));
  return terms.contains(name) ? error * std::min(1.0, length(name) / length(terms.at(name))) : error;
}

class GpuDeltaNet : public testing::TestWithParam<GpuCase> {};

TEST_P(GpuDeltaNet, AgreesWithPortableAndWithItself) {
  if (std::string why_none; visible_gpus(why_none).empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
  const auto cpu = make_portable_backend(2), gpu = make_cuda_backend(0);
  const auto run = [&](Backend& backend, DType type) {
    Workbench bench(backend, type);
    DeltaNetProblem problem(bench, GetParam().spec, pack_examples(GetParam().examples, 1), &backend == gpu.get());
    GetParam().change(problem);
    return run_each(problem);
  };
  const Results wanted = run(*cpu, kFloat);
  for (const DType type : {kFloat, DType::bfloat16}) {
    const Results got = run(*gpu, type);
    for (const auto& [name, values] : got) {
      // A bf16 result is off by 2^-9 at most for each rounding on its way. The chunked rule has about eight.
      const double in_bf16 = name.starts_with("rule") ? 0x1p-6 : 0x1p-8;
      const double error = error_of(name, values, wanted);
      EXPECT_LT(error, type == kFloat ? 2e-5 : in_bf16) << name << (type == kFloat ? " in float32" : " in bf16");
      RecordProperty(name + (type == kFloat ? " in float32" : " in bf16"), testing::PrintToString(error));
    }
    if (type != kFloat) {
      EXPECT_TRUE(run(*gpu, type) == got);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Cases, GpuDeltaNet,
    testing::Values(GpuCase{"HeadsOf128", {2, 4, 128, 128, 4}, {{130, 64, 200}, {2, 1, 65}, {77}}},
                    GpuCase{"HeadsOf64", {2, 6, 64, 64, 4}, kAwkward},
                    GpuCase{"AlignedKeys", {1, 3, 128, 64, 3}, {{300, 129}}, align_keys},
                    GpuCase{"SaturatedGates", {2, 2, 64, 128, 4}, {{70, 90, 30}}, saturate_gates},
                    GpuCase{"MoreSegmentsThanOnePassHolds", {3, 3, 64, 64, 4}, Examples(12, {3, 2, 4})},
                    GpuCase{"UnusualHeads", kSmall, kAwkward}),
    [](const auto& named) { return named.param.name; });

}  // namespace
}  // namespace dpo::test
