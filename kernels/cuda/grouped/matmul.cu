// The grouped matmul that every card runs, a block for each tile. LoRA's thin products, whose time is that of reading
// one operand, use it on Hopper too.

#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "kernels/cuda/check.hpp"
#include "kernels/cuda/grouped/matmul.hpp"
#include "kernels/cuda/grouped/tiles.cuh"
#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/math/numbers.hpp"

namespace dpo::cuda {
namespace grouped {
namespace {

using math::BFloat16;

/// A block's warps lie Down x Across over its tile. Shared memory holds `Stages` runs of `Depth` terms.
template <int Rows, int Columns, int Depth, int Down, int Across, int Stages>
struct Tiling {
  static constexpr int kRows = Rows, kColumns = Columns, kDepth = Depth, kAcross = Across, kStages = Stages;
  static constexpr int kThreads = Down * Across * kWarp, kWarpRows = Rows / Down, kWarpColumns = Columns / Across;
};
using Square = Tiling<128, 128, 32, 2, 2, 4>;
using FewColumns = Tiling<64, 16, 128, 4, 1, 3>;
using FewRows = Tiling<16, 128, 64, 1, 4, 3>;
constexpr std::int64_t kMostThin = 32;

/// An operand's share in a tile: `Extent` of the result's rows or columns, by Depth terms at a time.
template <typename Shape, int Extent, Terms Order>
struct Panel {
  static constexpr bool kIsAlong = Order == Terms::along_rows;
  static constexpr int kLines = kIsAlong ? Extent : Shape::kDepth, kLength = kIsAlong ? Shape::kDepth : Extent;
  static constexpr int kLineBytes = 2 * kLength + 16;  // so that 8 lines lie in different banks
  static constexpr int kBytes = kLines * kLineBytes;

  const BFloat16* first;
  std::int64_t stride;
  int extent;  ///< that exists

  /// From the matrix that starts at row `top` of `tensor`, and has `size` of the result's rows or columns.
  __device__ Panel(const Tensor& tensor, std::int64_t top, int from, int size)
      : first(kIsAlong ? tensor.row<BFloat16>(top + from) : tensor.row<BFloat16>(top) + from),
        stride(tensor.stride),
        extent(size - from) {}

  /// What does not exist arrives as zeros.
  __device__ void fetch(std::uint32_t to, int term, int terms) const {
    constexpr int kPerLine = kLength / 8, kStep = Shape::kThreads / kPerLine;
    static_assert(kLines % kStep == 0);
    const int line = static_cast<int>(threadIdx.x) / kPerLine, at = static_cast<int>(threadIdx.x) % kPerLine * 8;
    const BFloat16* from = first + (kIsAlong ? line * stride + term : (term + line) * stride) + at;
    to += line * kLineBytes + 2 * at;
    if (extent >= Extent && terms - term >= Shape::kDepth) {  // the usual case, in far fewer instructions
#pragma unroll
      for (int i = 0; i < kLines; i += kStep) start_partial_copy(to + i * kLineBytes, from + i * stride, 16);
      return;
    }
    const int lines = kIsAlong ? extent : terms - term;
    const int bytes = 2 * min(max((kIsAlong ? terms - term : extent) - at, 0), 8);
#pragma unroll
    for (int i = 0; i < kLines; i += kStep)
      start_partial_copy(to + i * kLineBytes, from + i * stride, line + i < lines ? bytes : 0);
  }

