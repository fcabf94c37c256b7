#include "src/metrics/logger.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "io/log.hpp"
#include "src/plan/time_model.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

constexpr int kMostSkipped = 3;

/// The data's lines whose loss is not finite, or else all of the step's.
std::string suspects(std::span<const Example> examples, const StepRecord& record) {
  std::vector<std::int64_t> lines, all;
  for (std::size_t i = 0; i < record.indices.size(); ++i) {
    all.push_back(examples[record.indices[i]].line);
    if (!std::isfinite(record.results[i].loss)) lines.push_back(all.back());
  }
  if (lines.empty()) lines = all;
  std::ranges::sort(lines);
  constexpr std::size_t kShown = 16;
  return fmt::format("{}{}", fmt::join(std::span(lines).first(std::min(kShown, lines.size())), ", "),
                     lines.size() > kShown ? ", ..." : "");
}

/// As TRL counts them: with the prefix once for each of the example's own answers.
double counted_tokens(const Example& example, const ObjectiveOptions& options) {
  std::size_t count = 0;
  for (const Completion& answer : own_answers(example, options)) count += example.prefix.size() + answer.tokens.size();
  return static_cast<double>(count);
}

Metrics headlines_in(const Metrics& metrics, const ObjectiveOptions& options) {
  Metrics figures;
  for (const Headline& headline : metrics_of(options).headlines)
    figures.emplace_back(headline.label, value_of(metrics, headline.metric));
  return figures;
}

}  // namespace

Logger::Logger(const World& world, const LoggedRun& spec, const Schedule& schedule)
    : world_(world), spec_(spec), schedule_(schedule) {
  if (!world.leads()) return;
  log_.emplace(std::filesystem::path(spec.output.output_dir) / kMetricsFile);
  diagnostics_.emplace(spec, schedule, *log_);
  progress_.emplace(schedule.total_steps(), log_text, terminal_columns);
}

void Logger::resume(const std::filesystem::path& earlier, std::int64_t steps_done, bool is_evaluated,
                    std::int64_t skipped_in_a_row, StepOrder order) {
  skipped_in_a_row_ = skipped_in_a_row;
  if (!log_) return;
  if (!earlier.empty()) log_->restore(earlier, steps_done, is_evaluated);
  last_step_ = log_->last("train");
  last_evaluation_ = log_->last("eval");
  for (std::int64_t step = 0; step < steps_done; ++step) {
    for (const std::int64_t index : order.pairs_of(step))
      tokens_seen_ += counted_tokens(spec_.training[index], spec_.objective);
  }
}

void Logger::flush() {
  if (log_) log_->flush();
}

std::string Logger::try_flush() try {
  flush();
  if (log_) diagnostics_->write_worst_pairs();
  return "";
} catch (const std::runtime_error& error) {
  return error.what();
}

void Logger::say(std::string_view line) {
  if (progress_) return progress_->line(line);
  if (log_) log_line(line);  // after finish(), as when the export is stopped
}

void Logger::add_step(std::int64_t step, const StepRecord& record, double seconds, std::int64_t peak_host_bytes) {
  double tokens = 0;
  ForwardWork work, reference_work;
  for (const std::int64_t index : record.indices) {
    const Example& example = spec_.training[index];
    work += work_of(example, spec_.workload.cost);
    reference_work += work_of(example, spec_.workload.reference_cost);
    tokens += static_cast<double>(example.tokens());
    tokens_seen_ += counted_tokens(example, spec_.objective);
  }
  const double epoch = static_cast<double>(step + 1) / static_cast<double>(schedule_.steps_per_epoch());
  last_step_ = summarize(record.results, spec_.objective, spec_.steps);
  last_step_.insert(last_step_.end(), {{"grad_norm", record.grad_norm},
                                       {"learning_rate", record.learning_rate},
                                       {"epoch", epoch},
                                       {"num_tokens", tokens_seen_},
                                       {"tokens_per_s", tokens / seconds},
                                       {"seconds", seconds},
                                       {"skipped", record.is_skipped ? 1 : 0}});
  account_for(record, needed_operations(spec_.job, work, reference_work, !spec_.plan.main.layout.precomputes_reference),
              seconds, peak_host_bytes);
  const double loss = value_of(last_step_, "loss");
  if (log_) {
    last_step_ = diagnostics_->add_step(step + 1, record, std::move(last_step_));
    log_->append("train", step + 1, last_step_);
    progress_->step({step + 1, epoch, loss, headlines_in(last_step_, spec_.objective), record.grad_norm,
                     record.learning_rate, tokens / seconds},
                    schedule_.logs_after(step + 1));
  }
  if (step == 0) check_first_step(record, loss);
  note_skipped(step, record);
}

