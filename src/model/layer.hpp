#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/arena.hpp"
#include "src/model/sublayer.hpp"
#include "src/model/vocabulary.hpp"

namespace dpo {

/// The device bytes that a layer wants.
struct LayerBytes {
  std::int64_t saved = 0, cheap = 0, scratch = 0;
  std::int64_t attention = 0;  ///< a part of `saved`
};

/// Memory for activations of one lifetime: a whole wave's, or those of one chunk at a time.
struct ActivationMemory {
  Tensor bytes;
  std::int64_t wave_rows = 0;  ///< of each activation, if it is a whole wave's

  [[nodiscard]] bool spans_wave() const { return wave_rows > 0; }
};

struct LayerMemory {
  ActivationMemory saved, cheap;
  Tensor scratch;              ///< the sublayers take turns in it
  ActivationMemory attention;  ///< if it spans the wave; otherwise those activations are among the saved ones
};

/// For even chunks and odd ones. They differ where two are at work at once, in what does not span the wave.
using LayerMemories = std::array<LayerMemory, 2>;

/// The blocks of a LayerSpec. One object serves all layers with that spec; LayerPass runs it.
class Layer {
 public:
  Layer(const LayerSpec& spec, const Architecture& model);

  [[nodiscard]] const std::vector<Sublayer>& sublayers() const { return sublayers_; }
  /// All its sublayers', in their order.
  [[nodiscard]] const std::vector<Module>& modules() const { return modules_; }
  [[nodiscard]] int units() const { return units_; }

  [[nodiscard]] LayerBytes bytes(const DecoderShape& shape, std::int64_t tokens) const;
  /// By sublayer, the chunk's rows of each activation.
  [[nodiscard]] std::vector<std::vector<Tensor>> activations(const DecoderShape& shape, const LayerMemory& memory,
                                                             const Chunk& chunk) const;
  /// By module, where the linear ones round their operands. The weights go in `prepared`.
  [[nodiscard]] std::vector<Fp8Buffers> take_fp8_buffers(Arena& arena, Arena& prepared,
                                                         const DecoderShape& shape) const;

 private:
  std::vector<Sublayer> sublayers_;
  std::vector<Module> modules_;
  int units_ = 1;
};

/// A model's layers, and the units that hold its weights, in this order: the embedding's, the per-layer embedding's,
/// each layer's, and the head's unless it is tied.
class Layers {
 public:
  explicit Layers(const Architecture& model, std::int64_t vocabulary_slices = 1);

  [[nodiscard]] std::int64_t size() const { return std::ssize(kind_of_); }
  const Layer& operator[](std::int64_t layer) const { return kinds_[kind_of_[layer]]; }
  /// The distinct ones.
  [[nodiscard]] const std::vector<Layer>& kinds() const { return kinds_; }
  [[nodiscard]] std::size_t kind_of(std::int64_t layer) const { return kind_of_[layer]; }
  /// Of all kinds, in order.
  [[nodiscard]] std::vector<Block*> blocks() const;

  [[nodiscard]] const VocabularyUnits& embedding() const { return embedding_; }
  /// Most models have none.
  [[nodiscard]] const VocabularyUnits& per_layer_embedding() const { return per_layer_embedding_; }
  [[nodiscard]] UnitRange units_of(std::int64_t layer) const { return {first_units_[layer], (*this)[layer].units()}; }
  /// The last holds the final norm too.
  [[nodiscard]] const VocabularyUnits& head() const { return head_; }
  [[nodiscard]] int units() const { return std::max(first_units_.back(), head_.units.end()); }

 private:
  std::vector<Layer> kinds_;
  std::vector<std::size_t> kind_of_;
  std::vector<int> first_units_;  ///< by layer, and then the end
  VocabularyUnits embedding_, per_layer_embedding_, head_;
};

/// Such as "model.layers.3.".
std::string layer_prefix(const Architecture& model, std::int64_t layer);

}  // namespace dpo
