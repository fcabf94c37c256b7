// The state along a segment, and its gradient back. A block takes a segment and a slice of a value head.
//
// The state's columns do not mix, so each warp keeps 16 of them and needs nothing from the others. All is transposed:
// what a warp holds is then the left side of each product, and what the chunk brings is the right.

#include "kernels/cuda/deltanet/problem.cuh"

namespace dpo::cuda::chunked {
namespace {

constexpr int kThreads = kSlice / kWarpRows * kWarp;

template <int KeySize>
struct Shared {
  Tile<KeySize> q, k;
  Tile<kChunk> solution, scores;
  Tile<kSlice> values;  ///< a warp replaces its columns of the input with its result
  ChunkScales scales;
};

template <int KeySize>
struct Scan {
  __device__ explicit Scan(const Problem& of)
      : problem(of),
        shared(shared_memory<Shared<KeySize>>()),
        slice(blockIdx.x % (of.value_size / kSlice)),
        head(blockIdx.x / (of.value_size / kSlice) % of.heads()),
        index(blockIdx.x / (of.value_size / kSlice) / of.heads()),
        segment(of.segments[index]),
        first_chunk(of.first_chunks[index]),
        chunks((segment.keys + kChunk - 1) / kChunk) {}

  [[nodiscard]] __device__ bool is_in(Stage stage) const { return (segment.prefix < 0) == (stage == Stage::prefixes); }
  [[nodiscard]] __device__ bool is_completion(int other) const {
    return other < problem.segment_count && problem.segments[other].prefix == index;
  }
  [[nodiscard]] __device__ Chunk chunk_at(int number) const {
    const int position = number * kChunk;
    return {index, position, segment.first_key + position, min(kChunk, segment.keys - position)};
  }

  /// Replaces the last chunk in shared memory with this one.
  __device__ __forceinline__ void fetch(int number, const Tensor& values, bool with_queries) const {
    const Chunk chunk = chunk_at(number);
    const int place = first_chunk + number;
    __syncthreads();
    shared.k.template start_fetch<kThreads>(problem.keys_in(problem.inputs.k, chunk, head / problem.group));
    shared.values.template start_fetch<kThreads>(problem.values_in(values, chunk, head, slice));
    shared.solution.template start_fetch<kThreads>(problem.square(problem.buffers.solutions, place, head));
    start_fetch(shared.scales, problem.scales(place, head));
    if (with_queries) {
      shared.q.template start_fetch<kThreads>(problem.keys_in(problem.inputs.q, chunk, head / problem.group));
      shared.scores.template start_fetch<kThreads>(problem.square(problem.buffers.scores, place, head));
    }
    finish_copies();
    __syncthreads();
  }
  __device__ __forceinline__ void store_result(const Rows& to) const {
    __syncthreads();
    shared.values.template store<kThreads>(to);
  }
  [[nodiscard]] __device__ auto own_values() const { return shared.values.transposed().from(warp() * kWarpRows, 0); }
  [[nodiscard]] __device__ float decay() const { return __expf(shared.scales.log_decay[kChunk - 1]); }

  __device__ __forceinline__ void save(const Left<KeySize>& state, const Tensor& buffer, int number) const {
    state.store(problem.state(buffer, first_chunk + number, head, slice).at(warp() * kWarpRows, 0));
  }
  [[nodiscard]] __device__ float* handover(int of_segment) const {
    return problem.of<float>(problem.buffers.handovers, of_segment, head) +
           (slice * kSlice + warp() * kWarpRows) * KeySize;
  }
  /// This warp's part, as of a handover.
  [[nodiscard]] __device__ Carry carry() const {
    return problem.inputs.segments.carry.from(
        (problem.column_of(head) * problem.value_size + slice * kSlice + warp() * kWarpRows) * KeySize);
  }
  __device__ __forceinline__ void hand_over(Sums<KeySize>& state, float* to) const {
    if (to == nullptr) return;
    state.each([&](float value, int row, int column) { to[row * KeySize + column] = value; });
  }
  __device__ __forceinline__ void take_over(Sums<KeySize>& state, const float* from) const {
    if (from == nullptr) return;
    state.each([&](float& value, int row, int column) { value += from[row * KeySize + column]; });
  }

