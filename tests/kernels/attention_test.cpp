// The portable attention against its definition in float64, and each GPU kernel against the portable one.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <thread>

#include "kernels/errors.hpp"
#include "tests/kernels/attention_problem.hpp"

namespace dpo::test {
namespace {

constexpr DType kFloat = DType::float32;
const int kThreads = static_cast<int>(std::thread::hardware_concurrency());

struct Case {
  const char* name;
  AttentionSpec spec;
  std::vector<ExampleLengths> examples;
  Queries queries = Queries::all;
};

void PrintTo(const Case& given, std::ostream* out) { *out << given.name; }

const std::vector<ExampleLengths> kMixed = {{70, {9, 135}}, {0, {33, 1}}, {1, {2}}, {131, {17, 1, 64}}};

const std::vector<Case> kSmallCases = {
    {"grouped", {4, 2, 8, 8, 0, 0.35F}, kMixed},
    {"window", {3, 1, 8, 8, 20, 0.35F}, kMixed},
    {"window_of_two", {1, 1, 8, 8, 2, 0.35F}, kMixed},
    {"unequal_sizes", {2, 2, 24, 16, 0, 0.2F}, kMixed},
    {"cap", {2, 1, 8, 8, 0, 1, 2}, kMixed},
    {"sinks", {4, 1, 8, 8, 0, 0.35F, 0, true}, kMixed},
    {"last_layer", {2, 1, 8, 8, 0, 0.35F}, kMixed, Queries::of_completions},
    {"fewer_queries_than_keys", {2, 1, 8, 8, 0, 0.35F}, kMixed, Queries::last_three},
    {"all_traits", {2, 1, 16, 8, 75, 0.5F, 3, true}, kMixed, Queries::of_completions}};

const std::vector<ExampleLengths> kLonger = {{700, {300, 1}}, {0, {257}}, {3, {640, 128}}, {64, {20, 64}}};

const std::vector<Case> kRealCases = {
    {"llama", {32, 8, 128, 128, 0, 0.088F}, kLonger},
    {"llama_last_layer", {8, 2, 128, 128, 0, 0.088F}, kLonger, Queries::of_completions},
    {"later_pieces", {8, 2, 128, 128, 0, 0.088F}, kLonger, Queries::last_half},
    {"longer_than_a_slot", {1, 1, 16, 16, 0, 0.25F}, {{16500, {300, 40}}}},
    {"many_completions", {4, 2, 128, 128, 0, 0.088F}, {{200, {190, 200, 180, 150, 7}}, {150, {3}}}},
    {"many_examples", {4, 2, 64, 64, 0, 0.125F}, std::vector<ExampleLengths>(150, {11, {5, 18}})},
    {"qwen2", {14, 2, 64, 64, 0, 0.125F}, kLonger},
    {"phi3", {4, 4, 96, 96, 200, 0.1F}, kLonger},
    {"gpt_oss", {16, 2, 64, 64, 128, 0.125F, 0, true}, kLonger},
    {"deepseek", {4, 4, 192, 128, 0, 0.072F}, kLonger},
    {"gemma2", {4, 2, 256, 256, 300, 0.0625F, 5}, kLonger},
    {"qwen3_5", {8, 2, 256, 256, 0, 0.0625F}, kLonger},
    {"gemma4", {4, 1, 512, 512, 0, 0.044F}, kLonger}};

/// Whether each row is a query, and whether it is a key.
std::pair<std::vector<bool>, std::vector<bool>> used_rows(const AttentionProblem& problem) {
  std::vector<bool> queries(problem.shape.rows), keys(problem.shape.rows);
  for (const Segment& segment : problem.segments) {
    std::fill_n(queries.begin() + segment.first_query, segment.queries, true);
    std::fill_n(keys.begin() + segment.first_key, segment.keys, true);
  }
  return {queries, keys};
}

/// Memory that was lent to other work can hold any bits.
void fill_with_nans(Workbench& bench, const Tensor& tensor) {
  const Tensor nans = bench.upload(DType::uint8, std::vector<std::uint8_t>(tensor.bytes(), 0xFF));
  bench.on.copy(tensor, nans, Stream::compute);
}

/// Of the rows in use, end to end.
struct Results {
  std::vector<float> out, lse, d_q, d_k, d_v, d_sinks;

