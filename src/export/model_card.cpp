#include "src/export/model_card.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "io/files.hpp"
#include "io/hdf5/file.hpp"
#include "io/process.hpp"
#include "kernels/errors.hpp"
#include "src/config/option_value.hpp"
#include "src/model/adapter.hpp"
#include "src/run/run_files.hpp"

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
bool is_hub_name(const std::string& name, const fs::path& working_dir = {}) {
  std::error_code absent;
  return has_only(name, "/._-") && std::ranges::count(name, '/') <= 1 && !name.starts_with('/') &&
         !name.starts_with('.') && !fs::exists(name, absent) && !fs::exists(working_dir / name, absent);
}

std::string serving(const Options& options, const Json& adapter, const std::string& folder, const fs::path& source) {
  const char* runner = is_reward(options) ? " --runner pooling" : "";
  if (adapter.is_null()) return "vllm serve " + shell_word(folder) + runner;
  // vLLM loads neither of these, and a merge starts from the run.
  if (!adapter.value("modules_to_save", Json()).empty() || adapter.value("use_dora", false)) {
    return fmt::format("dpo_hpc export {} --merge --to merged && vllm serve merged{}",
                       shell_word(source.empty() ? folder : fs::weakly_canonical(source).string()), runner);
  }
  const std::string base = adapter.at("base_model_name_or_path");
  std::string line = "vllm serve " + shell_word(is_hub_name(base) ? base : fs::absolute(base).string());
  if (const Json revision = adapter.value("revision", Json()); revision.is_string())
    line += " --revision " + shell_word(revision.get<std::string>());
  if (options.load_in_4bit) line = "pip install vllm-bnb-plugin && " + line + " --quantization bitsandbytes";
  std::int64_t largest = adapter.at("r");
  for (const Json& rank : adapter.value("rank_pattern", Json())) largest = std::max(largest, rank.get<std::int64_t>());
  const auto rank = std::ranges::lower_bound(kServedRanks, largest);
  // The run's tokenizer has the chat template that was trained.
  return line + fmt::format(" --tokenizer {} --enable-lora --max-lora-rank {} --lora-modules {}", shell_word(folder),
                            rank == kServedRanks.end() ? largest : *rank, shell_word("dpo=" + folder));
}

/// Only where the usual way goes wrong.
const char* loading(const ObjectiveOptions& options, const Json& adapter) {
  if (adapter.is_null() || is_reward(options)) return "";
  const Json targets = {adapter.value("target_modules", Json()), adapter.value("target_parameters", Json())};
  if (targets.dump().find("language_model.") == std::string::npos) return "";
  return "\nIn Python, load the base with `AutoModelForImageTextToText`, and give it to `PeftModel.from_pretrained`.\n"
         "`AutoPeftModelForCausalLM` may build the decoder alone, whose modules this adapter does not name.\n";
}

std::vector<std::string> data_names(const DataOptions& options) {
  std::vector<std::string> names;
  if (!options.dataset_name.empty()) names.push_back(options.dataset_name);
  for (const DatasetEntry& entry : options.datasets) names.push_back(entry.path);
  return names.empty() ? options.data_files : names;
}

const char* method_of(const ObjectiveOptions& options) {
  if (is_sft(options)) return "by supervised fine-tuning";
  if (is_kto(options)) return "with Kahneman-Tversky Optimization";
  return is_reward(options) ? "as a reward model" : "with Direct Preference Optimization";
}

std::string examples_of(const Options& options, std::int64_t pairs) {
  if (has_judge(options)) return "its own answers, as a judge scored them, to the prompts";
  return fmt::format("{}{}s", pairs > 0 ? fmt::format("{} ", pairs) : "", example_noun(options));
}

std::string which_weights(const Options& options, bool is_adapter, const Provenance& provenance) {
  std::string text;
  if (is_adapter && provenance.is_stacked)
    text = fmt::format(" It includes the adapter {}, which the run started from.", as_code(options.model_name_or_path));
  if (provenance.checkpoint_step > 0)
    return text + fmt::format(" The weights and the metrics are those of step {}.", provenance.checkpoint_step);
  return options.load_best_model_at_end ? text + " The weights are those of its best evaluation." : text;
}

