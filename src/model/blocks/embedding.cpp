#include "src/model/blocks/embedding.hpp"

#include "src/model/weights.hpp"

namespace dpo {

Embedding::Embedding(Backend& backend, const Architecture& model, const Layers& layers, const SharedActivations& shared)
    : backend_(backend), model_(model), layers_(layers) {
  if (const auto found = shared.find(kPerLayerInputs); found != shared.end()) per_layer_ = found->second;
}

std::vector<Module> Embedding::modules(const Architecture& model) {
  Module table = embedding_module(model.names.embedding, model.vocabulary, model.hidden_size);
  table.weight.is_input_embedding = true;
  // Random attention averages a sequence's tokens until all choose the same experts, unless the embedding outweighs it.
  // As a head, such a one would give logits in the thousands.
  if (router_of(model).experts > 0 && !model.tied_head) table.weight.start = Start::wide;
  return {table};
}

void Embedding::forward(const Wave& wave, const ModelWeights& weights, const Tensor& hidden) const {
  look_up(wave, weights, layers_.embedding(), hidden);
  if (model_.embedding_scale != 1) backend_.scale_add(hidden, model_.embedding_scale, hidden, {});
  look_up(wave, weights, layers_.per_layer_embedding(), per_layer_.value.top(wave.size.tokens));
}

void Embedding::backward(const Wave& wave, Gradients& gradients, const Tensor& d_hidden) const {
  add_gradients(wave, gradients, layers_.per_layer_embedding(), per_layer_.gradient);
  if (!d_hidden) return;
  if (model_.embedding_scale != 1) backend_.scale_add(d_hidden, model_.embedding_scale, d_hidden, {});
  add_gradients(wave, gradients, layers_.embedding(), d_hidden);
}

void Embedding::look_up(const Wave& wave, const ModelWeights& weights, const VocabularyUnits& table,
                        const Tensor& rows) const {
  // Autocast hands a norm the embedding whole, but rounds it for a matmul that reads it directly.
  const bool meets_norm = !model_.layers.front().front().input_norm.empty();
  const UnitRange first_layer = layers_.units_of(0);
  for (int unit = table.units.first; unit < table.units.end(); ++unit) {
    const UnitRange next = first_layer.holds(unit + 1) ? first_layer : UnitRange{unit + 1, 1};
    const ModuleTensors slice = weights.acquire({unit, 1}, next, &Weights::acquire_for_look_up)[kVocabularyMatrix];
    backend_.look_up(rows, slice.fp32 ? slice.fp32 : slice.weight, table.first_id(unit), wave.tables.ids,
                     slice.fp32 && meets_norm ? wave.tables.positions : Tensor{});
    weights.release({unit, 1});
  }
}

void Embedding::add_gradients(const Wave& wave, Gradients& gradients, const VocabularyUnits& table,
                              const Tensor& d_rows) const {
  for (int unit = table.units.first; unit < table.units.end(); ++unit) {
    const Tensor d_slice = gradients.open(unit)[kVocabularyMatrix].weight;
    for (const Chunk& chunk : wave.chunks) {
      if (!d_slice) break;
      backend_.scatter_add_rows(d_slice, table.first_id(unit), chunk.tokens_of(d_rows),
                                chunk.tokens_of(wave.tables.ids), chunk.tokens_of(wave.tables.rows_by_id),
                                model_.padding_id);
    }
    gradients.close(unit, /*is_complete=*/true);
  }
}

}  // namespace dpo
