#include "src/train/engine.hpp"

namespace dpo {

Engine::Engine(const Cluster& cluster, Job job, const Sources& sources, const Phase& phase, const Workload& workload,
               const Hardware& hardware, const Options& options)
    : cluster_(cluster),
      job_(std::move(job)),
      objective_(objective_of(options)),
      dealing_{hardware.ranks, phase.layout.chunk, phase.layout.chunks_per_wave, options.per_device_train_batch_size,
               lot_size(options) > 1},
      units_(job_),
      arena_(cluster.backend, phase.footprint),
      buffers_(arena_, job_, units_, phase.layout, workload, hardware),
      models_(cluster, job_, buffers_, sources,
              {options.adam_beta1, options.adam_beta2, options.adam_epsilon, options.weight_decay}),
      decoder_(cluster.backend, job_.policy.architecture, *buffers_.decoder),
      feed_(cluster.backend, buffers_) {
  if (buffers_.reference_decoder) {
    reference_decoder_.emplace(cluster.backend, job_.reference.architecture, *buffers_.reference_decoder);
  }
}

std::vector<PairResult> Engine::run(const Batch& batch, Task task, std::uint64_t dropout_seed) {
  std::vector<WavePlan> waves;
  {
    const Delayed delayed(cluster_.backend, Delay::data);
    waves = deal(batch.pairs, batch.indices, job_.policy.architecture, dealing_)[cluster_.world.rank()];
  }
  for (WavePlan& plan : waves) {
    for (auto& chunk : plan) {
      for (PairInWave& entry : chunk) {
        if (batch.reference == nullptr) continue;
        entry.state.chosen.reference_logp = (*batch.reference)[entry.index][0];
        entry.state.rejected.reference_logp = (*batch.reference)[entry.index][1];
      }
    }
    if (task == Task::differentiate) gradients().begin_wave(&plan == &waves.front(), &plan == &waves.back());
    const Wave wave = feed_.send(plan);
    run_wave(wave, batch, task, {{}, dropout_seed, job_.dropout});
    feed_.fetch_results(wave);
  }
  return share_results(batch);
}

void Engine::run_wave(const Wave& wave, const Batch& batch, Task task, const Dropout& dropout) {
  Backend& backend = cluster_.backend;
  const Tensor& pairs = wave.tables.pairs;
  const bool wants_reference = task == Task::score_reference || job_.reference_kind != ReferenceKind::none;
  if (wants_reference && batch.reference == nullptr) {
    const ProfilerRange range(backend, "reference");
    Decoder& decoder = reference_decoder_ ? *reference_decoder_ : decoder_;
    backend.sum_answers(pairs, decoder.score(wave, models_.reference()), objective_, true);
  }
  if (task == Task::score_reference) return;
  const ModelWeights policy = models_.policy();
  {
    const ProfilerRange range(backend, "forward");
    const Tensor scores =
        task == Task::evaluate ? decoder_.score(wave, policy) : decoder_.forward(wave, policy, dropout);
    backend.sum_answers(pairs, scores, objective_, false);
    backend.preference_loss(pairs, decoder_.slopes(), objective_, 1 / static_cast<double>(batch.indices.size()));
  }
  if (task == Task::evaluate) return;
  const ProfilerRange range(backend, "backward");
  decoder_.backward(wave, policy, dropout, gradients());
}

std::vector<PairResult> Engine::share_results(const Batch& batch) {
  const auto mine = feed_.collect();
  std::vector<PairResult> results(batch.indices.size());
  for (std::size_t place = 0; place < results.size(); ++place) {
    if (const auto found = mine.find(batch.indices[place]); found != mine.end()) results[place] = found->second;
  }
  const Delayed delayed(cluster_.backend, Delay::collectives);  // waits for the slowest rank
  cluster_.world.sum({reinterpret_cast<double*>(results.data()), results.size() * sizeof(PairResult) / sizeof(double)});
  if (job_.reference_kind != ReferenceKind::none) return results;
  for (PairResult& pair : results) {
    for (AnswerResult* answer : {&pair.chosen, &pair.rejected}) answer->reward_tokens = answer->tokens;
  }
  return results;
}

}  // namespace dpo