void Logger::account_for(const StepRecord& record, double operations, double seconds, std::int64_t peak_host_bytes) {
  const auto delay = [&](Delay kind) { return record.delays[static_cast<int>(kind)]; };
  const Metrics mine = {
      {"compute", std::max(0.0, seconds - std::accumulate(record.delays.begin(), record.delays.end(), 0.0))},
      {"collective_wait", delay(Delay::collectives)},
      {"copy_wait", delay(Delay::copies)},
      {"optimizer", delay(Delay::optimizer)},
      {"data", delay(Delay::data)},
      {"peak_gpu_bytes", static_cast<double>(record.gpu_bytes)},
      {"peak_host_bytes", static_cast<double>(peak_host_bytes)}};
  const std::size_t ranks = world_.size();
  std::vector<double> table(mine.size() * ranks);  // [name, rank]
  for (std::size_t row = 0; row < mine.size(); ++row) table[row * ranks + world_.rank()] = mine[row].second;
  world_.sum(table);
  for (std::size_t row = 0; log_ && row < mine.size(); ++row) {
    log_->append_ranks(mine[row].first, std::span(table).subspan(row * ranks, ranks));
  }
  const Hardware& hardware = spec_.hardware;
  const Plan& plan = spec_.plan;
  last_step_.insert(last_step_.end(),
                    {{"share_of_peak", operations / seconds / hardware.ranks / peak_operations(spec_.job, hardware)},
                     {"planned_gpu_bytes", hardware.is_gpu ? static_cast<double>(plan.gpu_bytes()) : 0},
                     {"planned_host_bytes", static_cast<double>(plan.host_bytes()) / hardware.ranks_in_node}});
}

void Logger::check_first_step(const StepRecord& record, double loss) {
  const Job& job = spec_.job;
  if (job.reference_kind == ReferenceKind::none) return;
  const bool is_dropping = job.dropout > 0 && !job.policy.adapter_folder.empty();
  if (spec_.names_reference || is_dropping) return;
  double gaps = 0, sizes = 0, answers = 0;
  for (const ExampleResult& result : record.results) {
    for (const CompletionResult& answer : result.completions) {
      gaps += std::abs(answer.log_ratio());
      sizes += std::abs(answer.logp) + 0.5;
      ++answers;
    }
  }
  const double gap = gaps / answers;
  if (!job.starts_as_reference) {
    return say(fmt::format(
        "note: the first loss is {:.4f}, where equal models give {} loss: the "
        "reference is quantized differently from the policy, which moves an answer's logp by {:.3g} on average",
        loss, is_kto(spec_.objective) ? "0.5 under the kto" : "ln 2 = 0.6931 under the sigmoid", gap));
  }
  // Scores that were made in another layout differ by rounding, which may also give a token another expert.
  const bool is_fine = job.compute_type == DType::float32 && router_of(job.policy.architecture).experts == 0;
  if (gaps > sizes * (is_fine ? 1e-4 : 2e-2)) {
    throw std::runtime_error(
        fmt::format("the policy starts as the reference, yet their log-probabilities differ by {:.3g} an "
                    "answer, so the first loss is {:.4f}. Please report this, with run.yaml.",
                    gap, loss));
  }
}

void Logger::note_skipped(std::int64_t step, const StepRecord& record) {
  skipped_in_a_row_ = record.is_skipped ? skipped_in_a_row_ + 1 : 0;
  if (!record.is_skipped) return;
  const std::string cause = fmt::format("step {} has a gradient of {} (lines {} of the data)", step + 1,
                                        record.grad_norm, suspects(spec_.training, record));
  if (skipped_in_a_row_ < std::min<std::int64_t>(kMostSkipped, schedule_.total_steps())) {
    return say(fmt::format("warning: {}, and is skipped", cause));
  }
  throw std::runtime_error(
      fmt::format("{}, and that makes {} such steps in a row. No result was saved. Lower learning_rate "
                  "or beta, and check the weights and those lines.",
                  cause, skipped_in_a_row_));
}

void Logger::add_evaluation(std::int64_t steps_done, std::span<const ExampleResult> results, const Metrics& of_samples,
                            double seconds) {
  last_evaluation_ = summarize(results, spec_.objective, spec_.steps);
  last_evaluation_.insert(last_evaluation_.end(), of_samples.begin(), of_samples.end());
  last_evaluation_.emplace_back("runtime", seconds);
  if (log_) diagnostics_->add_evaluation(steps_done, results, last_evaluation_);
  if (log_) log_->append("eval", steps_done, last_evaluation_);
  std::string figures;
  for (const auto& [label, value] : headlines_in(last_evaluation_, spec_.objective)) {
    if (!std::isnan(value)) figures += fmt::format(", {} {:.{}f}", label, value, label.ends_with("accuracy") ? 3 : 4);
  }
  say(fmt::format("eval after step {}: loss {:.4f}{} ({} {}s)", steps_done, value_of(last_evaluation_, "loss"), figures,
                  results.size(), example_noun(spec_.objective)));
}

Metrics Logger::finish() {
  progress_.reset();
  Metrics all = last_step_;
  for (const auto& metric : last_evaluation_) all.emplace_back("eval_" + metric.first, metric.second);
  return all;
}

}  // namespace dpo
