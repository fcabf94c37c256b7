#include "src/train/wave_feed.hpp"

namespace dpo {
namespace {

AnswerResult result_of(const AnswerState& answer) {
  return {answer.logp,    answer.reference_logp, answer.plain_logp, static_cast<double>(answer.end - answer.begin),
          answer.entropy, answer.mean_logit,     answer.likeliest};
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
  for (const auto& chunk : plan) {
    for (const PairInWave& entry : chunk) stage.indices.push_back(entry.index);
  }
  Wave wave = pack_wave(plan, stage.bytes.data, tables_.data);
  device_.copy(tables_, stage.bytes.top(wave.tables.bytes), Stream::compute);
  return wave;
}

void WaveFeed::fetch_results(const Wave& wave) {
  device_.copy(stages_[turn_].bytes, wave.tables.pairs, Stream::compute);
  device_.record(stages_[turn_].returned, Stream::compute);
}

void WaveFeed::empty(Stage& stage) {
  device_.synchronize(stage.returned);
  const PairState* pair = stage.bytes.row<PairState>();
  for (const std::int64_t index : stage.indices) {
    results_[index] = {result_of(pair->chosen), result_of(pair->rejected), pair->loss};
    ++pair;
  }
  stage.indices.clear();
}

std::unordered_map<std::int64_t, PairResult> WaveFeed::collect() {
  for (Stage& stage : stages_) empty(stage);
  return std::exchange(results_, {});
}

}  // namespace dpo
