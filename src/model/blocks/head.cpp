#include "src/model/blocks/head.hpp"

#include <tuple>

#include "src/model/blocks/embedding.hpp"
#include "src/model/weights.hpp"

namespace dpo {
namespace {

/// Calls work(first, count) for blocks of about equal size.
template <typename Work>
void in_blocks(std::int64_t rows, std::int64_t largest, const Work& work) {
  if (rows == 0) return;
  const std::int64_t size = std::min(largest, round_up(ceil_div(rows, ceil_div(rows, largest)), 128));
  for (std::int64_t first = 0; first < rows; first += size) work(first, std::min(size, rows - first));
}

}  // namespace

HeadBuffers::HeadBuffers(Arena& arena, const Architecture& model, const DecoderShape& shape) {
  const auto take = [&](Part part, DType type, std::int64_t rows, std::int64_t columns = 1, std::int64_t padding = 0) {
    return arena.take(part, Memory::device, type, rows, columns, padding);
  };
  const std::int64_t scored = shape.wave.scored;
  const std::int64_t backward = shape.has_backward ? scored : 0;
  const std::int64_t all = model.head_outputs();
  const std::int64_t outputs =
      shape.kept_sequences > 0 ? all : VocabularyUnits::slice_rows(all, shape.vocabulary_slices);
  const std::int64_t padding = round_up(outputs, 64) - outputs;
  selected = take(Part::activations, shape.type, scored, model.hidden_size);
  scales = take(Part::activations, DType::float32, scored);
  normed = take(Part::activations, shape.type, scored, model.hidden_size);
  logits = take(Part::scratch, DType::float32, shape.head_rows, outputs, padding);
  scores = take(Part::scratch, DType::float32, scored, kTokenScoreFloats);
  d_logp = take(Part::scratch, DType::float32, scored);
  d_logits = take(shape.saves_head ? Part::activations : Part::scratch, shape.type,
                  shape.saves_head ? backward : std::min(backward, shape.head_rows), outputs, padding);
  d_normed = take(Part::scratch, shape.type, backward, model.hidden_size);
  weighted = take(Part::scratch, shape.type, shape.trains_head ? scored : 0, model.hidden_size);
  sums = take(Part::activations, DType::float32, outputs < all ? scored : 0, LogitSlice::kSumFloats);
  d_normed_sum = take(Part::scratch, DType::float32, outputs < all ? backward : 0, model.hidden_size);
}

std::vector<Module> Head::modules(const Architecture& model) {
  return {model.tied_head ? Module{} : embedding_module(model.head_name(), model.head_outputs(), model.hidden_size),
          norm_module(model.names.final_norm, model.hidden_size, model.norm)};
}

Norm Head::norm(const Wave& wave, const UnitTensors& weights) const {
  return {buffers_.selected.top(wave.size.scored), weights[kFinalNorm].weight, buffers_.scales, model_.norm.epsilon,
          model_.norm.offset};
}

LogitSlice Head::slice_of(const Tile& tile) const {
  return {tile.rows_of(buffers_.sums), slices_.first_id(tile.unit), tile.unit == slices_.units.last()};
}

Tensor Head::logits_of(const Tile& tile, std::int64_t first_column) const {
  const Tensor logits = buffers_.logits.top(tile.count).column_range(first_column, tile.lm_head.rows);
  backend_.matmul({logits, plain(tile.rows_of(buffers_.normed)), transposed(tile.lm_head), model_.logits_scale});
  return logits;
}

void Head::score(const Tile& tile, const Tensor& d_logits) const {
  const Tensor scores = tile.rows_of(buffers_.scores);
  if (model_.has_score_head) return backend_.take_scores(scores, logits_of(tile), d_logits);
  backend_.score_tokens(scores, logits_of(tile), model_.logits_softcap, tile.rows_of(tile.wave.tables.targets),
                        d_logits, slice_of(tile));
}

/// A draw needs a whole row, so the slices are put side by side. With several, one block has all the rows.
void Head::draw(const Tile& tile) const {
  std::ignore = logits_of(tile, slices_.first_id(tile.unit));
  if (tile.unit != slices_.units.first) return;
  const Tensor logits = buffers_.logits.top(tile.count), targets = tile.rows_of(tile.wave.tables.targets);
  backend_.choose_tokens(
      {targets, logits, model_.logits_softcap, tile.rows_of(tile.wave.tables.dropout_keys), *tile.wave.draw});
  backend_.score_tokens(tile.rows_of(buffers_.scores), logits, 0, targets, {}, {});  // choosing has capped them
}

void Head::forward(const Wave& wave, const ModelWeights& weights, const Tensor& hidden, bool for_backward) const {
  const Tensor saved = for_backward && shape_.saves_head ? buffers_.d_logits : Tensor{};
  const UnitRange units = slices_.units;
  for (int unit = units.last(); unit >= units.first; --unit) {
    const UnitTensors slice = weights.acquire({unit, 1}, {unit - 1, unit > units.first ? 1 : 0});
    if (unit == units.last()) {
      const Norm final_norm = norm(wave, slice);
      backend_.gather_rows(final_norm.input, hidden, wave.tables.predictors);
      backend_.normalize(final_norm, buffers_.normed.top(wave.size.scored));
    }
    in_blocks(wave.size.scored, shape_.head_rows, [&](std::int64_t first, std::int64_t count) {
      const Tile tile{wave, unit, slice[kVocabularyMatrix].weight, first, count};
      wave.draw ? draw(tile) : score(tile, tile.rows_of(saved));
    });
    weights.release({unit, 1});
  }
}

void Head::differentiate(const Tile& tile, const Tensor& d_lm_head) const {
  const Tensor d_logits = buffers_.d_logits.top(tile.count).column_range(0, tile.lm_head.rows);
  const Tensor sum = tile.rows_of(buffers_.d_normed_sum);
  if (sum) {
    backend_.slice_gradient(d_logits, logits_of(tile), model_.logits_softcap, tile.rows_of(tile.wave.tables.targets),
                            slice_of(tile));
  } else if (!shape_.saves_head) {
    score(tile, d_logits);
  }
  backend_.matmul({sum ? sum : tile.rows_of(buffers_.d_normed), plain(d_logits), plain(tile.lm_head),
                   model_.logits_scale, tile.unit > slices_.units.first ? sum : Tensor{}});
  if (!d_lm_head) return;
  backend_.matmul(
      {d_lm_head, transposed(d_logits), plain(tile.rows_of(buffers_.weighted)), model_.logits_scale, d_lm_head});
}

void Head::backward(const Wave& wave, const ModelWeights& weights, Gradients& gradients, bool is_complete,
                    const Tensor& d_hidden) const {
  const std::int64_t scored = wave.size.scored;
  const Tensor d_normed = buffers_.d_normed.top(scored);
  // A token's d_logp scales its whole row of d_logits, so it is applied to the narrow operands instead.
  if (buffers_.weighted) backend_.scale_rows(buffers_.weighted.top(scored), buffers_.normed, buffers_.d_logp);
  const UnitRange units = slices_.units;
  for (int unit = units.first; unit < units.end(); ++unit) {
    const UnitTensors slice = weights.acquire({unit, 1}, unit < units.last() ? UnitRange{unit + 1, 1} : last_layer_);
    const UnitTensors d_slice = gradients.open(unit);
    in_blocks(scored, shape_.saves_head ? scored : shape_.head_rows, [&](std::int64_t first, std::int64_t count) {
      differentiate({wave, unit, slice[kVocabularyMatrix].weight, first, count}, d_slice[kVocabularyMatrix].weight);
    });
    if (unit == units.last()) {
      if (buffers_.d_normed_sum) backend_.convert(d_normed, buffers_.d_normed_sum.top(scored));
      backend_.scale_rows(d_normed, d_normed, buffers_.d_logp);
      backend_.normalize_backward(norm(wave, slice), d_normed, {}, d_normed, d_slice[kFinalNorm].weight);
      backend_.gather_rows(d_hidden, d_normed, wave.tables.predicted);
    }
    weights.release({unit, 1});
    gradients.close(unit, is_complete);
  }
}

}  // namespace dpo
