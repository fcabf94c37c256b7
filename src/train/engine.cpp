#include "src/train/engine.hpp"

#include <utility>

#include "mpi/watchdog.hpp"

namespace dpo {
namespace {

/// `logp_of` gives the reference's score by an example's index in the data set, and a completion's in the example.
template <typename Scores>
void set_references(std::vector<WavePlan>& waves, const Scores& logp_of) {
  for (WavePlan& plan : waves) {
    for (auto& chunk : plan.chunks) {
      for (ExampleInWave& entry : chunk) {
        for (std::size_t k = 0; k < entry.completions.size(); ++k)
          entry.completions[k].reference_logp = logp_of(entry.index, k);
      }
    }
  }
}

Balancing balancing_of(const Job& job, const Layout& layout, int ranks) {
  const auto communicates = [](const ModelSpec& model) {
    const Layers layers(model.architecture);
    return std::ranges::any_of(layers.blocks(), &Block::communicates);
  };
  const bool in_lockstep = job.expert_parallel > 1 || communicates(job.policy) || communicates(job.reference);
  return {ranks,
          layout.chunk,
          layout.chunks_per_wave,
          layout.fills_first_wave(),
          in_lockstep ? ranks : 1,
          layout.context_ranks()};
}

}  // namespace

Engine::Engine(const RankContext& context, const Job& job, const Sources& sources, const Phase& phase,
               const Workload& workload, const Hardware& hardware, const Options& options)
    : context_(context),
      job_(job.with_experts_on(phase.layout.expert_parallel)),
      objective_(make_objective(options, options)),
      cost_(job_.policy.architecture),
      balancing_(balancing_of(job_, phase.layout, hardware.ranks)),
      units_(job_, phase.layout.vocabulary_slices),
      context_ranks_(context.collectives, phase.layout.context_ranks()),
      arena_(context.backend, phase.footprint),
      buffers_(arena_, job_, units_, phase.layout, workload, hardware),
      models_(context, job_, buffers_, sources,
              {options.adam_beta1, options.adam_beta2, options.adam_epsilon, options.weight_decay,
               uses_lora(options) ? options.loraplus_lr_ratio.value_or(1) : 1}),
      decoder_(context.backend, job_.policy.architecture, *buffers_.decoder),
      feed_(context.backend, buffers_),
      expert_group_(context, job_.expert_parallel) {
  Watchdog::expect_steps_of(phase.step_seconds);
  if (buffers_.sampling) sampler_.emplace(context, job_, *buffers_.sampling);
  if (buffers_.reference_decoder) {
    reference_decoder_.emplace(context.backend, job_.reference.architecture, *buffers_.reference_decoder);
  }
}

std::vector<ExampleResult> Engine::run(const Batch& batch, Task task, std::uint64_t dropout_seed) {
  std::vector<Example> examples;
  for (const std::int64_t index : batch.indices) examples.push_back(job_.router_loss.counting(batch.examples[index]));
  std::vector<WavePlan> waves = waves_of(examples, batch.indices);
  const bool wants_reference = task == Task::score_reference || job_.reference_kind != ReferenceKind::none;
  bool runs_reference = wants_reference && batch.reference == nullptr;
  if (batch.reference != nullptr)
    set_references(waves, [&](std::int64_t index, std::size_t k) { return (*batch.reference)[index].at(k); });
  // With all of the reference's waves first, they hide more of a host update, and each model is prepared only once.
  if (runs_reference && task == Task::differentiate && waves.size() > 1 &&
      (optimizer().state().updates_on_host() || buffers_.decoder->shape.weights_stay)) {
    score_references_ahead(waves);
    runs_reference = false;
  }
  bool has_prepared = false;
  for (const WavePlan& plan : waves) {
    Wave wave = send(plan, has_prepared);
    wave.repeats_weights &= !runs_reference;
    wave.starts_step = &plan == &waves.front();
    if (task == Task::differentiate) gradients().begin_wave(wave, &plan == &waves.back());
    if (runs_reference) run_reference(wave);
    if (task != Task::score_reference) run_policy(wave, task, {{}, dropout_seed, job_.dropout}, std::ssize(examples));
    feed_.fetch_results(wave);
  }
  return share_results(batch, waves);
}

std::vector<WavePlan> Engine::waves_of(std::span<const Example> examples, std::span<const std::int64_t> indices) const {
  const Delayed delayed(context_.backend, Delay::data);
  std::vector<ExampleInWave> step;
  for (const Example& example : examples) {
    step.push_back({&example,
                    indices[step.size()],
                    {.weight = example.weight, .margin = example.margin},
                    std::vector<CompletionState>(example.completions.size())});
  }
  objective_->prepare(step);
  if (job_.router_loss.weight > 0) keep_in_groups(step, job_.router_loss.group_size);
  return balance(step, cost_, balancing_)[context_.world.rank()];
}

Wave Engine::send(const WavePlan& plan, bool& has_prepared) {
  Wave wave = feed_.send(plan);
  wave.repeats_weights = has_prepared;
  has_prepared |= wave.size.scored > 0;  // else it skips products
  expert_group_.join(wave);
  wave.context_group = &context_ranks_;
  return wave;
}

void Engine::score_references_ahead(std::vector<WavePlan>& waves) {
  bool has_prepared = false;
  for (const WavePlan& plan : waves) {
    const Wave wave = send(plan, has_prepared);
    run_reference(wave);
    feed_.fetch_results(wave);
  }
  const auto scored = feed_.collect();
  set_references(waves,
                 [&](std::int64_t index, std::size_t k) { return scored.at(index).completions[k].reference_logp; });
}

void Engine::run_reference(const Wave& wave) {
  const ProfilerRange range(context_.backend, "reference");
  Decoder& decoder = reference_decoder_ ? *reference_decoder_ : decoder_;
  context_.backend.sum_completions(wave.tables.completions, decoder.score(wave, models_.reference()), true);
}

void Engine::run_policy(const Wave& wave, Task task, const Dropout& dropout, std::int64_t examples) {
  Backend& backend = context_.backend;
  const ModelWeights policy = models_.policy();
  {
    const ProfilerRange range(backend, "forward");
    const Tensor scores =
        task == Task::evaluate ? decoder_.score(wave, policy) : decoder_.forward(wave, policy, dropout);
    backend.sum_completions(wave.tables.completions, scores, false);
    objective_->loss(backend, wave.tables, scores, decoder_.d_logp(wave));
    if (job_.router_loss.weight > 0)
      decoder_.balance_routers(wave, job_.router_loss.weight / static_cast<double>(examples));
  }
  if (task == Task::evaluate) return;
  const ProfilerRange range(backend, "backward");
  decoder_.backward(wave, policy, dropout, gradients());
}

std::vector<ExampleResult> Engine::share_results(const Batch& batch, const std::vector<WavePlan>& waves) {
  auto mine = feed_.collect();
  for (const WavePlan& plan : waves) {
    if (!plan.cutting || plan.cutting->member == 0) continue;  // all members have the results, and one gives them
    for (const ExampleInWave& entry : plan.chunks.front()) mine.erase(entry.index);
  }
  std::vector<CompletionResult> completions;
  std::vector<double> losses;
  for (const std::int64_t index : batch.indices) {
    const auto found = mine.find(index);
    const ExampleResult own =
        found != mine.end() ? found->second
                            : ExampleResult{std::vector<CompletionResult>(batch.examples[index].completions.size())};
    completions.insert(completions.end(), own.completions.begin(), own.completions.end());
    losses.insert(losses.end(), {own.loss, own.router_loss});
  }
  const Delayed delayed(context_.backend, Delay::collectives);  // waits for the slowest rank
  context_.world.sum(
      {reinterpret_cast<double*>(completions.data()), completions.size() * sizeof(CompletionResult) / sizeof(double)});
  context_.world.sum(losses);
  for (CompletionResult& completion : completions) {
    if (job_.reference_kind == ReferenceKind::none) completion.reward_tokens = completion.tokens;
  }
  std::vector<ExampleResult> results;
  auto next = completions.begin();
  for (const std::int64_t index : batch.indices) {
    const auto first = next;
    for (const Completion& completion : batch.examples[index].completions)
      (next++)->length = static_cast<double>(completion.tokens.size());
    results.push_back({{first, next}, losses[2 * results.size()], batch.examples[index].is_desirable});
    results.back().router_loss = losses[2 * results.size() - 1];
    results.back().router_weight = job_.router_loss.weight;
  }
  return results;
}

std::vector<double> Engine::expert_load() {
  const Tensor& counts = buffers_.decoder->routers.load;
  if (!counts) return {};
  std::vector<std::int32_t> mine(counts.elements());
  context_.backend.copy(Tensor::dense(mine.data(), DType::int32, counts.elements()), counts, Stream::compute);
  context_.backend.synchronize(Stream::compute);
  std::vector<double> load(mine.begin(), mine.end());
  context_.world.sum(load);
  return load;
}

}  // namespace dpo
