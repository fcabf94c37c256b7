#pragma once

#include <cstdint>
#include <optional>

#include "kernels/attention.hpp"
#include "src/model/wave.hpp"

namespace dpo {

/// What blocks choose their kernels by.
struct KernelTarget {
  int capability = 0;  ///< of the GPU; 0 on the CPU
  int threads = 1;
  std::optional<AttentionKernel> attention;  ///< if the user has chosen
  std::int64_t typical_length = 1;           ///< of a sequence
};

/// What decides the memory of experts, in any model that a decoder runs.
struct ExpertsShape {
  std::int64_t rank = 0;  ///< the largest of their adapters'
  bool are_quantized = false;
  bool are_balanced = false;  ///< by the router's loss
};

/// Which of the layers' large products are FP8.
struct Fp8Products {
  bool forward = false;
  bool backward = false;  ///< those that give gradients, of inputs and of weights

  [[nodiscard]] bool any() const { return forward || backward; }
};

/// What decides a decoder's memory.
struct DecoderShape {
  DType type = DType::float32;
  std::int64_t lora_columns = 0;  ///< spare ones beside each linear weight and its activations; see Linear
  Extent wave;
  Extent chunk;
  Extent whole;  ///< of the examples that a wave of pieces is cut from
  int context_ranks = 1;
  std::int64_t longest = 1;    ///< sequence
  std::int64_t head_rows = 0;  ///< scored tokens whose logits exist at once
  std::int64_t vocabulary_slices = 1;
  KernelTarget target;
  ExpertsShape experts;
  Fp8Products fp8;

  bool has_backward = false;
  bool trains_layers = false;
  bool trains_head = false;
  bool has_dropout = false;
  bool has_dora = false;
  std::int64_t saving_layers = 0;     ///< the last so many save their activations; the others, their input alone
  std::int64_t attention_layers = 0;  ///< the last so many save at least their attention's output
  bool is_selective = false;          ///< the saving layers still recompute what is cheap
  bool saves_head = false;            ///< saves the logits' gradient, rather than computing the logits again
  bool offloads_inputs = false;
  bool shares_driver = false;  ///< with the thread of a host update, during the forward passes
  bool weights_stay = false;   ///< untouched from pass to pass, with their LoRA columns and what is prepared from them

  // Of a decoder that samples; else 0.
  std::int64_t kept_tokens = 0;
  std::int64_t kept_sequences = 0;
};

}  // namespace dpo
