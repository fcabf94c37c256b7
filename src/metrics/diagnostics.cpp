#include "src/metrics/diagnostics.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "io/files.hpp"
#include "io/json.hpp"
#include "io/tokenizer/tokenizer.hpp"
#include "src/data/text.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

constexpr std::size_t kWorstPairs = 20;
constexpr std::size_t kLongestText = 2000;
constexpr std::int64_t kLoadTables = 20;  // in a run; each has a value for every expert of every layer
constexpr int kRestPerWrite = 1000;

/// Interpolates, as NumPy does.
double quantile(std::span<const double> sorted, double share) {
  if (sorted.empty()) return NAN;
  const double place = share * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], place - std::floor(place));
}

std::string excerpt(const Tokenizer& tokenizer, TokenSpan ids) {
  std::string text = tokenizer.decode(ids);
  if (text.size() <= kLongestText) return text;
  const std::size_t gap = character_start(text, kLongestText / 2);
  return text.replace(gap, character_start(text, text.size() - kLongestText / 2) - gap, " [...] ");
}

}  // namespace

Diagnostics::Diagnostics(const LoggedRun& spec, const Schedule& schedule, MetricsLog& log)
    : spec_(spec), schedule_(schedule), log_(log), visits_(spec.training.size()) {
  const OutputOptions& options = spec.output;
  if (!reports_to_tensorboard(options)) return;
  tensorboard_.emplace(options.logging_dir.empty() ? options.output_dir + "/runs" : options.logging_dir);
}

Metrics Diagnostics::add_step(std::int64_t steps_done, const StepRecord& record, Metrics metrics) {
  if (log_.series("run", "pairs").empty()) add_run();
  add_examples(steps_done, record, metrics);
  add_layers(steps_done, record);
  if (!record.expert_load.empty()) add_experts(steps_done, record, metrics);
  const TrainingOptions& options = spec_.steps;
  const bool is_clipped = !record.is_skipped && options.max_grad_norm > 0 && record.grad_norm > options.max_grad_norm;
  metrics.emplace_back("clipped", is_clipped ? 1 : 0);

  if (tensorboard_) tensorboard_->append("train", steps_done, metrics);
  try {
    if (std::chrono::steady_clock::now() >= next_write_) write_worst_pairs();
  } catch (const std::runtime_error&) {  // it costs no step: the end of the run tries again, and says so
    next_write_ = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  }
  return metrics;
}

void Diagnostics::add_evaluation(std::int64_t steps_done, std::span<const ExampleResult> results,
                                 const Metrics& metrics) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Example& example = spec_.evaluation[i];
    Metrics values = metrics_of(spec_.objective).record(results[i], spec_.objective);
    values.insert(values.end(), {{"hash", example.hash >> 12},  // what a double holds
                                 {"file", example.file},
                                 {"line", example.line},
                                 {"loss", results[i].loss}});
    log_.add("eval_pairs", steps_done, values);
  }
  if (tensorboard_) tensorboard_->append("eval", steps_done, metrics);
}

void Diagnostics::add_run() {
  const std::optional<std::int64_t>& limit = spec_.max_length;
  const auto fills_limit = [&](const Example& example) {
    return limit && std::ranges::any_of(own_answers(example, spec_.objective), [&](const Completion& answer) {
             return std::ssize(example.prefix) + std::ssize(answer.tokens) >= *limit;
           });
  };
  const Job& job = spec_.job;
  log_.add("run", 0,
           {{"total_steps", schedule_.total_steps()},
            {"ranks", spec_.hardware.ranks},
            {"pairs", spec_.training.size()},
            {"cut_pairs", std::ranges::count_if(spec_.training, fills_limit)},
            {"dropped_pairs", spec_.origin.dropped_pairs},
            {"eval_pairs", spec_.evaluation.size()},
            {"eval_pairs_trained_on", spec_.origin.eval_pairs_trained_on},
            {"formats_differ",
             job.reference_kind != ReferenceKind::none && job.policy.format != job.reference.format ? 1 : 0}});
}

void Diagnostics::add_examples(std::int64_t steps_done, const StepRecord& record, Metrics& metrics) {
  std::vector<double> margins;
  std::map<std::string, double> lengths;
  for (std::size_t i = 0; i < record.indices.size(); ++i) {
    const Example& example = spec_.training[record.indices[i]];
    Metrics values = metrics_of(spec_.objective).record(record.results[i], spec_.objective);
    for (const auto& [name, value] : values) {
      if (name == "margin" && std::isfinite(value)) margins.push_back(value);
      if (name.starts_with("lengths/")) lengths[name] += value;
    }
    values.insert(values.end(), {{"index", record.indices[i]},
                                 {"file", example.file},
                                 {"line", example.line},
                                 {"loss", record.results[i].loss}});
    log_.add("pairs", steps_done, values);
  }
  std::ranges::sort(margins);
  for (const int percent : {0, 10, 50, 90, 100}) {
    if (has_margins()) metrics.emplace_back(fmt::format("margins/p{}", percent), quantile(margins, percent / 100.0));
  }
  for (const auto& [name, sum] : lengths) metrics.emplace_back(name, sum / static_cast<double>(record.results.size()));
}

