#include "src/model/layer_pass.hpp"

#include <algorithm>

#include "kernels/math/hash.hpp"

namespace dpo {

LayerPass::LayerPass(const Pass& pass, const Layer& layer, std::int64_t index, UnitTensors weights,
                     UnitTensors gradients)
    : pass_(pass),
      layer_(layer),
      index_(index),
      weights_(std::move(weights)),
      gradients_(std::move(gradients)),
      linears_(layer.modules().size()) {
  Arena prepared(pass.prepared[index]), fp8_arena(pass.fp8_memory);
  const auto fp8 = layer.take_fp8_buffers(fp8_arena, prepared, pass.shape);
  Arena dora_arena(pass.dora_memory);
  const auto dora = pass.shape.has_dora ? take_dora_buffers(dora_arena, prepared, layer.modules(), pass.shape)
                                        : std::vector<DoraBuffers>{};
  const std::string prefix = layer_prefix(pass.model, index);
  for (int module = 0; module < std::ssize(linears_); ++module) {
    const Module& own = layer.modules()[module];
    const auto target_in = [&](const Piece& piece) { return (own.has_full_name ? "" : prefix) + target_name(piece); };
    if (own.weight.role == Role::experts && pass.adapter != nullptr)
      weights_.at(module).lora_scale = pass.adapter->scale_of(target_in(own.weight.pieces.front()));
    if (!own.is_linear()) continue;
    std::vector<AdaptedProjection> parts;
    std::int64_t first_output = 0;
    for (const Piece& piece : own.weight.pieces) {
      const std::string name = target_in(piece);
      if (pass.adapter != nullptr && pass.adapter->targets.contains(name)) {
        parts.push_back({first_output, piece.rows, pass.adapter->size_of(name).rank, pass.adapter->scale_of(name)});
      }
      first_output += piece.rows;
    }
    linears_[module].emplace(pass.backend, weights_[module], parts, math::hash(math::hash(0, index), module),
                             fp8[module], dora.empty() ? nullptr : &dora[module], pass.is_prepared);
  }
}

void LayerPass::forward(const Chunk& chunk, const LayerMemory& memory, const Tensor& input,
                        const Tensor& output) const {
  const std::vector<Step> all = steps(chunk, memory, input);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const Tensor& next = i + 1 < all.size() ? all[i + 1].input : output;
    all[i].sublayer.forward(all[i].call, all[i].input, next.top(all[i].call.output_rows));
  }
}

void LayerPass::recompute(const Chunk& chunk, const LayerMemory& memory, const Tensor& input) const {
  for (const Step& step : steps(chunk, memory, input)) step.sublayer.recompute(step.call, step.input);
}

void LayerPass::backward(const Chunk& chunk, const LayerMemory& memory, const Tensor& input, const Tensor& d_hidden,
                         bool trains_below) const {
  const std::vector<Step> all = steps(chunk, memory, input);
  for (std::size_t i = all.size(); i-- > 0;) {
    all[i].sublayer.backward(all[i].call, all[i].input, d_hidden.top(all[i].input.rows), i > 0 || trains_below);
  }
}

std::vector<LayerPass::Step> LayerPass::steps(const Chunk& chunk, const LayerMemory& memory,
                                              const Tensor& input) const {
  const std::vector<Sublayer>& sublayers = layer_.sublayers();
  std::vector<std::vector<Tensor>> activations = layer_.activations(pass_.shape, memory, chunk);
  std::optional<LoraDropout> dropout;
  if (pass_.dropout.mask.probability > 0) {
    dropout.emplace(pass_.dropout).mask.row_keys = chunk.tokens_of(pass_.tables.dropout_keys);
  }
  const auto mixes = [](const Sublayer& sublayer) { return sublayer.block().is_mixer(); };

  std::vector<Step> all;
  all.reserve(sublayers.size());
  std::int64_t rows = chunk.tokens;
  for (int i = 0, module = 0; i < std::ssize(sublayers); module += static_cast<int>(sublayers[i++].modules().size())) {
    if (chunk.tokens == 0 && !sublayers[i].block().communicates()) continue;
    for (Tensor& activation : activations[i]) activation = activation.top(rows);
    if (index_ + 1 == pass_.model.depth() && !chunk.is_fed_whole &&
        std::none_of(sublayers.begin() + i + 1, sublayers.end(), mixes))
      rows = chunk.completion_tokens;
    const Kept kept = pass_.kept.empty() ? Kept{} : pass_.kept[index_][i];
    const BlockCall call{pass_.backend,
                         pass_.tables,
                         pass_.shared,
                         index_,
                         chunk,
                         rows,
                         activations[i],
                         linears_,
                         weights_,
                         gradients_,
                         module,
                         dropout,
                         kept,
                         pass_.routers,
                         pass_.is_backward && memory.attention.spans_wave(),
                         pass_.is_backward || memory.saved.spans_wave(),
                         pass_.is_backward};
    all.push_back({sublayers[i], std::move(activations[i]), call, i == 0 ? input : Sublayer::input_of(call)});
  }
  return all;
}

}  // namespace dpo
