#include "src/metrics/objective_metrics.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

namespace dpo {
namespace {

using Result = const ExampleResult&;
using Results = std::span<const ExampleResult>;

const CompletionResult& first(Result result) { return result.completions.front(); }
/// A pair's rejected answer, or for KTO the answer of another row.
const CompletionResult& last(Result result) { return result.completions.back(); }

double sum(Results results, const auto& of) {
  double total = 0;
  for (Result result : results) total += std::invoke(of, result);
  return total;
}
double mean(Results results, const auto& of) { return sum(results, of) / static_cast<double>(results.size()); }

/// The mean of `member` over the tokens of each result's `side`.
double per_token(Results results, const auto& side, double CompletionResult::*member) {
  return sum(results, [&](Result one) { return side(one).*member; }) /
         sum(results, [&](Result one) { return side(one).tokens; });
}

std::vector<ExampleResult> those(Results results, const auto& is_meant) {
  std::vector<ExampleResult> some;
  std::ranges::copy_if(results, std::back_inserter(some), is_meant);
  return some;
}

/// TRL's trainers take a metric in each micro-batch, and log its mean over those that have it.
class MicroBatches {
 public:
  MicroBatches(Results results, const TrainingOptions& training, Metrics& metrics)
      : results_(results), size_(training.per_device_train_batch_size), metrics_(metrics) {}

  void add(const std::string& name, const std::function<std::optional<double>(Results)>& of) const {
    double total = 0, count = 0;
    for (Results rest = results_; !rest.empty(); rest = rest.subspan(std::min(size_, rest.size()))) {
      if (const std::optional<double> value = of(rest.first(std::min(size_, rest.size())))) total += *value, ++count;
    }
    if (count > 0 || results_.empty()) metrics_.emplace_back(name, total / count);
  }

