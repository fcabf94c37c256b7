#include "src/config/recipes/translate.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "kernels/errors.hpp"
#include "src/config/option_value.hpp"
#include "src/config/recipes/dialect.hpp"
#include "src/config/recipes/launchers.hpp"

namespace dpo {
namespace {

constexpr std::string_view kNotRead = "such recipes are not read here";

/// Transformers gives each switch a `--no_...` flag that turns it off.
Setting without_no(Setting setting) {
  static const std::vector<std::string_view> of_trl = trl().keys();
  if (!setting.name.starts_with("no_") || setting.items.size() != 1) return setting;
  const std::string name = canonical_name(setting.name.substr(3));
  const OptionSpec* spec = find_option(name);
  const std::optional<bool> is_on = as_boolean(setting.items.front());
  if (!is_on || !(spec != nullptr ? is_switch(*spec) : std::ranges::count(of_trl, name) > 0)) return setting;
  return {.name = name, .place = setting.place, .items = {*is_on ? "false" : "true"}, .origin = setting.name};
}

const Dialect& dialect_of(const Recipe& recipe) {
  const std::string asked = recipe.with("recipe_format").recipe_format;
  const Clues clues(recipe);
  if (asked == "auto") refuse_launcher_file(clues);
  return **std::ranges::find_if(dialects(), [&](const Dialect* dialect) {
    return asked == "auto" ? dialect->claims(clues) : asked.starts_with(dialect->format);
  });
}

/// The other keys of a recipe for an objective that is not trained are of no interest, so it gets one message.
void settle_objective(Recipe& recipe, const Dialect& dialect) {
  const ObjectiveKey& key = dialect.objective;
  const std::optional<Setting> chosen = recipe.find(key.name);
  if (chosen && !is_listed(key.trained, last_part(choice_in(*chosen)))) {
    refuse(*chosen, fmt::format("is {}, and {}. Use one of {}'s recipes that has {} there", in_quotes(text_in(*chosen)),
                                kNotRead, dialect.tool, listed(names_in(key.trained), "or")));
  }
  if (!chosen && !key.when_absent.empty() && !(key.is_sft_without && recipe.find("objective"))) {
    const Setting first = recipe.settings().empty() ? Setting() : recipe.settings().front();
    throw InputError(fmt::format(
        "{}: this recipe of {} has no {}, as one for SFT has none. {}. If its data are pairs, {}.", first.place,
        dialect.tool, name_and_value(key.when_absent).first,
        key.is_sft_without ? "For SFT, " + to_write("objective=sft", first) : "That tool's SFT recipes are not read",
        to_write(key.when_absent, first)));
  }
  if (!chosen && key.is_sft_without) recipe.assume("objective=sft");
  std::vector<OtherObjective> others = trl().other_objectives;
  others.insert(others.end(), dialect.other_objectives.begin(), dialect.other_objectives.end());
  for (const Setting& setting : recipe.settings()) {
    for (const OtherObjective& other : others) {
      if (!is_listed(other.keys, setting.name) || dialect.owns(setting.name)) continue;
      if (&dialect != &trl() && is_listed(dialect.inert, setting.name)) continue;
      if (other.objective.empty())
        refuse(setting, fmt::format("is a key of recipes for {}, and {}. Use a DPO recipe", other.name, kNotRead));
      if (chosen || recipe.find("objective")) continue;
      refuse(setting, fmt::format("is a key of recipes for {}, and no objective is named. To train that, {}",
                                  other.name, to_write(fmt::format("objective={}", other.objective), setting)));
    }
  }
}

void rename_keys(Recipe& recipe, const Dialect& dialect) {
  const auto rename = [&](const Dialect& from, const auto& wanted) {
    for (const std::string_view both : names_in(from.renamed)) {
      const auto names = name_and_value(both);
      if (wanted(names.first)) recipe.faults.attempt([&] { recipe.rename(names.first, names.second); });
    }
  };
  rename(dialect, [](std::string_view) { return true; });
  const auto is_lent = [&](std::string_view key) { return recipe.has_flag(key) && !dialect.owns(key); };
  for (const Dialect* other : dialects()) {
    if (other->lends_flags) rename(*other, is_lent);
  }
  if (is_lent("cutoff_len")) recipe.rename("cutoff_len", "max_length");
}

void apply(Recipe& recipe, const Dialect& dialect) {
  for (const auto step : dialect.steps) recipe.faults.attempt([&] { step(recipe); });
  recipe.assume(dialect.defaults);
  for (const Dialect* layer = &dialect; layer != nullptr; layer = layer->base) {
    for (const UnsupportedKeys& keys : layer->unsupported) recipe.forbid(keys);
    recipe.ignore(layer->inert);
  }
}

/// Rewrites all that the dialect knows into options.
void rewrite(Recipe& recipe, const Dialect& dialect) {
  recipe.version = dialect.version;
  for (const std::string_view section : names_in(dialect.sections)) {
    recipe.faults.attempt([&] { recipe.flatten(section); });
  }
  if (dialect.null_is_absent) recipe.drop_nulls_of_file();
  settle_objective(recipe, dialect);
  rename_keys(recipe, dialect);
  recipe.gpus_per_row = gpus_per_row(recipe);
  if (&dialect != &trl()) apply(recipe, dialect);
  apply(recipe, trl());
  recipe.faults.attempt([&] { read_launcher_files(recipe, dialect.clips_at_one); });
}

bool is_left_over(const Setting& setting) { return find_option(setting.name) == nullptr; }

/// Another tool that would read all of the settings, found by trying, so that the advice to name it is good.
const Dialect* better_dialect(const std::vector<Setting>& given, const Setting& stranger) {
  for (const Dialect* other : dialects()) {
    if (!other->owns(stranger.name)) continue;
    Faults faults;
    Recipe recipe(given, faults);
    recipe.replace("recipe_format", {std::string(other->format)}, stranger);
    faults.attempt([&] { rewrite(recipe, *other); });
    if (faults.empty() && std::ranges::none_of(recipe.settings(), is_left_over)) return other;
  }
  return nullptr;
}

std::string describe_left_over(const Setting& setting, const Dialect& dialect, const Dialect* better) {
  std::vector<std::string_view> keys = trl().keys();
  for (const std::string_view key : dialect.keys()) {
    if (!key.ends_with('*') && key != setting.name) keys.push_back(key);
  }
  std::optional<std::string> remedy = correction_of(setting, keys);
  for (const Dialect* other : dialects()) {
    for (const std::string_view both : names_in(other->renamed)) {
      const auto names = name_and_value(both);
      if (names.first == setting.name && find_option(names.second)) remedy = did_you_mean(names.second, setting);
    }
  }
  if (better != nullptr) {
    remedy = fmt::format("{}It is a key of {}: for that tool's keys and defaults, {}.", remedy ? *remedy + " " : "",
                         better->tool, to_write(fmt::format("recipe_format={}", better->format), setting));
  } else if (!remedy && &dialect != &trl()) {
    remedy = fmt::format("It might change the run. To run without it, {}.",
                         to_write(last_part(setting.name) + "=null", setting));
  }
  return unknown_option(setting, remedy);
}

void refuse_left_overs(Recipe& recipe, const Dialect& dialect, const std::vector<Setting>& given) {
  const bool has_failed = !recipe.faults.empty();
  const Dialect* better = nullptr;
  std::size_t count = 0;
  for (const Setting& setting : std::vector(recipe.settings())) {
    if (!is_left_over(setting)) continue;
    recipe.take(setting.name);
    if (has_failed && (is_listed(dialect.translated, setting.name) || setting.name.find('.') != std::string::npos)) {
      continue;  // the step that reads it may be one that failed
    }
    if (!has_value(setting) && &dialect != &trl()) continue;
    if (count++ == 0) better = better_dialect(given, setting);
    const Dialect* its_tool = better != nullptr && better->owns(setting.name) ? better : nullptr;
    recipe.faults.add(count > Faults::kMostShown ? unknown_option(setting, {})
                                                 : describe_left_over(setting, dialect, its_tool));
  }
}

}  // namespace

std::vector<OptionSpec> recipe_options() {
  return {
      {.name = "recipe_format",
       .member = &Options::recipe_format,
       .help = "Whose keys and defaults the file has. auto tells from its keys; trl is TRL 1 and these options.",
       .choices = {"auto", "trl", "trl-0.24", "handbook", "simpo", "llama-factory", "open-instruct",
                   "open-instruct-2025", "axolotl", "ms-swift", "torchtune"},
       .changes_result = false},
      {.name = "deepspeed",
       .member = &Options::deepspeed,
       .help = "A DeepSpeed file, read for its stage, offloads, precision, clipping, batch, optimizer and schedule; or "
               "a name such as zero2 or zero3_offload.",
       .is_path = true,
       .changes_result = false},
      {.name = "accelerate_config",
       .member = &Options::accelerate_config,
       .help = "An Accelerate file, read likewise, or one of TRL's names for one, such as zero3. Its num_processes "
               "fixes the pairs in a step.",
       .is_path = true,
       .changes_result = false},
  };
}

Translation translate(Options defaults, std::vector<Setting> settings) {
  std::ranges::transform(settings, settings.begin(), without_no);
  Faults faults;
  Recipe recipe(settings, faults);
  const Dialect& dialect = dialect_of(recipe);
  rewrite(recipe, dialect);
  refuse_left_overs(recipe, dialect, settings);
  Translation translation{apply_settings(std::move(defaults), recipe.settings(), faults), recipe.version, recipe.notes,
                          recipe.gpus_per_row};
  faults.raise(&dialect == &trl() ? "" : fmt::format("The recipe was read with the keys of {}.", recipe.version));

  translation.applied.ignored = recipe.ignored;
  Options& options = translation.applied.options;
  options.recipe_format = "trl";
  options.translation = recipe.translation;
  if (!options.translation.empty()) {
    options.translation.insert(options.translation.begin(),
                               "Translated from the keys and defaults of " + recipe.version + ":");
  }
  return translation;
}

}  // namespace dpo
