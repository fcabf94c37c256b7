#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/arena.hpp"
#include "src/model/activation_offload.hpp"
#include "src/model/blocks/head.hpp"
#include "src/model/layer.hpp"

namespace dpo {

struct DecoderBuffers {
  DecoderBuffers(Arena& arena, const Architecture& model, const Layers& layers, const DecoderShape& decoder);

  /// Lets more layers save their activations, in the gradients' sums, which are given by unit and lie end to end. A
  /// unit's sums are idle from its update until a step's first wave comes back to it, so those below a layer can hold
  /// what it saves.
  void save_in_gradients(const Layers& layers, std::span<const Tensor> sums);
  /// Where `layer` holds its activations from a wave's forward pass to its backward pass, or else `recomputed`.
  [[nodiscard]] LayerMemory memory_of(const Layers& layers, std::int64_t layer, const Wave& wave) const;
  /// `memory`, and its twin for a chunk that is at work beside it.
  [[nodiscard]] LayerMemories with_twin(const LayerMemory& memory) const;
  /// Bytes that no pass touches from the end of `layer`'s backward until the policy's next forward pass reaches it.
  [[nodiscard]] Tensor idle_between_waves(std::int64_t layer) const;

  DecoderShape shape;
  std::int64_t first_saving_layer;
  LayerTensors hidden;               ///< [wave tokens, hidden_size]: each layer's input, and the last output
  LayerTensors attention;            ///< bytes: attention's output, of the recomputed layers that save it
  std::vector<LayerMemory> saved;    ///< from `first_saving_layer` on
  std::vector<Tensor> in_gradients;  ///< bytes, for the layers just below those, in a step's first wave
  LayerMemory recomputed;            ///< of one chunk, for a layer that saves nothing
  Tensor d_hidden;                   ///< [wave tokens, hidden_size]
  std::vector<Tensor> constants;     ///< bytes, by Layers::blocks()
  Tensor workspace;                  ///< bytes, of all blocks
  Tensor dropped;                    ///< [chunk tokens, the widest input of a linear module], with dropout
  Tensor fp8;                        ///< bytes
  Tensor dora;                       ///< bytes
  std::vector<Tensor> prepared;  ///< bytes, by layer: FP8 weights and DoRA's gains. All the same, unless weights stay
  SharedActivations shared;
  std::vector<std::vector<Kept>> kept;  ///< by layer and sublayer
  RouterBooks routers;
  HeadBuffers head;
  PieceBuffers pieces;

 private:
  void take_activations(Arena& arena, const Layers& layers);
  void take_attention(Arena& arena, const Layers& layers);
  void take_block_memory(Arena& arena, const Layers& layers);
  void take_pieces(Arena& arena, const Layers& layers);
  void take_kept(Arena& arena, const Layers& layers);

  std::optional<LayerMemory> twin_;     ///< of `recomputed`, where ranks share waves
  std::vector<LayerBytes> wave_bytes_;  ///< by kind of layer
};

}  // namespace dpo
