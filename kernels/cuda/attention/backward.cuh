#pragma once

#include "kernels/cuda/attention/passes.cuh"

namespace dpo::cuda {

/// q k' and d_out v', or their transposes, for the step's rows from `done` on.
template <typename T, typename Kept>
__device__ __forceinline__ void find_products(Sums<T, T::kInner> (&products)[2], const Kept& scoring,
                                              const Kept& weighing, const Stage<T>& stage, int done) {
  const auto add_both = [&] {
    add_scores(products[0], scoring, {stage.scored, done});
    add_scores(products[1], weighing, {stage.weighed, done});
  };
  multiply(add_both, products[0], products[1]);
}

/// From the products q k' and d_out v' to the weights and the gradients of the scaled scores.
/// lse(row, column) is in base 2.
template <typename T, typename Lse, typename Delta, Side Kept>
__device__ __forceinline__ void differentiate(const Problem& p, Sums<T, T::kInner>& scores,
                                              Sums<T, T::kInner>& d_scores, const Lse& lse, const Delta& delta,
                                              const Mask<T, Kept>& mask) {
  const auto each_with_gradient = [&](const auto& visit) {
#pragma unroll
    for (int row = 0; row < T::kLaneRows; ++row) {
#pragma unroll
      for (int i = 0; i < T::kInner / 4; ++i) visit(scores.at[row][i / 2][i % 2], d_scores.at[row][i / 2][i % 2]);
    }
  };
  d_scores.each([&](float& d_score, int row, int column) { d_score -= delta(row, column); });
  if (p.softcap > 0) {
    each_with_gradient([&](float& score, float& d_score) {
      score = fast_tanh(score * p.scale_in_cap);
      d_score *= 1 - score * score;
    });
  }
  mask.apply(scores);
  const float factor = logit_factor(p);
  scores.each([&](float& score, int row, int column) { score = fast_exp2(score * factor - lse(row, column)); });
  each_with_gradient([](float weight, float& d_score) { d_score *= weight; });
}

/// out . d_out of each of the lane's rows.
template <typename T>
__device__ __forceinline__ void find_deltas(float (&deltas)[T::kLaneRows], Shared<T, 2>& shared,
                                            const Operand16<T, T::kSlice>& out, const Operand16<T, T::kSlice>& d_out) {
  Sums<T, T::kInner> carriers[2];  // what add_slices() takes
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) {
    float sum = 0;
#pragma unroll
    for (int run = 0; run < T::kSlice / 8; ++run) {
      sum += first_of(out.at[row][run]) * first_of(d_out.at[row][run]);
      sum += second_of(out.at[row][run]) * second_of(d_out.at[row][run]);
    }
    carriers[0].at[row][0][0] = across_quad(sum);
  }
  shared.add_slices(carriers);
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) deltas[row] = carriers[0].at[row][0][0];
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocks)
    query_backward_kernel(const __grid_constant__ Problem p, const Tile* tiles) {
  auto& shared = Shared<T, 2>::get();
  const QueryTile<T> tile(p, tiles[blockIdx.x / p.kv_heads], blockIdx.x % p.kv_heads);
  const auto place_of = [&](int row) { return tile.place(row); };
  const auto out_runs = load_runs<T>(p.out, place_of), d_out_runs = load_runs<T>(p.d_out, place_of);
  const auto query_runs = load_runs<T>(p.q, place_of);
  float lse[T::kLaneRows], deltas[T::kLaneRows];
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) {
    const Place place = tile.place(row);
    lse[row] = place.exists ? p.lse.row<float>(place.row)[place.head] * kLog2E : 0;
  }
  shared.start_first(tile);
  find_deltas(deltas, shared, out_runs, d_out_runs);
  const auto d_out = shared.keep(1, d_out_runs), queries = shared.keep(0, query_runs);
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) {
    const Place place = tile.place(row);
    if (place.exists && T::leads()) p.deltas[place.row * p.heads + place.head] = deltas[row];
  }
  Sums<T, T::kSlice> d_queries;

  shared.stream(tile, [&](const Stage<T>& stage, const QueryTile<T>& step) {
#pragma unroll 1
    for (int done = 0; done < T::kStep; done += T::kInner) {
      const auto mask = step.mask(done);
      if (mask.hides_all()) continue;
      Sums<T, T::kInner> products[2];
      find_products(products, queries, d_out, stage, done);
      shared.add_slices(products);
      differentiate(
          p, products[0], products[1], [&](int row, int) { return lse[row]; },
          [&](int row, int) { return deltas[row]; }, mask);
      const auto d_scores = rounded(products[1]);
      multiply([&] { add_weighted(d_queries, d_scores, {stage.scored, done}); }, d_queries);
    }
  });

  d_queries.each([&](float& sum, int, int) { sum *= p.scale; });
  store_rows(p.d_q, place_of, d_queries);
}

