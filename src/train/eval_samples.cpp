#include "src/train/eval_samples.hpp"

#include <nlohmann/json.hpp>

#include "src/config/schedule.hpp"
#include "src/data/messages.hpp"
#include "src/generate/endings.hpp"

namespace dpo {
namespace {

/// A lone question as it is, and a longer chat with its roles.
std::string prompt_text(const std::string& row, const std::string& decoded) {
  const Json prompt = Json::parse(row).at("prompt");
  if (prompt.is_string()) return prompt.get<std::string>();
  std::string text;
  for (const Json& message : prompt) {
    if (prompt.size() > 1) text += (text.empty() ? "" : "\n") + message.value("role", "") + ": ";
    for (const std::string_view part : content_texts(message)) text += part;
  }
  return text.empty() ? decoded : text;
}

}  // namespace

bool samples_in_evaluation(const Options& options) {
  return options.eval_samples > 0 && has_evaluation_set(options) && !is_reward(options);
}

SamplingLoad eval_sampling_load(const Options& options, std::span<const TokenIds> prompts,
                                std::int64_t training_pairs) {
  SamplingOptions one_each = options;
  one_each.num_samples = 1;
  // The policy starts as any reference that is not named, so that one need not stay in memory for this.
  SamplingLoad load(prompts, one_each, uses_reference(options) && !options.ref_model_name_or_path.empty());
  const Schedule schedule(options, training_pairs);
  double evaluations = 0;
  for (std::int64_t step = 1; step <= schedule.total_steps(); ++step) evaluations += schedule.evaluates_after(step);
  load.times_per_step = evaluations / static_cast<double>(schedule.total_steps());
  return load;
}

EvalSamples::EvalSamples(const World& world, PreparedRun& run) : world_(world), run_(run) {
  const Options& options = run.spec().options;
  if (!samples_in_evaluation(options)) return;
  prompts_ = read_prompts(world, options, {}, run.tokenizer(), run.tokenizer_folder(),
                          run.spec().job.policy.architecture.vocabulary)
                 .distinct(options.eval_samples);
  settings_ = run.sampling_settings();
  settings_.options.num_samples = 1;
  const SamplingLoad load = eval_sampling_load(options, prompts_.ids, std::ssize(run.spec().training));
  has_other_reference_ = load.with_reference;
  run.plan_sampling(load);
}

void EvalSamples::resume(const std::filesystem::path& checkpoint) {
  world_.together([&] {
    log_ = read_sample_log(checkpoint);
    if (world_.leads()) write_to(run_.spec().options.output_dir);
  });
}

Metrics EvalSamples::take(Trainer& trainer, std::int64_t step) {
  if (prompts_.ids.empty()) return {};
  if (log_.empty() || log_.back().step != step) {
    std::vector<LoggedSample> taken;
    const Speaker speaker = step == 0 && has_other_reference_ ? Speaker::reference : Speaker::policy;
    trainer.sample(speaker, prompts_.ids, settings_, [&](const Sample& sample) {
      const TokenIds& prompt = prompts_.ids[sample.prompt];
      taken.push_back({step, prompt_text(prompts_.rows[sample.prompt], run_.tokenizer().decode(prompt)),
                       completion_text(run_.tokenizer(), prompt, sample), std::ssize(sample.tokens), sample.has_stopped,
                       repetition_of(sample.tokens)});
    });
    log_.insert(log_.end(), taken.begin(), taken.end());
    world_.on_leader([&] { write_to(run_.spec().options.output_dir); });
  }
  return step == 0 && has_other_reference_ ? Metrics() : summarize_samples(by_step(log_).back());
}

void EvalSamples::write_to(const std::filesystem::path& folder) const {
  if (!log_.empty()) write_sample_log(folder, log_);
}

}  // namespace dpo
