// The grouped matmul on Hopper. A block stays on its multiprocessor and takes every so many tiles. One of its threads
// has the copy engine fill a ring of stages, running ahead into the next tile, while two warpgroups multiply 64 rows
// each.

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/check.hpp"
#include "kernels/cuda/grouped/matmul.hpp"
#include "kernels/cuda/grouped/tiles.cuh"
#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/cuda/tensor_map.hpp"

namespace dpo::cuda {
namespace grouped {
namespace {

using namespace hopper;

constexpr int kRows = 2 * kBox, kColumns = 4 * kBox;
constexpr int kWarpgroup = 4 * kWarp, kMultipliers = 2 * kWarpgroup;
constexpr int kWarpRows = 16, kPieceBytes = kWarpRows * kLineBytes;  // a warp's result leaves a line's width at a time
constexpr int kSwizzleBytes = 8 * kLineBytes;                        // its pattern repeats after so many

// Shared memory has the stages, some pieces for each warp, and two barriers for each stage.
constexpr int kStages = 4, kStageBytes = (kRows + kColumns) * kLineBytes, kPieces = 2;
constexpr int kPiecesAt = kStages * kStageBytes;
constexpr int kBarriersAt = kPiecesAt + kMultipliers / kWarp * kPieces * kPieceBytes;
constexpr int kBytes = kBarriersAt + kStages * 16 + kSwizzleBytes;

using WarpSums = Sums<kColumns / 8>;

struct Maps {
  CUtensorMap left, right, thin_left, thin_right, out;
};

/// A thread's place in the ring of stages.
struct Ring {
  std::uint32_t memory;
  int index = 0, lap = 0;

