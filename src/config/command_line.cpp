#include "src/config/command_line.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <filesystem>
#include <utility>

#include "kernels/errors.hpp"
#include "src/config/checks.hpp"
#include "src/config/dataset_options.hpp"
#include "src/config/help.hpp"
#include "src/config/settings.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

constexpr const char* kDefaultConfig = "dpo_hpc.yaml";

constexpr std::array<CommandSpec, 6> kCommands = {{
    {Command::train, "train", "Train, and leave a folder that Transformers or PEFT loads. The default.", true},
    {Command::plan, "plan", "Say whether the run fits, and in which layout. Needs only the model's config.json.", true},
    {Command::inspect, "inspect", "Show the tokens that will be scored, and what was cut or dropped.", false},
    {Command::reference, "reference", "Score the pairs with the reference, fill the cache, and stop.", false},
    {Command::eval, "eval", "Score the evaluation pairs (else the training pairs), in file order.", false},
    {Command::bench, "bench", "Time training steps on random weights, with pairs of the given lengths.", true},
}};

const CommandSpec& command_named(std::string_view word) {
  std::vector<std::string_view> names;
  for (const CommandSpec& command : kCommands) {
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
    names_model = names_model || flag.name == "model_name_or_path";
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

Invocation resolve(const CommandSpec& command, const std::string& config, const std::vector<Setting>& flags) {
  std::vector<Setting> settings = config.empty() ? std::vector<Setting>() : read_settings(config);
  settings.insert(settings.end(), flags.begin(), flags.end());
  Applied applied = apply_settings(defaults_of(command.command), settings);
  applied.options.config = config;
  prefer_flagged_dataset(applied);
  check_combination(command, applied);

  Invocation invocation{.command = command.command, .options = applied.options, .notes = notes_on(command, applied)};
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

}  // namespace

std::span<const CommandSpec> commands() { return kCommands; }

Invocation parse_command_line(std::span<const char* const> arguments) {
  const std::string_view first = arguments.empty() ? "-" : arguments.front();
  if (first == "help") return {.help = help_text()};
  if (first == "version") return {.command = Command::version};
  const bool names_command = !first.starts_with('-');
  const CommandSpec& command = names_command ? command_named(first) : kCommands.front();

  std::vector<Setting> flags = parse_flags(arguments.subspan(names_command ? 1 : 0));
  for (const Setting& flag : flags) {
    if (flag.name == "help") return {.help = help_text()};
    if (flag.name == "version") return {.command = Command::version};
  }
  const std::string config = take_config(flags);
  if (arguments.empty() && config.empty()) return {.help = help_text()};
  return resolve(command, config, flags);
}

}  // namespace dpo
