#include "src/model/decoder.hpp"

#include <algorithm>

namespace dpo {
namespace {

UnitTensors open(Gradients& gradients, UnitRange units) {
  UnitTensors tensors;
  for (int unit = units.first; unit < units.end(); ++unit) tensors.overlay(gradients.open(unit));
  return tensors;
}

void close(Gradients& gradients, UnitRange units) {
  for (int unit = units.first; unit < units.end(); ++unit) gradients.close(unit, /*is_complete=*/true);
}

}  // namespace

Decoder::Decoder(Backend& backend, Architecture model, const DecoderBuffers& buffers)
    : backend_(backend),
      model_(std::move(model)),
      buffers_(buffers),
      layers_(model_, buffers.shape.vocabulary_slices),
      embedding_(backend, model_, layers_, buffers_.shared),
      head_(backend, model_, layers_, buffers.shape, buffers.head),
      inputs_(backend, buffers_.hidden),
      attention_(backend, buffers_.attention),
      pieces_(backend, buffers_.pieces),
      paced_{backend.make_event(), backend.make_event(), backend.make_event()} {
  auto constants = buffers.constants.begin();
  for (Block* block : layers_.blocks()) block->start(backend, buffers.shape, *constants++, buffers.workspace);
}

Tensor Decoder::score(const Wave& wave, const ModelWeights& weights) { return run(wave, weights, {}, false); }

Tensor Decoder::forward(const Wave& wave, const ModelWeights& weights, const Dropout& dropout) {
  return run(wave, weights, dropout, true);
}

Tensor Decoder::run(const Wave& wave, const ModelWeights& weights, const Dropout& dropout, bool for_backward) {
  Pass pass = pass_over(wave, weights, dropout);
  pass.routers = {for_backward ? buffers_.routers.load : Tensor{}, buffers_.routers.tallies};
  if (wave.starts_step) backend_.zero(pass.routers.load, Stream::compute);
  backend_.zero(pass.routers.tallies, Stream::compute);
  const auto input_of = [&](std::int64_t layer) {
    return buffers_.hidden.of(for_backward ? layer : 0).top(wave.size.tokens);
  };
  const UnitRange head = head_.first_needed();

  embedding_.forward(wave, weights, input_of(0));

  for (std::int64_t index = 0; index < layers_.size(); ++index) {
    const UnitRange units = layers_.units_of(index);
    if (for_backward) inputs_.save(index, wave.size.tokens);
    const LayerPass layer(pass, layers_[index], index,
                          weights.acquire(units, index + 1 < layers_.size() ? layers_.units_of(index + 1) : head));
    const LayerMemory memory = for_backward ? buffers_.memory_of(layers_, index, wave) : buffers_.recomputed;
    layer.forward(wave, buffers_.with_twin(memory), input_of(index), input_of(index + 1), [&] {
      if (buffers_.shape.shares_driver) pace();
    });
    weights.release(units);
    if (for_backward && index + 1 < layers_.size()) attention_.save(index, memory.attention.bytes.rows);
  }

  head_.forward(wave, weights, input_of(layers_.size()), for_backward);
  pieces_.sum(pass.routers.tallies);
  return pieces_.gather_scores(wave, buffers_.head.scores.top(wave.size.scored));
}

void Decoder::balance_routers(const Wave& wave, double weight) {
  backend_.experts().balancing_loss(wave.tables.examples, buffers_.routers.tallies, buffers_.routers.d_score_sums,
                                    router_of(model_).top_k, weight);
}

void Decoder::backward(const Wave& wave, const ModelWeights& weights, const Dropout& dropout, Gradients& gradients) {
  Pass pass = pass_over(wave, weights, dropout);
  pass.is_backward = true;
  pass.prepared.forward = buffers_.shape.weights_stay;
  pass.routers.d_score_sums = buffers_.routers.d_score_sums;
  pieces_.take_d_logp(wave, buffers_.head.d_logp);
  const Tensor d_hidden = buffers_.d_hidden.top(wave.size.tokens);
  const bool trains_embedding = weights.adapter() == nullptr || weights.adapter()->saves_embedding(model_);

  for (const auto& named : buffers_.shared) backend_.zero(named.second.gradient.top(wave.size.tokens), Stream::compute);

  head_.backward(wave, weights, gradients, !(model_.tied_head && trains_embedding), d_hidden);

  for (std::int64_t index = layers_.size() - 1; index >= 0; --index) {
    const UnitRange units = layers_.units_of(index);
    inputs_.restore(index, wave.size.tokens);
    attention_.restore(index, index > 0 ? buffers_.memory_of(layers_, index - 1, wave).attention.bytes.rows : 0);
    UnitTensors acquired = weights.acquire(units, index > 0 ? layers_.units_of(index - 1) : UnitRange{});
    const LayerPass layer(pass, layers_[index], index, std::move(acquired), open(gradients, units));
    layer.backward(wave, buffers_.with_twin(buffers_.memory_of(layers_, index, wave)), buffers_.hidden.of(index),
                   d_hidden, index > 0 || trains_embedding);
    weights.release(units);
    close(gradients, units);
  }

  embedding_.backward(wave, gradients, trains_embedding ? d_hidden : Tensor{});
}

Pass Decoder::pass_over(const Wave& wave, const ModelWeights& weights, const Dropout& dropout) {
  pieces_.begin(wave);
  const bool repeats = wave.repeats_weights && buffers_.shape.weights_stay;
  return {backend_,     model_,          buffers_.shape, wave.tables,   weights.adapter(), {dropout, buffers_.dropped},
          buffers_.fp8, buffers_.shared, buffers_.dora,  buffers_.kept, buffers_.prepared, {repeats, repeats},
          {},           false,           &pieces_};
}

/// Sleeps until the device is only a few chunks behind. A launch that has to wait for a long queue, being full or to
/// load a kernel, holds up the driver's calls on other threads too.
void Decoder::pace() {
  backend_.record(paced_.front(), Stream::compute);
  std::rotate(paced_.begin(), paced_.begin() + 1, paced_.end());
  backend_.synchronize(paced_.front());
}

}  // namespace dpo
