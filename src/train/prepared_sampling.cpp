// What PreparedRun does for sampling.

#include <fmt/core.h>

#include <utility>

#include "kernels/errors.hpp"
#include "src/data/example_store.hpp"
#include "src/data/lengths.hpp"
#include "src/export/conversion.hpp"
#include "src/generate/endings.hpp"
#include "src/train/prepared_run.hpp"

namespace dpo {
namespace {

/// Puts what a checkpoint has trained in place of the weights that its run started from.
void take_trained(const Checkpoint& checkpoint, Job& job, ModelSources& sources) {
  const auto trained = std::make_shared<WeightSource>();
  trained->floats = weights_of(checkpoint);
  for (const TensorHeader& header : trained->floats->headers)
    (job.policy.adapter ? sources.adapter : sources.base).originals[header.name] = {trained, header.name};
  if (!job.policy.adapter) job.policy.source_type = DType::float32;
}

/// A plan always has a decoder that scores. Sampling does not use it, so it is sized for this.
Examples least_example() {
  ExampleStore store;
  store.add({TokenIds(1), {{TokenIds(1), {{0, 1}}}}});
  return std::move(store).finish();
}

}  // namespace

void PreparedRun::prepare_sampling(Use use, const Result* trained, const Checkpoint* checkpoint) {
  const Hardware& hardware = machine_.hardware();
  const bool with_reference = use == Use::sample_both;
  // A fully tuned result needs nothing that its run started from.
  if (trained != nullptr && checkpoint == nullptr && !with_reference && !uses_lora(trained->identity.options))
    trained = nullptr;
  Options of_models = trained != nullptr ? model_options(*trained, options_) : options_;
  if (!with_reference) of_models.ref_model_name_or_path.clear();
  of_models.sync_ref_model = false;
  Setup setup(world_, of_models, true);
  const bool is_as_in_training = checkpoint != nullptr || (use == Use::bench_sampling && options_.use_peft);
  Job job = trained != nullptr && !is_as_in_training ? setup.job_after(options_.model_name_or_path, hardware)
                                                     : setup.job(hardware, is_as_in_training);
  if (job.policy.architecture.has_score_head) {
    throw InputError(
        fmt::format("{}: a reward model scores text, and writes none. Sample from a language model, or score rows with "
                    "dpo_hpc eval.",
                    options_.model_name_or_path));
  }
  job.trains = job.starts_as_reference = false;
  if (!with_reference) {
    job.reference_kind = ReferenceKind::none;
    job.reference.adapter.reset();
    job.reference.adapter_folder.clear();
  }
  Sources sources = setup.open(job);
  for (const std::string& note : setup.notes) say_("note: " + note);
  if (trained != nullptr) require_unchanged(trained->identity, job, sources);
  if (checkpoint != nullptr) take_trained(*checkpoint, job, sources.policy);

  const std::int64_t vocabulary = job.policy.architecture.vocabulary;
  if (use == Use::bench_sampling) {
    for (const Example& pair : pairs_of_lengths(options_, vocabulary))
      prompts_.ids.emplace_back(pair.prefix.begin(), pair.prefix.end());
  } else {
    tokenizer_folder_ = checkpoint != nullptr ? checkpoint->folder : setup.tokenizer_folder();
    data_.emplace(options_, tokenizer_folder_, vocabulary);
    prompts_ = read_prompts(world_, options_, options_.prompt, tokenizer(), tokenizer_folder_, vocabulary,
                            use == Use::sample_training);
    for (const std::string& note : prompts_.notes) say_("note: " + note);
  }
  const SamplingLoad load(prompts_.ids, options_, with_reference);
  evaluation_.pairs = least_example();
  options_.precompute_ref_log_probs = false;
  spec_ = RunSpec::make(options_, job, sources, {}, evaluation_.pairs, hardware, load);
}

void PreparedRun::plan_sampling(const SamplingLoad& load) {
  spec_->workload.sampling = load;
  set_batch_size(*spec_->options.global_batch_size);
}

SamplingSettings PreparedRun::sampling_settings() const {
  const ModelSpec& policy = spec_->job.policy;
  SamplingSettings settings{options_, static_cast<std::uint64_t>(options_.seed)};
  world_.together([&] {
    TokenIds& stops = settings.stop_tokens = end_tokens(options_, tokenizer(), tokenizer_folder_);
    const std::filesystem::path folders[] = {policy.folder, policy.merged ? policy.merged->folder : "",
                                             policy.adapter_folder, tokenizer_folder_};
    std::ranges::copy(stop_tokens_in(folders), std::back_inserter(stops));
    if (training_.end_token) stops.push_back(*training_.end_token);
  });
  return settings;
}

}  // namespace dpo
