// Times both twins of the grouped matmul in bf16 on the first GPU, on rows that random logits have routed.

#include <cstdio>
#include <string>

#include "tests/bench/timing.hpp"
#include "tests/kernels/experts_problem.hpp"

namespace dpo::test {
namespace {

void time_case(const char* name, const RouterSpec& router, std::int64_t tokens, std::int64_t inputs,
               std::int64_t outputs) {
  std::printf("%-24s %6ld", name, static_cast<long>(tokens));
  for (const Twin twin : {Twin::fastest, Twin::sm80}) {
    const auto gpu = make_cuda_backend(0, twin);
    Workbench bench(*gpu, DType::bfloat16);
    const Tensor offsets = Routed(bench, router, bench.random(DType::float32, tokens, router.experts)).rows.offsets;
    const std::int64_t rows = tokens * router.top_k;
    const Tensor x = bench.values(rows, inputs), y = bench.values(rows, outputs),
                 out = bench.zeros(y.type, rows, outputs);
    const Tensor stack = bench.values(router.experts * outputs, inputs), dx = bench.zeros(x.type, rows, inputs);
    const Tensor d_stack = bench.zeros(DType::float32, stack.rows, inputs);
    for (const GroupedMatmul& product :
         {GroupedMatmul{out, plain(x), transposed(stack), offsets}, GroupedMatmul{dx, plain(y), plain(stack), offsets},
          GroupedMatmul{d_stack, transposed(y), plain(x), offsets, 1, true}}) {
      const double time = milliseconds(*gpu, [&] { gpu->grouped_matmul(product); });
      std::printf(" %5.0f", 2e-9 * static_cast<double>(rows * inputs * outputs) / time);
    }
  }
  std::printf("\n");
}

}  // namespace
}  // namespace dpo::test

int main() {
  using dpo::test::time_case;
  if (std::string why_none; dpo::visible_gpus(why_none).empty()) {
    std::fprintf(stderr, "needs a GPU: %s\n", why_none.c_str());
    return 1;
  }
  const auto host = dpo::make_portable_backend(1);  // starts Kokkos
  std::printf("%-24s %6s %17s %17s\n", "TFLOP/s of y, dx and dW", "tokens", "fastest", "sm80");
  for (const std::int64_t tokens : {8192, 32768}) {
    time_case("Qwen3-30B-A3B, gate-up", {128, 8}, tokens, 2048, 1536);
    time_case("Qwen3-30B-A3B, down", {128, 8}, tokens, 768, 2048);
    time_case("gpt-oss-20b, gate-up", {32, 4}, tokens, 2880, 5760);
    time_case("gpt-oss-20b, down", {32, 4}, tokens, 2880, 2880);
  }
}