  bool operator==(const Results&) const = default;
};

/// Runs both passes among NaNs, and checks that they change nothing outside their own rows and columns.
/// The backward is given `out` in place of the forward's, if there is one.
Results run(Workbench& bench, const AttentionProblem& problem, const std::vector<float>& out = {}) {
  const auto rows = used_rows(problem);
  const AttentionGradients& gradients = problem.gradients;
  for (std::int64_t row = 0; row < problem.shape.rows; ++row) {
    if (!rows.first[row]) fill_with_nans(bench, gradients.d_out.row_range(row, 1));
    if (!rows.second[row]) fill_with_nans(bench, problem.qkv.row_range(row, 1));
  }
  for (const Tensor& tensor : {problem.call.out, problem.call.lse, problem.d_qkv, problem.workspace}) {
    fill_with_nans(bench, tensor);
  }
  const auto collect = [&](const Tensor& tensor, const std::vector<bool>& is_used) {
    const std::vector<float> all = bench.floats(tensor);
    std::vector<float> used;
    for (std::int64_t row = 0; row < tensor.rows; ++row) {
      const auto begin = all.begin() + row * tensor.columns, end = begin + tensor.columns;
      if (is_used[row]) {
        used.insert(used.end(), begin, end);
      } else if (!std::all_of(begin, end, [](float value) { return std::isnan(value); })) {
        ADD_FAILURE() << "row " << row << " was written";
        break;
      }
    }
    return used;
  };

  Results results;
  problem.attention->forward(problem.call);
  results.out = collect(problem.call.out, rows.first);
  results.lse = collect(problem.call.lse, rows.first);

  if (!out.empty()) bench.on.convert(problem.call.out, bench.upload(kFloat, out, problem.call.out.columns));
  if (gradients.d_sinks) results.d_sinks = bench.floats(gradients.d_sinks);
  fill_with_nans(bench, problem.workspace);
  problem.attention->backward(problem.call, gradients);
  for (const Tensor& tensor : {problem.call.out, problem.d_qkv}) {
    collect(tensor.column_range(tensor.columns, AttentionProblem::kSpareColumns), std::vector<bool>(tensor.rows));
  }
  results.d_q = collect(gradients.d_q, rows.first);
  results.d_k = collect(gradients.d_k, rows.second);
  results.d_v = collect(gradients.d_v, rows.second);
  if (gradients.d_sinks) {
    const std::vector<float> sums = bench.floats(gradients.d_sinks);
    for (std::size_t head = 0; head < sums.size(); ++head) results.d_sinks[head] = sums[head] - results.d_sinks[head];
  }
  return results;
}

/// Attention as it is defined, one query at a time.
struct Definition {
  Definition(Workbench& bench, const AttentionProblem& problem) : spec(problem.shape.spec), segments(problem.segments) {
    const auto widened = [&](const Tensor& tensor) {
      const std::vector<float> values = tensor ? bench.floats(tensor) : std::vector<float>();
      return std::vector<double>(values.begin(), values.end());
    };
    q = widened(problem.call.q);
    k = widened(problem.call.k);
    v = widened(problem.call.v);
    sinks = widened(problem.call.sinks);
    d_out = widened(problem.gradients.d_out);
    out.resize(d_out.size());
    lse.resize(problem.shape.rows * spec.heads);
  }

  /// Sets out and lse, and returns out . d_out.
  double evaluate() {
    double total = 0;
    for (const Segment& segment : segments) {
      std::vector<std::int64_t> keys;
      for (const Segment& part : {segment.prefix < 0 ? Segment{} : segments[segment.prefix], segment}) {
        for (int key = 0; key < part.keys; ++key) keys.push_back(part.first_key + key);
      }
      for (int query = 0; query < segment.queries; ++query) {
        const std::int64_t end = std::ssize(keys) - segment.queries + query + 1;
        const std::int64_t count = spec.window > 0 ? std::min(spec.window, end) : end;
        for (std::int64_t head = 0; head < spec.heads; ++head) {
          total += attend((segment.first_query + query) * spec.heads + head, {&keys[end - count], std::size_t(count)});
        }
      }
    }
    return total;
  }

