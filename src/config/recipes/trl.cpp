// TRL before 0.29, and the alignment handbook, which is a script around it.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "src/config/recipes/dialect.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

/// The losses whose formulas have changed since.
void read_older_losses(Recipe& recipe) {
  const Options options = recipe.with("loss_type label_smoothing f_divergence_type f_alpha_divergence_coef");
  constexpr std::string_view kRemedy = "For TRL 1.9's loss of that name, set recipe_format: trl";
  if (const auto loss = recipe.find("loss_type")) {
    if (has_loss(options, {"bco_pair"})) {
      refuse(*loss, fmt::format("bco_pair subtracted a running mean before TRL 0.29, and here does not. {}", kRemedy));
    }
    if (has_loss(options, {"ipo"}) &&
        std::ssize(options.loss_type) - std::ranges::count(options.loss_type, "sft") > 1) {
      refuse(*loss, fmt::format("with ipo in it averaged every loss over the tokens before TRL 0.29. {}", kRemedy));
    }
    if (has_loss(options, {"exo_pair"}) && options.label_smoothing == 0) {
      recipe.replace("label_smoothing", {"0.001"}, *loss);
    }
  }
  if (const auto divergence = recipe.find("f_divergence_type");
      divergence && options.f_divergence_type != "reverse_kl") {
    if (has_loss(options, {"ipo", "nca_pair", "sppo_hard", "apo_down", "discopop"})) {
      refuse(*divergence, fmt::format("meant something else with this loss before TRL 0.29. {}", kRemedy));
    }
    if (options.f_divergence_type == "alpha_divergence") {  // the coefficient was 1 minus today's
      const double older = recipe.find("f_alpha_divergence_coef") ? options.f_alpha_divergence_coef : 1;
      recipe.replace("f_alpha_divergence_coef", {fmt::format("{}", 1 - older)}, *divergence);
    }
  }
  refuse_one_sided_ld_alpha(recipe, "TRL before 0.29");
  recipe.assume({{"smooth_sigmoid", "true"}});
}

std::string read_older_trl(Recipe& recipe) {
  read_older_losses(recipe);
  recipe.assume({{"max_prompt_length", "512"}, {"truncation_mode", "keep_end"}});
  return "TRL 0.24";
}

std::string read_mixture_entry(const Setting& entry) {
  Recipe keys(parts_of(entry));
  const auto text = [&](const char* key) {
    const std::optional<Setting> part = keys.take(entry.name + "." + key);
    return part ? text_in(*part) : "";
  };
  const std::string path = text("id"), name = text("config"), split = text("split"), weight = text("weight");
  const std::optional<Setting> columns = keys.take(entry.name + ".columns");
  for (const Setting& other : keys.settings()) refuse(other, "is unknown. Use id, config, split, columns or weight");
  if (path.empty()) refuse(entry, "has no id. Give it a data set's name");
  return dataset_entry(
      {{"path", path}, {"name", name}, {"split", split}, {"weight", weight}, {"shuffle", weight.empty() ? "" : "true"}},
      columns ? words_in(*columns) : std::vector<std::string>());
}

void read_dataset_mixture(Recipe& recipe, const Setting& mixture) {
  for (const Setting& part : parts_of(mixture)) {
    const std::string key = key_of(part, mixture);
    if (!has_value(part)) continue;
    if (key == "datasets") {
      std::vector<std::string> entries;
      for (const Setting& entry : parts_of(part)) entries.push_back(read_mixture_entry(entry));
      recipe.set("datasets", entries, part);
    } else if (key == "seed") {
      recipe.set("dataset_seed", part.items, part);
    } else if (key == "test_split_size") {
      recipe.set("test_split_size", part.items, part);
      recipe.assume({{"shuffle_before_split", "true"}});
    } else {
      refuse(part, "is unknown. Use datasets, seed or test_split_size");
    }
  }
  recipe.assume({{"dataset_seed", "0"}});
}

/// A share of the first rows of each training split, and all of each test split.
void read_dataset_mixer(Recipe& recipe, const Setting& mixer) {
  const Setting splits = recipe.take("dataset_splits").value_or(Setting{mixer.name, mixer.place, {"train", "test"}});
  const std::vector<Setting> parts = parts_of(mixer);
  std::vector<std::string> names(parts.size());
  if (const auto configs = recipe.take("dataset_configs")) {
    names = words_in(*configs);
    if (names.size() != parts.size())
      refuse(*configs, "must have one name for each data set of dataset_mixer. Add them");
  }
  std::vector<std::string> training, evaluation;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    for (const std::string& split : words_in(splits)) {
      const bool trains = split.find("train") != std::string::npos;
      if (!trains && split.find("test") == std::string::npos) {
        refuse(splits, fmt::format("has {}, which says neither train nor test. Use datasets and eval_datasets",
                                   in_quotes(split)));
      }
      const std::string weight = trains ? fmt::format("{}", number_in(parts[i])) : "";
      (trains ? training : evaluation)
          .push_back(dataset_entry(
              {{"path", key_of(parts[i], mixer)}, {"name", names[i]}, {"split", split}, {"weight", weight}}));
    }
  }
  recipe.set("datasets", training, mixer);
  if (!evaluation.empty() && !recipe.has_flag("eval_dataset_name")) recipe.set("eval_datasets", evaluation, mixer);
}

