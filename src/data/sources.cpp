#include "src/data/sources.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <glob.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cctype>
#include <cmath>
#include <sstream>
#include <utility>

#include "io/files.hpp"
#include "io/hub/dataset.hpp"
#include "io/own_folders.hpp"
#include "kernels/errors.hpp"
#include "src/config/dataset_options.hpp"
#include "src/config/words.hpp"
#include "src/data/dataset_info.hpp"
#include "src/data/messages.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;
using Files = std::vector<fs::path>;

std::vector<std::string> split_at(char separator, const std::string& text) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    if (!trimmed(part).empty()) parts.emplace_back(trimmed(part));
  }
  return parts;
}

RowSlice read_slice(std::string_view split) {
  const std::size_t open = split.find('[');
  if (open == std::string_view::npos) return {};
  const std::size_t colon = split.find(':', open);
  bool is_valid = colon != std::string_view::npos && split.ends_with(']');
  RowSlice slice{.in_percent = split.find('%') != std::string_view::npos};
  const auto bound = [&](std::string_view text) -> std::optional<std::int64_t> {
    text = trimmed(text);
    if (text.empty()) return std::nullopt;
    if (text.ends_with('%')) text.remove_suffix(1);
    const double number = as_number(text).value_or(0.5);
    is_valid = is_valid && number == std::floor(number) && std::abs(number) <= (slice.in_percent ? 100 : 1e15);
    return is_valid ? static_cast<std::int64_t>(number) : 0;
  };
  if (is_valid) {
    slice.begin = bound(split.substr(open + 1, colon - open - 1));
    slice.end = bound(split.substr(colon + 1, split.size() - colon - 2));
  }
  if (is_valid) return slice;
  throw InputError(
      fmt::format("the split {} has a slice that cannot be read. Write it in whole rows or percent, as "
                  "train[:1000] or train[10%:20%].",
                  in_quotes(split)));
}

Files glob_matches(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), GLOB_BRACE, nullptr, &found);
  Files paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

/// `**` also stands for any depth of folders.
Files expand(const std::string& pattern) {
  const std::size_t deep = pattern.find("**");
  if (deep == std::string::npos) return glob_matches(pattern);
  const std::string rest = pattern.substr(pattern.compare(deep, 3, "**/") == 0 ? deep + 3 : deep + 1);
  Files paths = expand(pattern.substr(0, deep) + rest);
  for (const fs::path& folder : glob_matches(pattern.substr(0, deep) + "*")) {
    if (!fs::is_directory(fs::symlink_status(folder))) continue;
    const Files inner = expand((folder / "**" / rest).string());
    paths.insert(paths.end(), inner.begin(), inner.end());
  }
  return paths;
}

/// Whether a wildcard of `pattern` has led into the folder of a run, of an export or of the cache.
bool is_own_file(const fs::path& file, const std::string& pattern, const std::string& cache_dir) {
  const std::size_t fixed = pattern.rfind('/', pattern.find_first_of("*?[{")) + 1;
  const fs::path cache = cache_root(cache_dir).value_or("");
  std::error_code absent;
  for (fs::path folder = file.parent_path(); folder.string().size() > fixed; folder = folder.parent_path()) {
    if (is_output_folder(folder) || fs::equivalent(folder, cache, absent)) return true;
  }
  return false;
}

Files local_files(const std::string& pattern, const std::string& cache_dir) {
  if (fs::exists(pattern) || pattern.find_first_of("*?[{") == std::string::npos) return {pattern};
  Files files = expand(pattern);
  std::erase_if(files, [&](const fs::path& path) {
    return fs::is_directory(path) || is_own_file(path, pattern, cache_dir) || path.extension() == ".md" ||
           path.filename() == "dataset_info.json";
  });
  if (files.empty()) throw InputError(fmt::format("{}: matches no file. Check the pattern.", pattern));
  std::ranges::sort(files);
  return files;
}

/// A folder from `save_to_disk`: one split, or a folder for each.
Files saved_files(const fs::path& folder, const std::string& split) {
  if (fs::exists(folder / "dataset_dict.json")) {
    const Json dictionary = read_json_object(folder / "dataset_dict.json");
    const Json& splits = field(dictionary, "splits");
    if (std::find(splits.begin(), splits.end(), split) != splits.end()) return saved_files(folder / split, split);
    throw InputError(fmt::format("{}: has no split {}, only {}. Set dataset_train_split or dataset_test_split to one.",
                                 folder.string(), in_quotes(split), splits.dump()));
  }
  const Json state = read_json_object(folder / "state.json");
  Files files;
  for (const Json& shard : field(state, "_data_files")) {
    if (const Json& name = field(shard, "filename"); name.is_string()) files.push_back(folder / text_of(name));
  }
  return files;
}

