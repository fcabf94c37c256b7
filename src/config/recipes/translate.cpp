#include "src/config/recipes/translate.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "kernels/errors.hpp"
#include "src/config/foreign_keys.hpp"
#include "src/config/recipes/dialect.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

/// Options that change the result and that no version of TRL has.
constexpr KeyList kOwnKeys =
    "adapter_name_or_path apply_chat_template columns data_dir eval_dataset_name export_dtype "
    "prompt_format random_weights ref_quantization shuffle smooth_sigmoid template_date "
    "token_boundary";
constexpr KeyList kNeverInOpenInstruct =
    "bf16 dataset_splits dtype eval_strategy lora_r max_length max_prompt_length "
    "optim use_peft";

std::array<const Dialect*, 4> dialects() { return {&older_trl(), &handbook(), &llama_factory(), &open_instruct()}; }

std::vector<std::string_view> keys_of(const Dialect& dialect) {
  std::vector<std::string_view> keys = names_in(dialect.translated);
  const std::vector<std::string_view> renamed = names_in(dialect.renamed);
  for (std::size_t i = 0; i < renamed.size(); i += 2) keys.push_back(renamed[i]);
  for (const std::string_view name : names_in(dialect.inert)) keys.push_back(name);
  for (const RefusedKeys& refused : dialect.refused) {
    for (const std::string_view name : names_in(refused.keys)) keys.push_back(name);
  }
  return keys;
}

bool is_foreign(std::string_view name) {
  static const std::vector<std::string_view> of_trl = foreign_key_names();
  return find_option(name) == nullptr && std::ranges::find(of_trl, name) == of_trl.end();
}

bool has_key(const Dialect& dialect, std::string_view name) {
  return is_foreign(name) &&
         std::ranges::any_of(keys_of(dialect), [name](std::string_view key) { return is_listed(key, name); });
}

/// Reads the dialect off the file's keys, or off the flags where there is no file.
class Detective {
 public:
  explicit Detective(const Recipe& recipe) : recipe_(recipe), clues_(recipe.settings()) {
    has_file_ = !std::ranges::all_of(clues_, is_flag);
    std::erase_if(clues_, [this](const Setting& s) { return (has_file_ && is_flag(s)) || !has_value(s); });
  }

  /// Null for TRL 1.9, whose keys are the options.
  [[nodiscard]] const Dialect* dialect() const {
    if (const Setting* clue = first_of("zero_optimization train_micro_batch_size_per_gpu")) {
      refuse(*clue, "is a key of DeepSpeed. Give this file to --deepspeed, and the recipe to --config");
    }
    if (const Setting* clue = first_of("distributed_type compute_environment")) {
      refuse(*clue, "is a key of Accelerate. Give this file to --accelerate_config, and the recipe to --config");
    }
    if (recipe_.find("stage")) return &llama_factory();
    if (first_of("train_dataset") && first_of("cutoff_len dist_config micro_batch_size model_class peft_config"))
      return &llama_factory();
    if (first_of("dataset_mixture dataset_splits dataset_configs")) return &handbook();
    if (is_open_instruct()) return &open_instruct();
    if (const Setting* mixer = first_of("dataset_mixer")) {
      if (first_of(kNeverInOpenInstruct)) return &handbook();
      refuse(*mixer, "is a key of two tools with different defaults. Set recipe_format: handbook, or open-instruct");
    }
    return has_file_ && is_older_trl() ? &older_trl() : nullptr;
  }

 private:
  [[nodiscard]] const Setting* first_of(KeyList keys) const {
    const auto found = std::ranges::find_if(clues_, [keys](const Setting& s) { return is_listed(keys, s.name); });
    return found != clues_.end() ? &*found : nullptr;
  }

  /// One key of its may be a slip, as max_seq_length is for max_length.
  [[nodiscard]] bool is_open_instruct() const {
    const auto is_only_its = [](const Setting& s) {
      return has_key(open_instruct(), s.name) && !has_key(llama_factory(), s.name);
    };
    if (!has_file_) return first_of("mixer_list dataset_mixer_list with_tracking") != nullptr;
    return std::ranges::count_if(clues_, is_only_its) >= 2 && first_of(kNeverInOpenInstruct) == nullptr;
  }

  [[nodiscard]] bool is_older_trl() const {
    if (std::ranges::any_of(clues_, [](const Setting& s) { return has_key(older_trl(), s.name); })) return true;
    if (first_of(kOwnKeys)) return false;
    if (first_of("rpo_alpha max_prompt_length max_completion_length generate_during_eval use_logits_to_keep"))
      return true;
    const Setting* smoothing = first_of("label_smoothing");
    if (smoothing != nullptr && !recipe_.has_flag("smooth_sigmoid")) {
      const Options options = recipe_.with("label_smoothing loss_type");
      if (options.label_smoothing > 0 && has_loss(options, {"sigmoid"})) {
        refuse(*smoothing,
               "is applied to the sigmoid loss by TRL before 0.29 and ignored by TRL 1.9, and the file does "
               "not show which it is for. Set recipe_format: trl-0.24, or trl");
      }
    }
    return false;
  }

