#include <stdexcept>

#include "kernels/cuda/attention/attention.hpp"
#include "kernels/cuda/attention/passes.cuh"

namespace dpo::cuda {
namespace {

DPO_HOST_DEVICE int tiles_of(const Problem& p, const Segment& segment, Side side, int tile_rows) {
  if (p.decodes && segment.queries == 1) return 0;
  // cuDNN adds to the gradients of keys that have no query of their own, so those need their zeros.
  if (p.is_left_out(segment) && (side == Side::queries || segment.queries == segment.keys)) return 0;
  return ((side == Side::keys ? segment.keys : segment.queries * p.group) + tile_rows - 1) / tile_rows;
}

/// The rows that a segment's slowest tile meets.
__device__ int work_of(const Problem& p, int index, Side side) {
  const Segment& segment = p.segments[index];
  if (side == Side::queries) return segment.keys + (segment.prefix < 0 ? 0 : p.segments[segment.prefix].keys);
  int queries = 0;
  for (int reader = index; p.reads(reader, index); ++reader) queries += p.segments[reader].queries;
  return queries;
}

/// Blocks start in order, so the slow ones go first. A segment's tiles stay together, since they read the same rows.
/// The grid is a warp for each segment.
__global__ void list_kernel(Problem p, Tile* tiles, Side side, int tile_rows) {
  const int index = blockIdx.x, work = work_of(p, index, side);
  int before = 0;
  for (int other = lane(); other < p.segment_count; other += kWarp) {
    const int theirs = work_of(p, other, side);
    if (theirs > work || (theirs == work && other < index)) before += tiles_of(p, p.segments[other], side, tile_rows);
  }
  before = across<kWarp>(before);
  const Segment segment = p.segments[index];
  const bool has_prefix = segment.prefix >= 0 && !p.is_left_out(p.segments[segment.prefix]);
  const int count = tiles_of(p, segment, side, tile_rows);
  for (int tile = lane(); tile < count; tile += kWarp) {
    const int first_row = (side == Side::keys ? tile : count - 1 - tile) * tile_rows;
    tiles[before + tile] = {index, first_row, segment, has_prefix ? p.segments[segment.prefix] : Segment{}};
  }
}

void require_aligned(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if ((reinterpret_cast<std::uintptr_t>(tensor.data) | tensor.stride * size_of(tensor.type)) % 16 != 0) {
      throw std::logic_error("attention was given rows that do not start at multiples of 16 bytes");
    }
  }
}

class BuiltinAttention final : public Attention {
 public:
  BuiltinAttention(const AttentionShape& shape, const Tensor& workspace, cudaStream_t stream, bool is_hopper,
                   int most_keys)
      : shape_(shape), workspace_(workspace), stream_(stream), is_hopper_(is_hopper), most_keys_(most_keys) {}

  void forward(const AttentionCall& call) override {
    const Passes passes = passes_of(call, {});
    if (!is_hopper_ || !passes.forward_on_hopper()) passes.forward();
    if (shape_.decodes) passes.decode(reinterpret_cast<float*>(workspace_.data + deltas_bytes(shape_)));
  }
  void backward(const AttentionCall& call, const AttentionGradients& gradients) override {
    const Passes passes = passes_of(call, gradients);
    if (!is_hopper_ || !passes.query_backward_on_hopper()) passes.query_backward();
    if (!is_hopper_ || !passes.key_backward_on_hopper()) passes.key_backward();
    add_sink_gradients(passes.problem, stream_);
  }

 private:
  Passes passes_of(const AttentionCall& call, const AttentionGradients& gradients) const {
    require_aligned({call.q, call.k, call.v, call.out, gradients.d_out, gradients.d_q, gradients.d_k, gradients.d_v});
    Problem problem(shape_.spec, call, gradients, workspace_.row<float>());
    problem.most_keys = most_keys_;
    problem.decodes = shape_.decodes;
    return {problem, call.segments, reinterpret_cast<Tile*>(workspace_.data + deltas_bytes(shape_)), stream_};
  }

  AttentionShape shape_;
  Tensor workspace_;
  cudaStream_t stream_;
  bool is_hopper_;
  int most_keys_;
};

}  // namespace

int Passes::list_tiles(Side side, int tile_rows) const {
  int count = 0;
  for (const Segment& segment : segments) count += tiles_of(problem, segment, side, tile_rows);
  if (count > 0) list_kernel<<<segments.size(), kWarp, 0, stream>>>(problem, tiles, side, tile_rows);
  return count;
}

std::unique_ptr<Attention> make_builtin_attention(const AttentionShape& shape, const Tensor& workspace,
                                                  cudaStream_t stream, bool is_hopper, int most_keys) {
  return std::make_unique<BuiltinAttention>(shape, workspace, stream, is_hopper, most_keys);
}

}  // namespace dpo::cuda
