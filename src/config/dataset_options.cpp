#include "src/config/dataset_options.hpp"

#include <fmt/core.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <sstream>

#include "kernels/errors.hpp"
#include "src/config/data_settings.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

constexpr auto kPairParts = std::to_array<std::string_view>(
    {"prompt", "chosen", "rejected", "completion", "label", "input", "system", "history", "tools", "answers", "score",
     "rank", "winner", "weight", "margin", "score_chosen", "score_rejected"});
constexpr auto kEntryKeys =
    std::to_array<std::string_view>({"path", "name", "revision", "data_dir", "data_files", "split", "columns",
                                     "fraction", "weight", "count", "shuffle"});
constexpr auto kFileEndings = std::to_array<std::string_view>(
    {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".feather", ".gz"});

bool is_among(const auto& names, std::string_view name) { return std::ranges::find(names, name) != names.end(); }

bool has_splits(const Options& o) {
  return !o.dataset_name.empty() && o.datasets.empty() && o.dataset_dir.empty() && !names_files(o.dataset_name);
}

bool evaluates_on_split(const Options& o) {
  if (!o.datasets.empty() || !o.dataset_dir.empty()) return false;
  if (o.dataset_test_split.starts_with("train[")) return true;
  const std::string label = o.dataset_test_split.substr(0, o.dataset_test_split.find('[')) + "=";
  if (!o.data_files.empty()) {
    return std::ranges::any_of(o.data_files, [&](const std::string& files) { return files.starts_with(label); });
  }
  return has_splits(o) && (o.eval_strategy != "no" || o.eval_on_start || o.dataset_test_split != "test");
}

[[noreturn]] void refuse_key(const Setting& setting, std::string_view key, std::span<const std::string_view> known) {
  const auto near = nearest(key, known);
  throw InputError(fmt::format("{}: {} has no key {}. {}", setting.place, setting.name, in_quotes(key),
                               near ? fmt::format("Did you mean '{}'?", *near) : "Use " + listed(known, "or") + "."));
}

void add_column(ColumnMap& columns, const Setting& setting, std::string_view entry) {
  const std::size_t equals = entry.find('=');
  if (equals == std::string_view::npos || equals + 1 == entry.size()) {
    throw InputError(fmt::format("{}: {} has {}, which names no column. Write it as prompt=question.", setting.place,
                                 setting.name, in_quotes(entry)));
  }
  const std::string part(trimmed(entry.substr(0, equals)));
  if (!is_among(kPairParts, part)) refuse_key(setting, part, kPairParts);
  if (!columns.emplace(part, trimmed(entry.substr(equals + 1))).second) {
    throw InputError(fmt::format("{}: {} has {} twice. Keep one.", setting.place, setting.name, part));
  }
}

/// Reads the keys of one entry of a mixture.
class EntryReader {
 public:
  explicit EntryReader(const Setting& setting) : setting_(setting) {}

  DatasetEntry read(const YAML::Node& keys) {
    for (const auto& item : keys) {
      key_ = item.first.Scalar();
      if (!is_among(kEntryKeys, key_)) refuse_key(setting_, key_, kEntryKeys);
      if (!item.second.IsNull()) read_key(item.second);
    }
    if (entry_.path.empty()) refuse("an entry has no path. Give it a file, a folder or a name on the Hub");
    if (int{entry_.fraction.has_value()} + int{entry_.weight.has_value()} + int{entry_.count.has_value()} > 1) {
      refuse(fmt::format("{} has more than one of fraction, weight and count. Keep one", in_quotes(entry_.path)));
    }
    return entry_;
  }

 private:
  void read_key(const YAML::Node& value) {
    if (key_ == "path") entry_.path = text(value);
    if (key_ == "name") entry_.name = text(value);
    if (key_ == "revision") entry_.revision = text(value);
    if (key_ == "data_dir") entry_.data_dir = text(value);
    if (key_ == "split") entry_.split = text(value);
    if (key_ == "data_files") entry_.data_files = texts(value);
    if (key_ == "fraction") entry_.fraction = number(value);
    if (key_ == "weight") entry_.weight = number(value);
    if (key_ == "count") {
      if (number(value) != std::floor(number(value))) refuse("count must be whole. Use weight for a share");
      entry_.count = static_cast<std::int64_t>(number(value));
    }
    if (key_ == "shuffle") {
      const std::optional<bool> shuffle = as_boolean(text(value));
      if (!shuffle) refuse("shuffle must be true or false. Correct it");
      entry_.shuffle = shuffle.value_or(false);
    }
    if (key_ != "columns") return;
    for (const std::string& column : texts(value)) {
      if (value.IsMap()) {
        add_column(entry_.column_map, setting_, column);
      } else {
        entry_.columns.push_back(column);
      }
    }
  }

