#include "src/model/piece_exchange.hpp"

#include <algorithm>

namespace dpo {
namespace {

enum States : std::uint8_t { kRunning, kAfterPrefix, kDAfterPrefix, kDAfter, kBeforePieces };

/// Gradients use it too, but collectives run in one order whatever their streams.
constexpr Stream kBeside = Stream::outbound;

std::int64_t part_bytes(std::int64_t bytes) { return round_up(bytes, ContextGroup::kAlignment); }

/// A round's rows of a tensor in the stage, in equal parts by member.
struct Staged {
  Staged(const Tensor& stage, const SequencePiece& of, const Tensor& all) : piece(of), tensor(all) {
    const std::int64_t rows = std::ranges::max(piece.round, {}, &RowRange::count).count;
    part = part_bytes(tensor.top(rows).bytes());
    whole = Tensor::dense(stage.data, tensor.type, std::ssize(piece.round) * part / size_of(tensor.type));
  }

  [[nodiscard]] Tensor in_place(int turn) const { return piece.round[turn].of(tensor); }
  [[nodiscard]] Tensor in_stage(int turn) const {
    return Tensor::dense(whole.data + piece.member_at(turn) * part, tensor.type, piece.round[turn].count,
                         tensor.columns);
  }

  const SequencePiece& piece;
  Tensor tensor, whole;
  std::int64_t part = 0;
};

}  // namespace

PieceBuffers::PieceBuffers(Arena& arena, const DecoderShape& shape, const PieceNeeds& needs,
                           std::int64_t summed_floats) {
  const auto take = [&](DType type, std::int64_t rows, std::int64_t columns = 1) {
    return arena.take(Part::scratch, Memory::device, type, rows, columns);
  };
  if (shape.wave.pieces == 0) return;
  const std::int64_t tokens = shape.whole.tokens, members = shape.context_ranks;
  keys = take(shape.type, tokens, needs.key_columns);
  d_keys = take(shape.type, shape.has_backward ? tokens : 0, needs.key_columns);
  d_key_sums = take(DType::float32, d_keys.rows, needs.key_columns);
  states = take(DType::float32, kBeforePieces + shape.wave.pieces, needs.state_floats);
  if (members == 1) return;
  scores = take(DType::float32, shape.whole.scored, kTokenScoreFloats);
  d_logp = take(DType::float32, shape.whole.scored);
  const std::int64_t round =
      shape.chunk.tokens * needs.key_columns * size_of(shape.has_backward ? DType::float32 : shape.type);
  const std::int64_t summed = std::max({summed_floats, needs.state_floats, scores.elements()});
  stage =
      take(DType::uint8, members * part_bytes(std::max(round, ceil_div(summed * size_of(DType::float32), members))));
}

void PieceExchange::beside(const SequencePiece& piece, const std::function<void()>& work) const {
  if (group_ == nullptr) return;
  backend_.record(computed_, Stream::compute);
  backend_.wait(kBeside, computed_);
  work();
  backend_.record(arrived_[piece.index % 2], kBeside);
}

void PieceExchange::await(const SequencePiece& piece) const {
  if (group_ == nullptr) return;
  const Delayed delayed(backend_, Delay::collectives);
  backend_.wait(Stream::compute, arrived_[piece.index % 2]);
}

void PieceExchange::gather_keys(const SequencePiece& piece, std::int64_t columns) const {
  beside(piece, [&] {
    const Staged staged(buffers_.stage, piece, keys(columns));
    backend_.copy(staged.in_stage(piece.turn), staged.in_place(piece.turn), kBeside);
    group_->all_gather(staged.whole, kBeside);
    for (int turn = 0; turn < std::ssize(piece.round); ++turn) {
      if (turn != piece.turn) backend_.copy(staged.in_place(turn), staged.in_stage(turn), kBeside);
    }
  });
}

void PieceExchange::add_key_gradients(const SequencePiece& piece, std::int64_t columns) const {
  for (const Segment& segment : piece.reach) {
    const RowRange read{segment.first_key, segment.keys};
    backend_.accumulate(read.of(d_key_sums(columns)), read.of(d_keys(columns)));
  }
}

void PieceExchange::reduce_key_gradients(const SequencePiece& piece, std::int64_t columns) const {
  beside(piece, [&] {
    const Staged staged(buffers_.stage, piece, d_key_sums(columns));
    for (int turn = 0; turn < std::ssize(piece.round); ++turn)
      backend_.copy(staged.in_stage(turn), staged.in_place(turn), kBeside);
    group_->reduce_scatter(staged.whole, kBeside);
    backend_.copy(staged.in_place(piece.turn), staged.in_stage(piece.turn), kBeside);
  });
}

const float* PieceExchange::state_before(const SequencePiece& piece) const {
  return state(kBeforePieces + piece.index).row<float>();
}

/// The member whose turn it is moves the running state to `before` and writes the next one, which all then get.
void PieceExchange::take_turn(const SequencePiece& piece, int turn, const Tensor& before,
                              const std::function<void()>& work) const {
  if (piece.round[turn].count == 0) return;
  if (turn == piece.turn) backend_.copy(before, state(kRunning), Stream::compute);
  backend_.zero(state(kRunning), Stream::compute);
  if (turn == piece.turn) work();
  sum(state(kRunning));
}

void PieceExchange::relay_state(const SequencePiece& piece, const Work& work) const {
  const Tensor running = state(kRunning);
  if (piece.starts_segment) {
    piece.has_prefix ? backend_.copy(running, state(kAfterPrefix), Stream::compute)
                     : backend_.zero(running, Stream::compute);
    backend_.zero(state(kDAfterPrefix), Stream::compute);
  }
  for (int turn = 0; turn < std::ssize(piece.round); ++turn) {
    take_turn(piece, turn, state(kBeforePieces + piece.index),
              [&] { work({.before = state_before(piece), .after = running.row<float>()}); });
  }
  if (piece.ends_segment && !piece.has_prefix) backend_.copy(state(kAfterPrefix), running, Stream::compute);
}

void PieceExchange::relay_state_back(const SequencePiece& piece, const Work& work) const {
  const Tensor running = state(kRunning), of_prefix = state(kDAfterPrefix);
  if (piece.ends_segment) {
    if (!piece.has_prefix) backend_.copy(running, of_prefix, Stream::compute);
    backend_.zero(piece.has_prefix ? running : of_prefix, Stream::compute);
  }
  for (auto turn = static_cast<int>(piece.round.size()); turn-- > 0;) {
    take_turn(piece, turn, state(kDAfter), [&] {
      work({.before = state_before(piece), .d_after = state(kDAfter).row<float>(), .d_before = running.row<float>()});
    });
  }
  if (piece.starts_segment && piece.has_prefix) backend_.accumulate(of_prefix, running);
}

void PieceExchange::sum(const Tensor& values) const {
  if (group_ == nullptr || values.elements() == 0) return;
  const Delayed delayed(backend_, Delay::collectives);
  const std::int64_t bytes = members_ * part_bytes(ceil_div(values.bytes(), members_));
  const Tensor whole = Tensor::dense(buffers_.stage.data, DType::float32, bytes / size_of(DType::float32));
  backend_.copy(whole, values, Stream::compute);
  group_->reduce_scatter(whole, Stream::compute);
  group_->all_gather(whole, Stream::compute);
  backend_.copy(values, whole.top(values.elements()), Stream::compute);
}

Tensor PieceExchange::gather_scores(const Wave& wave, const Tensor& own) const {
  if (group_ == nullptr) return own;
  const Tensor all = buffers_.scores.top(wave.whole.scored);
  backend_.zero(all, Stream::compute);
  std::int64_t next = 0;
  for (std::int64_t i = 0; i < wave.size.pieces; ++i) {
    const RowRange& scored = wave.chunks[i].piece->scored;
    backend_.copy(scored.of(all), own.row_range(next, scored.count), Stream::compute);
    next += scored.count;
  }
  sum(all);
  return all;
}

void PieceExchange::take_d_logp(const Wave& wave, const Tensor& own) const {
  std::int64_t next = 0;
  for (std::int64_t i = 0; group_ != nullptr && i < wave.size.pieces; ++i) {
    const RowRange& scored = wave.chunks[i].piece->scored;
    backend_.copy(own.row_range(next, scored.count), scored.of(buffers_.d_logp), Stream::compute);
    next += scored.count;
  }
}

}  // namespace dpo