 private:
  Results results_;
  std::size_t size_;
  Metrics& metrics_;
};

namespace preference {

/// 0 if it is within rounding.
double margin(Result pair, double beta) {
  constexpr double kPrecision = 1e-6;  // of a float32 logp that is computed again in another batch
  const auto rounding = [](const CompletionResult& answer) {
    return kPrecision * (std::abs(answer.logp) + answer.tokens) / std::max(1.0, answer.reward_tokens);
  };
  const double gap = first(pair).reward() - last(pair).reward();
  const bool is_tie =
      std::isfinite(gap) && (pair.is_of_reference || std::abs(gap) <= rounding(first(pair)) + rounding(last(pair)));
  return is_tie ? 0 : beta * gap;
}

Metrics summary(Results pairs, const ObjectiveOptions& options, const TrainingOptions& /*training*/) {
  const double beta = options.beta;
  return {{"loss", mean(pairs, &ExampleResult::loss)},
          {"rewards/chosen", beta * mean(pairs, [](Result pair) { return first(pair).reward(); })},
          {"rewards/rejected", beta * mean(pairs, [](Result pair) { return last(pair).reward(); })},
          {"rewards/margins", mean(pairs, [&](Result pair) { return margin(pair, beta); })},
          {"rewards/accuracies", mean(pairs, [&](Result pair) { return margin(pair, beta) > 0 ? 1 : 0; })},
          {"logps/chosen", mean(pairs, [](Result pair) { return first(pair).logp; })},
          {"logps/rejected", mean(pairs, [](Result pair) { return last(pair).logp; })},
          {"logits/chosen", per_token(pairs, first, &CompletionResult::mean_logit)},
          {"logits/rejected", per_token(pairs, last, &CompletionResult::mean_logit)},
          {"entropy", sum(pairs, [](Result pair) { return first(pair).entropy + last(pair).entropy; }) /
                          sum(pairs, [](Result pair) { return first(pair).tokens + last(pair).tokens; })},
          {"mean_token_accuracy", per_token(pairs, first, &CompletionResult::likeliest)}};
}

Metrics record(Result pair, const ObjectiveOptions& options) {
  return {{"margin", margin(pair, options.beta)},
          {"logps/chosen", first(pair).logp},
          {"logps/rejected", last(pair).logp},
          {"ref_logps/chosen", first(pair).reference_logp},
          {"ref_logps/rejected", last(pair).reference_logp},
          {"lengths/chosen", first(pair).tokens},
          {"lengths/rejected", last(pair).tokens}};
}

Metrics line(Result pair, const ObjectiveOptions& options) {
  return {{"logp_chosen", first(pair).logp},
          {"logp_rejected", last(pair).logp},
          {"ref_logp_chosen", first(pair).reference_logp},
          {"ref_logp_rejected", last(pair).reference_logp},
          {"margin", margin(pair, options.beta)}};
}

}  // namespace preference

namespace sft {

Metrics summary(Results rows, const ObjectiveOptions& /*options*/, const TrainingOptions& training) {
  Metrics metrics = {{"loss", sum(rows, [](Result row) { return row.loss * first(row).tokens; }) /
                                  sum(rows, [](Result row) { return first(row).tokens; })}};
  const MicroBatches batches(rows, training, metrics);
  batches.add("entropy", [](Results some) { return per_token(some, first, &CompletionResult::entropy); });
  batches.add("mean_token_accuracy", [](Results some) { return per_token(some, first, &CompletionResult::likeliest); });
  return metrics;
}

Metrics record(Result row, const ObjectiveOptions& /*options*/) {
  return {{"logps/completion", first(row).logp}, {"lengths/completion", first(row).tokens}};
}

Metrics line(Result row, const ObjectiveOptions& /*options*/) {
  return {{"logp", first(row).logp}, {"tokens", first(row).tokens}};
}

}  // namespace sft

namespace kto {

double log_ratio(Result row, const CompletionResult& answer) {
  return row.is_of_reference && std::isfinite(answer.log_ratio()) ? 0 : answer.log_ratio();
}
double reward(Result row, const ObjectiveOptions& options) { return options.beta * log_ratio(row, first(row)); }

/// `of` the rows with one label, if there are any.
std::optional<double> of_label(Results rows, bool is_desirable, const auto& of) {
  const auto some = those(rows, [&](Result row) { return row.is_desirable == is_desirable; });
  return some.empty() ? std::nullopt : std::optional(of(some));
}

Metrics summary(Results rows, const ObjectiveOptions& options, const TrainingOptions& training) {
  const auto rewards = [&](Results some) { return mean(some, [&](Result row) { return reward(row, options); }); };
  const auto logps = [](Results some) { return mean(some, [](Result row) { return first(row).logp; }); };
  const auto logits = [](Results some) { return per_token(some, first, &CompletionResult::mean_logit); };
  Metrics metrics = {{"loss", mean(rows, &ExampleResult::loss)}};
  const MicroBatches batches(rows, training, metrics);
  batches.add("kl", [&](Results some) {
    return estimates_kl(options) ? std::max(mean(some, [](Result row) { return log_ratio(row, last(row)); }), 0.0) : 0;
  });
  for (const bool label : {true, false}) {
    const std::string side = label ? "chosen" : "rejected";
    batches.add("rewards/" + side, [&](Results some) { return of_label(some, label, rewards); });
    batches.add("logps/" + side, [&](Results some) { return of_label(some, label, logps); });
    batches.add("logits/" + side, [&](Results some) { return of_label(some, label, logits); });
  }
  batches.add("rewards/margins", [&](Results some) {
    const std::optional<double> up = of_label(some, true, rewards), down = of_label(some, false, rewards);
    return up && down ? std::optional(*up - *down) : std::nullopt;
  });
  batches.add("entropy", [](Results some) { return per_token(some, first, &CompletionResult::entropy); });
  return metrics;
}

Metrics record(Result row, const ObjectiveOptions& options) {
  return {{"label", row.is_desirable ? 1 : 0},
          {"margin", (row.is_desirable ? 1 : -1) * reward(row, options)},
          {"logps/completion", first(row).logp},
          {"ref_logps/completion", first(row).reference_logp},
          {"lengths/completion", first(row).tokens}};
}

Metrics line(Result row, const ObjectiveOptions& options) {
  return {{"logp", first(row).logp},
          {"ref_logp", first(row).reference_logp},
          {"reward", reward(row, options)},
          {"label", row.is_desirable ? 1 : 0}};
}

}  // namespace kto

namespace reward {

bool is_pair(Result result) { return result.completions.size() == 2; }
double margin(Result pair) { return first(pair).logp - last(pair).logp; }

Metrics summary(Results results, const ObjectiveOptions& /*options*/, const TrainingOptions& training) {
  const std::vector<ExampleResult> pairs = those(results, is_pair);
  Metrics metrics;
  if (!pairs.empty() || results.empty()) {
    metrics = {{"loss", mean(pairs, &ExampleResult::loss)},
               {"accuracy", mean(pairs, [](Result pair) { return margin(pair) > 0 ? 1 : 0; })},
               {"margin", mean(pairs, margin)}};
  }
  const auto bounds = [](Results some) {
    std::vector<double> scores;
    for (Result one : some) scores.insert(scores.end(), {first(one).logp, last(one).logp});
    return std::ranges::minmax(scores);
  };
  const MicroBatches batches(results, training, metrics);
  batches.add("min_reward", [&](Results some) { return bounds(some).min; });
  metrics.emplace_back("mean_reward", mean(results, [](Result one) { return (first(one).logp + last(one).logp) / 2; }));
  batches.add("max_reward", [&](Results some) { return bounds(some).max; });
  return metrics;
}

Metrics line(Result result, const ObjectiveOptions& /*options*/) {
  if (!is_pair(result)) return {{"score", first(result).logp}};
  return {{"score_chosen", first(result).logp}, {"score_rejected", last(result).logp}, {"margin", margin(result)}};
}

Metrics record(Result pair, const ObjectiveOptions& /*options*/) {
  return {{"margin", margin(pair)},
          {"scores/chosen", first(pair).logp},
          {"scores/rejected", last(pair).logp},
          {"lengths/chosen", first(pair).length},
          {"lengths/rejected", last(pair).length}};
}

}  // namespace reward

}  // namespace

const ObjectiveMetrics& metrics_of(const ObjectiveOptions& options) {
  static const ObjectiveMetrics of_dpo{preference::summary,
                                       preference::record,
                                       preference::line,
                                       {{"accuracy", "rewards/accuracies"}, {"margin", "rewards/margins"}}};
  static const ObjectiveMetrics of_sft{
      sft::summary, sft::record, sft::line, {{"token accuracy", "mean_token_accuracy"}, {"entropy", "entropy"}}};
  static const ObjectiveMetrics of_kto{
      kto::summary, kto::record, kto::line, {{"margin", "rewards/margins"}, {"kl", "kl"}}};
  static const ObjectiveMetrics of_reward{
      reward::summary, reward::record, reward::line, {{"accuracy", "accuracy"}, {"margin", "margin"}}};
  return is_sft(options) ? of_sft : is_kto(options) ? of_kto : is_reward(options) ? of_reward : of_dpo;
}

Metrics summarize(std::span<const ExampleResult> results, const ObjectiveOptions& objective,
                  const TrainingOptions& training) {
  Metrics metrics = metrics_of(objective).summary(results, objective, training);
  if (results.empty() || results.front().router_weight == 0) return metrics;
  double mean = 0;
  for (const ExampleResult& result : results) mean += result.router_loss / static_cast<double>(results.size());
  std::ranges::find(metrics, "loss", &Metrics::value_type::first)->second += results.front().router_weight * mean;
  metrics.emplace_back("aux_loss", mean);
  return metrics;
}

}  // namespace dpo
