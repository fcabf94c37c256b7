// What both twins of the grouped matmul share: the order of the result's tiles, and what their sums start from.
#pragma once

#include "kernels/backend.hpp"
#include "kernels/cuda/warps.cuh"

namespace dpo::cuda::grouped {

/// Which way an operand's terms, the dimension that is summed over, run in memory.
enum class Terms : std::uint8_t { along_rows, down_columns };

/// The three products: y = x W', dx = dy W and dW = dy' x.
template <Terms Left, Terms Right>
struct Form {
  static constexpr Terms kLeft = Left, kRight = Right;
  static constexpr bool kSumsGroups = Left == Terms::down_columns;
};
using ByTransposed = Form<Terms::along_rows, Terms::along_rows>;
using ByPlain = Form<Terms::along_rows, Terms::down_columns>;
using OverGroups = Form<Terms::down_columns, Terms::down_columns>;

/// Calls `action` with the Form of `product`.
template <typename Action>
void with_form(const GroupedMatmul& product, const Action& action) {
  if (product.left.is_transposed) return action(OverGroups{});
  product.right.is_transposed ? action(ByTransposed{}) : action(ByPlain{});
}

struct Tile {
  int group;
  int begin, end;   ///< the group's rows
  int row, column;  ///< where it starts in the group's result
  int height;       ///< of the group's result, from `row` on
};

/// Numbers the tiles of all groups. Only the device knows how many there are.
template <int Rows, int Columns, bool SumsGroups>
class Tiles {
 public:
  /// A group has at most one row of tiles that is not full.
  static std::int64_t most(const GroupedMatmul& product) {
    const std::int64_t groups = product.groups(), rows = product.out.rows;
    return (SumsGroups ? groups * ceil_div(rows / groups, Rows) : rows / Rows + (groups < rows ? groups : rows)) *
           ceil_div(product.out.columns, Columns);
  }

  explicit __device__ Tiles(const GroupedMatmul& product) : product_(product) {}

  /// False past the last one. Each call's `index` is above the one before.
  __device__ bool find(int index, Tile& tile) {
    const int across = (static_cast<int>(product_.out.columns) + Columns - 1) / Columns;
    const auto* offsets = product_.offsets.row<std::int32_t>();
    for (; group_ < static_cast<int>(product_.groups()); ++group_) {
      const int begin = __ldg(offsets + group_), end = __ldg(offsets + group_ + 1);
      const int height = SumsGroups ? static_cast<int>(product_.left.tensor.columns) : end - begin;
      const int down = (height + Rows - 1) / Rows, own = index - passed_;
      if (own < down * across) {
        const int above = own / (kBand * across) * kBand, in_band = own - above * across;
        const int band = min(kBand, down - above), row = (above + in_band % band) * Rows;
        tile = {group_, begin, end, row, in_band / band * Columns, height - row};
        return true;
      }
      passed_ += down * across;
    }
    return false;
  }

 private:
  /// Tiles go down a band of this many before they go across, so those that run together share operands in L2.
  static constexpr int kBand = 16;

  const GroupedMatmul& product_;
  int group_ = 0, passed_ = 0;
};

/// A warp's sums for 16 rows, as tensor cores hold them: of each block of 8 columns, lane l has rows l / 4 and 8 below
/// it, and the two columns from l % 4 * 2.
template <int Blocks>
using Sums = float[Blocks][2][2];

/// Sets them to the biases, or to 0. They start at `row` and `column` of the tile.
template <int Blocks>
__device__ __forceinline__ void start_sums(Sums<Blocks>& sums, const GroupedMatmul& product, const Tile& tile, int row,
                                           int column) {
#pragma unroll
  for (auto& block : sums) block[0][0] = block[0][1] = block[1][0] = block[1][1] = 0;
  if (!product.biases) return;
  const int lane = static_cast<int>(threadIdx.x % kWarp), first = tile.column + column + lane % 4 * 2;
  const float* biases = product.biases.row<float>(tile.group * product.out.columns + first);
  const auto weight_of = [&](int own) {
    const bool has_one = product.bias_weights && own < tile.height;
    return has_one ? __ldg(product.bias_weights.row<float>(tile.begin + tile.row + own)) : 1.0F;
  };
  const float upper = weight_of(row + lane / 4), lower = weight_of(row + lane / 4 + 8);
  const int columns = static_cast<int>(product.out.columns) - first;
#pragma unroll
  for (int i = 0; i < 2 * Blocks; ++i) {
    const float bias = i / 2 * 8 + i % 2 < columns ? __ldg(biases + i / 2 * 8 + i % 2) : 0;
    sums[i / 2][0][i % 2] = upper * bias;
    sums[i / 2][1][i % 2] = lower * bias;
  }
}

}  // namespace dpo::cuda::grouped