  [[nodiscard]] __device__ std::uint32_t stage() const { return memory + index * kStageBytes; }
  [[nodiscard]] __device__ std::uint32_t filled() const { return memory + kBarriersAt + index * 16; }
  [[nodiscard]] __device__ std::uint32_t emptied() const { return filled() + 8; }
  __device__ void advance() {
    if (++index == kStages) index = 0, lap ^= 1;
  }
};

template <typename Form>
__device__ int terms_of(const GroupedMatmul& product, const Tile& tile) {
  return Form::kSumsGroups ? tile.end - tile.begin : static_cast<int>(product.left.tensor.columns);
}

template <typename Form>
__device__ __forceinline__ void fetch(Ring& ring, const CUtensorMap& left, const CUtensorMap& right, const Tile& tile,
                                      int terms) {
  for (int term = 0; term < terms; term += kBox, ring.advance()) {
    await(ring.emptied(), ring.lap ^ 1);
    arrive_and_announce(ring.filled(), kStageBytes);
#pragma unroll
    for (int i = 0; i < kRows; i += kBox) {
      const int row = tile.row + i;
      const Corner at = Form::kSumsGroups ? Corner{row, tile.begin + term, 0} : Corner{term, tile.begin + row, 0};
      start_load(ring.stage() + i * kLineBytes, left, at, ring.filled());
    }
#pragma unroll
    for (int i = 0; i < kColumns; i += kBox) {
      const int column = tile.column + i;
      const Corner at = Form::kSumsGroups                   ? Corner{column, tile.begin + term, 0}
                        : Form::kRight == Terms::along_rows ? Corner{term, column, tile.group}
                                                            : Corner{column, term, tile.group};
      start_load(ring.stage() + (kRows + i) * kLineBytes, right, at, ring.filled());
    }
  }
}

/// Zeroes each box of a stage from line `first` on: those terms are the next group's.
__device__ __forceinline__ void cut_terms(const Ring& ring, int first) {
  for (int at = first * kLineBytes + 16 * static_cast<int>(threadIdx.x); at < kBoxBytes; at += 16 * kMultipliers) {
#pragma unroll
    for (int box = 0; box < kStageBytes; box += kBoxBytes)
      *static_cast<uint4*>(__cvta_shared_to_generic(ring.stage() + box + at)) = {};
  }
  publish_writes();
  synchronize_team<kMultipliers>(0);
}

__device__ __forceinline__ void release(std::uint32_t emptied) {
  if (threadIdx.x % kWarp == 0) arrive(emptied);
}

/// Starts on the 16 terms from `term` on of the current stage, for the tile's upper or lower `half`.
template <typename Form>
__device__ __forceinline__ void start_step(WarpSums& sums, const Ring& ring, int half, int term) {
  constexpr bool kLeftIsDown = Form::kLeft == Terms::down_columns, kRightIsDown = Form::kRight == Terms::down_columns;
  start_product<kLeftIsDown, kRightIsDown>(
      sums, describe(ring.stage() + half * kBoxBytes + term * (kLeftIsDown ? kLineBytes : 2), kBoxBytes),
      describe(ring.stage() + 2 * kBoxBytes + term * (kRightIsDown ? kLineBytes : 2), kBoxBytes));
}

/// Each stage's products start before those of the last one end.
template <typename Form>
__device__ __forceinline__ void multiply(WarpSums& sums, Ring& ring, int half, int terms) {
  if (terms <= 0) return;  // given a way round the loop, ptxas runs one product at a time
  std::uint32_t in_use = 0;
  pin(sums);
#pragma unroll 1
  for (int first = 0; first < terms; first += kBox, ring.advance()) {
    await(ring.filled(), ring.lap);
    if (Form::kSumsGroups && terms - first < kBox) cut_terms(ring, terms - first);
    open_products();
#pragma unroll
    for (int term = 0; term < kBox; term += 16) start_step<Form>(sums, ring, half, term);
    close_products();
    finish_products_but<1>();
    if (first > 0) release(in_use);
    in_use = ring.emptied();
  }
  finish_products_but<0>();
  release(in_use);
  pin(sums);
}

/// A stage of these is mostly zeros, so it stops at the last term.
__device__ __forceinline__ void multiply_thin(WarpSums& sums, Ring& ring, int half, int terms) {
#pragma unroll 1
  for (int term = 0; term < terms; term += 16) {
    if (term % kBox == 0) await(ring.filled(), ring.lap);
    open_products();
    start_step<ByPlain>(sums, ring, half, term % kBox);
    close_products();
    finish_products_but<0>();
    pin(sums);
    if ((term + 16) % kBox == 0 || term + 16 >= terms) release(ring.emptied()), ring.advance();
  }
}

__device__ __forceinline__ void skip(Ring& ring, int terms) {
  for (int first = 0; first < terms; first += kBox, ring.advance()) {
    await(ring.filled(), ring.lap);
    __syncwarp();  // a lane that is a lap late would wait for ever
    release(ring.emptied());
  }
}

/// Where byte `at` of a piece's `line` lies.
__device__ __forceinline__ void* swizzled(std::uint32_t piece, int line, int at) {
  return __cvta_shared_to_generic(piece + line * kLineBytes + (at ^ line % 8 * 16));
}

/// Writes the sums of the warp whose rows start at `row` of the tile, through its `pieces`.
template <typename Form>
__device__ __forceinline__ void write(const WarpSums& sums, const GroupedMatmul& product, const CUtensorMap& out,
                                      const Tile& tile, int row, std::uint32_t pieces) {
  constexpr int kValueBytes = Form::kSumsGroups ? 4 : 2, kWidth = kLineBytes / kValueBytes;
  static_assert(kColumns / kWidth % kPieces == 0);
  const int lane = static_cast<int>(threadIdx.x % kWarp), lines = tile.height - row;
#pragma unroll
  for (int i = 0; i < kColumns / kWidth; ++i) {
    const std::uint32_t piece = pieces + i % kPieces * kPieceBytes;
    finish_stores_but<kPieces - 1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kWidth / 4; ++j) {
      const float(&pair)[2] = sums[i * kWidth / 8 + j / 2][j % 2];
      void* to = swizzled(piece, lane / 4 + j % 2 * 8, (j / 2 * 8 + lane % 4 * 2) * kValueBytes);
      if constexpr (Form::kSumsGroups) {
        *static_cast<float2*>(to) = {product.scale * pair[0], product.scale * pair[1]};
      } else {
        *static_cast<Pair*>(to) = pair_of(product.scale * pair[0], product.scale * pair[1]);
      }
    }
    publish_writes();
    __syncwarp();
    const int column = tile.column + i * kWidth, top = tile.row + row;
    if (Form::kSumsGroups || lines >= kWarpRows) {
      const Corner at = Form::kSumsGroups ? Corner{column, top, tile.group} : Corner{column, tile.begin + top, 0};
      if (lane == 0) start_store(out, at, piece, Form::kSumsGroups && product.adds);
    } else if (const int own = column + lane % 8 * 8; own < product.out.columns) {
      // The copy engine would run on into the next group's rows.
#pragma unroll 1
      for (int line = lane / 8; line < lines; line += kWarp / 8) {
        *reinterpret_cast<uint4*>(product.out.row<std::uint16_t>(tile.begin + top + line) + own) =
            *static_cast<const uint4*>(swizzled(piece, line, lane % 8 * 16));
      }
    }
    close_stores();
  }
}

template <typename Form>
__global__ void __launch_bounds__(kMultipliers + kWarpgroup, 1)
    grouped_hopper_kernel(const __grid_constant__ GroupedMatmul product, const __grid_constant__ Maps maps) {
  extern __shared__ std::byte memory[];
  Ring ring{(shared_address(memory) + kSwizzleBytes - 1) / kSwizzleBytes * kSwizzleBytes};
  if (threadIdx.x < kStages) {
    const Ring own{ring.memory, static_cast<int>(threadIdx.x)};
    make_barrier(own.filled(), 1);
    make_barrier(own.emptied(), kMultipliers / kWarp);
    publish_writes();
  }
  __syncthreads();

  Tiles<kRows, kColumns, Form::kSumsGroups> tiles(product);
  Tile tile;
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / kWarp), 0);  // so the compiler knows it is uniform
  const int rank = Form::kSumsGroups ? 0 : static_cast<int>(product.thin_left.columns);
  if (warp >= kMultipliers / kWarp) {
    shrink_to<56>();
    if (threadIdx.x != kMultipliers) return;
    for (unsigned index = blockIdx.x; tiles.find(static_cast<int>(index), tile); index += gridDim.x) {
      fetch<Form>(ring, maps.left, maps.right, tile, terms_of<Form>(product, tile));
      fetch<ByPlain>(ring, maps.thin_left, maps.thin_right, tile, rank);
    }
  } else {
    grow_to<224>();
    const int half = warp / 4;
    for (unsigned index = blockIdx.x; tiles.find(static_cast<int>(index), tile); index += gridDim.x) {
      if (!Form::kSumsGroups && tile.height <= half * kBox) {
        skip(ring, terms_of<Form>(product, tile));
        skip(ring, rank);
        continue;
      }
      // The old values of a gradient come in while it multiplies, or their time would be added to that.
      if (const int column = static_cast<int>(threadIdx.x % kWarp) * kLineBytes / 4;
          Form::kSumsGroups && product.adds && column < kColumns)
        bring_to_l2(maps.out, {tile.column + column, tile.row + warp * kWarpRows, tile.group});
      WarpSums sums;
      start_sums(sums, product, tile, warp * kWarpRows, 0);
      multiply<Form>(sums, ring, half, terms_of<Form>(product, tile));
      multiply_thin(sums, ring, half, rank);
      write<Form>(sums, product, maps.out, tile, warp * kWarpRows,
                  ring.memory + kPiecesAt + warp * kPieces * kPieceBytes);
    }
    finish_stores_but<0>();
  }
}

template <typename Form>
void launch(const GroupedMatmul& product, int multiprocessors, cudaStream_t stream) {
  const std::int64_t groups = product.groups();
  const Maps maps{map_of(product.left.tensor, 1), map_of(product.right.tensor, Form::kSumsGroups ? 1 : groups),
                  map_of(product.thin_left, 1), map_of(product.thin_right, groups),
                  map_of(product.out, Form::kSumsGroups ? groups : 1, kWarpRows)};
  const auto kernel = grouped_hopper_kernel<Form>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes), "grouped_matmul");
  const std::int64_t tiles = Tiles<kRows, kColumns, Form::kSumsGroups>::most(product);
  kernel<<<std::min<std::int64_t>(tiles, multiprocessors), kMultipliers + kWarpgroup, kBytes, stream>>>(product, maps);
  check(cudaGetLastError(), "grouped_matmul");
}

}  // namespace
}  // namespace grouped

void multiply_on_hopper(const GroupedMatmul& product, int multiprocessors, cudaStream_t stream) {
  using namespace grouped;
  with_form(product, [&]<typename Form>(Form) { launch<Form>(product, multiprocessors, stream); });
}

}  // namespace dpo::cuda
