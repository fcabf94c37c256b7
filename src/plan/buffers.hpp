#pragma once

#include <array>
#include <optional>

#include "src/model/decoder_buffers.hpp"
#include "src/optim/optimizer.hpp"
#include "src/plan/job.hpp"
#include "src/zero/gradient_store.hpp"
#include "src/zero/weight_store.hpp"

namespace dpo {

/// The choices that change speed and memory, and never the result.
struct Layout {
  int zero_stage = 0;
  bool offload_optimizer = false;
  bool offload_param = false;
  bool offloads_activations = false;
  bool shards_within_node = false;  ///< frozen weights then never cross the network
  bool precomputes_reference = false;
  bool sends_gradients_early = false;  ///< of the cores' part of a shared update, for more host memory
  Extent chunk;
  std::int64_t chunks_per_wave = 1;
  std::int64_t vocabulary_slices = 1;
  std::optional<Cutting> cutting;     ///< of what is more than a chunk, if anything is
  std::int64_t saving_layers = 0;     ///< that save their activations for the backward pass
  std::int64_t attention_layers = 0;  ///< that save at least attention's output; the saving ones count too
  bool recomputes_selectively = false;
  std::int64_t layers_in_gradients = 0;      ///< follows from the rest: see DecoderBuffers::save_in_gradients()
  std::optional<AttentionKernel> attention;  ///< if the user has chosen
  std::int64_t samples = 0;                  ///< that a rank makes at once, if the job samples
  bool converts_once = false;  ///< whole weights stay rounded to FP8, or dequantized if the job only samples
  int expert_parallel = 1;     ///< consecutive ranks that share out each layer's experts

  [[nodiscard]] int context_ranks() const { return cutting ? cutting->ranks : 1; }
  /// The most that one holds, on a rank.
  [[nodiscard]] Extent wave(const Workload& workload) const {
    return (chunk * chunks_per_wave).at_least(cutting ? cutting->share_of(workload.largest) : Extent{});
  }
  /// The logits' gradient. That of a slice is not known until every slice has been scored.
  [[nodiscard]] bool saves_head() const { return saving_layers > 0 && vocabulary_slices == 1; }
  /// Whether the device does part of an offloaded update. It needs the gradients and the weights there.
  [[nodiscard]] bool shares_update() const { return offload_optimizer && !offload_param; }
  /// The first wave hides a host update, and a small last one costs little while nothing travels with it.
  [[nodiscard]] bool fills_first_wave() const { return shares_update() && zero_stage < 2; }
};

/// How a job's tensors lie in units.
struct JobUnits {
  explicit JobUnits(const Job& job, std::int64_t slices = 1);  ///< of the vocabulary

  Layers layers, reference_layers;
  std::int64_t lora_columns, experts_rank;
  ModelLayout base;
  std::optional<ModelLayout> adapter, reference, reference_adapter;
  std::optional<ModelLayout> trained_floats;

  [[nodiscard]] bool dequantizes() const;
};

/// Every buffer of a run: the one sizing function. Nothing is allocated during a step.
struct Buffers {
  Buffers(Arena& arena, const Job& job, const JobUnits& units, const Layout& layout, const Workload& workload,
          const Hardware& hardware);

  std::optional<StoreBuffers> base, adapter, reference, reference_adapter;
  std::optional<GradientBuffers> gradients;
  std::optional<OptimizerBuffers> optimizer;
  std::optional<DecoderBuffers> decoder;
  std::optional<DecoderBuffers> reference_decoder;  ///< for a live reference of another shape
  std::optional<SamplingBuffers> sampling;
  Tensor wave_tables;
  std::array<Tensor, 2> wave_stages;  ///< pinned: one is filled while the other's wave runs
  Tensor loading_scratch;             ///< the decoders' memory, before they use it
  Tensor loading_stage;
};

/// Of the policy's decoder if it `trains`, else of one that only scores.
DecoderShape decoder_shape(const Job& job, const JobUnits& units, bool trains, const Layout& layout,
                           const Workload& workload, const Hardware& hardware);

}  // namespace dpo
