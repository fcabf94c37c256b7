#include "src/config/command_line.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <utility>

#include "kernels/errors.hpp"
#include "src/config/checks.hpp"
#include "src/config/dataset_options.hpp"
#include "src/config/help.hpp"
#include "src/config/judging_options.hpp"
#include "src/config/recipes/translate.hpp"
#include "src/config/settings.hpp"
#include "src/config/sweep.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

constexpr const char* kDefaultConfig = "dpo_hpc.yaml";
/// As in `trl sft` and `swift rlhf`. The last leaves the objective to `rlhf_type`.
constexpr KeyList kObjectiveWords = "dpo sft kto reward rlhf";

const CommandSpec& command_named(std::string_view word) {
  std::vector<std::string_view> names;
  for (const CommandSpec& command : commands()) {
    if (command.name == word) return command;
    names.push_back(command.name);
  }
  std::string remedy = fmt::format("Use {}.", listed(names, "or"));
  if (word.ends_with(".yaml") || word.ends_with(".yml")) {
    remedy = fmt::format("To read options from it, write --config {}.", word);
  } else if (const auto near = nearest(word, names)) {
    remedy = fmt::format("Did you mean '{}'?", *near);
  }
  throw InputError(fmt::format("{}: unknown command {}. {}", kCommandLine, in_quotes(word), remedy));
}

/// Takes the word that follows `job` off `words`.
std::string take_scheduler(std::span<const char* const>& words) {
  const std::string word = words.empty() ? "" : lower_case(words.front());
  if (word != "slurm" && word != "pbs") {
    throw InputError(
        fmt::format("{}: job needs a scheduler as its next word. Write job slurm, or job pbs.", kCommandLine));
  }
  words = words.subspan(1);
  return word;
}

/// Takes the words before the first flag off `words`.
std::vector<std::string> take_runs(std::span<const char* const>& words) {
  std::vector<std::string> runs;
  for (; !words.empty() && words.front()[0] != '-'; words = words.subspan(1)) runs.emplace_back(words.front());
  return runs;
}

bool takes(const CommandSpec& command, std::string_view name) {
  return std::ranges::any_of(option_groups(), [&](const OptionGroup& group) {
    return std::ranges::any_of(group.options,
                               [&](const OptionSpec& spec) { return spec.name == name && command.reads(group, spec); });
  });
}

/// A run says itself what it was trained with, so no file of options is read.
Invocation resolve_export(const CommandSpec& command, const std::vector<std::string>& runs,
                          const std::vector<Setting>& flags) {
  for (const Setting& flag : flags) {
    if (takes(command, flag.name)) continue;
    throw InputError(fmt::format("{}: export does not take --{}, since a run knows its own options. Leave it out.",
                                 kCommandLine, flag.name));
  }
  const Applied applied = apply_settings({}, flags);
  if (runs.size() != 1 || applied.options.to.empty()) {
    throw InputError(fmt::format(
        "{}: export needs one run or checkpoint, and a folder to write. Write export RUN --to DIR.", kCommandLine));
  }
  return {.command = command.command, .options = applied.options, .notes = notes_on(command, applied), .runs = runs};
}

Options defaults_of(Command command) {
  Options options;
  if (command != Command::bench) return options;
  options.random_weights = true;
  options.global_batch_size = 32;
  options.max_length.reset();
  options.shuffle = false;
  options.precompute_ref_log_probs = false;
  options.num_train_epochs = 1;
  options.lora_target_modules = {"all-linear"};
  options.use_bnb_nested_quant = true;
  return options;
}

std::string today() {
  const std::chrono::year_month_day date(std::chrono::floor<std::chrono::days>(std::chrono::system_clock::now()));
  return fmt::format("{:04}-{:02}-{:02}", static_cast<int>(date.year()), static_cast<unsigned>(date.month()),
                     static_cast<unsigned>(date.day()));
}

/// The file that `--config` names; else ./dpo_hpc.yaml, if it exists and the flags name no model; else "".
std::string take_config(std::vector<Setting>& flags) {
  std::optional<std::string> config;
  bool names_model = false;
  for (const Setting& flag : flags) {
    names_model = names_model || is_listed("model_name_or_path model", flag.name);
    if (flag.name != "config") continue;
    if (config || flag.items.front().empty()) {
      throw InputError(fmt::format("{}: --config takes one file. Name one, and change it with flags.", kCommandLine));
    }
    config = flag.items.front();
  }
  std::erase_if(flags, [](const Setting& flag) { return flag.name == "config"; });
  std::error_code unreadable;
  return config.value_or(!names_model && std::filesystem::exists(kDefaultConfig, unreadable) ? kDefaultConfig : "");
}

