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
template <int Size, int TeamWarps, int Teams, int TeamRows, int Step, int Inner, int Blocks>
struct Tiling {
  static constexpr int kSize = Size;            ///< of a head; smaller ones are padded with zeros
  static constexpr int kTeamWarps = TeamWarps;  ///< more than 1 where a head does not fit one warp's registers
  static constexpr int kTeamRows = TeamRows;    ///< 32 halve the reads of shared memory, where registers allow
  static constexpr int kStep = Step;            ///< rows streamed at once
  static constexpr int kInner = Inner;          ///< of those, rows whose scores are in registers at once
  static constexpr int kBlocks = Blocks;        ///< that a multiprocessor's registers must hold

  static constexpr int kRows = Teams * TeamRows;
  static constexpr int kThreads = Teams * TeamWarps * kWarp;
  static constexpr int kSlice = Size / TeamWarps;
  static constexpr int kLaneRows = TeamRows / 8;
  static_assert(TeamWarps == 1 || Inner == Step, "the barrier of a step also guards the partial scores");

  __device__ static int team() { return Teams > 1 ? warp() / TeamWarps : 0; }
  __device__ static int first_run() { return warp() % TeamWarps * (kSlice / 8); }
  /// Whether this lane writes what a whole row has one of.
  __device__ static bool leads() { return lane() % 4 == 0 && first_run() == 0; }
  /// One of this lane's rows, counted from the team's first.
  __device__ static int row(int lane_row) { return lane_row * 8 + lane() / 4; }
};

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

/// A streamed row. Run r of row n is at r ^ n % 8, which puts the 8 rows of a matrix in different banks.
template <typename T>
using SharedRow = uint4[T::kSize / 8];

/// The address `runs` further along a row. The run at `address` and `runs` must have no bit in common below 8.
__device__ __forceinline__ std::uint32_t moved(std::uint32_t address, int runs) {
  return (address ^ runs % 8 * 16) + runs / 8 * 128;
}

template <typename T>
__device__ __forceinline__ std::uint32_t address_of(const SharedRow<T>* rows, int row, int run) {
  return shared_address(&rows[row][run ^ row % 8]);
}

/// A step's rows: keys and values, or queries and their d_out, lse and deltas.
template <typename T>
struct alignas(128) Stage {
  /// Starts copying the heads at place_of(0 .. kStep - 1). Few threads share a row, so that each finds few places.
  template <typename PlaceOf>
  __device__ __forceinline__ void fetch(const Heads& first, const Heads& second, const PlaceOf& place_of) {
    constexpr int kRowThreads = T::kThreads / T::kStep > 8 ? T::kThreads / T::kStep : 8;
    const int my_row = threadIdx.x / kRowThreads, my_run = threadIdx.x % kRowThreads;
    const std::uint32_t start = address_of<T>(scored, my_row, my_run);
#pragma unroll
    for (int row = 0; row < T::kStep; row += T::kThreads / kRowThreads) {
      const Place place = place_of(my_row + row);
      const uint4 *to_score = place.in(first, my_run), *to_weigh = place.in(second, my_run);
#pragma unroll
      for (int run = 0; run < T::kSize / 8; run += kRowThreads) {
        const std::uint32_t to = moved(start, run) + row * sizeof(SharedRow<T>);
        start_copy<16>(to, to_score + run, place.exists && my_run + run < first.runs);
        start_copy<16>(to + sizeof scored, to_weigh + run, place.exists && my_run + run < second.runs);
      }
    }
  }

  SharedRow<T> scored[T::kStep];   ///< k or q
  SharedRow<T> weighed[T::kStep];  ///< v or d_out
  float lse[T::kStep], deltas[T::kStep];
};

/// A block's shared memory, for a kernel that has `Products` sets of scores at once.
template <typename T, int Products>
struct Shared {
  /// Calls work(stage, cursor) for each step from `cursor` on, while the next step's rows arrive in the other stage.
  /// start_first() must have been called.
  template <typename Cursor, typename Work>
  __device__ __forceinline__ void stream(Cursor cursor, const Work& work) {
    for (int turn = 0; !cursor.is_done(); turn ^= 1) {
      const Cursor current = cursor;
      cursor.advance();
      finish_copies();
      __syncthreads();  // this stage is whole, and nobody still reads the other
      if (!cursor.is_done()) cursor.fetch(stages[turn ^ 1]);
      work(stages[turn], current);
    }
  }
  template <typename Cursor>
  __device__ __forceinline__ void start_first(const Cursor& cursor) {
    if (!cursor.is_done()) cursor.fetch(stages[0]);
  }

