#pragma once

// How DeltaNet's operations divide their workspace.

#include "kernels/arena.hpp"
#include "kernels/deltanet.hpp"

namespace dpo::deltanet {

constexpr int kChunk = 64;

/// Up to kChunk rows of one segment.
struct Chunk {
  std::int32_t segment;
  std::int32_t position;  ///< of its first row in the segment
  std::int32_t first_row;
  std::int32_t rows;
};

/// What the chunked delta rule knows of each token of a chunk, for one value head. The norms are folded into factors,
/// so that the tensor cores read q and k as they came.
struct alignas(16) ChunkScales {
  float log_decay[kChunk];  ///< the sum of g from the chunk's start through the token
  float beta[kChunk];
  float q_norm[kChunk], k_norm[kChunk];  ///< 1 / the L2 norm
  float query[kChunk];                   ///< q's factor when it reads the state from before the chunk
  float read[kChunk];                    ///< k's, likewise
  float write[kChunk];                   ///< k's when it writes the state after the chunk
};

struct Workspace {
  Workspace(Arena& arena, const DeltaNetShape& shape);

  [[nodiscard]] Chunk* chunk_list() const { return reinterpret_cast<Chunk*>(chunks.data); }

  Tensor chunks;        ///< a Chunk a row
  Tensor first_chunks;  ///< int32 [segments]
  Tensor chunk_sums;    ///< float32: each chunk's share of a weight's gradient
  Tensor d_g;           ///< float32 [rows, value_heads]
  Tensor spare_values;  ///< two rows, for a summary: one of zeros, and one that takes the output
  Tensor rule;          ///< bytes, for a TokenLoopLayout or ChunkBuffers
};

/// The token loop's memory. Its backward keeps the state before every `span` tokens, and recomputes those between.
struct TokenLoopLayout {
  static constexpr int kOwnStates = 4;
  static constexpr int kVectors = 9;

  explicit TokenLoopLayout(const DeltaNetShape& shape);

  std::int64_t workers, span;
  std::int64_t state_floats, vector_floats, worker_floats;
};

/// The chunked rule's memory for `key_heads` of the heads. A row is for a chunk and a value head; all but the first two
/// are bf16.
struct ChunkBuffers {
  ChunkBuffers(Arena& arena, const DeltaNetSpec& spec, std::int64_t key_heads, std::int64_t chunks,
               std::int64_t segments, bool has_backward);
  static std::int64_t bytes_per_key_head(const DeltaNetSpec& spec, std::int64_t chunks, std::int64_t segments,
                                         bool has_backward);

  Tensor scales;     ///< a ChunkScales
  Tensor handovers;  ///< float32, by segment instead: a prefix's last state, or the gradient of a completion's first
  Tensor solutions, scores;  ///< [kChunk, kChunk]
  Tensor states, d_states;   ///< [value_size, key_size]: the state before the chunk; the gradient of that after it
  Tensor updates;            ///< [kChunk, value_size]
};

/// The part of DeltaNet in which a token waits for the one before, and which each back end does in its own way.
class DeltaRule {
 public:
  struct Call {
    DeltaRuleInputs inputs;
    std::int64_t chunks = 0;  ///< that are listed in the workspace
    Tensor out;
    DeltaRuleGradients gradients;
    bool wants_carry_only = false;  ///< a backward may then skip all but carry.d_before
  };

  DeltaRule() = default;
  DeltaRule(const DeltaRule&) = delete;
  DeltaRule& operator=(const DeltaRule&) = delete;
  virtual ~DeltaRule() = default;

  virtual void forward(const Call& call, const Workspace& workspace) = 0;
  /// Writes d_q, d_k, d_v, d_b and the workspace's d_g.
  virtual void backward(const Call& call, const Workspace& workspace) = 0;
};

}  // namespace dpo::deltanet