  [[nodiscard]] std::string text(const YAML::Node& value) const {
    if (!value.IsScalar()) refuse(fmt::format("{} holds a list or a map where one value belongs. Correct it", key_));
    return value.Scalar();
  }

  /// A map's entries become "key=value".
  [[nodiscard]] std::vector<std::string> texts(const YAML::Node& value) const {
    if (value.IsScalar()) return {value.Scalar()};
    std::vector<std::string> items;
    for (const auto& item : value) {
      items.push_back(value.IsMap() ? item.first.Scalar() + "=" + text(item.second) : text(item));
    }
    return items;
  }

  [[nodiscard]] double number(const YAML::Node& value) const {
    const double parsed = as_number(text(value)).value_or(-1);
    if (parsed < 0 || parsed > 1e9) {
      refuse(fmt::format("{} must be a number from 0 to 1e9, not {}. Correct it", key_, in_quotes(text(value))));
    }
    return parsed;
  }

  [[noreturn]] void refuse(std::string_view message) const {
    throw InputError(fmt::format("{}: in {}, {}.", setting_.place, setting_.name, message));
  }

  const Setting& setting_;
  DatasetEntry entry_;
  std::string key_;
};

DatasetEntry read_entry(const Setting& setting, const std::string& item) {
  if (!item.starts_with('{') && !item.starts_with("&")) return {.path = item};
  try {
    return EntryReader(setting).read(YAML::Load(item));
  } catch (const YAML::Exception& error) {
    throw InputError(fmt::format("{}: {} in {} is not valid JSON or YAML ({}). Close every quote and bracket.",
                                 setting.place, in_quotes(item), setting.name, error.msg));
  }
}

void emit(YAML::Emitter& out, const ColumnMap& columns) {
  out << YAML::Flow << YAML::BeginMap;
  for (const auto& column : columns) out << column.first << YAML::DoubleQuoted << column.second;
  out << YAML::EndMap;
}

void emit(YAML::Emitter& out, const DatasetEntry& entry) {
  const auto text = [&](const char* key, const std::string& value) {
    if (!value.empty()) out << key << YAML::DoubleQuoted << value;
  };
  const auto texts = [&](const char* key, const std::vector<std::string>& values) {
    if (values.empty()) return;
    out << key << YAML::BeginSeq;
    for (const std::string& value : values) out << YAML::DoubleQuoted << value;
    out << YAML::EndSeq;
  };
  const auto number = [&](const char* key, const auto& value) {
    if (value) out << key << fmt::format("{}", *value);
  };
  out << YAML::BeginMap;
  text("path", entry.path);
  text("name", entry.name);
  text("revision", entry.revision);
  text("data_dir", entry.data_dir);
  texts("data_files", entry.data_files);
  text("split", entry.split);
  texts("columns", entry.columns);
  if (!entry.column_map.empty()) emit(out << "columns", entry.column_map);
  number("fraction", entry.fraction);
  number("weight", entry.weight);
  number("count", entry.count);
  if (entry.shuffle) out << "shuffle" << true;
  out << YAML::EndMap;
}

}  // namespace

