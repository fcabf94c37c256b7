#pragma once

#include <algorithm>
#include <span>

#include "kernels/cuda/attention/builtin.hpp"
#include "kernels/cuda/attention/problem.cuh"
#include "kernels/cuda/attention/products.cuh"
#include "kernels/cuda/check.hpp"

namespace dpo::cuda {

/// What a block keeps in registers.
enum class Side : std::uint8_t { queries, keys };

/// One call of the builtin attention.
struct Passes {
  void forward() const;
  /// The forward pass of the segments that have one query. `partials` has decode_bytes().
  void decode(float* partials) const;
  /// Also sets the deltas.
  void query_backward() const;
  void key_backward() const;
  /// Their twins. Each does nothing, and says so, if the heads are too wide for it.
  bool forward_on_hopper() const;
  bool query_backward_on_hopper() const;
  bool key_backward_on_hopper() const;

  /// Fills `tiles` on the device, the slowest segments' first, and returns how many there are.
  int list_tiles(Side side, int tile_rows) const;

  template <typename T, int Products>
  void launch(void (*kernel)(Problem, const Tile*), Side side) const {
    constexpr int kBytes = sizeof(Shared<T, Products>);
    static_assert(T::kIsHopper || kBytes <= 99 << 10, "all that sm86, sm89 and sm120 give a block");
    static_assert(T::kRows >= kFewestTileRows);
    const int count = list_tiles(side, T::kRows);
    if (count == 0) return;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes), "attention");
    // Key heads vary fastest, so that the slow tiles of all heads start first.
    kernel<<<count * problem.kv_heads, T::kThreads, kBytes, stream>>>(problem, tiles);
    check(cudaGetLastError(), "attention");
  }

  /// Calls action(tiling) with the first that is wide enough for the heads, if one is.
  template <typename... Tilings, typename Action>
  bool with_tiling(const Action& action) const {
    const int size = std::max(problem.k.size, problem.v.size);
    return ((size <= Tilings::kSize && (action(Tilings{}), true)) || ...);
  }

  Problem problem;
  std::span<const Segment> segments;
  Tile* tiles;
  cudaStream_t stream;
};

/// Row `index` of a segment's queries x the heads that share a key head. Those heads read the same keys, so a tile
/// that holds them all covers fewer positions, and wastes less at the diagonal and at a segment's end.
__device__ __forceinline__ Place query_place(const Problem& p, int first_query, int index, int end, int kv_head) {
  const int query = p.over_group(index);
  return {first_query + query, (kv_head - query) * p.group + index, index < end};
}

/// Which of a team's scores against kInner streamed rows are seen. The distance from a key to a query is counted in
/// rows of queries, so it is the query's index less group x the key's; those from 0 up to group_window are seen.
template <typename T, Side Kept>
struct Mask {
  __device__ int per_row() const { return Kept == Side::queries ? 1 : -p.group; }
  __device__ int per_column() const { return Kept == Side::queries ? -p.group : 1; }
  /// Of the scores of `rows` rows, from the distance of their first.
  __device__ int least(int first, int rows) const {
    return first - p.group * ((Kept == Side::keys ? rows : T::kInner) - 1);
  }
  __device__ int most(int first, int rows) const { return first + (Kept == Side::queries ? rows : T::kInner) - 1; }

  /// Of all the joint teams.
  __device__ bool hides_all() const {
    constexpr int kRows = T::kJointTeams * T::kTeamRows;
    const int first = corner - T::rows_before() * per_row();
    return most(first, kRows) < 0 || least(first, kRows) >= p.group_window;
  }
  __device__ __forceinline__ void apply(Sums<T, T::kInner>& scores) const {
    if (least(corner, T::kTeamRows) >= 0 && most(corner, T::kTeamRows) < p.group_window) return;
    scores.each([&](float& score, int row, int column) {
      const int distance = corner + T::row(row) * per_row() + column * per_column();
      if (static_cast<unsigned>(distance) >= static_cast<unsigned>(p.group_window)) score = -INFINITY;
    });
  }

  const Problem& p;
  int corner;  ///< the distance of the first score
};

/// A tile of queries, and the step that it has reached among the keys that it sees. Positions count from the prefix's
/// first key, and run on from the prefix's rows into the segment's own.
template <typename T>
struct QueryTile {
  __device__ __forceinline__ QueryTile(const Problem& problem, const Tile& given, int key_head)
      : p(problem),
        tile(given),
        kv_head(key_head),
        prefix_keys(tile.prefix.keys),
        prefix_row(tile.prefix.first_key),
        own_row(tile.segment.first_key - prefix_keys) {
    const int start = prefix_keys + tile.segment.keys - tile.segment.queries;
    first = max(0, start + p.over_group(tile.first_row) + 1 - p.window);
    end = start + min(p.over_group(tile.first_row + T::kRows - 1) + 1, tile.segment.queries);
    // Joint teams without queries are before every key.
    const bool has_queries = team_row() - T::rows_before() < tile.segment.queries * p.group;
    distance = has_queries ? start * p.group + team_row() : T::rows_before() - T::kRows;
  }

  __device__ int team_row() const { return tile.first_row + T::team() * T::kTeamRows; }
  __device__ Place place(int lane_row) const {
    return query_place(p, tile.segment.first_query, team_row() + T::row(lane_row), tile.segment.queries * p.group,
                       kv_head);
  }

  __device__ bool is_done() const { return first >= end; }
  __device__ void advance() { first += T::kStep; }
  __device__ __forceinline__ void fetch(Stage<T>& stage) const {
    stage.fetch(p.k, p.v, [&](int row) {
      const int key = min(first + row, end - 1);  // the mask hides the copies
      return Place{key + (key < prefix_keys ? prefix_row : own_row), kv_head, true};
    });
  }
  /// Of the step's keys from `done` on.
  __device__ Mask<T, Side::queries> mask(int done) const { return {p, distance - (first + done) * p.group}; }

  const Problem& p;
  const Tile& tile;
  int kv_head, prefix_keys;
  int prefix_row, own_row;  ///< added to a position
  int first, end;           ///< positions of keys
  int distance;             ///< from position 0 to the team's first row
};

/// What multiplies a product, or with a cap its tanh, to give the logit in base 2.
__device__ __forceinline__ float logit_factor(const Problem& p) {
  return (p.softcap > 0 ? p.softcap : p.scale) * kLog2E;
}

}  // namespace dpo::cuda