  /// 16 x 16 values, as mma() takes its A, or two of its B.
  template <bool IsLeft>
  static __device__ void read(Pair (&to)[4], std::uint32_t panel, int from, int term) {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    (IsLeft ? from : term) += lane / 8 % 2 * 8;
    (IsLeft ? term : from) += lane / 16 * 8;
    load_matrices<!kIsAlong>(to,
                             panel + ((kIsAlong ? from : term) + lane % 8) * kLineBytes + 2 * (kIsAlong ? term : from));
  }
};

template <typename Shape, typename Form>
struct Product {
  using Left = Panel<Shape, Shape::kRows, Form::kLeft>;
  using Right = Panel<Shape, Shape::kColumns, Form::kRight>;
  static constexpr int kStageBytes = Left::kBytes + Right::kBytes, kBytes = Shape::kStages * kStageBytes;
  static constexpr int kStrips = Shape::kWarpRows / 16, kBlocks = Shape::kWarpColumns / 8;

  /// Adds the tile's share of left x right to the sums of the warp at `row` and `column`.
  static __device__ __forceinline__ void add(Sums<kBlocks> (&sums)[kStrips], const GroupedMatmul& product,
                                             const Tensor& left_tensor, const Tensor& right_tensor, const Tile& tile,
                                             int row, int column) {
    extern __shared__ __align__(16) std::byte stages[];
    const int columns = static_cast<int>(product.out.columns);
    const int terms = Form::kSumsGroups ? tile.end - tile.begin : static_cast<int>(left_tensor.columns);
    const std::int64_t matrix = std::int64_t{tile.group} * (Right::kIsAlong ? columns : terms);
    const Left left(left_tensor, tile.begin, tile.row, tile.row + tile.height);
    const Right right(right_tensor, Form::kSumsGroups ? tile.begin : matrix, tile.column, columns);
    const auto stage_of = [&](int run) { return shared_address(stages) + run % Shape::kStages * kStageBytes; };
    const auto fetch = [&](int run) {
      if (run * Shape::kDepth < terms) {
        left.fetch(stage_of(run), run * Shape::kDepth, terms);
        right.fetch(stage_of(run) + Left::kBytes, run * Shape::kDepth, terms);
      }
      close_batch();
    };

    // Each step of 16 terms is read into registers during the one before.
    constexpr int kSteps = Shape::kDepth / 16;
    Pair a[2][kStrips][4], b[2][kBlocks / 2][4];
    const auto read = [&](int run, int step) {
      if (step == 0) finish_batches_but<Shape::kStages - 2>(), __syncthreads();
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        Left::template read<true>(a[step % 2][i], stage_of(run), row + 16 * i, 16 * step);
#pragma unroll
      for (int j = 0; j < kBlocks / 2; ++j)
        Right::template read<false>(b[step % 2][j], stage_of(run) + Left::kBytes, column + 16 * j, 16 * step);
    };

    for (int run = 0; run < Shape::kStages - 1; ++run) fetch(run);
    read(0, 0);
    for (int run = 0; run * Shape::kDepth < terms; ++run) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        read(run + (step + 1) / kSteps, (step + 1) % kSteps);
        if (step == 0) fetch(run + Shape::kStages - 1);
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
#pragma unroll
          for (int j = 0; j < kBlocks; ++j) {
            const Pair(&both)[4] = b[step % 2][j / 2];
            mma(sums[i][j][0], sums[i][j][1], a[step % 2][i], both[j % 2 * 2], both[j % 2 * 2 + 1]);
          }
        }
      }
    }
  }
};

/// Two neighbours, of which so many are `wanted`.
__device__ __forceinline__ void put(BFloat16* to, float first, float second, int wanted, bool /*adds*/) {
  if (wanted > 1) *reinterpret_cast<Pair*>(to) = pair_of(first, second);
  if (wanted == 1) math::narrow(*to, first);
}
/// Each cell has one writer, so an atomic sum repeats. It spares the wait for the old value.
__device__ __forceinline__ void put(float* to, float first, float second, int wanted, bool adds) {
  if (wanted > 0) adds ? void(atomicAdd(to, first)) : void(to[0] = first);
  if (wanted > 1) adds ? void(atomicAdd(to + 1, second)) : void(to[1] = second);
}

