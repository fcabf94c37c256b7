#include "src/model/decoder.hpp"

#include <algorithm>
#include <cmath>

namespace dpo {
namespace {

void fill_rotary_table(Device& device, const std::vector<float>& frequencies, float amplitude, const Tensor& table) {
  if (!table) return;
  std::vector<float> values(table.elements());
  const Tensor host = Tensor::dense(values.data(), DType::float32, table.rows, table.columns);
  const std::int64_t half = table.columns / 2;
  for (std::int64_t position = 0; position < table.rows; ++position) {
    for (std::int64_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(position) * frequencies[i];  // float32, as in Transformers
      host.row<float>(position)[i] = std::cos(angle) * amplitude;
      host.row<float>(position)[half + i] = std::sin(angle) * amplitude;
    }
  }
  device.copy(table, host, Stream::compute);
  device.synchronize(Stream::compute);
}

}  // namespace

Decoder::Decoder(Backend& backend, Architecture model, const DecoderBuffers& buffers)
    : backend_(backend),
      model_(std::move(model)),
      buffers_(buffers),
      attention_(backend.make_attention(buffers.shape.attention, model_.windows, buffers.scratch.attention_workspace)),
      inputs_(backend, buffers),
      head_(backend, model_, buffers),
      paced_{backend.make_event(), backend.make_event(), backend.make_event()} {
  fill_rotary_table(backend, model_.rope_frequencies, model_.rope_amplitude, buffers.scratch.rotary_table);
  fill_rotary_table(backend, model_.second_rope_frequencies, model_.second_rope_amplitude,
                    buffers.scratch.second_rotary_table);
}

Tensor Decoder::score(const Wave& wave, const ModelWeights& weights) { return run(wave, weights, {}, false); }

Tensor Decoder::forward(const Wave& wave, const ModelWeights& weights, const Dropout& dropout) {
  return run(wave, weights, dropout, true);
}

Tensor Decoder::run(const Wave& wave, const ModelWeights& weights, const Dropout& dropout, bool for_backward) {
  const Pass pass = pass_over(wave, weights, dropout);
  const auto input_of = [&](std::int64_t layer) { return inputs_.of(for_backward ? layer : 0, wave.size.tokens); };
  const int head = head_unit(model_);

  const ModuleTensors embedding = weights.acquire(kEmbeddingUnit, layer_unit(0))[Module::table];
  if (embedding.exact) {
    // Autocast hands a norm the embedding whole, but rounds it for a product that reads it directly.
    const bool meets_norm = !model_.names.attention_norm.empty();
    backend_.look_up(input_of(0), embedding.exact, wave.tables.ids, meets_norm ? wave.tables.positions : Tensor{});
  } else {
    backend_.gather_rows(input_of(0), embedding.weight, wave.tables.ids);
  }
  weights.release(kEmbeddingUnit);
  if (model_.embedding_scale != 1) backend_.scale_add(input_of(0), model_.embedding_scale, input_of(0), {});

  for (std::int64_t index = 0; index < model_.layers; ++index) {
    const int unit = layer_unit(index);
    if (for_backward) inputs_.keep(index, wave.size.tokens);
    const Layer layer(pass, index, weights.acquire(unit, index + 1 < model_.layers ? unit + 1 : head));
    const Kept kept = for_backward ? kept_by(index, wave) : Kept{};
    for (const Chunk& chunk : wave.chunks) {
      layer.forward(chunk, chunk.tokens_of(input_of(index)), record_of(kept, chunk),
                    chunk.tokens_of(input_of(index + 1)));
      if (buffers_.shape.shares_driver) pace();
    }
    weights.release(unit);
  }

  head_.forward(wave, weights.acquire(head, -1), input_of(model_.layers), for_backward);
  weights.release(head);
  return buffers_.head.scores.top(wave.size.scored);
}

void Decoder::backward(const Wave& wave, const ModelWeights& weights, const Dropout& dropout, Gradients& gradients) {
  const Pass pass = pass_over(wave, weights, dropout);
  const Tensor d_hidden = buffers_.d_hidden.top(wave.size.tokens);
  const bool trains_embedding = weights.adapter() == nullptr || weights.adapter()->copies_embedding(model_);
  const int head = head_unit(model_);

  const UnitTensors head_weights = weights.acquire(head, layer_unit(model_.layers - 1));
  head_.backward(wave, head_weights, gradients.open(head), d_hidden);
  weights.release(head);
  gradients.close(head, !(model_.tied_head && trains_embedding));

  for (std::int64_t index = model_.layers - 1; index >= 0; --index) {
    const int unit = layer_unit(index);
    inputs_.restore(index, wave.size.tokens);
    const Layer layer(pass, index, weights.acquire(unit, index > 0 ? unit - 1 : -1));
    const UnitTensors sums = gradients.open(unit);
    const bool trains_below = index > 0 || trains_embedding || sums[Module::attention_norm].weight;
    const Kept kept = kept_by(index, wave);
    for (const Chunk& chunk : wave.chunks) {
      const Tensor input = chunk.tokens_of(inputs_.of(index, wave.size.tokens));
      const LayerRecord record = record_of(kept, chunk);
      if (kept.record == nullptr) layer.forward(chunk, input, record, {});
      if (kept.is_lean) layer.complete(chunk, input, record);
      layer.backward(chunk, input, record, chunk.tokens_of(d_hidden), sums, trains_below);
    }
    weights.release(unit);
    gradients.close(unit, true);
  }

  if (!trains_embedding) return;
  if (model_.embedding_scale != 1) backend_.scale_add(d_hidden, model_.embedding_scale, d_hidden, {});
  backend_.scatter_add_rows(gradients.open(kEmbeddingUnit)[Module::table].weight, d_hidden, wave.tables.ids,
                            wave.tables.rows_by_id, model_.padding_id);
  gradients.close(kEmbeddingUnit, true);
}

Pass Decoder::pass_over(const Wave& wave, const ModelWeights& weights, const Dropout& dropout) const {
  return {backend_, *attention_, model_, buffers_.scratch, wave.tables, weights.adapter(), dropout};
}

/// Sleeps until the device is only a few chunks behind. A launch that has to wait for a long queue, being full or to
/// load a kernel, holds up the driver's calls on other threads too.
void Decoder::pace() {
  backend_.record(paced_.front(), Stream::compute);
  std::rotate(paced_.begin(), paced_.begin() + 1, paced_.end());
  backend_.synchronize(paced_.front());
}

Decoder::Kept Decoder::kept_by(std::int64_t layer, const Wave& wave) const {
  const std::int64_t first_kept = model_.layers - std::ssize(buffers_.kept);
  if (layer >= first_kept) return {&buffers_.kept[layer - first_kept], buffers_.shape.is_lean};
  const std::int64_t first_borrowing = first_kept - std::ssize(buffers_.borrowed);
  if (layer >= first_borrowing && wave.starts_step) return {&buffers_.borrowed[layer - first_borrowing], true};
  return {};
}

LayerRecord Decoder::record_of(const Kept& kept, const Chunk& chunk) const {
  const LayerRecord passing = buffers_.passing.top(chunk.size);
  if (kept.record == nullptr) return passing;
  const LayerRecord record = kept.record->rows_of(chunk);
  return kept.is_lean ? record.with_inputs_of(passing) : record;
}

}  // namespace dpo
