#pragma once

#include <algorithm>
#include <functional>

#include "kernels/experts.hpp"
#include "tests/kernels/workbench.hpp"

namespace dpo::test {

struct GroupedSizes {
  const char* name;
  std::vector<std::int32_t> offsets;
  std::int64_t inputs, outputs, rank;
};

/// Groups with no row, with one, and with most, and rows in none; no size fills a tile.
inline const GroupedSizes kAwkwardGroups{"awkward", {5, 5, 6, 203, 203, 267, 290}, 136, 70, 3};

/// Each form of grouped matmul, as a linear module with biases and an adapter has them.
inline std::vector<Tensor> grouped_products(Workbench& bench, const GroupedSizes& sizes,
                                            const std::function<void(const GroupedMatmul&)>& multiply) {
  const auto& [name, starts, inputs, outputs, rank] = sizes;
  const std::int64_t rows = starts.back() + 10, groups = std::ssize(starts) - 1;
  const auto padded = [&](DType type, std::int64_t height, std::int64_t columns) {
    return bench.random(type, height, columns, round_up(columns + 1, 8) - columns);
  };
  const auto values = std::bind_front(padded, bench.type), floats = std::bind_front(padded, DType::float32);
  const Tensor offsets = bench.upload(DType::int32, starts);
  const Tensor x = values(rows, inputs), dy = values(rows, outputs), t = values(rows, rank);
  const Tensor stack = values(groups * outputs, inputs), a = values(groups * rank, inputs);
  const Tensor b = values(groups * rank, outputs), biases = bench.random(DType::float32, groups * outputs, 1, 0, 10);
  const Tensor weights = bench.random(DType::float32, rows);
  const std::vector<GroupedMatmul> products = {
      {values(rows, outputs), plain(x), transposed(stack), offsets},
      {values(rows, outputs), plain(x), transposed(stack), offsets, 0.5F, false, t, b, biases, weights},
      {values(rows, outputs), plain(x), transposed(stack), offsets, 1, false, {}, {}, biases},
      {values(rows, inputs), plain(dy), plain(stack), offsets, 1, false, t, a},
      {values(rows, rank), plain(x), transposed(a), offsets, 2},
      {floats(groups * outputs, inputs), transposed(dy), plain(x), offsets, 2, true},
      {floats(groups * outputs, inputs), transposed(dy), plain(x), offsets},
      {floats(groups * rank, inputs), transposed(t), plain(x), offsets, 1, true},
      {floats(groups * rank, outputs), transposed(t), plain(dy), offsets}};
  std::vector<Tensor> results;
  for (const GroupedMatmul& product : products) {
    multiply(product);
    results.push_back(product.out.column_range(0, product.out.stride));  // the padding must stay as it was
  }
  return results;
}

/// `logits` routed and sorted.
struct Routed {
  Routed(Workbench& bench, const RouterSpec& spec, const Tensor& logits)
      : routing{spec, logits, bench.zeros(DType::int32, logits.rows, spec.top_k),
                bench.zeros(DType::float32, logits.rows, spec.top_k)},
        rows{bench.zeros(DType::int32, logits.rows, spec.top_k), bench.zeros(DType::int32, logits.rows * spec.top_k),
             bench.zeros(DType::float32, logits.rows * spec.top_k), bench.zeros(DType::int32, spec.experts + 1),
             bench.zeros(DType::int32, ceil_div(logits.rows, ExpertRows::kRunTokens), spec.experts)} {
    bench.on.experts().route(routing);
    bench.on.experts().sort(routing, rows);
  }

  Routing routing;
  ExpertRows rows;
};

/// The steps around the products, each on inputs of its own.
inline std::vector<Tensor> expert_steps(Workbench& bench) {
  constexpr std::int64_t kTokens = 333, kExperts = 40, kTop = 4, kRows = kTokens * kTop, kSize = 296;
  constexpr DType kFloat = DType::float32;
  ExpertKernels& kernels = bench.on.experts();
  const Routed routed(bench, {kExperts, kTop}, bench.random(kFloat, kTokens, kExperts + 1, 7));
  const Tensor sorted = bench.values(kRows, kSize), combined = bench.values(kTokens, kSize, 64);
  const Tensor stacked = bench.values(kExperts * 3, kSize), d_factors = bench.random(kFloat, kSize, 3 * kExperts);
  const Tensor sums = bench.random(kFloat, kExperts * kSize);
  const Tensor parts = bench.zeros(kFloat, kRows, kRowParts), d_logits = bench.values(kTokens, kExperts + 1, 7);
  kernels.dispatch(sorted, bench.values(kTokens, kSize, 64), routed.rows);
  kernels.combine(combined, bench.values(kRows, kSize), routed.rows, combined);
  kernels.arrange_factors(stacked, bench.values(kSize, 3 * kExperts), kExperts, false);
  kernels.arrange_factors(bench.random(kFloat, kExperts * 3, kSize), d_factors, kExperts, true);
  kernels.biases_backward(sorted, bench.random(kFloat, kExperts * kSize), routed.rows, parts);
  kernels.add_group_sums(sums, sorted, routed.rows.offsets, routed.rows.weights);
  std::vector<Tensor> results = {routed.rows.weights, sorted, combined, stacked, d_factors, sums, d_logits};
  for (const bool is_clamped : {false, true}) {
    const WeightedGlu glu{Gate::silu, is_clamped, bench.random(bench.type, kRows, 2 * kSize, 0, 4),
                          routed.rows.weights};
    kernels.glu(results.emplace_back(bench.values(kRows, kSize)), glu);
    kernels.glu_backward(glu, bench.values(kRows, kSize), parts);
    results.push_back(glu.projected);
  }
  // Back ends cut a row into parts differently, so only their sums are compared, through this.
  kernels.route_backward(
      routed.routing, routed.rows,
      {parts, bench.random(kFloat, kTokens, kRowParts), bench.random(kFloat, kTokens, kExperts), d_logits});
  const LatentHeads latent{bench.values(kTokens, 4 * 48),
                           bench.values(kTokens, 4 * 72),
                           bench.values(kTokens, 16),
                           bench.values(kTokens, 4 * 136),
                           4,
                           true};
  bench.on.arrange_latent(latent, true);
  results.insert(results.end(), {latent.queries, latent.keys_and_values, latent.shared_key});
  return results;
}

}  // namespace dpo::test
