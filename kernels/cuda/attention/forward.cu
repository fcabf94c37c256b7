#include "kernels/cuda/attention/passes.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace dpo::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocks)
    forward_kernel(const __grid_constant__ Problem p, const Tile* tiles) {
  auto& shared = Shared<T, 1>::get();
  const QueryTile<T> tile(p, tiles[blockIdx.x / p.kv_heads], blockIdx.x % p.kv_heads);
  const auto place_of = [&](int row) { return tile.place(row); };
  const auto query_runs = load_runs<T>(p.q, place_of);
  shared.start_first(tile);
  const auto queries = regrouped(query_runs);
  RunningSoftmax<T> softmax(p.sinks, place_of);
  Sums<T, T::kSlice> out;

  shared.stream(tile, [&](const Stage<T>& stage, const QueryTile<T>& step) {
#pragma unroll 1
    for (int done = 0; done < T::kStep; done += T::kInner) {
      const auto mask = step.mask(done);
      if (mask.hides_all()) continue;
      Sums<T, T::kInner> scores[1];
      add_scores(scores[0], queries, stage.scored + done);
      shared.add_slices(scores);
      if (p.softcap > 0) scores[0].each([&](float& score, int, int) { score = fast_tanh(score * p.scale_in_cap); });
      mask.apply(scores[0]);
      softmax.weigh(scores[0], logit_factor(p), out);
      add_weighted(out, scores[0], stage.weighed + done);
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

}  // namespace

void Passes::forward() const {
  with_tiling<Tiling<64, 1, 4, 32, 64, 64, 2>, Tiling<128, 1, 4, 16, 32, 32, 3>, Tiling<256, 1, 8, 16, 32, 32, 1>,
              Tiling<512, 2, 4, 16, 16, 16, 1>>([&]<typename T>(T) { launch<T, 1>(forward_kernel<T>, Side::queries); });
}

}  // namespace dpo::cuda
