#include "src/judge/compare.hpp"

#include <array>
#include <nlohmann/json.hpp>

#include "src/data/example_store.hpp"
#include "src/judge/win_rate.hpp"

namespace dpo {
namespace {

/// Two answers have a similar length if the shorter has this share of the longer's tokens.
constexpr double kSimilarLength = 0.8;

/// One model's half of the samples.
struct Side {
  std::span<const Answer> answers;
  std::span<const double> scores;

  [[nodiscard]] Json figures() const {
    double tokens = 0, stops = 0, score = 0;
    for (std::size_t i = 0; i < answers.size(); ++i) {
      tokens += static_cast<double>(answers[i].tokens.size());
      stops += answers[i].has_stopped ? 1 : 0;
      score += scores[i];
    }
    const auto count = static_cast<double>(answers.size());
    return {{"mean_tokens", tokens / count}, {"stop_rate", stops / count}, {"mean_score", score / count}};
  }
};

/// Each sample meets the reference's of the same prompt and number, if their lengths are within `least_ratio`.
Json verdicts(const Side& policy, const Side& reference, std::size_t per_prompt, double least_ratio) {
  std::vector<double> by_prompt;
  std::array<std::int64_t, 3> by_points{};  // a loss has 0, a tie 1 and a win 2
  for (std::size_t first = 0; first < policy.answers.size(); first += per_prompt) {
    double points = 0, meetings = 0;
    for (std::size_t i = first; i < first + per_prompt; ++i) {
      const auto [shorter, longer] = std::minmax({policy.answers[i].tokens.size(), reference.answers[i].tokens.size()});
      if (static_cast<double>(shorter) < least_ratio * static_cast<double>(longer)) continue;
      const int earned = policy.scores[i] > reference.scores[i] ? 2 : policy.scores[i] == reference.scores[i] ? 1 : 0;
      ++by_points[earned];
      points += earned;
      ++meetings;
    }
    if (meetings > 0) by_prompt.push_back(points / 2 / meetings);
  }
  const WinRate wins(by_prompt);
  return {{"win_rate", wins.rate},       {"interval", {wins.low, wins.high}},
          {"prompts", by_prompt.size()}, {"wins", by_points[2]},
          {"ties", by_points[1]},        {"losses", by_points[0]}};
}

/// The mean, over the policy's samples, of what it has gained on the reference in log-probability.
double kl_of(const World& world, PreparedRun& run, const Prompts& prompts, std::span<const Answer> answers) {
  ExampleStore store;
  for (const Answer& answer : answers)
    store.add({prompts.ids[answer.prompt], {{answer.tokens, {{0, static_cast<std::int32_t>(answer.tokens.size())}}}}});
  double sum = 0;
  for (const ExampleResult& result : score_examples(world, run, std::move(store).finish()))
    sum += result.completions.front().log_ratio();
  return sum / static_cast<double>(answers.size());
}

/// Whatever a run's objective, a comparison scores single answers under both models, as this one does.
void score_single_answers(ObjectiveOptions& options) {
  options = {};
  options.objective = "kto";
  options.loss_type = {"apo_zero_unpaired"};
}

}  // namespace

Json compare_with_reference(const World& world, Options options, std::optional<Result> trained, const Judge& judge,
                            const std::filesystem::path& output, const Say& say) {
  score_single_answers(options);
  options.precompute_ref_log_probs = false;
  options.global_batch_size.reset();
  if (trained) {
    RunIdentity& run = trained->identity;
    if (!uses_reference(run.options)) run.options.ref_quantization = "same";
    score_single_answers(run.options);
    run.set_reference(options.ref_model_name_or_path);
  }
  const Result* result = trained ? &*trained : nullptr;
  const Samples samples = [&] {
    PreparedRun run(world, options, PreparedRun::Use::sample_both, say, result);
    return Samples(world, run, run.sampling_settings(), std::array{Speaker::policy, Speaker::reference}, output, say);
  }();
  const std::vector<double> scores = judge.score(samples);
  const std::size_t half = scores.size() / 2;
  const Side policy{std::span(samples.answers).first(half), std::span(scores).first(half)};
  const Side reference{std::span(samples.answers).last(half), std::span(scores).last(half)};

  Json figures = verdicts(policy, reference, samples.per_prompt, 0);
  figures["similar_length"] = verdicts(policy, reference, samples.per_prompt, kSimilarLength);
  PreparedRun scoring(
      world, options, PreparedRun::Use::score, [](std::string_view) {}, result);
  figures["kl"] = kl_of(world, scoring, samples.prompts, policy.answers);
  figures["policy"] = policy.figures();
  figures["policy"]["model"] = options.model_name_or_path;
  figures["reference"] = reference.figures();
  figures["reference"]["model"] = !options.ref_model_name_or_path.empty() ? options.ref_model_name_or_path
                                  : trained                               ? trained->identity.options.model_name_or_path
                                                                          : options.model_name_or_path;
  figures["judge"] = judge.name();
  figures["samples_file"] = samples.file.string();
  return figures;
}

}  // namespace dpo