template <typename Shape, typename Form>
__global__ void __launch_bounds__(Shape::kThreads) grouped_kernel(const __grid_constant__ GroupedMatmul product) {
  using Main = Product<Shape, Form>;
  Tile tile;
  if (!Tiles<Shape::kRows, Shape::kColumns, Form::kSumsGroups>(product).find(static_cast<int>(blockIdx.x), tile))
    return;
  const int warp = static_cast<int>(threadIdx.x / kWarp), lane = static_cast<int>(threadIdx.x % kWarp);
  const int row = warp / Shape::kAcross * Shape::kWarpRows, column = warp % Shape::kAcross * Shape::kWarpColumns;

  Sums<Main::kBlocks> sums[Main::kStrips];
#pragma unroll
  for (int i = 0; i < Main::kStrips; ++i) start_sums(sums[i], product, tile, row + 16 * i, column);
  Main::add(sums, product, product.left.tensor, product.right.tensor, tile, row, column);
  if constexpr (!Form::kSumsGroups) {
    if (product.thin_left) {
      __syncthreads();
      Product<Shape, ByPlain>::add(sums, product, product.thin_left, product.thin_right, tile, row, column);
    }
  }

  using Out = std::conditional_t<Form::kSumsGroups, float, BFloat16>;
  const std::int64_t top = (Form::kSumsGroups ? tile.group * product.left.tensor.columns : tile.begin) + tile.row;
  const int first = tile.column + column + lane % 4 * 2, columns = static_cast<int>(product.out.columns) - first;
#pragma unroll
  for (int i = 0; i < 2 * Main::kStrips; ++i) {
    const int own = row + 8 * i + lane / 4;
    if (own >= tile.height) break;
#pragma unroll
    for (int j = 0; j < Main::kBlocks; ++j) {
      const float(&pair)[2] = sums[i / 2][j][i % 2];
      put(product.out.row<Out>(top + own) + first + 8 * j, product.scale * pair[0], product.scale * pair[1],
          columns - 8 * j, product.adds);
    }
  }
}

template <typename Shape, typename Form>
void launch(const GroupedMatmul& product, cudaStream_t stream) {
  constexpr int kBytes =
      std::max(Product<Shape, Form>::kBytes, Form::kSumsGroups ? 0 : Product<Shape, ByPlain>::kBytes);
  static_assert(kBytes <= 99 << 10);
  const auto kernel = grouped_kernel<Shape, Form>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes), "grouped_matmul");
  const std::int64_t tiles = Tiles<Shape::kRows, Shape::kColumns, Form::kSumsGroups>::most(product);
  kernel<<<tiles, Shape::kThreads, kBytes, stream>>>(product);
  check(cudaGetLastError(), "grouped_matmul");
}

bool has_aligned_rows(const Tensor& tensor) {
  return (reinterpret_cast<std::uintptr_t>(tensor.data) | tensor.stride * size_of(tensor.type)) % 16 == 0;
}

}  // namespace
}  // namespace grouped

void GroupedMatmuls::multiply(const GroupedMatmul& product) const {
  using namespace grouped;
  if (product.out.elements() == 0) return;
  for (const Tensor& tensor :
       {product.out, product.left.tensor, product.right.tensor, product.thin_left, product.thin_right}) {
    if (!has_aligned_rows(tensor)) throw std::logic_error("a grouped matmul was given rows that are not aligned");
  }
  if (product.left.is_transposed && product.left.rows() <= kMostThin)
    return launch<FewRows, OverGroups>(product, stream);
  if (product.right.is_transposed && product.out.columns <= kMostThin)
    return launch<FewColumns, ByTransposed>(product, stream);
  if (is_hopper && product.out.columns % 8 == 0 && product.left.tensor.rows > 0)
    return multiply_on_hopper(product, multiprocessors, stream);
  with_form(product, [&]<typename Form>(Form) { launch<Square, Form>(product, stream); });
}

}  // namespace dpo::cuda