/// A tile of keys, and the step that it has reached among the queries that see it: its segment's, and then each
/// completion's. They are counted as query_place() counts them.
template <typename T>
struct KeyTile {
  __device__ __forceinline__ KeyTile(const Problem& problem, const Tile& given, int key_head)
      : p(problem), tile(given), kv_head(key_head), reader(given.index - 1) {
    advance();
  }

  __device__ int team_key() const { return tile.first_row + T::team() * T::kTeamRows; }
  __device__ Place place(int lane_row) const {
    const int key = team_key() + T::row(lane_row);
    return {tile.segment.first_key + key, kv_head, key < tile.segment.keys};
  }

  __device__ bool is_done() const { return first >= end; }
  __device__ __forceinline__ void advance() {
    for (first += T::kStep; first >= end && p.reads(++reader, tile.index);) {
      const Segment segment = p.segments[reader];
      if (p.is_left_out(segment) || p.is_left_out(tile.segment)) continue;
      const int start = p.first_position(reader, tile.index);
      first_query = segment.first_query;
      first = max(0, tile.first_row - start) * p.group;
      end = max(0, min(segment.queries, tile.first_row + T::kRows - 1 + p.window - start)) * p.group;
      // Joint teams without keys are past every query.
      const bool has_keys = team_key() - T::rows_before() < tile.segment.keys;
      distance = has_keys ? (start - team_key()) * p.group : -Problem::kEndless;
    }
  }
  __device__ __forceinline__ void fetch(Stage<T>& stage) const {
    const auto place_of = [&](int row) { return query_place(p, first_query, first + row, end, kv_head); };
    stage.fetch(p.q, p.d_out, place_of);
    static_assert(2 * T::kStep <= T::kThreads);
    if (threadIdx.x >= 2 * T::kStep) return;
    const Place place = place_of(threadIdx.x % T::kStep);
    const float* from = threadIdx.x < T::kStep ? p.lse.row<float>() : p.deltas;
    start_copy<4>(shared_address(stage.lse) + threadIdx.x * sizeof(float), from + (place.row * p.heads + place.head),
                  place.exists);
  }
  /// Of the step's queries from `done` on.
  __device__ Mask<T, Side::keys> mask(int done) const { return {p, distance + first + done}; }

  const Problem& p;
  const Tile& tile;
  int kv_head, reader, first_query = 0, first = 0, end = 0;
  int distance = 0;  ///< from the team's first key to the reader's first row
};

/// Its scores are the other kernels' transposed. Queries past the end are zeros, and add nothing.
template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocks)
    key_backward_kernel(const __grid_constant__ Problem p, const Tile* tiles) {
  auto& shared = Shared<T, 2>::get();
  const KeyTile<T> tile(p, tiles[blockIdx.x / p.kv_heads], blockIdx.x % p.kv_heads);
  const auto place_of = [&](int row) { return tile.place(row); };
  const auto key_runs = load_runs<T>(p.k, place_of), value_runs = load_runs<T>(p.v, place_of);
  shared.start_first(tile);
  const auto keys = shared.keep(0, key_runs), values = shared.keep(1, value_runs);
  Sums<T, T::kSlice> d_keys, d_values;

  shared.stream(tile, [&](const Stage<T>& stage, const KeyTile<T>& step) {
#pragma unroll 1
    for (int done = 0; done < min(T::kStep, step.end - step.first); done += T::kInner) {
      const auto mask = step.mask(done);
      if (mask.hides_all()) continue;
      Sums<T, T::kInner> products[2];
      find_products(products, keys, values, stage, done);
      shared.add_slices(products);
      differentiate(
          p, products[0], products[1], [&](int, int column) { return stage.lse[done + column] * kLog2E; },
          [&](int, int column) { return stage.deltas[done + column]; }, mask);
      const auto weights = rounded(products[0]), d_scores = rounded(products[1]);
      const auto add_both = [&] {
        add_weighted(d_values, weights, {stage.weighed, done});
        add_weighted(d_keys, d_scores, {stage.scored, done});
      };
      multiply(add_both, d_values, d_keys);
    }
  });

  d_keys.each([&](float& sum, int, int) { sum *= p.scale; });
  store_rows(p.d_k, place_of, d_keys);
  store_rows(p.d_v, place_of, d_values);
}

}  // namespace dpo::cuda
