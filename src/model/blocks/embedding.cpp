#include "src/model/blocks/embedding.hpp"

namespace dpo {

std::vector<Module> Embedding::modules(const Architecture& model) {
  Module embedding = embedding_module(model.names.embedding, model.vocabulary, model.hidden_size);
  // Random attention averages a sequence's tokens until all choose the same experts, unless the embedding outweighs it.
  // As a head, such a one would give logits in the thousands.
  if (router_of(model).experts > 0 && !model.tied_head) embedding.weight.start = Start::wide;
  return {embedding};
}

void Embedding::forward(const Wave& wave, const UnitTensors& weights, const Tensor& hidden) const {
  const ModuleTensors& embedding = weights[kVocabularyMatrix];
  if (embedding.fp32) {
    // Autocast hands a norm the embedding whole, but rounds it for a matmul that reads it directly.
    const bool meets_norm = !model_.layers.front().front().input_norm.empty();
    backend_.look_up(hidden, embedding.fp32, wave.tables.ids, meets_norm ? wave.tables.positions : Tensor{});
  } else {
    backend_.gather_rows(hidden, embedding.weight, wave.tables.ids);
  }
  if (model_.embedding_scale != 1) backend_.scale_add(hidden, model_.embedding_scale, hidden, {});
}

void Embedding::backward(const Wave& wave, const UnitTensors& gradients, const Tensor& d_hidden) const {
  if (model_.embedding_scale != 1) backend_.scale_add(d_hidden, model_.embedding_scale, d_hidden, {});
  for (const Chunk& chunk : wave.chunks) {
    backend_.scatter_add_rows(gradients[kVocabularyMatrix].weight, chunk.tokens_of(d_hidden),
                              chunk.tokens_of(wave.tables.ids), chunk.tokens_of(wave.tables.rows_by_id),
                              model_.padding_id);
  }
}

}  // namespace dpo