  const Problem& problem;
  Shared<KeySize>& shared;
  int slice, head, index;
  Segment segment;
  int first_chunk, chunks;
};

template <int KeySize, bool Saves>
__global__ void __launch_bounds__(kThreads, 2) scan_kernel(const __grid_constant__ Problem problem, Stage stage) {
  const Scan<KeySize> scan(problem);
  if (!scan.is_in(stage)) return;
  Shared<KeySize>& shared = scan.shared;
  Sums<KeySize> state;
  scan.take_over(state, scan.segment.prefix >= 0 ? scan.handover(scan.segment.prefix) : scan.carry().before);

  for (int number = 0; number < scan.chunks; ++number) {
    const Left<KeySize> before = state.rounded();
    if constexpr (Saves) scan.save(before, problem.buffers.states, number);
    scan.fetch(number, problem.inputs.v, !Saves);

    Sums<kChunk> errors, updates;
    errors.add_product(before, shared.k.transposed());
    errors.scale_columns(shared.scales.read, -1);
    errors.add_values(scan.own_values());
    updates.add_product<Shape::upper>(errors.rounded(), shared.solution.transposed());
    if constexpr (Saves) {
      updates.put(scan.own_values());
    } else {
      Sums<kChunk> out;
      out.add_product(before, shared.q.transposed());
      out.scale_columns(shared.scales.query);
      out.add_product<Shape::upper>(updates.rounded(), shared.scores.transposed());
      out.put(scan.own_values());
    }
    updates.scale_columns(shared.scales.write);
    state.scale(scan.decay());
    state.add_product(updates.rounded(), shared.k.plain());
    scan.store_result(Saves ? problem.updates(scan.first_chunk + number, scan.head, scan.slice)
                            : problem.values_in(problem.out, scan.chunk_at(number), scan.head, scan.slice));
  }
  scan.hand_over(state, scan.is_completion(scan.index + 1) ? scan.handover(scan.index) : scan.carry().after);
}

/// With dS the gradient of the state after the chunk:
///   dU = P' dO + exp(c[last] - c) K dS;   dV = T' dU;   dS <- exp(c[last]) dS + (exp(c) Q)' dO - (exp(c) K)' dV.
template <int KeySize>
__global__ void __launch_bounds__(kThreads, 2) scan_back_kernel(const __grid_constant__ Problem problem, Stage stage) {
  const Scan<KeySize> scan(problem);
  if (!scan.is_in(stage)) return;
  Shared<KeySize>& shared = scan.shared;
  Sums<KeySize> d_state;
  for (int next = scan.index + 1; scan.is_completion(next); ++next) scan.take_over(d_state, scan.handover(next));
  scan.take_over(d_state, scan.carry().d_after);

  for (int number = scan.chunks - 1; number >= 0; --number) {
    const Left<KeySize> d_after = d_state.rounded();
    scan.save(d_after, problem.buffers.d_states, number);
    scan.fetch(number, problem.gradients.d_out, true);

    Sums<kChunk> d_updates, d_out, d_v;
    d_updates.add_product(d_after, shared.k.transposed());
    d_updates.scale_columns(shared.scales.write);
    d_out.add_values(scan.own_values());
    d_updates.add_product<Shape::lower>(d_out.rounded(), shared.scores.plain());
    d_out.scale_columns(shared.scales.query);
    d_state.scale(scan.decay());
    d_state.add_product(d_out.rounded(), shared.q.plain());
    d_v.add_product<Shape::lower>(d_updates.rounded(), shared.solution.plain());
    d_v.put(scan.own_values());
    d_v.scale_columns(shared.scales.read, -1);
    d_state.add_product(d_v.rounded(), shared.k.plain());
    scan.store_result(problem.values_in(problem.gradients.d_v, scan.chunk_at(number), scan.head, scan.slice));
  }
  scan.hand_over(d_state, scan.segment.prefix >= 0 ? scan.handover(scan.index) : scan.carry().d_before);
}

int blocks_of(const Problem& problem) {
  return problem.segment_count * problem.heads() * (problem.value_size / kSlice);
}

}  // namespace

void scan(const Problem& problem, Stage stage, cudaStream_t stream) {
  with_key_size(problem, [&]<int KeySize>() {
    launch<Shared<KeySize>>(problem.out ? scan_kernel<KeySize, false> : scan_kernel<KeySize, true>, blocks_of(problem),
                            kThreads, stream, problem, stage);
  });
}

void scan_back(const Problem& problem, Stage stage, cudaStream_t stream) {
  with_key_size(problem, [&]<int KeySize>() {
    launch<Shared<KeySize>>(scan_back_kernel<KeySize>, blocks_of(problem), kThreads, stream, problem, stage);
  });
}

}  // namespace dpo::cuda::chunked
