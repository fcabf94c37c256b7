#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "src/cli/named_run.hpp"
#include "src/config/option_table.hpp"
#include "src/config/option_value.hpp"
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

/// The run keeps its model, its template and its data.
void change_objective(Options& run, const Options& asked) {
  const ObjectiveOptions own = std::exchange<ObjectiveOptions>(run, asked);
  run.sync_ref_model = own.sync_ref_model;
  run.router_aux_loss_coef = own.router_aux_loss_coef;
  // KTO's loss depends on its groups, and these are the ones that were checked for it.
  run.per_device_train_batch_size = asked.per_device_train_batch_size;
  run.global_batch_size = asked.global_batch_size;
  run.batch_unit = asked.batch_unit;
}

/// The loss and the reference may be others than the run's. The policy is the one that was trained.
void take_model_flags(const Call& call, RunIdentity& run, const Options& options) {
  const std::set<std::string>& given = call.invocation.given;
  run.options.loss_type = options.loss_type;  // which says whether there is a reference
  run.options.per_device_train_batch_size = options.per_device_train_batch_size;  // the router's loss is by groups
  run.options.global_batch_size = options.global_batch_size;
  if (given.contains("router_aux_loss_coef")) run.options.router_aux_loss_coef = options.router_aux_loss_coef;
  if (given.contains("ref_model_name_or_path")) run.set_reference(options.ref_model_name_or_path);
  if (given.contains("ref_quantization")) run.options.ref_quantization = options.ref_quantization;
  for (const char* name :
       {"load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant", "adapter_name_or_path"}) {
    const OptionSpec& option = *find_option(name);
    if (!given.contains(name) || value_text(call.invocation.options, option) == value_text(run.options, option))
      continue;
    call.say(fmt::format("note: {} has no effect: a run is scored as it was trained. It does apply to the run's export",
                         name));
  }
}

std::string json_number(double value) { return std::isfinite(value) ? fmt::format("{}", value) : "null"; }

void print_results(const Call& call, std::span<const ExampleResult> results, const Options& options) {
  if (!options.json) {
    call.print(fmt::format("{:<20} {}", std::string(example_noun(options)) + "s", results.size()));
    for (const auto& metric : summarize(results, options, options))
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
  const Options& asked = call.invocation.options;
  if (trained && (given.contains("objective") || given.contains("loss_type") || given.contains("config")) &&
      trained->identity.options.objective != asked.objective) {
    // With another head, a run is a model like any other.
    is_reward(trained->identity.options) || is_reward(asked) ? trained.reset()
                                                             : change_objective(trained->identity.options, asked);
  }
  Options options = trained ? with_defaults_of(*trained, call.invocation) : asked;
  if (trained) take_model_flags(call, trained->identity, options);
  options.shuffle = false;
  if (options.json) options.ld_alpha.reset();  // it shapes the loss, and a pair's line has plain sums and no loss
  PreparedRun run(call.world, options, PreparedRun::Use::evaluate, call.speaker(), trained ? &*trained : nullptr);
  note_reference(call, run.spec(), trained);
  if (run.spec().job.policy.draws_score_head()) {
    call.say(fmt::format(
        "note: {} is a language model, so its score head is drawn from the seed, and its scores mean nothing",
        options.model_name_or_path));
  }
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
