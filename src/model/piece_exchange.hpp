#pragma once

#include <array>
#include <functional>

#include "kernels/arena.hpp"
#include "kernels/backend.hpp"
#include "src/model/decoder_shape.hpp"

namespace dpo {

/// All that the decoder knows of the ranks that share a sequence. They make the same calls in the same order.
class ContextGroup {
 public:
  /// Of a member's part of a tensor, in bytes.
  static constexpr std::int64_t kAlignment = 256;

  virtual ~ContextGroup() = default;

  /// In place: member i has the i-th equal part of `whole`, and gets the others.
  virtual void all_gather(const Tensor& whole, Stream stream) = 0;
  /// In place: leaves the members' float32 sum in this member's part.
  virtual void reduce_scatter(const Tensor& whole, Stream stream) = 0;
};

/// What a mixer's pieces leave for later ones.
struct PieceNeeds {
  std::int64_t key_columns = 0;  ///< of each token: its keys and values
  std::int64_t state_floats = 0;
  std::int64_t summary_floats = 0;  ///< a state, and after it whatever else says what a piece does to one
};

/// A part of a state, and how it crosses a piece in one direction.
struct Relay {
  RowRange state, summary;  ///< its floats in a state; and in a summary, where those come first
  /// Writes `end`, the state that a piece of so many rows makes of `start`. Where ranks share the sequence, it is
  /// called for each member's piece, and `end` comes holding that member's summary.
  std::function<void(const Tensor& end, const Tensor& start, std::int64_t rows, Stream stream)> cross;
};

/// The layers take turns in these. Without pieces there are none.
struct PieceBuffers {
  PieceBuffers() = default;
  /// `summed_floats` is the most that PieceExchange::sum() is given from outside.
  PieceBuffers(Arena& arena, const DecoderShape& shape, const PieceNeeds& needs, std::int64_t summed_floats);

  Tensor keys, d_keys;  ///< [whole tokens, key_columns]; the gradient is one piece's
  Tensor d_key_sums;    ///< float32, the same shape
  Tensor states;        ///< float32 [a few and then the pieces, state_floats]
  Tensor summaries;     ///< float32 [pieces, summary_floats]
  Tensor stage;         ///< bytes, of a collective
  Tensor scores;        ///< float32 [whole scored, kTokenScoreFloats]
  Tensor d_logp;        ///< float32 [whole scored]
};

/// What passes between the pieces of a wave: on one rank, or among those of a context group. Every member makes each
/// call for each of its pieces, also an empty one.
class PieceExchange {
 public:
  PieceExchange(Backend& backend, const PieceBuffers& buffers)
      : backend_(backend),
        buffers_(buffers),
        computed_(backend.make_event()),
        arrived_{backend.make_event(), backend.make_event()} {}

  /// Call before each pass.
  void begin(const Wave& wave) {
    group_ = wave.is_shared() ? wave.context_group : nullptr;
    members_ = wave.context_ranks;
  }

  // Keys and values, of the layer at work: [whole tokens, columns].
  [[nodiscard]] Tensor keys(std::int64_t columns) const { return narrowed(buffers_.keys, columns); }
  [[nodiscard]] Tensor d_keys(std::int64_t columns) const { return narrowed(buffers_.d_keys, columns); }
  [[nodiscard]] Tensor d_key_sums(std::int64_t columns) const { return narrowed(buffers_.d_key_sums, columns); }
  /// Once the piece's own rows of keys() are written, sends for the rest of its round.
  void gather_keys(const SequencePiece& piece, std::int64_t columns) const;
  /// Adds the rows of d_keys() that the piece has read to the sums.
  void add_key_gradients(const SequencePiece& piece, std::int64_t columns) const;
  /// Once this piece and all later ones have added theirs, sends for the other members' sums of its own rows.
  void reduce_key_gradients(const SequencePiece& piece, std::int64_t columns) const;
  /// Later work waits for what was last sent for, on behalf of the piece.
  void await(const SequencePiece& piece) const;

  // A state, which goes from piece to piece. All are float32 vectors.
  /// Members write their pieces' at the same time, so that none waits for another's work.
  [[nodiscard]] Tensor summary(const SequencePiece& piece) const;
  /// Takes the state across the piece's round. Where ranks share that, it sends for their summaries.
  void relay_state(const SequencePiece& piece, const Relay& relay) const;
  /// Its gradient, in the opposite order of pieces.
  void relay_state_back(const SequencePiece& piece, const Relay& relay) const;
  /// As the piece's last relay found them, once that is awaited.
  [[nodiscard]] Tensor state_before(const SequencePiece& piece) const;
  [[nodiscard]] Tensor d_state_after(const SequencePiece& piece) const;

  /// Gives every member the same sum of a dense float32 tensor.
  void sum(const Tensor& values) const;
  /// From this rank's scores to those of the whole examples, on which every member computes the same loss.
  [[nodiscard]] Tensor gather_scores(const Wave& wave, const Tensor& own) const;
  /// The way back: this rank's rows of the buffers' d_logp.
  void take_d_logp(const Wave& wave, const Tensor& own) const;

 private:
  static Tensor narrowed(const Tensor& all, std::int64_t columns) {
    return Tensor::dense(all.data, all.type, all.rows, columns);
  }
  /// Runs `work` after what has been computed so far: on another stream, if there is traffic to hide.
  void beside(const SequencePiece& piece, const std::function<void(Stream)>& work) const;
  void cross_round(const SequencePiece& piece, const Relay& relay, bool is_back, Stream stream) const;

  Backend& backend_;
  const PieceBuffers& buffers_;
  ContextGroup* group_ = nullptr;
  int members_ = 1;
  Event computed_;
  std::array<Event, 2> arrived_;  ///< for even pieces and odd ones
};

}  // namespace dpo