/// Of "train=a.csv" and "test=b.csv", those of `split`; a pattern with no split belongs to `train`.
std::vector<std::string> patterns_of(const DatasetEntry& entry, const std::string& split) {
  std::vector<std::string> patterns;
  bool has_labels = false;
  for (const std::string& item : entry.data_files) {
    const auto end =
        std::ranges::find_if(item, [](unsigned char byte) { return std::isalnum(byte) == 0 && byte != '_'; });
    const bool is_labelled = end != item.end() && *end == '=';
    has_labels = has_labels || is_labelled;
    if ((is_labelled ? std::string(item.begin(), end) : "train") != split) continue;
    patterns.emplace_back(is_labelled ? end + 1 : item.begin(), item.end());
  }
  if (!has_labels) return entry.data_files;
  if (!patterns.empty()) return patterns;
  throw InputError(fmt::format("data_files has no split {} (it has: {}). Add {}=FILE.", in_quotes(split),
                               fmt::join(entry.data_files, ", "), split));
}

Files files_of(const DatasetEntry& entry, const std::string& split, const std::string& cache_dir) {
  const fs::path path = entry.path;
  const std::vector<std::string> patterns = patterns_of(entry, split);
  if (path.filename() == "dataset_info.json") {
    throw InputError(
        fmt::format("{}: describes data sets, and holds none. Set dataset_dir to its folder, and dataset_name "
                    "to one of its entries.",
                    entry.path));
  }
  if (!fs::is_directory(path) && (fs::exists(path) || names_files(entry.path)))
    return local_files(entry.path, cache_dir);
  if (const fs::path saved = path / entry.data_dir;
      patterns.empty() && (fs::exists(saved / "dataset_dict.json") || fs::exists(saved / "state.json"))) {
    return saved_files(saved, split);
  }
  // As in load_dataset("json", data_files=...), a format's name stands for the working directory.
  return resolve_dataset({.name = path.empty() ? "json" : entry.path,
                          .revision = entry.revision.empty() ? "main" : entry.revision,
                          .config = entry.name,
                          .data_dir = entry.data_dir,
                          .data_files = patterns,
                          .split = patterns.empty() ? split : "train",
                          .cache_dir = cache_dir});
}

void locate(DataSource& source, const std::string& cache_dir) {
  const DatasetEntry& entry = source.entry;
  for (const std::string& split : split_at('+', entry.split)) {
    const RowSlice slice = read_slice(split);
    source.parts.push_back({files_of(entry, std::string(trimmed(split.substr(0, split.find('[')))), cache_dir), slice});
  }
  const Files& first = source.parts.at(0).files;
  const bool is_sliced = entry.split.find_first_of("[+") != std::string::npos;
  const bool has_splits = !entry.path.empty() && !names_files(entry.path) && first != Files{entry.path};
  source.label = entry.path.empty() ? fmt::to_string(fmt::join(entry.data_files, ", ")) : entry.path;
  if (has_splits || is_sliced) source.label += fmt::format(" ({})", entry.split);
}

/// A shell leaves "\n" as two characters.
std::string with_line_breaks(std::string format) {
  if (format.find('\n') == std::string::npos) boost::algorithm::replace_all(format, "\\n", "\n");
  return format;
}

RowSchema schema_of(const DataSettings& options, DataSource& source) {
  RowSchema schema = std::move(source.schema);
  schema.only = source.entry.columns;
  for (const ColumnMap* columns : {&options.columns, &std::as_const(source.entry.column_map)}) {
    for (const auto& column : *columns) schema.columns[column.first] = column.second;
  }
  schema.prompt_format = with_line_breaks(options.prompt_format);
  schema.prompt_format_no_input = with_line_breaks(options.prompt_format_no_input);
  if (!schema.prompt_format.empty() && schema.prompt_format.find('{') == std::string::npos) {
    throw InputError("prompt_format has no {prompt}, so every pair would get the same prompt. Add it.");
  }
  if (options.apply_chat_template) schema.as_chat = options.apply_chat_template;
  schema.pairing = options.pairing;
  schema.min_score_gap = options.min_score_gap;
  schema.score_margin = options.score_margin;
  schema.reads_margin = is_reward(options);
  schema.takes_singles = !is_dpo(options);
  schema.needs_label = is_kto(options);
  schema.pairs_thumbs = trains_on_pairs(options);
  schema.text_column = options.dataset_text_field;
  return schema;
}

