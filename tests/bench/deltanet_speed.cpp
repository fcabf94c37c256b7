// Times DeltaNet's operations in bf16 on the first GPU.

#include <cstdio>
#include <functional>
#include <string>

#include "tests/bench/timing.hpp"
#include "tests/kernels/deltanet_problem.hpp"

namespace dpo::test {
namespace {

void time_case(Backend& gpu, const char* name, std::int64_t key_heads, std::int64_t value_heads,
               const std::vector<std::vector<int>>& examples) {
  Workbench bench(gpu, DType::bfloat16);
  const DeltaNetProblem p(bench, {key_heads, value_heads, 128, 128, 4}, pack_examples(examples), true);
  const std::vector<std::function<void()>> calls = {
      [&] { p.net->delta_rule(p.rule(p.qkv), p.out); },
      [&] { p.net->delta_rule_backward(p.rule(p.qkv), p.gradients(p.d_qkv)); },
      [&] { p.net->convolve(p.convolution(), p.convolved); },
      [&] { p.net->convolve_backward(p.convolution(), p.d_convolved, p.d_qkv, p.d_weight); }};
  std::printf("%-46s", name);
  for (const auto& call : calls) std::printf(" %8.3f", milliseconds(gpu, call));
  std::printf("\n");
}

/// What ranks that share a sequence do beside those: a summary of their own piece, and follow() for each member's.
void time_summaries(Backend& gpu) {
  Workbench bench(gpu, DType::bfloat16);
  const DeltaNetProblem p(bench, {16, 32, 128, 128, 4}, pack_examples({{8192}}), true);
  const Tensor summary = bench.zeros(DType::float32, p.spec.summary_floats());
  const Tensor state = bench.zeros(DType::float32, p.spec.state_floats());
  const double forward = milliseconds(gpu, [&] { p.net->summarize(p.rule(p.qkv), summary); });
  const double back =
      milliseconds(gpu, [&] { p.net->summarize_backward(p.rule(p.qkv), p.gradients(p.d_qkv), summary); });
  std::printf("%-46s %8.3f %8.3f\n", "its summary", forward, back);
  std::printf("%-46s %8.3f\n", "following a summary",
              milliseconds(gpu, [&] { p.net->follow(summary, state, Stream::compute); }));
}

}  // namespace
}  // namespace dpo::test

int main() {
  using dpo::test::time_case;
  using Examples = std::vector<std::vector<int>>;
  if (std::string why_none; dpo::visible_gpus(why_none).empty()) {
    std::fprintf(stderr, "needs a GPU: %s\n", why_none.c_str());
    return 1;
  }
  const auto host = dpo::make_portable_backend(1);  // starts Kokkos
  const auto gpu = dpo::make_cuda_backend(0);
  std::printf("%-46s %17s %17s\n", "ms forward and backward; heads of 128", "delta rule", "convolution");
  time_case(*gpu, "8 x 1,024 tokens, 32 key and 32 value heads", 32, 32, Examples(8, {1024}));
  time_case(*gpu, "8 x 1,024 tokens, 16 and 32", 16, 32, Examples(8, {1024}));
  time_case(*gpu, "8 pairs of 300 + 400 + 324 tokens, 16 and 32", 16, 32, Examples(8, {300, 400, 324}));
  time_case(*gpu, "1 pair of 4,096 + 2 x 2,048 tokens, 16 and 48", 16, 48, {{4096, 2048, 2048}});
  time_case(*gpu, "1 piece of 8,192 tokens, 16 and 32", 16, 32, {{8192}});
  dpo::test::time_summaries(*gpu);
}
