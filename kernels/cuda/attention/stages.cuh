// The shared memory through which a block's rows stream.
#pragma once

#include <type_traits>

#include "kernels/cuda/attention/tiles.cuh"
#include "kernels/cuda/hopper.cuh"

namespace dpo::cuda {

/// Heads in shared memory, cut into panels of 64 columns. In a panel, run r of row n is at r ^ n % 8, which puts the 8
/// rows of a matrix in different banks, and is the order that Hopper's tensor cores read.
template <typename T, int Rows>
struct alignas(1024) Panels {
  static constexpr int kLineBytes = 128, kPanelBytes = Rows * kLineBytes;

  __device__ std::uint32_t address(int row, int run) const {
    return shared_address(&at[run / 8][row][(run ^ row) % 8]);
  }
  /// That of so many rows and runs further on. The rows are a multiple of 8, and the run at `address` and `runs` must
  /// have no bit in common below 8.
  __device__ static std::uint32_t moved(std::uint32_t address, int rows, int runs) {
    return (address ^ runs % 8 * 16) + runs / 8 * kPanelBytes + rows * kLineBytes;
  }

  uint4 at[T::kSize / 64][Rows][8];
};

/// A step's rows: keys and values, or queries and their d_out, lse and deltas.
template <typename T>
struct Stage {
  using Rows = Panels<T, T::kStep>;

  /// Starts copying the heads at place_of(0 .. kStep - 1). Few threads share a row, so that each finds few places.
  template <typename PlaceOf>
  __device__ __forceinline__ void fetch(const Heads& first, const Heads& second, const PlaceOf& place_of) {
    constexpr int kRowThreads = T::kThreads / T::kStep > 8 ? T::kThreads / T::kStep : 8;
    const int my_row = threadIdx.x / kRowThreads, my_run = threadIdx.x % kRowThreads;
    const std::uint32_t start = scored.address(my_row, my_run);
#pragma unroll
    for (int row = 0; row < T::kStep; row += T::kThreads / kRowThreads) {
      const Place place = place_of(my_row + row);
      const uint4 *to_score = place.in(first, my_run), *to_weigh = place.in(second, my_run);
#pragma unroll
      for (int run = 0; run < T::kSize / 8; run += kRowThreads) {
        const std::uint32_t to = Rows::moved(start, row, run);
        start_copy<16>(to, to_score + run, place.exists && my_run + run < first.runs);
        start_copy<16>(to + sizeof scored, to_weigh + run, place.exists && my_run + run < second.runs);
      }
    }
  }

  Rows scored;   ///< k or q
  Rows weighed;  ///< v or d_out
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
      if constexpr (T::kIsHopper) hopper::publish_writes();
      __syncthreads();  // this stage is whole, and nobody still reads the other
      if (!cursor.is_done()) cursor.fetch(stages[turn ^ 1]);
      work(stages[turn], current);
    }
  }
  template <typename Cursor>
  __device__ __forceinline__ void start_first(const Cursor& cursor) {
    if (!cursor.is_done()) cursor.fetch(stages[0]);
  }

  /// One of the tile's tensors, from load_runs(), as add_scores() takes it once stream() has begun. Hopper's is in
  /// shared memory: CUDA 13.0 overwrites registers that a loop's products read in every turn.
  __device__ __forceinline__ auto keep(int product, const Operand16<T, T::kSlice>& runs) {
    if constexpr (T::kIsHopper) {
#pragma unroll
      for (int row = 0; row < T::kLaneRows; ++row) {
        const int line = T::team() * T::kTeamRows + T::row(row);
#pragma unroll
        for (int run = 0; run < T::kSlice / 8; run += 4) {
          const Pair* from = &runs.at[row][run];
          tile[product].at[run / 8][line][((run + lane() % 4) ^ line) % 8] = {from[0], from[1], from[2], from[3]};
        }
      }
      return &tile[product];
    } else {
      return regrouped(runs);
    }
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
    extern __shared__ __align__(1024) uint4 memory[];
    return *reinterpret_cast<Shared*>(memory);
  }

  static constexpr int kRuns = T::kInner / 8, kPairs = Products * T::kLaneRows * kRuns;
  Stage<T> stages[2];
  union {
    std::conditional_t<T::kIsHopper, Panels<T, T::kRows>, char> tile[Products];
    float2 partial[T::kTeamWarps > 1 ? T::kThreads / kWarp : 1][T::kTeamWarps > 1 ? kPairs : 1][kWarp];
  };
};

}  // namespace dpo::cuda
