#include "src/export/model_card.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <filesystem>
#include <vector>

#include "io/process.hpp"
#include "src/config/option_value.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

/// The values of `--max-lora-rank` that vLLM takes.
constexpr auto kServedRanks = std::to_array<std::int64_t>({8, 16, 32, 64, 128, 256, 320, 512});

bool has_only(std::string_view word, std::string_view marks) {
  return !word.empty() && std::ranges::all_of(word, [&](unsigned char letter) {
    return std::isalnum(letter) != 0 || marks.find(static_cast<char>(letter)) != std::string_view::npos;
  });
}

/// A name as Markdown shows it, whatever markup it holds.
std::string as_text(const std::string& name) {
  std::string text;
  for (const char letter : name) {
    const bool is_markup = std::string_view("<>&\\`*[]#|~$\n\r").find(letter) != std::string_view::npos;
    text += is_markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return text;
}

std::string as_code(const std::string& name) {
  return has_only(name, "/._-+=:,@* ") ? "`" + name + "`" : "<code>" + as_text(name) + "</code>";
}

/// The Hub refuses a card whose metadata holds a path in place of a name.
bool is_hub_name(const std::string& name) {
  std::error_code absent;
  return has_only(name, "/._-") && std::ranges::count(name, '/') <= 1 && !name.starts_with('/') &&
         !name.starts_with('.') && !fs::exists(name, absent);
}

std::string serving(const TrainedModel& model, const std::string& folder) {
  const char* runner = is_reward(model.options) ? " --runner pooling" : "";
  if (model.adapter_rank == 0) return "vllm serve " + shell_word(folder) + runner;
  if (model.needs_merge) {
    return fmt::format("dpo_hpc export {} --merge --to merged && vllm serve merged{}", shell_word(folder), runner);
  }
  const Options& options = model.options;
  const std::string& base = options.model_name_or_path;
  std::string line = "vllm serve " + shell_word(is_hub_name(base) ? base : fs::absolute(base).string());
  if (options.model_revision != "main") line += " --revision " + shell_word(options.model_revision);
  if (options.load_in_4bit) line = "pip install vllm-bnb-plugin && " + line + " --quantization bitsandbytes";
  const auto rank = std::ranges::lower_bound(kServedRanks, model.adapter_rank);
  // The run's tokenizer has the chat template that was trained.
  return line + fmt::format(" --tokenizer {} --enable-lora --max-lora-rank {} --lora-modules {}", shell_word(folder),
                            rank == kServedRanks.end() ? model.adapter_rank : *rank, shell_word("dpo=" + folder));
}

/// Only where the usual way goes wrong.
const char* loading(const TrainedModel& model) {
  if (model.adapter_rank == 0 || !model.is_multimodal || is_reward(model.options)) return "";
  return "\nIn Python, load the base with `AutoModelForImageTextToText`, and give it to `PeftModel.from_pretrained`.\n"
         "`AutoPeftModelForCausalLM` may build the decoder alone, whose modules this adapter does not name.\n";
}

std::vector<std::string> data_names(const Options& options) {
  std::vector<std::string> names;
  if (!options.dataset_name.empty()) names.push_back(options.dataset_name);
  for (const DatasetEntry& entry : options.datasets) names.push_back(entry.path);
  return names.empty() ? options.data_files : names;
}

const char* method_of(const Options& options) {
  if (is_sft(options)) return "by supervised fine-tuning";
  if (is_kto(options)) return "with Kahneman-Tversky Optimization";
  return is_reward(options) ? "as a reward model" : "with Direct Preference Optimization";
}

std::string metadata(const TrainedModel& model) {
  std::string text = fmt::format(
      "library_name: {}\npipeline_tag: {}\ntags: [{}, dpo_hpc]\n", model.adapter_rank > 0 ? "peft" : "transformers",
      is_reward(model.options) ? "text-classification" : "text-generation", model.options.objective);
  const std::string& base = model.options.model_name_or_path;
  if (is_hub_name(base)) text += fmt::format("base_model: \"{}\"\n", base);
  std::vector<std::string> data = data_names(model.options);
  std::erase_if(data, [](const std::string& name) { return !is_hub_name(name); });
  if (!data.empty()) text += fmt::format("datasets: [\"{}\"]\n", fmt::join(data, "\", \""));
  return text;
}

/// Those that shape the weights, and are either central or not at their defaults.
std::string chief_options(const Options& options) {
  constexpr auto kAlways =
      std::to_array<std::string_view>({"loss_type", "beta", "learning_rate", "max_length", "seed"});
  const Options defaults;
  std::string text;
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) {
      const std::string value = value_text(options, spec);
      const bool is_told = value != value_text(defaults, spec) || std::ranges::count(kAlways, spec.name) > 0;
      if (is_told && spec.changes_result && spec.applies(options)) text += fmt::format("{}: {}\n", spec.name, value);
    }
  }
  return text;
}

}  // namespace

ModelCard::ModelCard(const TrainedModel& model) {
  const Options& options = model.options;
  fs::path folder = fs::weakly_canonical(fs::absolute(options.output_dir));
  if (!folder.has_filename()) folder = folder.parent_path();
  std::vector<std::string> data = data_names(options);
  std::ranges::transform(data, data.begin(), as_code);
  vllm_command_ = serving(model, folder);
  before_metrics_ = fmt::format(
      R"(---
{}---

# {}

{} {}, trained {} on {}{}s of {}.

## Serving

In this folder:

```sh
{}
```
{}
## Final metrics

Of the last step, and of the last evaluation (`eval_`) if there was one. The run's `metrics.h5` has every step.{}

| Metric | Value |
|---|---|
)",
      metadata(model), as_text(folder.filename()), model.adapter_rank > 0 ? "A LoRA adapter for" : "All weights of",
      as_code(options.model_name_or_path), method_of(options), model.pairs > 0 ? fmt::format("{} ", model.pairs) : "",
      example_noun(options), fmt::join(data, ", "), serving(model, "."), loading(model),
      options.load_best_model_at_end ? "\nThe run's result has the weights of its best evaluation." : "");
  after_metrics_ =
      fmt::format("\n## Options\n\nThe run's `run.yaml` has all of them.\n\n```yaml\n{}```\n", chief_options(options));
}

std::string ModelCard::text(std::span<const std::pair<std::string, double>> metrics) const {
  std::string table;
  for (const auto& [name, value] : metrics) {
    const auto has = [&whole = name](const char* part) { return whole.find(part) != std::string::npos; };
    const bool is_chief = has("loss") || has("reward") || has("logps/") || has("accuracy") || has("epoch") ||
                          name.ends_with("margin") || name.ends_with("kl");
    if (is_chief && !std::isnan(value)) table += fmt::format("| `{}` | {:.4g} |\n", name, value);
  }
  return before_metrics_ + table + after_metrics_;
}

}  // namespace dpo
