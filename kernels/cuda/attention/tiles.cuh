// What the three kernels of the builtin attention share.
//
// A block keeps a tile of rows in registers, with their running sums: queries, or keys in the keys' backward. The rows
// that they meet stream through shared memory. Every sum has one owner, so nothing is atomic and every run gives the
// same bits. The price is that both backward kernels compute the scores.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/problem.cuh"
#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/cuda/warps.cuh"

namespace dpo::cuda {

constexpr unsigned kAllLanes = 0xFFFFFFFFU;
constexpr float kLog2E = 1.44269504F;

__device__ __forceinline__ unsigned lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ unsigned warp() { return threadIdx.x / kWarp; }

/// How a block is cut. A team of warps has the same rows of the tile, and each of them a slice of the columns.
template <int Size, int TeamWarps, int Teams, int TeamRows, int Step, int Inner, int Blocks, bool IsHopper = false>
struct Tiling {
  static constexpr int kSize = Size;            ///< of a head; smaller ones are padded with zeros
  static constexpr int kTeamWarps = TeamWarps;  ///< more than 1 where a head does not fit one warp's registers
  static constexpr int kTeamRows = TeamRows;    ///< 32 halve the reads of shared memory, where registers allow
  static constexpr int kStep = Step;            ///< rows streamed at once
  static constexpr int kInner = Inner;          ///< of those, rows whose scores are in registers at once
  static constexpr int kBlocks = Blocks;        ///< that a multiprocessor's registers must hold

  static constexpr bool kIsHopper = IsHopper;  ///< its tensor cores are driven by four warps together, a warpgroup

  static constexpr int kJointTeams = kIsHopper ? 4 : 1;  ///< that multiply together, and so take the same branches
  static constexpr int kRows = Teams * TeamRows;
  static constexpr int kThreads = Teams * TeamWarps * kWarp;
  static constexpr int kSlice = Size / TeamWarps;
  static constexpr int kLaneRows = TeamRows / 8;
  static_assert(TeamWarps == 1 || Inner == Step, "the barrier of a step also guards the partial scores");

  __device__ static int team() { return Teams > 1 ? warp() / TeamWarps : 0; }
  /// Of the joint teams, those before this one have so many rows.
  __device__ static int rows_before() { return team() % kJointTeams * TeamRows; }
  __device__ static int first_run() { return warp() % TeamWarps * (kSlice / 8); }
  /// Whether this lane writes what a whole row has one of.
  __device__ static bool leads() { return lane() % 4 == 0 && first_run() == 0; }
  /// One of this lane's rows, counted from the team's first.
  __device__ static int row(int lane_row) { return lane_row * 8 + lane() / 4; }
};

template <int Size, int Warpgroups, int Blocks>
using HopperTiling = Tiling<Size, 1, 4 * Warpgroups, 16, 64, 64, Blocks, true>;

/// A lane's share of a team's rows: two neighbours in each run of 8 columns. The 4 lanes of a quad share rows.
template <typename T, int Columns>
struct Sums {
  /// Calls visit(value, lane_row, column).
  template <typename Visit>
  __device__ __forceinline__ void each(const Visit& visit) {
#pragma unroll
    for (int row = 0; row < T::kLaneRows; ++row) {
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) visit(at[row][i / 2][i % 2], row, i / 2 * 8 + i % 2 + lane() % 4 * 2);
    }
  }

  float at[T::kLaneRows][Columns / 8][2] = {};
};

/// The same in bf16, as the left side of a product.
template <typename T, int Columns>
struct Operand16 {
  Pair at[T::kLaneRows][Columns / 8];
};

template <typename T, int Columns>
__device__ __forceinline__ Operand16<T, Columns> rounded(const Sums<T, Columns>& sums) {
  Operand16<T, Columns> result;
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) {
#pragma unroll
    for (int run = 0; run < Columns / 8; ++run)
      result.at[row][run] = pair_of(sums.at[row][run][0], sums.at[row][run][1]);
  }
  return result;
}

template <typename Combine = Add>
__device__ __forceinline__ float across_quad(float value, Combine combine = {}) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

/// Between a pair of each of 4 runs and one whole run for each lane of a quad, so that global accesses are 16 bytes.
__device__ __forceinline__ void transpose_quad(Pair& a, Pair& b, Pair& c, Pair& d) {
  const auto trade = [](Pair& low, Pair& high, int distance) {
    const bool is_high = (lane() & distance) != 0;
    const Pair got = __shfl_xor_sync(kAllLanes, is_high ? low : high, distance);
    low = is_high ? got : low;
    high = is_high ? high : got;
  };
  trade(a, b, 1);
  trade(c, d, 1);
  trade(a, c, 2);
  trade(b, d, 2);
}

/// A head of a row.
struct Place {
  /// One of its runs of 8 values. Counting in runs keeps the arithmetic in 32 bits.
  __device__ uint4* in(const Heads& tensor, int run) const {
    return reinterpret_cast<uint4*>(tensor.data) +
           (static_cast<unsigned>(row) * tensor.row_runs + (head * tensor.runs + run));
  }

  int row, head;
  bool exists;
};

/// The warp's slice of the heads at place_of(lane_row), with zeros for what does not exist. A lane gets whole runs.
template <typename T, typename PlaceOf>
__device__ __forceinline__ Operand16<T, T::kSlice> load_runs(const Heads& tensor, const PlaceOf& place_of) {
  Operand16<T, T::kSlice> rows;
  const int first = T::first_run() + lane() % 4;
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) {
    const Place place = place_of(row);
    const uint4* from = place.in(tensor, first);
#pragma unroll
    for (int run = 0; run < T::kSlice / 8; run += 4) {
      uint4 got = {};
      if (place.exists && first + run < tensor.runs) got = from[run];
      Pair* to = &rows.at[row][run];
      to[0] = got.x, to[1] = got.y, to[2] = got.z, to[3] = got.w;
    }
  }
  return rows;
}

/// From whole runs to what mma() takes, and back.
template <typename T>
__device__ __forceinline__ Operand16<T, T::kSlice> regrouped(Operand16<T, T::kSlice> rows) {
#pragma unroll
  for (auto& row : rows.at) {
#pragma unroll
    for (int run = 0; run < T::kSlice / 8; run += 4) transpose_quad(row[run], row[run + 1], row[run + 2], row[run + 3]);
  }
  return rows;
}

template <typename T, typename PlaceOf>
__device__ __forceinline__ void store_rows(const Heads& tensor, const PlaceOf& place_of,
                                           const Sums<T, T::kSlice>& sums) {
  const Operand16<T, T::kSlice> rows = regrouped(rounded(sums));
  const int first = T::first_run() + lane() % 4;
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) {
    const Place place = place_of(row);
    uint4* to = place.in(tensor, first);
#pragma unroll
    for (int run = 0; run < T::kSlice / 8; run += 4) {
      const Pair* from = &rows.at[row][run];
      if (place.exists && first + run < tensor.runs) to[run] = {from[0], from[1], from[2], from[3]};
    }
  }
}

}  // namespace dpo::cuda
