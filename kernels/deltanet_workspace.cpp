#include "kernels/deltanet_workspace.hpp"

#include <algorithm>
#include <cmath>

namespace dpo {
namespace deltanet {
namespace {

/// Each segment may end in a nearly empty chunk. A call with more than this many may take its heads in several passes.
constexpr std::int64_t kUsualSegments = 24;

Tensor take(Arena& arena, DType type, std::int64_t rows, std::int64_t columns = 1) {
  return arena.take(Part::scratch, Memory::device, type, rows, columns);
}

std::int64_t most_chunks(std::int64_t rows, std::int64_t segments) { return rows / kChunk + segments; }

std::int64_t rule_bytes(const DeltaNetShape& shape) {
  if (!shape.is_chunked()) {
    const TokenLoopLayout layout(shape);
    return layout.workers * layout.worker_floats * size_of(DType::float32);
  }
  const auto per_key_head = [&](std::int64_t segments) {
    return ChunkBuffers::bytes_per_key_head(shape.spec, most_chunks(shape.rows, segments), segments,
                                            shape.has_backward);
  };
  return std::max(per_key_head(shape.segments),
                  shape.spec.key_heads * per_key_head(std::min(shape.segments, kUsualSegments)));
}

}  // namespace

Workspace::Workspace(Arena& arena, const DeltaNetShape& shape)
    : chunks(take(arena, DType::uint8, most_chunks(shape.rows, shape.segments), sizeof(Chunk))),
      first_chunks(take(arena, DType::int32, shape.segments)),
      chunk_sums(take(arena, DType::float32, shape.has_backward ? chunks.rows : 0,
                      shape.spec.channels() * shape.spec.convolution_width)),
      d_g(take(arena, DType::float32, shape.has_backward ? shape.rows : 0, shape.spec.value_heads)),
      spare_values(take(arena, shape.type, 2, shape.spec.value_heads * shape.spec.value_size)),
      rule(take(arena, DType::uint8, rule_bytes(shape))) {}

TokenLoopLayout::TokenLoopLayout(const DeltaNetShape& shape)
    : workers(shape.is_gpu ? 2 * shape.spec.key_heads : shape.threads),
      span(shape.has_backward ? static_cast<std::int64_t>(std::sqrt(static_cast<double>(shape.rows))) + 1 : 0),
      state_floats(shape.spec.key_size * shape.spec.value_size),
      vector_floats(std::max(shape.spec.key_size, shape.spec.value_size)),
      worker_floats((kOwnStates + 2 * span) * state_floats + kVectors * vector_floats) {}

ChunkBuffers::ChunkBuffers(Arena& arena, const DeltaNetSpec& spec, std::int64_t key_heads, std::int64_t chunks,
                           std::int64_t segments, bool has_backward) {
  const std::int64_t heads = key_heads * spec.group();
  const std::int64_t state = spec.key_size * spec.value_size;
  const std::int64_t saved = has_backward ? chunks * heads : 0;
  scales = take(arena, DType::uint8, chunks * heads, sizeof(ChunkScales));
  handovers = take(arena, DType::float32, segments * heads, state);
  for (Tensor* square : {&solutions, &scores}) {
    *square = take(arena, DType::bfloat16, chunks * heads, std::int64_t{kChunk} * kChunk);
  }
  for (Tensor* matrix : {&states, &d_states}) *matrix = take(arena, DType::bfloat16, saved, state);
  updates = take(arena, DType::bfloat16, saved, kChunk * spec.value_size);
}

std::int64_t ChunkBuffers::bytes_per_key_head(const DeltaNetSpec& spec, std::int64_t chunks, std::int64_t segments,
                                              bool has_backward) {
  Arena counter;
  const ChunkBuffers counted(counter, spec, 1, chunks, segments, has_backward);
  return counter.footprint().of(Memory::device);
}

}  // namespace deltanet

std::int64_t deltanet_bytes(const DeltaNetShape& shape) {
  Arena counter;
  const deltanet::Workspace counted(counter, shape);
  return counter.footprint().of(Memory::device);
}

}  // namespace dpo