DatasetEntry main_entry(const DataOptions& options, const std::string& split) {
  return {.path = options.dataset_name,
          .name = options.dataset_config,
          .data_dir = options.data_dir,
          .data_files = options.data_files,
          .split = split,
          .revision = options.dataset_revision};
}

/// Whether a folder that is to be evaluated on holds just rows, which then count as `train`.
bool lacks_test_split(const DatasetEntry& entry) {
  if (!fs::is_directory(entry.path)) return false;
  try {
    return files_of(entry, "test", "").empty();
  } catch (const InputError&) {
    return true;
  }
}

std::vector<DatasetEntry> entries_of(const DataOptions& options, Purpose purpose) {
  const bool trains = purpose == Purpose::training || holds_out(options);
  const std::string& split = trains ? options.dataset_train_split : options.dataset_test_split;
  std::vector<DatasetEntry> entries = trains ? options.datasets : options.eval_datasets;
  for (DatasetEntry& entry : entries) {
    if (entry.split.empty()) entry.split = split;
  }
  if (!entries.empty()) return entries;
  DatasetEntry entry = main_entry(options, split);
  if (!trains && !options.eval_dataset_name.empty() && options.eval_dataset_name != options.dataset_name) {
    entry = {.path = options.eval_dataset_name, .split = split};
    if (split == "test" && lacks_test_split(entry)) entry.split = "train";
  }
  if (!trains && options.eval_dataset_name.empty() && fs::is_regular_file(entry.path) && !split.starts_with("train[")) {
    throw InputError(
        fmt::format("{}: is one file, with no split {} to evaluate on. Set eval_dataset_name or test_split_size, or "
                    "eval_strategy: no.",
                    entry.path, in_quotes(split)));
  }
  if (entry.path.empty() && entry.data_files.empty()) {
    throw InputError("dataset_name is not set. Give it a file, a folder or a name on the Hub.");
  }
  if (options.dataset_dir.empty() || entry.path.empty() || fs::exists(entry.path)) return {entry};
  for (const std::string& name : split_at(',', entry.path)) entries.emplace_back(entry).path = name;
  return entries;
}

DataSource source_of(const DataSettings& options, const DatasetEntry& entry) {
  auto described = options.dataset_dir.empty()
                       ? std::nullopt
                       : described_source(options.dataset_dir, entry.path, trains_on_pairs(options));
  DataSource source = described.value_or(DataSource{entry});
  if (entry.split != "train" && entry.split != "test") source.entry.split = entry.split;
  if (split_at('+', source.entry.split).empty()) source.entry.split = "train";
  if (entry.fraction || entry.weight || entry.count) {
    source.entry.fraction = entry.fraction;
    source.entry.weight = entry.weight;
    source.entry.count = entry.count;
    source.entry.shuffle = entry.shuffle;
  }
  return source;
}

}  // namespace

bool is_local(const DataSettings& options) {
  const auto is_here = [&](const DatasetEntry& given) {
    const DatasetEntry entry = source_of(options, given).entry;
    const bool names_format = entry.path.find('/') == std::string::npos && !entry.data_files.empty();
    return names_format || fs::exists(entry.path) || !expand(entry.path).empty();
  };
  try {
    return std::ranges::all_of(entries_of(options, Purpose::training), is_here);
  } catch (const InputError&) {
    return false;
  }
}

bool holds_out(const DataOptions& options) {
  return options.test_split_size.value_or(0) > 0 && !names_evaluation_data(options);
}

std::int64_t bytes_in(const std::vector<DataSource>& sources) {
  std::int64_t bytes = 0;
  for (const DataSource& source : sources) {
    for (const SplitPart& part : source.parts) {
      for (const fs::path& file : part.files) {
        std::error_code no_plain_file;
        const std::uintmax_t size = fs::file_size(file, no_plain_file);
        if (no_plain_file) return 0;
        bytes += static_cast<std::int64_t>(size);
      }
    }
  }
  return bytes;
}

std::vector<DataSource> find_sources(const DataSettings& options, Purpose purpose) {
  std::vector<DataSource> sources;
  try {
    for (const DatasetEntry& entry : entries_of(options, purpose)) {
      DataSource source = source_of(options, entry);
      source.schema = schema_of(options, source);
      locate(source, options.cache_dir);
      sources.push_back(std::move(source));
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError(fmt::format("{}: cannot be read ({}). Check the path and its permissions.", error.path1().string(),
                                 error.code().message()));
  }
  return sources;
}

}  // namespace dpo
