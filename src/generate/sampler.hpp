#pragma once

#include <functional>
#include <optional>
#include <span>

#include "src/generate/sample.hpp"
#include "src/model/decoder.hpp"
#include "src/plan/job.hpp"
#include "src/zero/expert_group.hpp"

namespace dpo {

enum class Speaker : std::uint8_t { policy, reference };

/// Called on all ranks at the same point, so it may make collective calls. It may throw on all, to end early. It must
/// not run the model, whose weights stay prepared from one token to the next.
using TakeSample = std::function<void(Sample)>;

/// Samples with weights that are already loaded, by the decoder's own forward pass with keys, values and states kept.
class Sampler {
 public:
  Sampler(const RankContext& context, const Job& job, const SamplingBuffers& buffers);

  /// Collective. Gives `take` every sample, by prompt and number, as soon as it and all before it have ended. No prompt
  /// is empty, and neither they nor the answers are longer than was planned. Throws if the logits are not finite.
  void sample(Speaker speaker, const ModelWeights& weights, std::span<const TokenIds> prompts,
              const SamplingSettings& settings, const TakeSample& take);

 private:
  RankContext context_;
  const SamplingBuffers& buffers_;
  ExpertGroup expert_group_;
  Decoder decoder_;
  std::optional<Decoder> reference_decoder_;
};

}  // namespace dpo
