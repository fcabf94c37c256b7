#include "src/model/blocks/head.hpp"

#include "src/model/blocks/embedding.hpp"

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
  const std::int64_t outputs = model.head_outputs();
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
}

std::vector<Module> Head::modules(const Architecture& model) {
  return {model.tied_head ? Module{} : embedding_module(model.head_name(), model.head_outputs(), model.hidden_size),
          norm_module(model.names.final_norm, model.hidden_size, model.norm)};
}

Norm Head::norm(const Wave& wave, const UnitTensors& weights) const {
  return {buffers_.selected.top(wave.size.scored), weights[kFinalNorm].weight, buffers_.scales, model_.norm.epsilon,
          model_.norm.offset};
}

void Head::score(const Wave& wave, const Tensor& lm_head, std::int64_t first, std::int64_t count,
                 const Tensor& d_logits) const {
  const Tensor logits = buffers_.logits.top(count);
  backend_.matmul({logits, plain(buffers_.normed.row_range(first, count)), transposed(lm_head), model_.logits_scale});
  if (model_.has_score_head) return backend_.take_scores(buffers_.scores.row_range(first, count), logits, d_logits);
  const Tensor targets = wave.tables.targets.row_range(first, count);
  if (wave.draw) {
    backend_.choose_tokens(
        {targets, logits, model_.logits_softcap, wave.tables.dropout_keys.row_range(first, count), *wave.draw});
  }
  const float softcap = wave.draw ? 0 : model_.logits_softcap;  // choosing has applied it
  backend_.score_tokens(buffers_.scores.row_range(first, count), logits, softcap, targets, d_logits);
}

void Head::forward(const Wave& wave, const UnitTensors& weights, const Tensor& hidden, bool for_backward) const {
  const Norm final_norm = norm(wave, weights);
  backend_.gather_rows(final_norm.input, hidden, wave.tables.predictors);
  backend_.normalize(final_norm, buffers_.normed.top(wave.size.scored));
  in_blocks(wave.size.scored, shape_.head_rows, [&](std::int64_t first, std::int64_t count) {
    const bool saves = for_backward && shape_.saves_head;
    score(wave, weights[kVocabularyMatrix].weight, first, count,
          saves ? buffers_.d_logits.row_range(first, count) : Tensor{});
  });
}

void Head::backward(const Wave& wave, const UnitTensors& weights, const UnitTensors& gradients,
                    const Tensor& d_hidden) const {
  const std::int64_t scored = wave.size.scored;
  const Tensor& lm_head = weights[kVocabularyMatrix].weight;
  const Tensor& d_lm_head = gradients[kVocabularyMatrix].weight;
  const Tensor d_normed = buffers_.d_normed.top(scored);
  // A token's d_logp scales its whole row of d_logits, so it is applied to the narrow operands instead.
  if (d_lm_head) backend_.scale_rows(buffers_.weighted.top(scored), buffers_.normed, buffers_.d_logp);
  in_blocks(scored, shape_.saves_head ? scored : shape_.head_rows, [&](std::int64_t first, std::int64_t count) {
    const Tensor d_logits = buffers_.d_logits.top(count);
    if (!shape_.saves_head) score(wave, lm_head, first, count, d_logits);
    backend_.matmul({d_normed.row_range(first, count), plain(d_logits), plain(lm_head), model_.logits_scale});
    if (!d_lm_head) return;
    backend_.matmul({d_lm_head, transposed(d_logits), plain(buffers_.weighted.row_range(first, count)),
                     model_.logits_scale, d_lm_head});
  });
  backend_.scale_rows(d_normed, d_normed, buffers_.d_logp);
  backend_.normalize_backward(norm(wave, weights), d_normed, {}, d_normed, gradients[kFinalNorm].weight);
  backend_.gather_rows(d_hidden, d_normed, wave.tables.predicted);
}

}  // namespace dpo