std::string read_handbook(Recipe& recipe) {
  const std::optional<Setting> mixer = recipe.take("dataset_mixer");
  const std::optional<Setting> mixture = recipe.take("dataset_mixture");
  if (mixer && mixture) refuse(*mixer, "and dataset_mixture both name the data. Keep one of the two");
  const std::optional<Setting>& data = mixer ? mixer : mixture;
  if (data && !is_flag(*data) && has_flagged_data(recipe)) {
    recipe.take("dataset_splits");
    recipe.take("dataset_configs");
    recipe.notes.push_back(fmt::format("the flag's data replaces {}, and the pairs that it held out.", data->name));
  } else if (data) {
    (mixer ? read_dataset_mixer : read_dataset_mixture)(recipe, *data);
  }
  recipe.ignore("dataset_splits dataset_configs");
  if (!mixer) return "the alignment handbook of July 2025, on " + read_older_trl(recipe);

  if (!recipe.find("optim")) {
    refuse(*mixer,
           "marks a handbook of 2024, whose default optimizer is RMSprop, and only AdamW is here. Set optim: "
           "adamw_torch");
  }
  read_older_losses(recipe);
  // TRL 0.12 always kept the prompt's end and the answer's start.
  if (recipe.drop_from_file("truncation_mode")) recipe.ignored.emplace_back("truncation_mode");
  recipe.assume({{"max_length", "null"},
                 {"auto_insert_empty_system_msg", "true"},
                 {"logging_first_step", "true"},
                 {"ref_model_mixup_alpha", "0.9"},
                 {"ref_model_sync_steps", "64"}});
  return "the alignment handbook of 2024, on TRL 0.12";
}

}  // namespace

const Dialect& older_trl() {
  static const Dialect dialect{
      .format = "trl-0.24",
      .tool = "TRL before 0.29",
      .inert = "base_model_attribute_name force_use_ref_model label_pad_token_id max_target_length padding_value",
      .refused = {{"is_encoder_decoder", "false", "Use a decoder-only model"},
                  {"model_adapter_name ref_adapter_name", "", "Name the adapter's folder in adapter_name_or_path"},
                  {"sanity_check", "false", "Use max_samples: 1000"},
                  {"tools", "", "Put the tools in a column of the data"}},
      .read = read_older_trl};
  return dialect;
}

const Dialect& handbook() {
  static const Dialect dialect{
      .format = "handbook",
      .tool = "the alignment handbook",
      .translated = "dataset_configs dataset_mixer dataset_mixture dataset_splits",
      .inert =
          "hub_model_revision model_code_revision text_column truncation_side wandb_entity wandb_project "
          "wandb_run_group",
      .refused = {{"base_model_revision", "main",
                   "Download that revision, and name its folder in the adapter's config"}},
      .read = read_handbook};
  return dialect;
}

void read_rpo_alpha(Recipe& recipe) {
  const std::optional<Setting> alpha = recipe.take("rpo_alpha");
  if (!alpha) return;
  if (number_in(*alpha) == 0) return recipe.ignore(*alpha);
  const Options options = recipe.with("loss_type loss_weights");
  std::vector<std::string> losses = options.loss_type;
  std::vector<std::string> weights(options.loss_weights.empty() ? losses.size() : 0, "1");
  for (const double weight : options.loss_weights) weights.push_back(fmt::format("{}", weight));
  losses.emplace_back("sft");
  weights.push_back(text_in(*alpha));
  recipe.replace("loss_type", losses, *alpha);
  recipe.replace("loss_weights", weights, *alpha);
}

void refuse_one_sided_ld_alpha(const Recipe& recipe, std::string_view tool) {
  const std::optional<Setting> alpha = recipe.find("ld_alpha");
  if (!alpha || is_flag(*alpha) || number_in(*alpha) == 1 || !uses_reference(recipe.with("loss_type"))) return;
  refuse(*alpha, fmt::format("discounts only the policy's tokens in {}, and here the reference's too. To accept that, "
                             "pass --ld_alpha as a flag",
                             tool));
}

std::string dataset_entry(std::initializer_list<std::pair<std::string_view, std::string>> keys,
                          const std::vector<std::string>& columns) {
  const auto quoted = [](const std::string& text) { return "'" + boost::replace_all_copy(text, "'", "''") + "'"; };
  std::vector<std::string> entries;
  for (const auto& key : keys) {
    if (!key.second.empty()) entries.push_back(fmt::format("{}: {}", key.first, quoted(key.second)));
  }
  std::vector<std::string> names(columns.size());
  std::ranges::transform(columns, names.begin(), quoted);
  if (!names.empty()) entries.push_back(fmt::format("columns: [{}]", fmt::join(names, ", ")));
  return fmt::format("{{{}}}", fmt::join(entries, ", "));
}

bool has_flagged_data(const Recipe& recipe) {
  return recipe.has_flag("dataset_name") || recipe.has_flag("datasets") || recipe.has_flag("data_files");
}

}  // namespace dpo
