// LoRA's thin products wait for memory, not for arithmetic. So the wide matrix goes straight to registers, once, and is
// masked there. A warp takes a strip of its columns down a block's share of the rows.

#include <algorithm>

#include "kernels/cuda/check.hpp"
#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/cuda/thin_products.hpp"
#include "kernels/cuda/warps.cuh"
#include "kernels/math/activations.hpp"

namespace dpo::cuda {
namespace {

constexpr int kRanks = 16, kStep = 16;  // of one launch, and the rows of one step
constexpr int kThreads = kRanks * kStep, kWarps = kThreads / kWarp;
constexpr int kWidth = 8, kRuns = 2, kRunStep = 4 * kWidth;  // a lane's columns; four lanes share a row
constexpr int kSpan = kWarps * kRuns * kRunStep;             // a block's columns
constexpr int kAhead = 2 * kStep;                            // rows, beyond those that registers wait for
constexpr int kBlocks = 264;  // two for each of an H100's multiprocessors. On any card, so that sums keep their order

using Thin = std::uint16_t[kStep][kRanks];
using Run = math::Stored<Pair, kWidth / 2>;

__device__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ unsigned first_column(int run, int of_lane = lane() % 4) {
  return blockIdx.x * kSpan + (threadIdx.x / kWarp * kRuns + run) * kRunStep + of_lane * kWidth;
}

/// The bits of a bf16 value, or 0 outside the matrix.
__device__ Pair value_of(const Operand& matrix, std::int64_t row, std::int64_t column) {
  const std::int64_t down = matrix.is_transposed ? column : row, along = matrix.is_transposed ? row : column;
  const Tensor& held = matrix.tensor;
  return down < held.rows && along < held.columns ? held.row<std::uint16_t>(down)[along] : 0;
}
__device__ Pair pair_down(const Operand& matrix, std::int64_t row, std::int64_t column) {
  return value_of(matrix, row, column) | value_of(matrix, row + 1, column) << 16;
}

/// A lane's part of one step: of the rows lane / 4 and 8 further down, as mma() has them.
struct Piece {
  Run runs[2][kRuns];
  std::uint32_t keys[2];
  std::uint16_t thin;
};

/// Calls work(first row, piece, the step's rows of `thin`) for each step, with the next one's loads under way.
template <typename Work>
__device__ __forceinline__ void sweep(const Tensor& wide, const Tensor& thin, const Dropout& dropout, int rows_each,
                                      const Work& work) {
  __shared__ __align__(16) Thin staged[2];
  const int begin = static_cast<int>(blockIdx.y) * rows_each, end = min(begin + rows_each, static_cast<int>(wide.rows));
  const auto fetch = [&](int first) {
    Piece piece{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + lane() / 4 + 8 * half;
      if (row >= end) continue;
      if (dropout.probability > 0) piece.keys[half] = *dropout.row_keys.row<std::uint32_t>(row);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (first_column(run) >= wide.columns) continue;
        piece.runs[half][run] = *reinterpret_cast<const Run*>(wide.row<std::uint16_t>(row) + first_column(run));
      }
      if (row + kAhead < end && lane() % 4 < kRuns && first_column(lane() % 4, 0) < wide.columns)
        prefetch(wide.row<std::uint16_t>(row + kAhead) + first_column(lane() % 4, 0));
    }
    piece.thin = value_of({thin}, first + threadIdx.x / kRanks, threadIdx.x % kRanks);
    return piece;
  };
  Piece next = fetch(begin);
  for (int first = begin; first < end; first += kStep) {
    Piece piece = next;
    Thin& own = staged[first / kStep % 2];
    own[threadIdx.x / kRanks][threadIdx.x % kRanks] = piece.thin;
    next = fetch(first + kStep);
    __syncthreads();
    work(first, piece, own);
  }
}

__device__ __forceinline__ void mask(Piece& piece, const Dropout& dropout) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const math::RowMask row(dropout, piece.keys[half]);
#pragma unroll
    for (int i = 0; i < kRuns * kWidth; i += 2) {
      const unsigned first = first_column(i / kWidth);
      piece.runs[half][i / kWidth].at[i % kWidth / 2] &=
          (row.keeps(first, i % kWidth) ? 0xFFFFU : 0) | (row.keeps(first, i % kWidth + 1) ? 0xFFFF0000U : 0);
    }
  }
}

/// What each block leaves for finish_kernel.
struct Partials {
  float* narrowed;  ///< [blocks across, rows, kRanks]
  float* sums;      ///< [blocks down, kRanks, columns]
};