void Diagnostics::add_layers(std::int64_t steps_done, const StepRecord& record) {
  const Layout& layout = spec_.plan.main.layout;
  const Architecture model = spec_.job.with_experts_on(layout.expert_parallel).policy.architecture;
  const Layers layers(model, layout.vocabulary_slices);
  const auto norm = [&](UnitRange units) {
    const auto first = record.squares_by_unit.begin() + units.first;
    return std::sqrt(std::accumulate(first, first + units.count, 0.0));
  };
  Metrics norms;
  for (std::int64_t layer = 0; layer < model.depth(); ++layer) {
    norms.emplace_back(fmt::format("layer_{:03}", layer), norm(layers.units_of(layer)));
  }
  const std::optional<Adapter>& adapter = spec_.job.policy.adapter;
  if (!adapter || adapter->saves_embedding(model)) norms.emplace_back("embedding", norm({0, layers.units_of(0).first}));
  if (spec_.job.trains_head() && !model.tied_head) norms.emplace_back("head", norm(layers.head().units));
  log_.add("grad_norms", steps_done, norms);
}

void Diagnostics::add_experts(std::int64_t steps_done, const StepRecord& record, Metrics& metrics) {
  const RouterSpec router = router_of(spec_.job.policy.architecture);
  const std::int64_t steps = schedule_.total_steps();
  const bool is_tabled = (steps_done - 1) % ceil_div(steps, kLoadTables) == 0 || steps_done == steps;
  double highest = 0, its_layer = NAN, idle = 0, all = 0;
  for (std::int64_t layer = 0; layer * router.experts < std::ssize(record.expert_load); ++layer) {
    const auto first = record.expert_load.begin() + layer * router.experts;
    std::vector<double> load(first, first + router.experts);
    const double total = std::accumulate(load.begin(), load.end(), 0.0);
    if (total == 0) continue;  // a dense layer
    if (is_tabled) {
      Metrics shares = {{"layer", layer}};
      for (std::size_t e = 0; e < load.size(); ++e)
        shares.emplace_back(fmt::format("expert_{:03}", e), load[e] / total);
      log_.add("expert_load", steps_done, shares);
    }
    idle += static_cast<double>(std::ranges::count(load, 0));
    all += static_cast<double>(router.experts);
    std::ranges::sort(load, std::greater{});
    const double busiest = std::accumulate(load.begin(), load.begin() + router.top_k, 0.0) / total;
    if (busiest > highest) highest = busiest, its_layer = static_cast<double>(layer);
  }
  metrics.insert(metrics.end(),
                 {{"experts/share_busiest", highest},
                  {"experts/share_even", static_cast<double>(router.top_k) / static_cast<double>(router.experts)},
                  {"experts/busiest_layer", its_layer},
                  {"experts/share_idle", idle / all}});
}

void Diagnostics::count_new_visits() {
  const std::span<const double> indices = log_.series("pairs", "index");
  const std::span<const double> values = log_.series("pairs", has_margins() ? "margin" : "loss");
  for (; records_counted_ < indices.size(); ++records_counted_) {
    if (!std::isfinite(values[records_counted_])) continue;
    Visits& visits = visits_.at(static_cast<std::size_t>(indices[records_counted_]));
    visits.sum += values[records_counted_];
    ++visits.count;
  }
}

void Diagnostics::write_worst_pairs() {
  const auto start = std::chrono::steady_clock::now();
  count_new_visits();
  std::vector<std::pair<double, std::size_t>> seen;
  for (std::size_t index = 0; index < visits_.size(); ++index) {
    if (visits_[index].count > 0) seen.emplace_back(visits_[index].mean(), index);
  }
  if (seen.empty()) return;
  std::ranges::sort(seen);
  if (!has_margins()) std::ranges::reverse(seen);
  const std::string measure = has_margins() ? "margin" : "loss";

  const Tokenizer& tokenizer = *spec_.origin.tokenizer;
  Json worst = Json::array();
  for (const auto& [value, index] : std::span(seen).first(std::min(kWorstPairs, seen.size()))) {
    const Example& example = spec_.training[index];
    std::array<std::string, 2> texts;  // an answer that is labelled undesirable counts as rejected
    std::size_t side = example.is_desirable ? 0 : 1;
    for (const Completion& answer : own_answers(example, spec_.objective))
      texts.at(side++) = excerpt(tokenizer, answer.tokens);
    worst.push_back({{"file", example.file},
                     {"line", example.line},
                     {"visits", visits_[index].count},
                     {measure, value},
                     {"prompt", excerpt(tokenizer, example.prefix)},
                     {"chosen", texts[0]},
                     {"rejected", texts[1]}});
  }
  const Json file = {
      {"files", spec_.origin.files}, {"median_" + measure, seen[seen.size() / 2].first}, {"pairs", worst}};
  write_atomically(std::filesystem::path(spec_.output.output_dir) / kWorstPairsFile,
                   file.dump(1, ' ', false, Json::error_handler_t::replace) + "\n");
  next_write_ = start + kRestPerWrite * (std::chrono::steady_clock::now() - start);
}

}  // namespace dpo
