#include "src/model/layer.hpp"

#include <algorithm>

namespace dpo {
namespace {

/// Takes each activation from the arena for its lifetime.
struct Arenas {
  const DecoderShape& shape;
  Arena saved, cheap, scratch, attention;
  bool has_attention = true;

  Arena& of(Lifetime lifetime) {
    switch (lifetime) {
      case Lifetime::attention: return has_attention ? attention : saved;
      case Lifetime::saved: return saved;
      case Lifetime::cheap: return cheap;
      default: return scratch;
    }
  }

  Tensor take(const Activation& activation, std::int64_t tokens) {
    if (activation.columns == 0 || (activation.lifetime == Lifetime::gradient && !shape.has_backward)) return {};
    // A module may end in a few narrow projections. The next row still starts at a multiple of 16 bytes.
    const std::int64_t padding = round_up(activation.columns, 8) - activation.columns + shape.lora_columns;
    return of(activation.lifetime)
        .take(Part::activations, Memory::device, activation.cells == Cells::floats ? DType::float32 : shape.type,
              tokens, activation.columns, activation.cells == Cells::with_lora_columns ? padding : 0);
  }
};

std::int64_t taken(const Arena& arena) { return arena.footprint().of(Memory::device); }

}  // namespace

Layer::Layer(const LayerSpec& spec, const Architecture& model) {
  for (const SublayerSpec& part : spec) {
    const Sublayer& added = sublayers_.emplace_back(part, model, sublayers_.empty(), part.owns_unit ? units_++ : 0);
    modules_.insert(modules_.end(), added.modules().begin(), added.modules().end());
  }
  for (Module& module : modules_) {
    if (module.weight.stack.ranks > 1) module.weight.lane = units_++;  // it stays, while the rest may travel
  }
}

LayerBytes Layer::bytes(const DecoderShape& shape, std::int64_t tokens) const {
  Arenas arenas{shape};
  std::int64_t scratch = 0;
  for (const Sublayer& sublayer : sublayers_) {
    arenas.scratch = {};
    for (const Activation& activation : sublayer.activations()) arenas.take(activation, tokens);
    scratch = std::max(scratch, taken(arenas.scratch));
  }
  return {taken(arenas.saved) + taken(arenas.attention), taken(arenas.cheap), scratch, taken(arenas.attention)};
}

std::vector<std::vector<Tensor>> Layer::activations(const DecoderShape& shape, const LayerMemory& memory,
                                                    const Chunk& chunk) const {
  Arenas arenas{shape, Arena(memory.saved.bytes),     Arena(memory.cheap.bytes),
                {},    Arena(memory.attention.bytes), memory.attention.spans_wave()};
  std::vector<std::vector<Tensor>> all;
  for (const Sublayer& sublayer : sublayers_) {
    arenas.scratch = Arena(memory.scratch);
    std::vector<Tensor>& own = all.emplace_back();
    for (const Activation& activation : sublayer.activations()) {
      const Arena* arena = &arenas.of(activation.lifetime);
      const std::int64_t wave_rows = arena == &arenas.saved       ? memory.saved.wave_rows
                                     : arena == &arenas.cheap     ? memory.cheap.wave_rows
                                     : arena == &arenas.attention ? memory.attention.wave_rows
                                                                  : 0;
      own.push_back(wave_rows > 0 ? chunk.tokens_of(arenas.take(activation, wave_rows))
                                  : arenas.take(activation, shape.chunk.tokens).top(chunk.tokens));
    }
  }
  return all;
}

std::vector<Fp8Buffers> Layer::take_fp8_buffers(Arena& arena, Arena& prepared, const DecoderShape& shape) const {
  std::vector<Fp8Buffers> buffers(modules_.size());
  if (!shape.fp8.any()) return buffers;
  std::int64_t most_outputs = 0, most_inputs = 0;
  for (const Module& module : modules_) {
    if (!module.is_linear()) continue;
    most_outputs = std::max(most_outputs, module.weight.rows());
    most_inputs = std::max(most_inputs, module.weight.columns);
  }
  const auto take = [&](bool is_needed, std::int64_t rows, std::int64_t columns) {
    return is_needed ? Fp8Buffer(arena, rows, columns) : Fp8Buffer();
  };
  const std::int64_t tokens = shape.chunk.tokens, spare = shape.lora_columns;
  const bool has_weight_gradients = shape.fp8.backward && shape.trains_layers;
  const Fp8Buffers shared{.tokens = take(true, tokens, std::max(most_outputs, most_inputs) + spare),
                          .transposed_dy = take(has_weight_gradients, most_outputs, tokens),
                          .transposed_x = take(has_weight_gradients, most_inputs, tokens)};
  for (std::size_t i = 0; i < modules_.size(); ++i) {
    if (!modules_[i].is_linear() || modules_[i].weight.is_router) continue;
    const std::int64_t outputs = modules_[i].weight.rows(), inputs = modules_[i].weight.columns;
    buffers[i] = shared;
    if (shape.fp8.forward) buffers[i].weight = {prepared, outputs, inputs + spare};
    if (shape.fp8.backward) buffers[i].transposed_weight = {prepared, inputs, outputs + spare};
  }
  return buffers;
}

Layers::Layers(const Architecture& model, std::int64_t vocabulary_slices) : first_units_{0} {
  if (model.layers.empty()) return;  // the reference of a job that has none
  embedding_ = {0, model.vocabulary, vocabulary_slices};
  for (const PerLayerInputsSpec& spec : blocks_of<PerLayerInputsSpec>(model))
    per_layer_embedding_ = {embedding_.units.end(), spec.vocabulary, vocabulary_slices};
  first_units_ = {embedding_.units.count + per_layer_embedding_.units.count};
  std::vector<const LayerSpec*> specs;
  for (const LayerSpec& spec : model.layers) {
    const std::size_t kind =
        std::ranges::find_if(specs, [&](const LayerSpec* seen) { return *seen == spec; }) - specs.begin();
    if (kind == specs.size()) {
      specs.push_back(&spec);
      kinds_.emplace_back(spec, model);
    }
    kind_of_.push_back(kind);
    first_units_.push_back(first_units_.back() + kinds_[kind].units());
  }
  head_ = model.tied_head ? embedding_ : VocabularyUnits(first_units_.back(), model.head_outputs(), vocabulary_slices);
}

std::vector<Block*> Layers::blocks() const {
  std::vector<Block*> all;
  for (const Layer& layer : kinds_) {
    for (const Sublayer& sublayer : layer.sublayers()) all.push_back(&sublayer.block());
  }
  return all;
}

std::string layer_prefix(const Architecture& model, std::int64_t layer) {
  return model.names.layers + "." + std::to_string(layer) + ".";
}

}  // namespace dpo
