#include "src/model/decoder_buffers.hpp"

#include <algorithm>
#include <stdexcept>
#include <tuple>

namespace dpo {
namespace {

Tensor take_bytes(Arena& arena, Part part, std::int64_t bytes) {
  return arena.take(part, Memory::device, DType::uint8, bytes);
}

}  // namespace

DecoderBuffers::DecoderBuffers(Arena& arena, const Architecture& model, const Layers& layers,
                               const DecoderShape& decoder)
    : shape(decoder), first_saving_layer(layers.size() - shape.saving_layers) {
  const auto take_hidden = [&](Memory memory, std::int64_t tokens, std::int64_t lora_columns = 0) {
    return arena.take(Part::activations, memory, shape.type, tokens, model.hidden_size, lora_columns);
  };
  const std::int64_t on_device = !shape.has_backward ? 1 : shape.offloads_inputs ? 2 : layers.size() + 1;
  while (std::ssize(hidden.device) < on_device) hidden.device.push_back(take_hidden(Memory::device, shape.wave.tokens));
  while (shape.offloads_inputs && std::ssize(hidden.host) < layers.size())
    hidden.host.push_back(take_hidden(Memory::pinned, shape.wave.tokens));
  d_hidden = take_hidden(Memory::device, shape.has_backward ? shape.wave.tokens : 0, shape.lora_columns);
  take_activations(arena, layers);
  take_attention(arena, layers);
  take_block_memory(arena, layers);
  take_kept(arena, layers);
  const std::int64_t experts = router_of(model).experts;
  const auto take_book = [&](DType type, std::int64_t rows, std::int64_t each) {
    return arena.take(Part::scratch, Memory::device, type, rows, each * experts);
  };
  const std::int64_t examples = shape.experts.are_balanced ? shape.wave.examples : 0;
  routers = {take_book(DType::int32, shape.has_backward ? layers.size() : 0, 1), take_book(DType::float32, examples, 2),
             take_book(DType::float32, examples, 1)};
  head = {arena, model, shape};
  take_pieces(arena, layers);
}

void DecoderBuffers::take_activations(Arena& arena, const Layers& layers) {
  LayerBytes chunk;  // of the largest layer
  for (const Layer& layer : layers.kinds()) {
    const LayerBytes own = layer.bytes(shape, shape.chunk.tokens);
    chunk = {std::max(chunk.saved, own.saved), std::max(chunk.cheap, own.cheap), std::max(chunk.scratch, own.scratch)};
    wave_bytes_.push_back(layer.bytes(shape, shape.wave.tokens));
  }
  const bool saves_cheap = shape.saving_layers > 0 && !shape.is_selective;
  recomputed.scratch = take_bytes(arena, Part::scratch, chunk.scratch);
  if (shape.saving_layers == 0) recomputed.saved = {take_bytes(arena, Part::scratch, chunk.saved)};
  if (!saves_cheap) recomputed.cheap = {take_bytes(arena, Part::scratch, chunk.cheap)};
  if (shape.wave.pieces > 0 && shape.context_ranks > 1) {
    twin_ = {{take_bytes(arena, Part::scratch, chunk.saved)},
             {take_bytes(arena, Part::scratch, chunk.cheap)},
             take_bytes(arena, Part::scratch, chunk.scratch)};
  }

  for (std::int64_t layer = first_saving_layer; layer < layers.size(); ++layer) {
    // Layers that save nothing work in the first one's memory: they are done before it is written, or start after it
    // is read.
    const bool lends = saved.empty();
    const auto take = [&](std::int64_t LayerBytes::*lifetime, ActivationMemory& for_recomputing) {
      const std::int64_t bytes = std::max(wave_bytes_[layers.kind_of(layer)].*lifetime, lends ? chunk.*lifetime : 0);
      const Tensor memory = take_bytes(arena, Part::activations, bytes);
      if (lends) for_recomputing = {memory};
      return ActivationMemory{memory, shape.wave.tokens};
    };
    saved.push_back({take(&LayerBytes::saved, recomputed.saved),
                     saves_cheap ? take(&LayerBytes::cheap, recomputed.cheap) : recomputed.cheap, recomputed.scratch});
  }
}

void DecoderBuffers::take_attention(Arena& arena, const Layers& layers) {
  std::vector<Tensor>& by_layer = shape.offloads_inputs ? attention.host : attention.device;
  std::int64_t largest = 0;
  for (std::int64_t layer = 0; layer < layers.size(); ++layer) {
    const bool saves = layer >= layers.size() - shape.attention_layers && layer < first_saving_layer;
    const std::int64_t bytes = saves ? wave_bytes_[layers.kind_of(layer)].attention : 0;
    by_layer.push_back(
        arena.take(Part::activations, shape.offloads_inputs ? Memory::pinned : Memory::device, DType::uint8, bytes));
    largest = std::max(largest, bytes);
  }
  while (shape.offloads_inputs && attention.device.size() < 2)
    attention.device.push_back(take_bytes(arena, Part::activations, largest));
}

void DecoderBuffers::take_block_memory(Arena& arena, const Layers& layers) {
  std::int64_t workspace_bytes = 0, fp8_bytes = 0, dora_bytes = 0, widest_input = 0;
  for (const Block* block : layers.blocks()) {
    const BlockMemory memory = block->memory(shape);
    constants.push_back(take_bytes(arena, Part::scratch, memory.constants));
    workspace_bytes = std::max(workspace_bytes, memory.workspace);
    if (memory.shared_name.empty()) continue;
    const auto take = [&](std::int64_t tokens) {
      return arena.take(Part::activations, Memory::device, shape.type, tokens, memory.shared_columns);
    };
    shared[memory.shared_name] = {take(shape.wave.tokens), take(shape.has_backward ? shape.wave.tokens : 0)};
  }
  std::vector<std::int64_t> prepared_bytes;  // by kind of layer
  for (const Layer& layer : layers.kinds()) {
    Arena counter, own;
    std::ignore = layer.take_fp8_buffers(counter, own, shape);
    fp8_bytes = std::max(fp8_bytes, counter.footprint().of(Memory::device));
    counter = {};
    if (shape.has_dora) std::ignore = take_dora_buffers(counter, own, layer.modules(), shape);
    dora_bytes = std::max(dora_bytes, counter.footprint().of(Memory::device));
    prepared_bytes.push_back(own.footprint().of(Memory::device));
    for (const Module& module : layer.modules()) widest_input = std::max(widest_input, module.weight.columns);
  }
  workspace = take_bytes(arena, Part::scratch, workspace_bytes);
  fp8 = take_bytes(arena, Part::scratch, fp8_bytes);
  dora = take_bytes(arena, Part::scratch, dora_bytes);
  prepared.assign(layers.size(),
                  take_bytes(arena, Part::scratch, shape.weights_stay ? 0 : std::ranges::max(prepared_bytes)));
  for (std::int64_t layer = 0; shape.weights_stay && layer < layers.size(); ++layer)
    prepared[layer] = take_bytes(arena, Part::scratch, prepared_bytes[layers.kind_of(layer)]);
  dropped =
      arena.take(Part::scratch, Memory::device, shape.type, shape.has_dropout ? shape.chunk.tokens : 0, widest_input);
}

void DecoderBuffers::take_pieces(Arena& arena, const Layers& layers) {
  if (shape.wave.pieces == 0) return;
  PieceNeeds most;
  for (const Block* block : layers.blocks()) {
    const PieceNeeds own = block->memory(shape).pieces;
    most = {std::max(most.key_columns, own.key_columns), std::max(most.state_floats, own.state_floats),
            std::max(most.summary_floats, own.summary_floats)};
  }
  pieces = {arena, shape, most, routers.tallies.elements()};
}

void DecoderBuffers::take_kept(Arena& arena, const Layers& layers) {
  std::map<std::string_view, Tensor> lent;
  for (std::int64_t layer = 0; shape.kept_sequences > 0 && layer < layers.size(); ++layer) {
    std::vector<Kept>& of_layer = kept.emplace_back();
    for (const Sublayer& sublayer : layers[layer].sublayers()) {
      const auto [columns, floats, name] = sublayer.block().keeps();
      if (sublayer.block().is_mixer() && columns + floats == 0 && name.empty())
        throw std::logic_error("a mixer keeps nothing, so it cannot sample");
      Kept& own = of_layer.emplace_back(
          Kept{arena.take(Part::activations, Memory::device, shape.type, shape.kept_tokens, columns),
               arena.take(Part::activations, Memory::device, DType::float32, shape.kept_sequences, floats)});
      if (name.empty()) continue;
      if (columns > 0) lent[name] = own.tokens;
      own.tokens = lent.at(name);
    }
  }
}

void DecoderBuffers::save_in_gradients(const Layers& layers, std::span<const Tensor> sums) {
  const auto bytes_of = [&](std::int64_t layer) { return wave_bytes_[layers.kind_of(layer)].saved; };
  const UnitRange head_units = layers.head().units;
  int unit = head_units.first == 0 ? head_units.end() : 0;  // the head's are wanted first
  std::byte* start = nullptr;
  std::int64_t idle = 0, used = 0, first = 0;
  for (std::int64_t layer = 0; layer < first_saving_layer; ++layer) {
    for (; unit < layers.units_of(layer).first; idle += sums[unit++].bytes()) {
      if (idle == 0) start = sums[unit].data;
    }
    // The longest run of layers that ends here, each with its activations after those of the ones before.
    used += bytes_of(layer);
    while (used > idle) used -= bytes_of(first++);
  }
  Arena arena(Tensor::dense(start, DType::uint8, idle));
  for (; first < first_saving_layer; ++first)
    in_gradients.push_back(take_bytes(arena, Part::activations, bytes_of(first)));
}

LayerMemory DecoderBuffers::memory_of(const Layers& layers, std::int64_t layer, const Wave& wave) const {
  if (layer >= first_saving_layer) return saved[layer - first_saving_layer];
  const std::int64_t place = layer - (first_saving_layer - std::ssize(in_gradients));
  LayerMemory memory = recomputed;
  if (place >= 0 && wave.starts_step) {
    memory.saved = {in_gradients[place], shape.wave.tokens};
  } else if (layer >= layers.size() - shape.attention_layers) {
    const std::int64_t rows = wave.size.tokens;  // and no more, as they may travel
    memory.attention = {attention.of(layer).top(layers[layer].bytes(shape, rows).attention), rows};
  }
  return memory;
}

LayerMemories DecoderBuffers::with_twin(const LayerMemory& memory) const {
  if (!twin_) return {memory, memory};
  return {memory,
          LayerMemory{memory.saved.spans_wave() ? memory.saved : twin_->saved,
                      memory.cheap.spans_wave() ? memory.cheap : twin_->cheap, twin_->scratch, memory.attention}};
}

Tensor DecoderBuffers::idle_between_waves(std::int64_t layer) const {
  if (layer > first_saving_layer) return saved[layer - first_saving_layer].saved.bytes;  // the first one is lent
  return shape.offloads_inputs ? Tensor{} : hidden.of(layer + 1).as_bytes();
}

}  // namespace dpo