  /// Each warp of a team has summed over its slice of the head. This gives all of them the whole sums.
  __device__ __forceinline__ void add_slices(Sums<T, T::kInner> (&scores)[Products]) {
    if constexpr (T::kTeamWarps > 1) {
      const auto each_pair = [&](const auto& visit) {
#pragma unroll
        for (int i = 0; i < kPairs; ++i) visit(scores[i % Products].at[i / Products / kRuns][i / Products % kRuns], i);
      };
      each_pair([&](const float(&pair)[2], int i) { partial[warp()][i][lane()] = {pair[0], pair[1]}; });
      synchronize_team<T::kTeamWarps * kWarp>(T::team());
      each_pair([&](float(&pair)[2], int i) {
        pair[0] = pair[1] = 0;
#pragma unroll
        for (int member = 0; member < T::kTeamWarps; ++member) {
          const float2 part = partial[T::team() * T::kTeamWarps + member][i][lane()];
          pair[0] += part.x, pair[1] += part.y;
        }
      });
    }
  }

  __device__ static Shared& get() {
    extern __shared__ __align__(128) uint4 memory[];
    return *reinterpret_cast<Shared*>(memory);
  }

  static constexpr int kRuns = T::kInner / 8, kPairs = Products * T::kLaneRows * kRuns;
  Stage<T> stages[2];
  float2 partial[T::kTeamWarps > 1 ? T::kThreads / kWarp : 1][T::kTeamWarps > 1 ? kPairs : 1][kWarp];
};

/// sums += 16 columns of `left` times a 16 x 16 matrix; both are named by their first run.
template <typename T, int Columns, int Depth>
__device__ __forceinline__ void add_block(Sums<T, Columns>& sums, int run, const Operand16<T, Depth>& left,
                                          int left_run, const Pair (&right)[4]) {
#pragma unroll
  for (int row = 0; row < T::kLaneRows; row += 2) {
    const Pair a[] = {left.at[row][left_run], left.at[row + 1][left_run], left.at[row][left_run + 1],
                      left.at[row + 1][left_run + 1]};
    mma(sums.at[row][run], sums.at[row + 1][run], a, right[0], right[1]);
    mma(sums.at[row][run + 1], sums.at[row + 1][run + 1], a, right[2], right[3]);
  }
}

/// scores += mine streamed', over the warp's slice of the head.
template <typename T>
__device__ __forceinline__ void add_scores(Sums<T, T::kInner>& scores, const Operand16<T, T::kSlice>& mine,
                                           const SharedRow<T>* streamed) {
  const std::uint32_t start = address_of<T>(streamed, lane() % 8 + lane() / 16 * 8, T::first_run() + lane() / 8 % 2);
#pragma unroll
  for (int column = 0; column < T::kSlice; column += 16) {
#pragma unroll
    for (int row = 0; row < T::kInner; row += 16) {
      Pair right[4];
      load_matrices<false>(right, moved(start, column / 8) + row * sizeof(SharedRow<T>));
      add_block(scores, row / 8, mine, column / 8, right);
    }
  }
}

/// sums += weights streamed, for the warp's slice of the head.
template <typename T>
__device__ __forceinline__ void add_weighted(Sums<T, T::kSlice>& sums, const Sums<T, T::kInner>& weights,
                                             const SharedRow<T>* streamed) {
  const Operand16<T, T::kInner> left = rounded(weights);
  const std::uint32_t start = address_of<T>(streamed, lane() % 16, T::first_run() + lane() / 16);
#pragma unroll
  for (int row = 0; row < T::kInner; row += 16) {
#pragma unroll
    for (int column = 0; column < T::kSlice; column += 16) {
      Pair right[4];
      load_matrices<true>(right, moved(start, column / 8) + row * sizeof(SharedRow<T>));
      add_block(sums, column / 8, left, row / 8, right);
    }
  }
}

}  // namespace dpo::cuda