std::string metadata(const Options& options, const std::string& base, bool is_adapter, const fs::path& working_dir) {
  std::string text =
      fmt::format("library_name: {}\npipeline_tag: {}\ntags: [{}, dpo_hpc]\n", is_adapter ? "peft" : "transformers",
                  is_reward(options) ? "text-classification" : "text-generation", options.objective);
  if (is_hub_name(base, working_dir)) text += fmt::format("base_model: \"{}\"\n", base);
  std::vector<std::string> data = data_names(options);
  std::erase_if(data, [&](const std::string& name) { return !is_hub_name(name, working_dir); });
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

ModelCard::ModelCard(Options options, const Json& adapter, const Provenance& provenance) {
  const bool is_adapter = !adapter.is_null();
  const std::string base =
      is_adapter ? adapter.at("base_model_name_or_path").get<std::string>() : options.model_name_or_path;
  fs::path folder = fs::weakly_canonical(fs::absolute(options.output_dir));
  if (!folder.has_filename()) folder = folder.parent_path();
  std::vector<std::string> data = data_names(options);
  std::ranges::transform(data, data.begin(), as_code);
  vllm_command_ = serving(options, adapter, folder, provenance.source);
  before_metrics_ = fmt::format(
      R"(---
{}---

# {}

{} {}, trained {} on {} of {}.{}

## Serving

In this folder:

```sh
{}
```
{}
## Final metrics

Of the last step, and of the last evaluation (`eval_`) if there was one. The run's `metrics.h5` has every step.

| Metric | Value |
|---|---|
)",
      metadata(options, base, is_adapter, provenance.working_dir), as_text(folder.filename()),
      is_adapter ? "A LoRA adapter for" : "All weights of", as_code(base), method_of(options),
      examples_of(options, provenance.pairs), fmt::join(data, ", "), which_weights(options, is_adapter, provenance),
      serving(options, adapter, ".", provenance.source), loading(options, adapter));
  options.judge_command.clear();  // a card is published, and a command may hold a key
  after_metrics_ =
      fmt::format("\n## Options\n\nThe run's `run.yaml` has all of them.\n\n```yaml\n{}```\n", chief_options(options));
}

std::string ModelCard::text(const Metrics& metrics) const {
  std::string table;
  for (const auto& [name, value] : metrics) {
    const auto has = [&whole = name](const char* part) { return whole.find(part) != std::string::npos; };
    const bool is_chief = has("loss") || has("reward") || has("logps/") || has("accuracy") || has("epoch") ||
                          name.ends_with("margin") || name.ends_with("kl");
    if (is_chief && !std::isnan(value)) table += fmt::format("| `{}` | {:.4g} |\n", name, value);
  }
  return before_metrics_ + table + after_metrics_;
}

Json adapter_config_in(const fs::path& folder) {
  return is_taken(folder / kAdapterConfig) ? read_json_object(folder / kAdapterConfig) : Json();
}

FinalFigures FinalFigures::in(const fs::path& run) try {
  const fs::path log = run / (is_taken(run / kReplacedMetricsFile) ? kReplacedMetricsFile : kMetricsFile);
  FinalFigures figures;
  Metrics evaluation;
  for (const SeriesHeader& series : list_series(log)) {
    const std::string name = series.name.substr(series.name.find('/', 1) + 1);
    const auto last = [&] { return read_series(log, series.name).back(); };
    if (series.name.starts_with("/train/")) figures.metrics.emplace_back(name, last());
    if (series.name.starts_with("/eval/")) evaluation.emplace_back("eval_" + name, last());
    if (series.name == "/run/pairs") figures.pairs = std::llround(last());
  }
  figures.metrics.insert(figures.metrics.end(), evaluation.begin(), evaluation.end());
  return figures;
} catch (const InputError&) {
  return {};
}

}  // namespace dpo