/// A recipe counts pairs for each GPU, and seldom says how many GPUs its author had.
std::vector<std::string> describe_reading(const CommandSpec& command, const Translation& translation) {
  const Options& options = translation.applied.options;
  if (options.config.empty() && options.translation.empty()) return {};
  const std::int64_t share = options.per_device_train_batch_size * options.gradient_accumulation_steps;
  std::vector<std::string> lines = {fmt::format("recipe: {}, with the keys and defaults of {}; {} {}s a step{}",
                                                options.config.empty() ? "flags" : options.config, translation.version,
                                                options.global_batch_size.value_or(share),
                                                options.batch_unit == "row" ? example_noun(options) : "packed sequence",
                                                options.global_batch_size ? "" : " on each rank")};
  if (command.trains && !options.global_batch_size) {
    lines.push_back(fmt::format(
        "warning: nothing fixes the total batch, so the result depends on the rank count. Set "
        "global_batch_size to {} x the GPUs that the recipe was written for{}.",
        share,
        translation.gpus_per_row > 1 ? fmt::format(" / {}, as so many share each row there", translation.gpus_per_row)
                                     : ""));
  }
  return lines;
}

/// `swept` wins over all `settings`, as a flag wins over a recipe.
Invocation resolve(const CommandSpec& command, const std::string& config, std::vector<Setting> settings,
                   const std::vector<Setting>& swept = {}) {
  for (const Setting& setting : swept) settings.emplace_back(setting).place = kCommandLine;
  Translation translation = translate(defaults_of(command.command), std::move(settings));
  Applied& applied = translation.applied;
  applied.options.config = config;
  prefer_flagged_dataset(applied);
  for (const Setting& setting : swept) applied.places[setting.name] = setting.place;
  if (makes_pairs(command, applied.options) && !applied.places.contains("num_samples"))
    applied.options.num_samples = kSamplesForPairs;
  check_combination(command, applied);

  Invocation invocation{.command = command.command, .options = applied.options, .notes = notes_on(command, applied)};
  invocation.reading = describe_reading(command, translation);
  invocation.notes.insert(invocation.notes.end(), translation.notes.begin(), translation.notes.end());
  for (const auto& place : applied.places) invocation.given.insert(place.first);
  if (!config.empty()) invocation.given.insert("config");
  Options& options = invocation.options;
  if (options.fp16) options.bf16 = true;
  if (options.sync_ref_model) options.precompute_ref_log_probs = false;
  if (options.template_date.empty()) {
    options.template_date = today();
    invocation.given.erase("template_date");
  }
  return invocation;
}

/// A run of a sweep has a folder in the sweep's, and leaves the reference's scores in the cache for the others.
void join_sweep(Options& run, const std::filesystem::path& folder, const std::string& name) {
  run.output_dir = folder / name;
  if (!run.logging_dir.empty()) run.logging_dir = std::filesystem::path(run.logging_dir) / name;
  if (!run.run_name.empty()) run.run_name += "-" + name;
  run.push_to_hub = false;  // each would replace the one before
  if (uses_reference(run) && !run.precompute_ref_log_probs) run.precompute_ref_log_probs = true;
}

/// What to know before hours are spent.
std::vector<std::string> notes_on_sweep(const Grid& grid, const std::vector<Combination>& combinations) {
  std::vector<std::string> notes = grid.notes;
  const auto add = [&](const std::string& note) {
    if (std::ranges::count(notes, note) == 0) notes.push_back(note);
  };
  for (const auto& [values, run, refusal] : combinations) {
    if (!refusal.empty()) {
      add(fmt::format("{} cannot run: {}", run.options.output_dir, refusal));
      continue;
    }
    std::ranges::for_each(run.notes, add);
    const Options& options = run.options;
    if (!has_evaluation_set(options))
      add("runs are ranked on held-out data, and there is none. Set eval_dataset_name or test_split_size.");
    if (uses_reference(options) && !options.sync_ref_model && options.precompute_ref_log_probs == false)
      add("with precompute_ref_log_probs: false, each run scores the reference again. Set it to auto to share that.");
  }
  return notes;
}

