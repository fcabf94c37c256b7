#pragma once

#include "kernels/cuda/attention/passes.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace dpo::cuda {

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocks)
    forward_kernel(const __grid_constant__ Problem p, const Tile* tiles) {
  auto& shared = Shared<T, 1>::get();
  const QueryTile<T> tile(p, tiles[blockIdx.x / p.kv_heads], blockIdx.x % p.kv_heads);
  const auto place_of = [&](int row) { return tile.place(row); };
  const auto query_runs = load_runs<T>(p.q, place_of);
  shared.start_first(tile);
  const auto queries = shared.keep(0, query_runs);
  RunningSoftmax<T> softmax(p.sinks, place_of);
  Sums<T, T::kSlice> out;

  shared.stream(tile, [&](const Stage<T>& stage, const QueryTile<T>& step) {
#pragma unroll 1
    for (int done = 0; done < T::kStep; done += T::kInner) {
      const auto mask = step.mask(done);
      if (mask.hides_all()) continue;
      Sums<T, T::kInner> scores[1];
      multiply([&] { add_scores(scores[0], queries, {stage.scored, done}); }, scores[0]);
      shared.add_slices(scores);
      if (p.softcap > 0) scores[0].each([&](float& score, int, int) { score = fast_tanh(score * p.scale_in_cap); });
      mask.apply(scores[0]);
      softmax.weigh(scores[0], logit_factor(p), out);
      const auto weights = rounded(scores[0]);
      multiply([&] { add_weighted(out, weights, {stage.weighed, done}); }, out);
    }
  });

  float inverses[T::kLaneRows];
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) {
    const float total = across_quad(softmax.totals[row]);
    const Place place = tile.place(row);
    inverses[row] = __fdividef(1, total);
    if (p.lse && place.exists && T::leads()) {
      p.lse.row<float>(place.row)[place.head] = (softmax.tops[row] + __log2f(total)) * (1 / kLog2E);
    }
  }
  out.each([&](float& sum, int row, int) { sum *= inverses[row]; });
  store_rows(p.out, place_of, out);
}

}  // namespace dpo::cuda