std::vector<OptionSpec> dataset_options() {
  constexpr Condition kHasSplits{"a folder or a Hub name in dataset_name", has_splits};
  constexpr Condition kHoldsOut{"test_split_size", [](const Options& o) { return o.test_split_size.value_or(0) > 0; }};
  return {
      {.name = "dataset_name",
       .member = &Options::dataset_name,
       .help = "The preference pairs to train on: a file, a glob, a folder, or a name on the Hub.",
       .is_path = true},
      {.name = "dataset_config",
       .member = &Options::dataset_config,
       .help = "The data set's configuration. Unset, its default one.",
       .needs = kHasSplits},
      {.name = "dataset_revision",
       .member = &Options::dataset_revision,
       .help = "The branch, tag or commit of a data set on the Hub.",
       .needs = kHasSplits},
      {.name = "data_dir",
       .member = &Options::data_dir,
       .help = "Read only this subfolder of the data set.",
       .needs = kHasSplits},
      {.name = "data_files",
       .member = &Options::data_files,
       .help = "Read only these files or globs, inside dataset_name if that is set. test=FILE puts one in a split.",
       .needs = {"a dataset_name that is no file", [](const Options& o) { return !names_files(o.dataset_name); }},
       .is_path = true},
      {.name = "dataset_train_split",
       .member = &Options::dataset_train_split,
       .help = "The split to train on, whole or as in train[:1000], train[10%:] or train+validation."},
      {.name = "dataset_dir",
       .member = &Options::dataset_dir,
       .help = "A folder with LLaMA-Factory's dataset_info.json. dataset_name and eval_dataset_name then name its "
               "entries, with commas between.",
       .is_path = true},
      {.name = "datasets",
       .member = &Options::datasets,
       .help =
           "A mixture to train on in place of dataset_name. Each entry is a path, or a map of path, name, revision, "
           "data_dir, data_files, split, columns, shuffle, and fraction, weight or count."},
      {.name = "max_samples",
       .member = &Options::max_samples,
       .help = "Take only so many of the first rows of each data set.",
       .range = {.low = 1, .high = 1e12}},
      {.name = "test_split_size",
       .member = &Options::test_split_size,
       .help = "Hold so many rows out of training, to evaluate on. Below 1, a share.",
       .range = {.low = 0, .high = 1e9}},
      {.name = "shuffle_before_split",
       .member = &Options::shuffle_before_split,
       .help = "Shuffle once more before holding rows out, which picks the rows that the alignment handbook picks.",
       .needs = kHoldsOut},
      {.name = "dataset_seed",
       .member = &Options::dataset_seed,
       .help = "Seeds the held-out rows and the samples of a mixture in place of seed.",
       .range = {.low = 0}},
      {.name = "eval_dataset_name",
       .member = &Options::eval_dataset_name,
       .help = "Pairs to evaluate on, named like dataset_name.",
       .is_path = true,
       .changes_result = false},
      {.name = "eval_datasets",
       .member = &Options::eval_datasets,
       .help = "A mixture to evaluate on, written like datasets.",
       .changes_result = false},
      {.name = "dataset_test_split",
       .member = &Options::dataset_test_split,
       .help =
           "The split to evaluate on: of eval_dataset_name, else of dataset_name when this or eval_strategy is set.",
       .needs = {"an evaluation set that is not held out by test_split_size",
                 [](const Options& o) { return has_evaluation_set(o) && o.test_split_size.value_or(0) == 0; }},
       .changes_result = false},
      {.name = "columns",
       .member = &Options::columns,
       .help = "The columns that hold prompt, chosen, rejected, completion, label, input, system, history and tools, "
               "or feedback's "
               "answers, score, rank and winner, such as "
               "prompt=question. The others are recognised by name. A pair's weight and margin are read only if named "
               "here."},
      {.name = "prompt_format",
       .member = &Options::prompt_format,
       .help = "Text around a prompt that is a string, such as \"Q: {prompt} A: \". It may name other columns too."},
      {.name = "prompt_format_no_input",
       .member = &Options::prompt_format_no_input,
       .help = "Takes the place of prompt_format for a row whose input is empty, as Alpaca's second prompt does.",
       .needs = {"prompt_format", [](const Options& o) { return !o.prompt_format.empty(); }}},
      {.name = "apply_chat_template",
       .member = &Options::apply_chat_template,
       .help = "Whether rows of strings go through the chat template. auto: those with an instruction, system or "
               "history column do, unless prompt_format is set.",
       .unset = "auto"},
  };
}

bool names_files(std::string_view name) {
  return name.find_first_of("*?[") != std::string_view::npos || name.starts_with("/dev/") ||
         name.starts_with("/proc/") ||
         is_among(kFileEndings, lower_case(std::filesystem::path(name).extension().string()));
}