  double attend(std::int64_t at, std::span<const std::int64_t> keys) {
    const std::int64_t head = at % spec.heads, kv_head = head / (spec.heads / spec.kv_heads);
    double* result = &out[at * spec.value_size];
    std::fill_n(result, spec.value_size, 0);
    double sum = spec.has_sinks ? std::exp(sinks[head]) : 0;
    for (const std::int64_t row : keys) {
      const double* query = &q[at * spec.key_size];
      const double* key = &k[(row * spec.kv_heads + kv_head) * spec.key_size];
      const double* value = &v[(row * spec.kv_heads + kv_head) * spec.value_size];
      const double score = spec.scale * std::inner_product(query, query + spec.key_size, key, 0.0);
      const double weight = std::exp(spec.softcap > 0 ? spec.softcap * std::tanh(score / spec.softcap) : score);
      for (std::int64_t i = 0; i < spec.value_size; ++i) result[i] += weight * value[i];
      sum += weight;
    }
    for (std::int64_t i = 0; i < spec.value_size; ++i) result[i] /= sum;
    lse[at] = std::log(sum);
    return std::inner_product(result, result + spec.value_size, &d_out[at * spec.value_size], 0.0);
  }

  AttentionSpec spec;
  std::vector<Segment> segments;
  std::vector<double> q, k, v, sinks, d_out, out, lse;
};

/// The places of the values in the rows that are used.
std::vector<std::size_t> places(const std::vector<double>& values, const std::vector<bool>& is_used) {
  std::vector<std::size_t> used;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (is_used[i / (values.size() / is_used.size())]) used.push_back(i);
  }
  return used;
}

class PortableAttention : public testing::TestWithParam<Case> {
 protected:
  std::unique_ptr<Backend> cpu = make_portable_backend(2);
  Workbench bench{*cpu, kFloat};
  AttentionProblem problem{bench, {.spec = GetParam().spec, .threads = 2}, GetParam().examples, GetParam().queries};
  Results got = run(bench, problem);
  Definition definition{bench, problem};
};

TEST_P(PortableAttention, FollowsTheDefinition) {
  definition.evaluate();
  const auto of_queries = [&](const std::vector<double>& values) {
    std::vector<float> used;
    for (const std::size_t at : places(values, used_rows(problem).first))
      used.push_back(static_cast<float>(values[at]));
    return used;
  };
  EXPECT_LT(relative_error(got.out, of_queries(definition.out)), 1e-6);
  EXPECT_LT(relative_error(got.lse, of_queries(definition.lse)), 1e-6);
}

TEST_P(PortableAttention, GradientsMatchFiniteDifferences) {
  constexpr double kStep = 1e-7;
  const double before = definition.evaluate();
  const auto check = [&](const char* name, std::vector<double>& input, const std::vector<bool>& is_used,
                         const std::vector<float>& gradient) {
    const std::vector<double> original = input;
    const std::vector<std::size_t> used = places(input, is_used);
    const std::vector<float> direction = bench.floats(bench.values(std::ssize(used)));
    double slope = 0, squares = 0;
    for (std::size_t i = 0; i < used.size(); ++i) {
      input[used[i]] += kStep * direction[i];
      slope += double{gradient[i]} * direction[i];
      squares += double{gradient[i]} * gradient[i];
    }
    // Along a random direction, the slope and its error are about as large as the gradient's norm and its error's.
    EXPECT_NEAR((definition.evaluate() - before) / kStep, slope, 1e-4 * std::sqrt(squares)) << name;
    input = original;
  };
  const auto rows = used_rows(problem);
  check("d_q", definition.q, rows.first, got.d_q);
  check("d_k", definition.k, rows.second, got.d_k);
  check("d_v", definition.v, rows.second, got.d_v);
  if (problem.shape.spec.has_sinks) check("d_sinks", definition.sinks, {true}, got.d_sinks);
}

class GpuAttention : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    std::string why_none;
    const std::vector<Gpu> gpus = visible_gpus(why_none);
    if (gpus.empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
    capability_ = gpus.front().capability;
  }

