#include "src/generate/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>
#include <utility>

#include "mpi/watchdog.hpp"
#include "src/data/wire.hpp"
#include "src/generate/running_samples.hpp"

namespace dpo {
namespace {

/// Returns the samples that end in it.
std::vector<Sample> run_pass(Backend& backend, Decoder& decoder, const ModelWeights& weights,
                             const SamplingBuffers& buffers, RunningSamples& running, ExpertGroup& expert_group,
                             bool follows_pass) {
  const ProfilerRange range(backend, "sample");
  Wave wave = running.next_pass(buffers.stage.data, buffers.tables.data);
  expert_group.join(wave);
  wave.repeats_weights = follows_pass;
  const SamplingTables staged(buffers.stage.data, wave.size);
  backend.copy(buffers.tables, buffers.stage.top(staged.bytes), Stream::compute);
  backend.copy(buffers.scores, decoder.score(wave, weights), Stream::compute);
  backend.copy(staged.wave.targets, wave.tables.targets, Stream::compute);
  backend.synchronize(Stream::compute);
  backend.take_delays();  // they are no part of a training step
  return running.take(staged.wave.targets.row<std::int32_t>(), buffers.scores.row<TokenScore>());
}

/// Those of all ranks.
std::vector<Sample> shared(const World& world, const std::vector<Sample>& mine) {
  std::string packed;
  for (const Sample& sample : mine) wire::put(packed, sample);
  std::vector<Sample> all;
  for (const std::string& theirs : world.all_gather(packed)) {
    for (std::string_view rest = theirs; !rest.empty();) wire::take(rest, all.emplace_back());
  }
  return all;
}

}  // namespace

Sampler::Sampler(const RankContext& context, const Job& job, const SamplingBuffers& buffers)
    : context_(context),
      buffers_(buffers),
      expert_group_(context, job.expert_parallel),
      decoder_(context.backend, job.policy.architecture, buffers.decoder) {
  if (buffers.reference_decoder)
    reference_decoder_.emplace(context.backend, job.reference.architecture, *buffers.reference_decoder);
}

void Sampler::sample(Speaker speaker, const ModelWeights& weights, std::span<const TokenIds> prompts,
                     const SamplingSettings& settings, const TakeSample& take) {
  const World& world = context_.world;
  Decoder& decoder = speaker == Speaker::reference && reference_decoder_ ? *reference_decoder_ : decoder_;
  RunningSamples running(buffers_.room, prompts, settings, world.rank(), world.size());
  const std::int64_t each = settings.options.num_samples;
  std::map<std::int64_t, Sample> ended;  // by their place in the order
  bool follows_pass = false;
  // Ranks make as many passes, empty ones included, since they may hold each other's weights.
  for (std::int64_t next = 0; next < std::ssize(prompts) * each;) {
    {
      const Watchdog::Timed timed;
      for (Sample& sample : shared(world, run_pass(context_.backend, decoder, weights, buffers_, running, expert_group_,
                                                   std::exchange(follows_pass, true)))) {
        const std::int64_t place = sample.prompt * each + sample.number;
        ended.emplace(place, std::move(sample));
      }
    }
    for (; ended.contains(next); ++next) {
      Sample sample = std::move(ended.extract(next).mapped());
      if (!std::ranges::all_of(sample.logps, [](float logp) { return std::isfinite(logp); })) {
        throw std::runtime_error(
            "the model's logits are not finite, so its weights have blown up. Use an earlier checkpoint.");
      }
      take(std::move(sample));
    }
  }
}

}  // namespace dpo
