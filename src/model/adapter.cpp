#include "src/model/adapter.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string_view>

#include "io/files.hpp"
#include "io/json.hpp"
#include "io/weights/weight_file.hpp"
#include "kernels/errors.hpp"
#include "src/model/config_file.hpp"
#include "src/model/parameters.hpp"
#include "src/model/peft_names.hpp"

namespace dpo {
namespace {

using namespace peft;

constexpr std::int64_t kLargestRank = 1 << 16;

/// Keys that are honoured, or that cannot change what a saved adapter computes. Any other must be off: PEFT's variants
/// are opt-in, so this also refuses those of later versions.
constexpr auto kAcceptedKeys = std::to_array<std::string_view>({"alpha_pattern",
                                                                "auto_mapping",
                                                                "base_model_name_or_path",
                                                                "bias",
                                                                "corda_config",
                                                                "ensure_weight_tying",
                                                                "eva_config",
                                                                "exclude_modules",
                                                                "fan_in_fan_out",
                                                                "inference_mode",
                                                                "init_lora_weights",
                                                                "layers_pattern",
                                                                "layers_to_transform",
                                                                "loftq_config",
                                                                "lora_alpha",
                                                                "lora_dropout",
                                                                "megatron_core",
                                                                "modules_to_save",
                                                                "peft_type",
                                                                "peft_version",
                                                                "qalora_group_size",
                                                                "r",
                                                                "rank_pattern",
                                                                "revision",
                                                                "runtime_config",
                                                                "target_modules",
                                                                "target_parameters",
                                                                "task_type",
                                                                "use_dora",
                                                                "use_rslora"});

/// Full names may be those of the decoder alone, or of its multimodal class. So may the tensors'.
std::string as_named_in(const Architecture& model, std::string name) {
  constexpr std::string_view kAlone = "model.layers", kWrapped = "model.language_model.layers";
  const std::string_view other = model.is_wrapped ? kAlone : kWrapped;
  if (name.starts_with(other)) name.replace(0, other.size(), model.names.layers);
  return name;
}

Names read_names(const ConfigFile& config, const std::string& key, const Architecture& model) {
  Names names = config.texts(key);
  for (std::string& name : names) name = as_named_in(model, name);
  return names;
}

/// A string is a regular expression, and a list holds suffixes.
Selector read_selector(const ConfigFile& config, const std::string& key, const Architecture& model) {
  const Names names = read_names(config, key, model);
  return config.is_text(key) ? by_pattern(names.front(), config.place(key)) : by_suffixes(names);
}

/// `layers_to_transform` narrows suffixes, but not a module that is named in full.
Selector within_layers(const ConfigFile& config, const Architecture& model, const Selector& is_named) {
  const std::string_view layers = model.names.layers;
  Names prefixes;
  for (const std::int64_t layer : config.integers("layers_to_transform")) {
    prefixes.push_back(fmt::format("{}.{}.", layers, layer));
  }
  if (prefixes.empty()) return is_named;
  if (config.is_text("target_modules")) {
    config.refuse("layers_to_transform", "and PEFT allows that only with a list of target_modules. Correct the file.");
  }
  const Names lists = config.texts("layers_pattern");
  const std::string_view list = layers.substr(layers.rfind('.') + 1);
  if (config.is_set("layers_pattern") && std::find(lists.begin(), lists.end(), list) == lists.end()) {
    config.refuse("layers_pattern",
                  fmt::format("but this model's list of layers is called '{}'. Use an adapter made for it.", list));
  }
  return [prefixes, is_named, names = read_names(config, "target_modules", model)](const std::string& module) {
    const auto holds_module = [&](const std::string& prefix) { return module.starts_with(prefix); };
    return std::find(names.begin(), names.end(), module) != names.end() ||
           (is_named(module) && std::any_of(prefixes.begin(), prefixes.end(), holds_module));
  };
}

void read_copies(const ConfigFile& config, const Architecture& architecture, Adapter& adapter) {
  for (const std::string& name : config.texts("modules_to_save")) {
    adapter.modules_to_save.merge(copies_for(Modules(architecture), name, config.place("modules_to_save")));
  }
  if (architecture.has_score_head) adapter.modules_to_save.insert(architecture.head_name());  // PEFT adds it
  adapter.ties_copies =
      config.flag("ensure_weight_tying").value_or(false) && architecture.tied_head && adapter.unties(architecture);
  if (adapter.ties_copies) adapter.modules_to_save.insert({"lm_head", architecture.names.embedding});
}

/// A module that is copied takes no LoRA.
ModuleSet read_targets(const ConfigFile& config, const Architecture& architecture, const ModuleSet& copies) {
  const Modules modules(architecture);
  const std::string key = "target_modules";
  const Names names = config.texts(key);
  if (names.empty() && config.is_set("target_parameters")) return {};
  const Selector is_named =
      within_layers(config, architecture,
                    names.empty() ? by_suffixes(architecture.default_lora_targets)
                    : config.is_text(key) && is_all_linear(names.front()) ? all_linear(modules)
                                                                          : read_selector(config, key, architecture));
  const Selector is_excluded = read_selector(config, "exclude_modules", architecture);
  const auto is_meant = [&](const std::string& module) {
    return is_named(module) && !is_excluded(module) && !copies.contains(module);
  };
  return select_or_refuse(modules, is_meant, config.place(key), names);
}

/// Where gate and up became one matrix, PEFT gives it the rank of both.
void add_parameters(const Architecture& architecture, const Names& names, const std::string& place, Adapter& adapter) {
  for (const std::string& target : adapter.targets) {
    if (is_parameter(target) && target.ends_with(kGateUpStack))
      adapter.sizes[target] = {2 * adapter.rank, 2 * adapter.alpha};
  }
  if (!names.empty()) adapter.targets.merge(select_parameters(Modules(architecture), names, place));
}

void refuse_old_layout(const ConfigFile& config, const Architecture& architecture, const Adapter& adapter) {
  if (adapter.experts_rank() == 0 || blocks_of<ExpertsSpec>(architecture).front().is_transposed) return;
  if (!config.text("peft_version").value_or("").starts_with("0.18.")) return;
  config.refuse(
      "peft_version",
      "which took the inputs of experts for their outputs. Merge the adapter into its base with that version's "
      "merge_and_unload, and train the result.");
}

/// As in PEFT, the first key that matches the end of a module's name holds, and a key is a regular expression.
void read_patterns(const ConfigFile& config, const Architecture& model, Adapter& adapter) {
  const auto apply = [&](const char* key, const auto& set) {
    const ConfigFile patterns = config.section(key);
    ModuleSet left = adapter.targets;
    for (const std::string& pattern : patterns.keys()) {
      const Selector is_meant = by_pattern(R"((.*\.)?()" + as_named_in(model, pattern) + ")", patterns.place(pattern));
      std::erase_if(left, [&](const std::string& module) {
        if (!is_meant(module)) return false;
        set(patterns, pattern, adapter.sizes.emplace(module, adapter.size_of(module)).first->second);
        return true;
      });
    }
  };
  apply("rank_pattern", [](const ConfigFile& patterns, const std::string& key, LoraSize& size) {
    size.rank = patterns.integer(key, 1, kLargestRank).value_or(size.rank);
  });
  apply("alpha_pattern", [](const ConfigFile& patterns, const std::string& key, LoraSize& size) {
    size.alpha = patterns.positive(key).value_or(size.alpha);
  });
}

/// Some servers insist on a whole alpha.
Json as_json(double alpha) {
  return alpha == std::floor(alpha) && std::abs(alpha) < 1e15 ? Json(std::llround(alpha)) : Json(alpha);
}

bool is_of_reward_model(const ConfigFile& config) { return config.text("task_type") == "SEQ_CLS"; }

void refuse_variants(const ConfigFile& config) {
  constexpr std::string_view kComplaint =
      "and only LoRA or DoRA on a language model or a reward model is supported. Merge the "
      "adapter into its base with PEFT's merge_and_unload, and train the result.";
  if (config.text("peft_type") != "LORA") config.refuse("peft_type", kComplaint);
  if (config.text("task_type").value_or("CAUSAL_LM") != "CAUSAL_LM" && !is_of_reward_model(config))
    config.refuse("task_type", kComplaint);
  if (config.text("bias").value_or("none") != "none") config.refuse("bias", kComplaint);
  if (config.is_text("init_lora_weights")) {
    // The others (PiSSA, OLoRA, CorDA, LoftQ) rewrite the base weights whenever PEFT loads the adapter.
    const auto start = config.text("init_lora_weights");
    if (start != "gaussian" && start != "eva" && start != "orthogonal") config.refuse("init_lora_weights", kComplaint);
  }
  for (const std::string& key : config.keys()) {
    const bool accepted = std::find(kAcceptedKeys.begin(), kAcceptedKeys.end(), key) != kAcceptedKeys.end();
    if (!accepted && config.is_set(key)) config.refuse(key, kComplaint);
  }
}

/// A short name where every layer that has that module is adapted, and full names otherwise.
Names target_names(const Modules& modules, const ModuleSet& targets) {
  Names names;
  if (modules.has_towers) {  // a short name would mean their modules too
    std::ranges::remove_copy_if(targets, std::back_inserter(names), is_parameter);
    return names;
  }
  for (const std::string& name : short_names(modules)) {
    const Selector is_meant = by_suffixes({name});
    ModuleSet meant = select(modules, is_meant);
    std::erase_if(meant, is_parameter);
    const bool means_experts = std::ranges::any_of(
        modules.old_modules, [&](const auto& parameter) { return std::ranges::any_of(parameter.second, is_meant); });
    if (!means_experts && std::ranges::includes(targets, meant)) {
      names.push_back(name);
    } else {
      std::ranges::set_intersection(targets, meant, std::back_inserter(names));
    }
  }
  return names;
}

/// Likewise: what follows the layer's number, or full names.
Json parameter_names(const Architecture& architecture, const Modules& modules, const ModuleSet& targets) {
  std::set<std::string> names;
  for (const std::string& name : modules.parameters) {
    if (!targets.contains(name)) continue;
    const std::string in_layer = name.substr(name.find('.', architecture.names.layers.size() + 1) + 1);
    const auto is_left_out = [&](const std::string& other) {
      return other.ends_with("." + in_layer) && !targets.contains(other);
    };
    names.insert(std::ranges::any_of(modules.parameters, is_left_out) ? name : in_layer);
  }
  return names;
}

/// The last part of a module's name, unless that would mean one that is not copied.
Json copy_names(const Modules& modules, const Adapter& adapter) {
  std::set<std::string> names;
  for (const std::string& module : adapter.modules_to_save) {
    if (adapter.ties_copies && module == "lm_head") continue;  // named, PEFT 0.18 would give it a copy of its own
    const std::string name = last_part(module);
    names.insert(std::ranges::includes(adapter.modules_to_save, copies_for(modules, name, "")) ? name : module);
  }
  return names.empty() ? Json() : Json(names);
}

}  // namespace

bool is_parameter(const std::string& target) {
  return target.ends_with(".weight") || module_name(target).ends_with(".experts");
}

std::string Adapter::factor_name(const std::string& target, char factor) const {
  std::string module = is_parameter(target) ? module_name(target) : target;
  // PEFT wraps the experts once for each of their stacks.
  if (is_parameter(target) && target.ends_with(kGateUpStack) && targets.contains(module + std::string(kDownStack)))
    module += ".base_layer";
  return fmt::format("base_model.model.{}.lora_{}.weight", module, factor);
}

std::int64_t Adapter::experts_rank() const {
  std::int64_t largest = 0;
  for (const std::string& target : targets) {
    if (is_parameter(target) && !target.ends_with(".weight")) largest = std::max(largest, size_of(target).rank);
  }
  return largest;
}

LoraSize Adapter::size_of(const std::string& module) const {
  const auto own = sizes.find(module);
  return own != sizes.end() ? own->second : LoraSize{rank, alpha};
}

float Adapter::scale_of(const std::string& module) const {
  const LoraSize size = size_of(module);
  const auto divisor = static_cast<double>(size.rank);
  return static_cast<float>(size.alpha / (rank_stabilized ? std::sqrt(divisor) : divisor));
}

ModuleSet match_targets(const Architecture& architecture, const Names& names, Names& notes) {
  const Modules modules(architecture);
  const std::string place = "lora_target_modules";
  if (names.empty()) return select(modules, by_suffixes(architecture.default_lora_targets));
  if (names.size() == 1 && is_all_linear(names.front())) return select(modules, all_linear(modules));

  Selector is_meant = by_suffixes(names);
  if (names.size() == 1) {
    // An option's value does not tell a list of one from a string, so both readings count.
    is_meant = [is_suffix = is_meant, is_match = by_pattern(names.front(), place)](const std::string& module) {
      return is_suffix(module) || is_match(module);
    };
  }
  ModuleSet targets = select_or_refuse(modules, is_meant, place, names);
  for (const std::string& name : names) {
    const auto is_named = [&](const auto& parameter) {
      return std::ranges::any_of(parameter.second, by_suffixes({name}));
    };
    if (names.size() > 1 && select(modules, by_suffixes({name})).empty() &&
        std::ranges::none_of(modules.old_modules, is_named)) {
      notes.push_back(fmt::format("{}: '{}' matches no module of this model, and is ignored.", place, name));
    }
  }
  return targets;
}

void set_targets(Adapter& adapter, const Architecture& architecture, const Names& modules, const Names& parameters,
                 Names& notes) {
  if (!modules.empty() || parameters.empty() || architecture.keeps_default_targets)
    adapter.targets = match_targets(architecture, modules, notes);
  add_parameters(architecture, parameters, "lora_target_parameters", adapter);
}

ModuleSet match_copies(const Architecture& architecture, const Names& names, Names& notes) {
  const Modules modules(architecture);
  const std::string place = "lora_modules_to_save";
  ModuleSet all;
  for (const std::string& name : names) {
    ModuleSet copies = copies_for(modules, name, place);
    if (copies.empty()) {
      notes.push_back(fmt::format("{}: '{}' matches no module of this model, and is ignored.", place, name));
    }
    all.merge(copies);
  }
  return all;
}

std::optional<AdapterBase> base_of_adapter(const std::filesystem::path& folder) {
  const auto holds = [&](std::string_view file) { return std::filesystem::exists(folder / file); };
  if (!holds("adapter_config.json") || std::ranges::any_of(kModelWeightFiles, holds)) return std::nullopt;
  const ConfigFile config(folder / "adapter_config.json");
  refuse_variants(config);
  if (!config.is_set("base_model_name_or_path")) {
    config.refuse("base_model_name_or_path",
                  "so the adapter's base is unknown. Name it there, or give the adapter as adapter_name_or_path and "
                  "its base as model_name_or_path.");
  }
  return AdapterBase{config.text("base_model_name_or_path").value(), config.text("revision").value_or("main"),
                     is_of_reward_model(config)};
}

Adapter stacked(const Architecture& architecture, const Adapter& first, const Adapter& second) {
  const std::int64_t rank = first.rank + second.rank;
  Adapter both{.rank = rank, .alpha = static_cast<double>(rank), .dropout = second.dropout, .targets = first.targets};
  both.targets.insert(second.targets.begin(), second.targets.end());
  for (const std::string& module : both.targets) {
    const std::int64_t own = first.size_of(module).rank + second.size_of(module).rank;
    if (own != rank) both.sizes[module] = {own, static_cast<double>(own)};
  }
  if (both.has_parameters()) both.dropout = 0;  // PEFT would refuse it
  both.modules_to_save = first.modules_to_save;
  both.modules_to_save.insert(second.modules_to_save.begin(), second.modules_to_save.end());
  if (architecture.has_score_head) both.modules_to_save.erase("lm_head");
  both.ties_copies = !architecture.has_score_head && (first.ties_copies || second.ties_copies) &&
                     !first.unties(architecture) && !second.unties(architecture);
  return both;
}

Adapter read_adapter(const std::filesystem::path& folder, const Architecture& architecture) {
  const ConfigFile config(folder / "adapter_config.json");
  refuse_variants(config);
  if (config.is_set("task_type") && is_of_reward_model(config) != architecture.has_score_head) {
    config.refuse(
        "task_type",
        architecture.has_score_head
            ? "and a reward model's adapter is SEQ_CLS. To start from this one, give it as model_name_or_path."
            : "so it is a reward model's adapter. Set objective: reward, or use a language model's.");
  }
  Adapter adapter{.rank = config.integer("r", 1, kLargestRank).value_or(8),
                  .alpha = config.positive("lora_alpha").value_or(8),
                  .dropout = config.number("lora_dropout").value_or(0),
                  .rank_stabilized = config.flag("use_rslora").value_or(false),
                  .is_dora = config.flag("use_dora").value_or(false)};
  read_copies(config, architecture, adapter);
  adapter.targets = read_targets(config, architecture, adapter.modules_to_save);
  add_parameters(architecture, read_names(config, "target_parameters", architecture), config.place("target_parameters"),
                 adapter);
  read_patterns(config, architecture, adapter);
  refuse_old_layout(config, architecture, adapter);
  if (adapter.dropout < 0 || adapter.dropout >= 1) {
    config.refuse("lora_dropout", "and must be at least 0 and less than 1. Correct the file.");
  }
  return adapter;
}

std::string adapter_config(const Architecture& architecture, const Adapter& adapter, const std::string& base_model,
                           const std::string& revision) {
  const Modules modules(architecture);
  // Only keys that old versions of PEFT know too.
  Json config{{"base_model_name_or_path", base_model},
              {"bias", "none"},
              {"fan_in_fan_out", false},
              {"inference_mode", true},
              {"init_lora_weights", true},
              {"lora_alpha", as_json(adapter.alpha)},
              {"lora_dropout", adapter.dropout},
              {"modules_to_save", copy_names(modules, adapter)},
              {"peft_type", "LORA"},
              {"r", adapter.rank},
              {"target_modules", target_names(modules, adapter.targets)},
              {"task_type", architecture.has_score_head ? "SEQ_CLS" : "CAUSAL_LM"},
              {"use_rslora", adapter.rank_stabilized}};
  for (const auto& [module, size] : adapter.sizes) {
    if (size.rank != adapter.rank) config["rank_pattern"][module] = size.rank;
    if (size.alpha != adapter.alpha) config["alpha_pattern"][module] = as_json(size.alpha);
  }
  if (adapter.is_dora) config["use_dora"] = true;
  if (adapter.has_parameters()) config["target_parameters"] = parameter_names(architecture, modules, adapter.targets);
  if (adapter.ties_copies) config["ensure_weight_tying"] = true;
  if (revision != "main") config["revision"] = revision;
  return config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace dpo