  void compare(AttentionKernel kernel, DType type, double tolerance, Twin twin = Twin::fastest) const {
    const Case& given = GetParam();
    const auto cpu = make_portable_backend(kThreads);
    const auto gpu = make_cuda_backend(0, twin);
    Workbench oracle(*cpu, kFloat), bench(*gpu, type);
    const AttentionProblem problem(bench, {.spec = given.spec, .kernel = kernel, .capability = capability_},
                                   given.examples, given.queries);
    const Results got = run(bench, problem);
    // Both backwards start from the same out, whose rounding a gradient that nearly cancels would magnify.
    const Results wanted =
        run(oracle, {oracle, {.spec = given.spec, .threads = kThreads}, given.examples, given.queries},
            bench.floats(problem.call.out));
    EXPECT_LT(relative_error(got.out, wanted.out), tolerance);
    EXPECT_LT(relative_error(got.lse, wanted.lse), type == kFloat || given.spec.softcap == 0 ? 2e-5 : 0x1p-11);
    EXPECT_LT(relative_error(got.d_q, wanted.d_q), tolerance);
    EXPECT_LT(relative_error(got.d_k, wanted.d_k), tolerance);
    EXPECT_LT(relative_error(got.d_v, wanted.d_v), tolerance);
    EXPECT_LT(relative_error(got.d_sinks, wanted.d_sinks), tolerance);

    AttentionCall without_lse = problem.call;
    without_lse.lse = {};
    const std::vector<std::uint8_t> bytes = bench.download<std::uint8_t>(problem.call.out);
    fill_with_nans(bench, problem.call.out);
    problem.attention->forward(without_lse);
    EXPECT_TRUE(bench.download<std::uint8_t>(problem.call.out) == bytes);

    Results again = run(bench, problem);
    again.d_sinks = got.d_sinks;  // added to another sum, so rounded otherwise
    EXPECT_TRUE(again == got || !is_reproducible(problem.shape));
  }

  int capability_ = 0;
};

// Inputs are exact in both types. A float32 result is off by 2^-24 times the root of the terms summed.
TEST_P(GpuAttention, InFloat32) { compare(AttentionKernel::builtin, kFloat, 2e-5); }
// A bf16 result is off by 2^-9 at most for each rounding on its way.
TEST_P(GpuAttention, Builtin) { compare(AttentionKernel::builtin, DType::bfloat16, 0x1p-8); }
TEST_P(GpuAttention, BuiltinOfSm80) { compare(AttentionKernel::builtin, DType::bfloat16, 0x1p-8, Twin::sm80); }

TEST_P(GpuAttention, Cudnn) {
  const AttentionShape shape{GetParam().spec, DType::bfloat16, 4096, 8, 1024, true, {}, capability_};
  try {
    if (choose_attention(shape, AttentionKernel::cudnn, 0) != AttentionKernel::cudnn) GTEST_SKIP() << "the builtin's";
  } catch (const InputError& refusal) {
    GTEST_SKIP() << refusal.what();
  }
  compare(AttentionKernel::cudnn, DType::bfloat16, 0x1p-8);
}

const auto kName = [](const auto& named) { return named.param.name; };
INSTANTIATE_TEST_SUITE_P(Small, PortableAttention, testing::ValuesIn(kSmallCases), kName);
INSTANTIATE_TEST_SUITE_P(Small, GpuAttention, testing::ValuesIn(kSmallCases), kName);
INSTANTIATE_TEST_SUITE_P(Real, GpuAttention, testing::ValuesIn(kRealCases), kName);

}  // namespace
}  // namespace dpo::test
