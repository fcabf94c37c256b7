#include "src/train/wave_feed.hpp"

namespace dpo {
namespace {

CompletionResult result_of(const CompletionState& state) {
  return {state.logp,    state.reference_logp, state.plain_logp, static_cast<double>(state.end - state.begin),
          state.entropy, state.mean_logit,     state.likeliest};
}

}  // namespace

WaveFeed::WaveFeed(Device& device, const Buffers& buffers)
    : device_(device),
      tables_(buffers.wave_tables),
      stages_{Stage{buffers.wave_stages[0], device.make_event()}, Stage{buffers.wave_stages[1], device.make_event()}} {}

Wave WaveFeed::send(const WavePlan& plan) {
  turn_ = 1 - turn_;
  Stage& stage = stages_[turn_];
  empty(stage);
  const Delayed delayed(device_, Delay::data);
  for (const auto& chunk : plan.chunks) {
    for (const ExampleInWave& entry : chunk) stage.indices.push_back(entry.index);
  }
  Wave wave = pack_wave(plan, stage.bytes.data, tables_.data);
  stage.size = wave.size;
  device_.copy(tables_, stage.bytes.top(wave.tables.bytes), Stream::compute);
  return wave;
}

void WaveFeed::fetch_results(const Wave& wave) {
  const std::int64_t bytes = wave.tables.examples.bytes() + wave.tables.completions.bytes();  // they come first
  device_.copy(stages_[turn_].bytes, tables_.top(bytes), Stream::compute);
  device_.record(stages_[turn_].returned, Stream::compute);
}

void WaveFeed::empty(Stage& stage) {
  device_.synchronize(stage.returned);
  const WaveTables tables = WaveTables::in(stage.bytes.data, stage.size);
  const auto* examples = tables.examples.row<ExampleState>();
  for (std::size_t i = 0; i < stage.indices.size(); ++i) {
    ExampleResult& result = results_[stage.indices[i]] = {{}, examples[i].loss};
    result.router_loss = examples[i].router_loss;
    const std::int64_t end = i + 1 < stage.indices.size() ? examples[i + 1].first_completion : stage.size.completions;
    for (std::int64_t k = examples[i].first_completion; k < end; ++k)
      result.completions.push_back(result_of(tables.completions.row<CompletionState>()[k]));
  }
  stage.indices.clear();
}

std::unordered_map<std::int64_t, ExampleResult> WaveFeed::collect() {
  for (Stage& stage : stages_) empty(stage);
  return std::exchange(results_, {});
}

}  // namespace dpo
