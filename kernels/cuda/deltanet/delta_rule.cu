#include <algorithm>

#include "kernels/cuda/deltanet/delta_rule.hpp"
#include "kernels/cuda/deltanet/problem.cuh"
#include "kernels/math/token_loop.hpp"

namespace dpo::cuda {
namespace {

using chunked::Stage;
using deltanet::Workspace;

struct Block {
  static constexpr int kThreads = 128;

  static __device__ int first() { return threadIdx.x; }
  static __device__ int size() { return kThreads; }
  static __device__ void meet() { __syncthreads(); }
};

template <typename T>
__global__ void __launch_bounds__(Block::kThreads)
    token_loop_kernel(const __grid_constant__ math::TokenLoopProblem problem) {
  math::TokenLoop<T, Block>(problem, blockIdx.x).run();
}

/// Plain and slow: it is there so that tight tolerances can test the rest, and for heads of unusual sizes.
class TokenLoopRule final : public deltanet::DeltaRule {
 public:
  TokenLoopRule(const DeltaNetShape& shape, cudaStream_t stream) : shape_(shape), stream_(stream) {}

  void forward(const Call& call, const Workspace& workspace) override { run({shape_, call, workspace}); }
  void backward(const Call& call, const Workspace& workspace) override { run({shape_, call, workspace}); }

 private:
  void run(const math::TokenLoopProblem& problem) const {
    math::with_compute_type(shape_.type, [&]<typename T>(T) {
      token_loop_kernel<T><<<problem.layout.workers, Block::kThreads, 0, stream_>>>(problem);
    });
    check(cudaGetLastError(), "DeltaNet");
  }

  DeltaNetShape shape_;
  cudaStream_t stream_;
};

class ChunkedRule final : public deltanet::DeltaRule {
 public:
  ChunkedRule(const DeltaNetSpec& spec, cudaStream_t stream) : spec_(spec), stream_(stream) {}

  void forward(const Call& call, const Workspace& workspace) override { run(call, workspace, false); }
  void backward(const Call& call, const Workspace& workspace) override { run(call, workspace, true); }

 private:
  /// Takes as many heads at once as the workspace has room for, which is usually all.
  void run(const Call& call, const Workspace& workspace, bool is_backward) const {
    const std::span<const Segment> segments = call.inputs.segments.on_host;
    const bool has_completions =
        std::any_of(segments.begin(), segments.end(), [](const Segment& segment) { return segment.prefix >= 0; });
    const std::int64_t most = workspace.rule.bytes() / deltanet::ChunkBuffers::bytes_per_key_head(
                                                           spec_, call.chunks, std::ssize(segments), is_backward);
    const std::int64_t at_once = ceil_div(spec_.key_heads, ceil_div(spec_.key_heads, most));
    for (std::int64_t first = 0; first < spec_.key_heads; first += at_once) {
      const chunked::Problem problem =
          problem_of(call, workspace, first, std::min(at_once, spec_.key_heads - first), is_backward);
      chunked::prepare(problem, stream_);
      if (!call.wants_carry_only) chunked::scan(problem, Stage::prefixes, stream_);
      if (has_completions) chunked::scan(problem, Stage::completions, stream_);
      if (!is_backward) continue;
      if (has_completions) chunked::scan_back(problem, Stage::completions, stream_);
      chunked::scan_back(problem, Stage::prefixes, stream_);
      if (!call.wants_carry_only) chunked::find_gradients(problem, stream_);
    }
  }

  [[nodiscard]] chunked::Problem problem_of(const Call& call, const Workspace& workspace, std::int64_t first_key_head,
                                            std::int64_t key_heads, bool is_backward) const {
    const SegmentTable& segments = call.inputs.segments;
    Arena arena(workspace.rule);
    return {.first_key_head = static_cast<int>(first_key_head),
            .key_heads = static_cast<int>(key_heads),
            .group = static_cast<int>(spec_.group()),
            .key_size = static_cast<int>(spec_.key_size),
            .value_size = static_cast<int>(spec_.value_size),
            .segment_count = static_cast<int>(segments.on_host.size()),
            .chunk_count = static_cast<int>(call.chunks),
            .segments = segments.on_device.row<Segment>(),
            .chunks = workspace.chunk_list(),
            .first_chunks = workspace.first_chunks.row<std::int32_t>(),
            .inputs = call.inputs,
            .out = call.out,
            .gradients = call.gradients,
            .d_g = workspace.d_g,
            .buffers = {arena, spec_, key_heads, call.chunks, std::ssize(segments.on_host), is_backward}};
  }

  DeltaNetSpec spec_;
  cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<deltanet::DeltaRule> make_delta_rule(const DeltaNetShape& shape, cudaStream_t stream) {
  if (shape.is_chunked()) return std::make_unique<ChunkedRule>(shape.spec, stream);
  return std::make_unique<TokenLoopRule>(shape, stream);
}

}  // namespace dpo::cuda