/// A sum does not care for the order of its terms, so a lane's eight neighbours serve as mma()'s scattered ones.
__global__ void __launch_bounds__(kThreads, 2)
    products_kernel(const __grid_constant__ ThinProducts products, int rows_each, Partials partials) {
  __shared__ __align__(8) float by_warp[kWarps][kStep][kRanks + 8];
  const Tensor& wide = products.wide;
  Run factor[2][kRuns];  // for the ranks lane / 4 and 8 further on
#pragma unroll
  for (int i = 0; i < 2 * kRuns * kWidth; i += 2) {
    const int half = i / (kRuns * kWidth), run = i / kWidth % kRuns;
    factor[half][run].at[i % kWidth / 2] =
        pair_down(products.factor, first_column(run) + i % kWidth, lane() / 4 + 8 * half);
  }
  float sums[2][kRuns][kWidth / 2][2] = {};  // likewise

  sweep(wide, products.thin, products.dropout.mask, rows_each, [&](int first, Piece& piece, const Thin& thin) {
    if (products.dropout.mask.probability > 0) mask(piece, products.dropout.mask);
    const auto& [upper, lower] = piece.runs;
    if (products.thin) {
      Pair by_rank[4];
      load_matrices<true>(by_rank, shared_address(&thin[lane() / 16 * 8 + lane() % 8][lane() / 8 % 2 * 8]));
#pragma unroll
      for (int i = 0; i < kRuns * 4; ++i) {
        mma(sums[0][i / 4][i % 4], sums[1][i / 4][i % 4], by_rank, transpose(upper[i / 4].at[i % 4]),
            transpose(lower[i / 4].at[i % 4]));
      }
    }
    if (!products.narrowed) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float narrowed[2][2] = {};
#pragma unroll
      for (int i = 0; i < kRuns * 4; i += 2) {
        const Pair *high = upper[i / 4].at + i % 4, *low = lower[i / 4].at + i % 4,
                   *by = factor[half][i / 4].at + i % 4;
        mma(narrowed[0], narrowed[1], {high[0], low[0], high[1], low[1]}, by[0], by[1]);
      }
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<float2*>(&by_warp[threadIdx.x / kWarp][lane() / 4 + 8 * i][8 * half + lane() % 4 * 2]) = {
            narrowed[i][0], narrowed[i][1]};
      }
    }
    __syncthreads();
    float sum = 0;
    for (const auto& own : by_warp) sum += own[threadIdx.x / kRanks][threadIdx.x % kRanks];
    if (first + threadIdx.x / kRanks < wide.rows)
      partials.narrowed[(blockIdx.x * wide.rows + first) * kRanks + threadIdx.x] = sum;
  });

#pragma unroll
  for (int i = 0; i < 2 * kRuns; ++i) {
    if (!products.thin || first_column(i % kRuns) >= wide.columns) continue;
    math::store(
        partials.sums + (blockIdx.y * kRanks + lane() / 4 + i / kRuns * 8) * wide.columns + first_column(i % kRuns),
        math::same_bits<math::Floats<kWidth>>(sums[i / kRuns][i % kRuns]));
  }
}