bool has_evaluation_set(const Options& options) {
  return names_evaluation_data(options) || options.test_split_size.value_or(0) > 0 || evaluates_on_split(options);
}

DataSettings::DataSettings(const Options& options)
    : DataOptions(options),
      ObjectiveOptions(options),
      BenchOptions(options),
      cache_dir(options.cache_dir),
      per_device_train_batch_size(options.per_device_train_batch_size),
      has_evaluation_set(dpo::has_evaluation_set(options)) {}

bool names_evaluation_data(const DataOptions& options) {
  return !options.eval_dataset_name.empty() || !options.eval_datasets.empty();
}

void prefer_flagged_dataset(Applied& applied) {
  const auto is_flag = [&](const std::string& name) {
    const auto place = applied.places.find(name);
    return place != applied.places.end() && place->second == kCommandLine;
  };
  const auto settle = [&](const std::string& prefix, std::string& one, std::vector<DatasetEntry>& mixture) {
    if (one.empty() || mixture.empty()) return;
    if (is_flag(prefix + "dataset_name") && !is_flag(prefix + "datasets")) {
      mixture.clear();
    } else {
      one.clear();
    }
  };
  settle("", applied.options.dataset_name, applied.options.datasets);
  settle("eval_", applied.options.eval_dataset_name, applied.options.eval_datasets);

  Options& options = applied.options;
  if (options.test_split_size.value_or(0) == 0 || !names_evaluation_data(options)) return;
  const std::string named = options.eval_datasets.empty() ? "eval_dataset_name" : "eval_datasets";
  if (is_flag(named) == is_flag("test_split_size")) return;
  applied.ignored.push_back(is_flag(named) ? "test_split_size (the flag's evaluation set replaces it)"
                                           : named + " (the flag's held-out rows replace it)");
  if (is_flag(named)) return options.test_split_size.reset();
  options.eval_dataset_name.clear();
  options.eval_datasets.clear();
}

ColumnMap read_column_map(const Setting& setting) {
  const bool is_one = setting.shape == Setting::Shape::words && setting.items.size() == 1;
  if (is_one && means_unset(setting.items.front())) return {};
  const Setting given = is_one && trimmed(setting.items.front()).starts_with('{') ? unfold(setting) : setting;
  ColumnMap columns;
  for (std::string item : given.items) {
    if (given.shape != Setting::Shape::words || std::ranges::count(item, '=') < 2) {
      add_column(columns, setting, item);  // a column's name may have spaces
      continue;
    }
    std::ranges::replace(item, ',', ' ');
    std::istringstream words(item);
    for (std::string word; words >> word;) add_column(columns, setting, word);
  }
  return columns;
}

std::vector<DatasetEntry> read_mixture(const Setting& setting) {
  const bool is_one = setting.shape == Setting::Shape::words && setting.items.size() == 1;
  if (is_one && means_unset(setting.items.front())) return {};
  const Setting given = is_one && trimmed(setting.items.front()).starts_with('[') ? unfold(setting) : setting;
  if (given.shape == Setting::Shape::map && !given.items.empty()) {
    throw InputError(
        fmt::format("{}: {} must be a list. Start each entry with '- path:'.", setting.place, setting.name));
  }
  std::vector<DatasetEntry> entries;
  entries.reserve(given.items.size());
  for (const std::string& item : given.items) entries.push_back(read_entry(setting, item));
  const auto with_fraction =
      std::ranges::count_if(entries, [](const auto& entry) { return entry.fraction.has_value(); });
  if (with_fraction != 0 && with_fraction != std::ssize(entries)) {
    throw InputError(
        fmt::format("{}: only some entries of {} have a fraction of the mixture. Give each one, or use "
                    "weight for a share of an entry's own rows.",
                    setting.place, setting.name));
  }
  return entries;
}

std::string column_map_text(const ColumnMap& columns) {
  if (columns.empty()) return "";
  YAML::Emitter out;
  emit(out, columns);
  return out.c_str();
}

std::string mixture_text(const std::vector<DatasetEntry>& entries) {
  if (entries.empty()) return "";
  YAML::Emitter out;
  out << YAML::Flow << YAML::BeginSeq;
  for (const DatasetEntry& entry : entries) emit(out, entry);
  out << YAML::EndSeq;
  return out.c_str();
}

}  // namespace dpo
