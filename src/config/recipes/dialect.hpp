#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "src/config/recipes/recipe.hpp"

namespace dpo {

/// Keys that would change the result, unless null or one of `harmless`.
struct RefusedKeys {
  KeyList keys;
  KeyList harmless;
  std::string_view remedy;
};

/// The keys of one tool, beyond those that it shares with TRL 1.9.
struct Dialect {
  std::string_view format;  ///< as `recipe_format` names it
  std::string_view tool;
  /// Keys that only have another name here, each followed by that name. As flags, they work in any dialect.
  KeyList renamed;
  KeyList translated;  ///< by `read`
  KeyList inert;
  std::vector<RefusedKeys> refused;
  /// Translates the keys that need more than a new name, sets the tool's defaults, and returns the version assumed.
  std::string (*read)(Recipe&);
};

const Dialect& older_trl();
const Dialect& handbook();
const Dialect& llama_factory();
const Dialect& open_instruct();

/// Makes `rpo_alpha` a weight of the `sft` loss.
void read_rpo_alpha(Recipe& recipe);
/// Before version 1, TRL discounts only the policy's tail, and so does LLaMA-Factory.
void refuse_one_sided_ld_alpha(const Recipe& recipe, std::string_view tool);
/// An entry of `datasets` as one line of YAML. Keys with an empty value are left out.
std::string dataset_entry(std::initializer_list<std::pair<std::string_view, std::string>> keys,
                          const std::vector<std::string>& columns = {});
/// Whether a flag names other pairs to train on than the file does.
bool has_flagged_data(const Recipe& recipe);

/// What a named template of LLaMA-Factory can be told.
struct TemplateChoices {
  std::optional<std::string> default_system;
  bool enable_thinking = true;
  bool preserve_thinking = false;
};
/// The Jinja text that writes what the template does. Throws InputError for a name that has none.
std::string llama_factory_template(const Setting& name, const TemplateChoices& choices);

/// Translates and removes `accelerate_config` and `deepspeed`. With `clips_at_one`, a clipping of `auto` is 1, as
/// under bare Accelerate, and not `max_grad_norm`.
void read_launcher_files(Recipe& recipe, bool clips_at_one);

}  // namespace dpo