/// A thread for each of kRanks x rows values of `narrowed`, and for each of kRanks x columns sums.
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ ThinProducts products, dim3 blocks, Partials partials) {
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const int rows = static_cast<int>(products.wide.rows), columns = static_cast<int>(products.wide.columns);
  const auto total = [&](const float* first, unsigned count, int step) {
    float sum = 0;
#pragma unroll 8
    for (unsigned i = 0; i < count; ++i) sum += first[i * step + index];
    return sum / (1 - products.dropout.mask.probability);
  };
  if (const int row = index / kRanks, rank = index % kRanks;
      blockIdx.y == 1 && row < rows && rank < products.narrowed.columns) {
    math::narrow(products.narrowed.row<math::BFloat16>(row)[rank],
                 products.scale * total(partials.narrowed, blocks.x, kRanks * rows));
  }
  if (const int rank = index / columns, column = index % columns; blockIdx.y == 0 && rank < products.thin.columns) {
    const Tensor& sums = products.sums.tensor;
    (products.sums.is_transposed ? sums.row<float>(rank)[column] : sums.row<float>(column)[rank]) +=
        products.gain * total(partials.sums, blocks.y, kRanks * columns);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    add_dropped_kernel(Tensor out, Tensor left, Tensor right, Dropout dropout, int rows_each) {
  // The columns are dealt out so that each lane gets the results for its own.
  Pair factor[kRuns * 4][2];
#pragma unroll
  for (int i = 0; i < kRuns * 8; ++i) {
    factor[i / 2][i % 2] = pair_down({right}, lane() % 4 * 2 + i % 2 * 8,
                                     first_column(i / 8, lane() / 8) + i / 2 % 4 * 2 + lane() / 4 % 2);
  }
  const float gain = 1 / (1 - dropout.probability);
  sweep(out, left, dropout, rows_each, [&](int first, Piece& piece, const Thin& thin) {
    Pair by_row[4];
    load_matrices<false>(by_row, shared_address(&thin[lane() % 16][lane() / 16 * 8]));
    const math::RowMask masks[] = {{dropout, piece.keys[0]}, {dropout, piece.keys[1]}};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float product[2][kWidth / 2][2] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma(product[0][i], product[1][i], by_row, factor[4 * run + i][0], factor[4 * run + i][1]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto sum = math::Packed<math::BFloat16, kWidth>{piece.runs[half][run]}.floats();
        for (int i = 0; i < kWidth; ++i) {
          if (masks[half].keeps(first_column(run), i)) sum.at[i] += gain * product[half][i / 2][i % 2];
        }
        const int row = first + lane() / 4 + 8 * half;
        if (row < out.rows && first_column(run) < out.columns)
          math::store(out.row<math::BFloat16>(row) + first_column(run), sum);
      }
    }
  });
}

/// One wave of blocks over a wide matrix.
struct Grid {
  explicit Grid(const Tensor& wide) {
    blocks.x = ceil_div(wide.columns, kSpan);
    rows_each = static_cast<int>(round_up(ceil_div(wide.rows, std::max(1U, kBlocks / blocks.x)), kStep));
    blocks.y = ceil_div(wide.rows, rows_each);
  }

  dim3 blocks;
  int rows_each;
};

Tensor ranks_of(const Tensor& tensor, std::int64_t first, bool are_rows = false) {
  const std::int64_t count = std::min<std::int64_t>(kRanks, (are_rows ? tensor.rows : tensor.columns) - first);
  return are_rows ? tensor.row_range(first, count) : tensor.column_range(first, count);
}

}  // namespace

bool is_thin(const Tensor& wide, std::int64_t rank) {
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(wide.data) % sizeof(Run) == 0 && wide.stride % kWidth == 0 &&
                          wide.columns % kWidth == 0;
  return wide.type == DType::bfloat16 && wide.elements() > 0 && is_aligned && rank <= 2 * kRanks;
}

void thin_products(const ThinProducts& products, const Tensor& partials, cudaStream_t stream) {
  const Tensor& wide = products.wide;
  const std::int64_t across = ceil_div(wide.columns, kSpan);
  const std::int64_t sums = std::max<std::int64_t>(kBlocks, across) * kSpan * kRanks;
  const Partials room{partials.row<float>() + sums, partials.row<float>()};
  const std::int64_t most_rows = (partials.bytes() / size_of(DType::float32) - sums) / (across * kRanks);
  const std::int64_t rows_at_once = ceil_div(wide.rows, ceil_div(wide.rows, most_rows));
  for (std::int64_t row = 0; row < wide.rows; row += rows_at_once) {
    const auto rows_of = [&](const Tensor& all) { return all.row_range(row, std::min(rows_at_once, wide.rows - row)); };
    for (std::int64_t rank = 0; rank < products.rank(); rank += kRanks) {
      ThinProducts own = products;
      own.wide = rows_of(wide);
      own.dropout.mask.row_keys = rows_of(own.dropout.mask.row_keys);
      for (Tensor* thin : {&own.narrowed, &own.thin}) *thin = ranks_of(rows_of(*thin), rank);
      for (Operand* long_one : {&own.factor, &own.sums})
        long_one->tensor = ranks_of(long_one->tensor, rank, long_one->is_transposed);
      const Grid grid(own.wide);
      products_kernel<<<grid.blocks, kThreads, 0, stream>>>(own, grid.rows_each, room);
      const dim3 finishers(ceil_div(kRanks * std::max(own.wide.rows, wide.columns), kThreads), 2);
      finish_kernel<<<finishers, kThreads, 0, stream>>>(own, grid.blocks, room);
    }
  }
  check(cudaGetLastError(), "thin_products");
}

void add_dropped_product(const Tensor& out, const Tensor& left, const Tensor& right, const Dropout& dropout,
                         cudaStream_t stream) {
  const Grid grid(out);
  for (std::int64_t rank = 0; rank < left.columns; rank += kRanks) {
    add_dropped_kernel<<<grid.blocks, kThreads, 0, stream>>>(out, ranks_of(left, rank), ranks_of(right, rank, true),
                                                             dropout, grid.rows_each);
  }
  check(cudaGetLastError(), "add_dropped_product");
}

}  // namespace dpo::cuda
