#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "src/cli/named_run.hpp"
#include "src/train/prepared_run.hpp"

namespace dpo::cli {
namespace {

void note_reference(const Call& call, const RunSpec& spec, const std::optional<Result>& run) {
  const Options& options = spec.options;
  if (run && run->identity.options.sync_ref_model) {
    call.say("note: the run's reference followed its policy, and the one that is used here is the one it started with");
  }
  if (run || spec.job.reference_kind == ReferenceKind::none || !options.ref_model_name_or_path.empty()) return;
  if (spec.job.policy.format != spec.job.reference.format) return;
  std::string remedy = "Name a reference in --ref_model_name_or_path";
  if (const std::optional<Result> exported = Result::in(options.model_name_or_path)) {
    const Options& trained = exported->identity.options;
    const bool is_other = !trained.ref_model_name_or_path.empty();
    remedy += fmt::format(" (the run's was {}), or evaluate the run's folder",
                          is_other ? trained.ref_model_name_or_path : trained.model_name_or_path);
  }
  call.say(
      fmt::format("note: the model is its own reference here, so only the log-probabilities say anything of it, and "
                  "the loss and the margins do not. {}.",
                  remedy));
}

std::string json_number(double value) { return std::isfinite(value) ? fmt::format("{}", value) : "null"; }

void print_results(const Call& call, std::span<const ExampleResult> results, const Options& options) {
  if (!options.json) {
    call.print(fmt::format("{:<20} {}", std::string(example_noun(options)) + "s", results.size()));
    for (const auto& metric : summarize(results, options))
      call.print(fmt::format("{:<20} {:.6g}", metric.first, metric.second));
    return;
  }
  for (const ExampleResult& result : results) {
    std::string line;
    for (const auto& [name, value] : metrics_of(options).line(result, options))
      line += fmt::format(R"({}"{}":{})", line.empty() ? "{" : ",", name, json_number(value));
    call.print(line + "}");
  }
}

}  // namespace

void eval(const Call& call) {
  const std::set<std::string>& given = call.invocation.given;
  std::optional<Result> trained = run_in(call, call.invocation.options.model_name_or_path);
  const ObjectiveOptions& asked = call.invocation.options;
  if (trained && (given.contains("objective") || given.contains("config")) &&
      trained->identity.options.objective != asked.objective) {
    // The run keeps its model, its template and its data. With another head, it is a model like any other.
    ObjectiveOptions& own = trained->identity.options;
    if (is_reward(own) || is_reward(asked)) {
      trained.reset();
    } else {
      own = asked;
    }
  }
  Options options = trained ? with_defaults_of(*trained, call.invocation) : call.invocation.options;
  options.shuffle = false;
  if (options.json) options.ld_alpha.reset();  // it shapes the loss, and a pair's line has plain sums and no loss
  PreparedRun run(call.world, options, PreparedRun::Use::evaluate, call.speaker(), trained ? &*trained : nullptr);
  note_reference(call, run.spec(), trained);
  const std::vector<ExampleResult> results = run.load().evaluate();
  print_results(call, results, options);
  const auto broken = std::ranges::count_if(results, [&](const ExampleResult& result) {
    return !std::ranges::all_of(metrics_of(options).line(result, options),
                                [](const auto& field) { return std::isfinite(field.second); });
  });
  if (broken == 0) return;
  throw std::runtime_error(
      fmt::format("{}: the scores of {} of {} {}s are not finite, so its weights or its reference's have blown up. "
                  "Use an earlier checkpoint.",
                  options.model_name_or_path, broken, results.size(), example_noun(options)));
}

}  // namespace dpo::cli