  const Recipe& recipe_;
  std::vector<Setting> clues_;
  bool has_file_ = false;
};

const Dialect* dialect_of(const Recipe& recipe) {
  const std::string asked = recipe.with("recipe_format").recipe_format;
  if (asked == "auto") return Detective(recipe).dialect();
  for (const Dialect* dialect : dialects()) {
    if (asked.starts_with(dialect->format)) return dialect;
  }
  return nullptr;
}

void rename_keys(Recipe& recipe, const Dialect& dialect, bool flags_only) {
  const std::vector<std::string_view> names = names_in(dialect.renamed);
  for (std::size_t i = 0; i < names.size(); i += 2) {
    if (!flags_only || recipe.has_flag(names[i])) recipe.rename(names[i], names[i + 1]);
  }
}

void settle_idle_keys(Recipe& recipe, const Dialect& dialect) {
  for (const RefusedKeys& refused : dialect.refused) recipe.forbid(refused.keys, refused.harmless, refused.remedy);
  recipe.ignore(dialect.inert);
}

/// The option that a tool's key is another name for, or resembles.
std::optional<std::string_view> option_for(const Dialect& dialect, std::string_view key) {
  const std::vector<std::string_view> renamed = names_in(dialect.renamed);
  for (std::size_t i = 0; i < renamed.size(); i += 2) {
    if (renamed[i] == key) return renamed[i + 1];
  }
  std::vector<std::string_view> names;
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) names.push_back(spec.name);
  }
  return nearest(key, names);
}

[[noreturn]] void refuse_left_over(const Setting& setting, const Dialect* dialect, std::string_view version) {
  for (const Dialect* other : dialects()) {
    if (!has_key(*other, setting.name)) continue;
    if (other == dialect) refuse(setting, fmt::format("is not read by {}. Remove it", version));
    const std::optional<std::string_view> option = option_for(*other, setting.name);
    throw InputError(fmt::format(
        "{}: unknown option {}: it is a key of {}, and the rest has the keys of {}. {}For that tool's keys and "
        "defaults, set recipe_format: {}.",
        setting.place, in_quotes(setting.name), other->tool, version,
        option ? fmt::format("Did you mean '{}'? ", *option) : "", other->format));
  }
  std::vector<std::string_view> keys;
  if (dialect != nullptr) keys = keys_of(*dialect);
  std::erase_if(keys, [](std::string_view key) { return key.ends_with('*'); });
  refuse_unknown(setting, keys);
}

}  // namespace

std::vector<OptionSpec> recipe_options() {
  return {
      {.name = "recipe_format",
       .member = &Options::recipe_format,
       .help = "Whose keys and defaults the file has. auto tells from its keys; trl is TRL 1.9 and these options.",
       .choices = {"auto", "trl", "trl-0.24", "handbook", "llama-factory", "open-instruct", "open-instruct-2025"},
       .changes_result = false},
      {.name = "deepspeed",
       .member = &Options::deepspeed,
       .help = "A DeepSpeed file, read for its stage, offloads, precision, clipping, batch, optimizer and schedule.",
       .is_path = true,
       .changes_result = false},
      {.name = "accelerate_config",
       .member = &Options::accelerate_config,
       .help = "An Accelerate file, read likewise. Its num_processes fixes the pairs in a step.",
       .is_path = true,
       .changes_result = false},
  };
}

Translation translate(Options defaults, std::vector<Setting> settings) {
  Recipe recipe(std::move(settings));
  const Dialect* dialect = dialect_of(recipe);
  if (dialect != nullptr) rename_keys(recipe, *dialect, false);
  for (const Dialect* any : dialects()) rename_keys(recipe, *any, true);
  if (dialect != &llama_factory() && recipe.has_flag("cutoff_len")) recipe.rename("cutoff_len", "max_length");

  const std::string version = dialect != nullptr ? dialect->read(recipe) : "TRL 1.9";
  if (dialect != nullptr) settle_idle_keys(recipe, *dialect);
  if (dialect == &handbook()) settle_idle_keys(recipe, older_trl());
  read_rpo_alpha(recipe);
  read_launcher_files(recipe, dialect == &open_instruct());
  for (const Setting& setting : recipe.settings()) {
    if (is_foreign(setting.name)) refuse_left_over(setting, dialect, version);
  }

  Translation translation{apply_settings(std::move(defaults), recipe.settings()), version, recipe.notes};
  std::vector<std::string>& ignored = translation.applied.ignored;
  ignored.insert(ignored.end(), recipe.ignored.begin(), recipe.ignored.end());
  Options& options = translation.applied.options;
  options.recipe_format = "trl";
  options.translation = recipe.translation;
  if (!options.translation.empty())
    options.translation.insert(options.translation.begin(),
                               "Translated from the keys and defaults of " + version + ":");
  return translation;
}

}  // namespace dpo