Invocation resolve_sweep(const CommandSpec& command, const std::string& config, const std::vector<Setting>& settings,
                         const Grid& grid) {
  std::vector<Combination> combinations;
  for (const GridPoint& point : grid.points) {
    Combination& combination = combinations.emplace_back(Combination{point.values});
    try {
      const bool is_job = command.command == Command::job;
      combination.run = resolve(is_job ? command : commands().front(), config, settings, point.settings);
    } catch (const InputError& error) {
      combination.refusal = error.what();
    }
  }
  const auto sound = std::ranges::find(combinations, "", &Combination::refusal);
  if (sound == combinations.end()) throw InputError(combinations.front().refusal);
  for (const auto& swept : sound->values) {
    const OptionSpec& spec = *find_option(swept.first);
    const auto applies = [&](const Combination& one) { return !one.refusal.empty() || spec.applies(one.run.options); };
    if (std::ranges::any_of(combinations, applies)) continue;
    throw InputError(fmt::format("{}: sweep has {}, which changes nothing without {}. Set that, or take it out.",
                                 grid.place, spec.name, spec.needs.text));
  }
  Invocation sweep = sound->run;
  for (std::size_t i = 0; i < combinations.size(); ++i) {
    Options& run = combinations[i].run.options;
    join_sweep(run, sweep.options.output_dir, grid.points[i].name);
    // Runs are ranked on the same held-out examples, which `seed` would otherwise choose.
    if (combinations[i].values.contains("seed") && run.test_split_size && !run.dataset_seed)
      run.dataset_seed = Options().seed;
  }
  sweep.command = command.command;
  sweep.notes = notes_on_sweep(grid, combinations);
  if (sweep.options.push_to_hub)
    sweep.notes.emplace_back("a sweep uploads nothing. For the best run: dpo_hpc --config RUN/run.yaml --push_to_hub");
  sweep.combinations = std::move(combinations);
  return sweep;
}

Invocation resolve_all(const CommandSpec& command, const std::string& config, const std::vector<Setting>& flags) {
  std::vector<Setting> settings = config.empty() ? std::vector<Setting>() : read_settings(config);
  settings.insert(settings.end(), flags.begin(), flags.end());
  const Grid grid = takes(command, "sweep") ? take_grid(settings) : Grid();
  if (!grid.points.empty()) return resolve_sweep(command, config, settings, grid);
  if (command.command != Command::sweep) return resolve(command, config, settings);
  throw InputError(
      fmt::format("{}: there is nothing to sweep. Pass --sweep beta=0.05,0.1, or write sweep: {{beta: [0.05, 0.1]}} in "
                  "the file, and "
                  "set those options by no other flag.",
                  config.empty() ? kCommandLine : config));
}

}  // namespace

Invocation parse_command_line(std::span<const char* const> arguments) {
  const std::string_view first = arguments.empty() ? "-" : arguments.front();
  if (first == "help")
    return {.help =
                arguments.size() > 1 && arguments[1][0] != '-' ? help_text(command_named(arguments[1])) : help_text()};
  if (first == "version") return {.command = Command::version};
  const bool names_command = !first.starts_with('-') && !is_listed(kObjectiveWords, first);
  const CommandSpec& command = names_command ? command_named(first) : commands().front();

  std::span<const char* const> words = arguments.subspan(names_command ? 1 : 0);
  if (std::ranges::any_of(words, [](std::string_view word) { return is_listed("--help -h", word); })) {
    return {.help = names_command ? help_text(command) : help_text()};
  }
  if (command.command == Command::report) return {.command = Command::report, .report = parse_report_request(words)};
  const std::string scheduler = command.command == Command::job ? take_scheduler(words) : "";
  const auto runs = command.arguments.starts_with("RUN ") ? take_runs(words) : std::vector<std::string>();
  const std::string objective = !words.empty() && is_listed(kObjectiveWords, words.front()) ? words.front() : "";
  std::vector<Setting> flags = parse_flags(words.subspan(objective.empty() ? 0 : 1));
  if (!objective.empty() && objective != "rlhf")
    flags.insert(flags.begin(), Setting{"objective", std::string(kCommandLine), {objective}});
  for (const Setting& flag : flags) {
    if (flag.name == "help") return {.help = help_text()};
    if (flag.name == "version") return {.command = Command::version};
  }
  if (command.command == Command::export_run) return resolve_export(command, runs, flags);
  if (runs.size() > 1) {
    throw InputError(
        fmt::format("{}: {} takes one run. To set two against each other, add --ref_model_name_or_path {}.",
                    kCommandLine, command.name, runs[1]));
  }
  if (!runs.empty()) flags.push_back({"model_name_or_path", std::string(kCommandLine), runs});
  const std::string config = take_config(flags);
  if (arguments.empty() && config.empty()) return {.help = help_text()};
  Invocation invocation = resolve_all(command, config, flags);
  invocation.scheduler = scheduler;
  return invocation;
}

}  // namespace dpo
