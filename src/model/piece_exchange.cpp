#include "src/model/piece_exchange.hpp"

#include <algorithm>

namespace dpo {
namespace {

enum States : std::uint8_t { kRunning, kAfterPrefix, kDAfterPrefix, kDAfterEven, kDAfterOdd, kBeforePieces };

/// Gradients use it too, but collectives run in one order whatever their streams.
constexpr Stream kBeside = Stream::outbound;

std::int64_t part_bytes(std::int64_t bytes) { return round_up(bytes, ContextGroup::kAlignment); }

Tensor vector_at(const Tensor& all, std::int64_t row) {
  return Tensor::dense(all.row<float>(row), all.type, all.columns);
}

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
  summaries = take(DType::float32, shape.wave.pieces, needs.summary_floats);
  const std::int64_t round =
      shape.chunk.tokens * needs.key_columns * size_of(shape.has_backward ? DType::float32 : shape.type);
  const std::int64_t floats =
      std::max(needs.summary_floats, ceil_div(std::max(summed_floats, scores.elements()), members));
  stage = take(DType::uint8, members * part_bytes(std::max(round, floats * size_of(DType::float32))));
}

void PieceExchange::beside(const SequencePiece& piece, const std::function<void(Stream)>& work) const {
  if (group_ == nullptr) return work(Stream::compute);
  backend_.record(computed_, Stream::compute);
  backend_.wait(kBeside, computed_);
  work(kBeside);
  backend_.record(arrived_[piece.index % 2], kBeside);
}

void PieceExchange::await(const SequencePiece& piece) const {
  if (group_ == nullptr) return;
  const Delayed delayed(backend_, Delay::collectives);
  backend_.wait(Stream::compute, arrived_[piece.index % 2]);
}

void PieceExchange::gather_keys(const SequencePiece& piece, std::int64_t columns) const {
  if (group_ == nullptr) return;
  beside(piece, [&](Stream stream) {
    const Staged staged(buffers_.stage, piece, keys(columns));
    backend_.copy(staged.in_stage(piece.turn), staged.in_place(piece.turn), stream);
    group_->all_gather(staged.whole, stream);
    for (int turn = 0; turn < std::ssize(piece.round); ++turn) {
      if (turn != piece.turn) backend_.copy(staged.in_place(turn), staged.in_stage(turn), stream);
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
  if (group_ == nullptr) return;
  beside(piece, [&](Stream stream) {
    const Staged staged(buffers_.stage, piece, d_key_sums(columns));
    for (int turn = 0; turn < std::ssize(piece.round); ++turn)
      backend_.copy(staged.in_stage(turn), staged.in_place(turn), stream);
    group_->reduce_scatter(staged.whole, stream);
    backend_.copy(staged.in_place(piece.turn), staged.in_stage(piece.turn), stream);
  });
}

Tensor PieceExchange::summary(const SequencePiece& piece) const { return vector_at(buffers_.summaries, piece.index); }

Tensor PieceExchange::state_before(const SequencePiece& piece) const {
  return vector_at(buffers_.states, kBeforePieces + piece.index);
}

Tensor PieceExchange::d_state_after(const SequencePiece& piece) const {
  return vector_at(buffers_.states, kDAfterEven + piece.index % 2);
}

/// Every member takes the running state across all of the round's pieces, and keeps it as it was at its own.
void PieceExchange::cross_round(const SequencePiece& piece, const Relay& relay, bool is_back, Stream stream) const {
  const Tensor running = relay.state.of(vector_at(buffers_.states, kRunning));
  const Tensor own_start = relay.state.of(is_back ? d_state_after(piece) : state_before(piece));
  if (group_ == nullptr) {
    backend_.copy(own_start, running, stream);
    if (piece.own().count > 0) relay.cross(running, own_start, piece.own().count, stream);
    return;
  }
  const std::int64_t part = part_bytes(relay.summary.count * size_of(DType::float32)) / size_of(DType::float32);
  const Tensor all = Tensor::dense(buffers_.stage.data, DType::float32, members_ * part);
  const auto summary_of = [&](int turn) { return all.row_range(piece.member_at(turn) * part, relay.summary.count); };
  backend_.copy(summary_of(piece.turn), relay.summary.of(summary(piece)), stream);
  group_->all_gather(all, stream);
  for (int step = 0; step < members_; ++step) {
    const int turn = is_back ? members_ - 1 - step : step;
    if (piece.round[turn].count == 0) continue;
    if (turn == piece.turn) backend_.copy(own_start, running, stream);
    relay.cross(summary_of(turn), running, piece.round[turn].count, stream);
    backend_.copy(running, summary_of(turn).top(running.rows), stream);
  }
}

void PieceExchange::relay_state(const SequencePiece& piece, const Relay& relay) const {
  const auto state = [&](States which) { return relay.state.of(vector_at(buffers_.states, which)); };
  beside(piece, [&](Stream stream) {
    if (piece.starts_segment) {
      piece.has_prefix ? backend_.copy(state(kRunning), state(kAfterPrefix), stream)
                       : backend_.zero(state(kRunning), stream);
      backend_.zero(state(kDAfterPrefix), stream);
    }
    cross_round(piece, relay, /*is_back=*/false, stream);
    if (piece.ends_segment && !piece.has_prefix) backend_.copy(state(kAfterPrefix), state(kRunning), stream);
  });
}

void PieceExchange::relay_state_back(const SequencePiece& piece, const Relay& relay) const {
  const auto state = [&](States which) { return relay.state.of(vector_at(buffers_.states, which)); };
  beside(piece, [&](Stream stream) {
    if (piece.ends_segment) {
      if (!piece.has_prefix) backend_.copy(state(kRunning), state(kDAfterPrefix), stream);
      backend_.zero(state(piece.has_prefix ? kRunning : kDAfterPrefix), stream);
    }
    cross_round(piece, relay, /*is_back=*/true, stream);
    if (piece.starts_segment && piece.has_prefix) backend_.blend(state(kDAfterPrefix), 1, state(kRunning), 1, stream);
  });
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
