#include "src/cluster/job_template.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <sstream>

#include "io/files.hpp"
#include "kernels/errors.hpp"
#include "src/config/option_table.hpp"
#include "src/config/option_value.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

bool is_plain(unsigned char letter) {
  return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
}

/// One word to the shell, whatever it holds.
std::string as_word(std::string_view text) {
  if (!text.empty() && std::ranges::all_of(text, [](char letter) { return is_plain(letter) || letter == '/'; }))
    return std::string(text);
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return word + "'";
}

/// Schedulers do not read their directives as the shell would, so quoting could not keep other letters text.
Lines name_if_set(std::string_view option, const std::string& name) {
  if (name.empty()) return {};
  const auto is_allowed = [](char letter) {
    return is_plain(letter) || std::string_view("@,+:/").find(letter) != std::string_view::npos;
  };
  if (std::ranges::all_of(name, is_allowed)) return {name};
  throw InputError(fmt::format("{}: {} is not a plain name. Correct it, or write its line yourself under directives.",
                               option, in_quotes(name)));
}

Lines directives(const JobOptions& options, bool is_slurm) {
  const std::string_view prefix = is_slurm ? "#SBATCH" : "#PBS";
  Lines lines;
  for (const std::string& given : options.directives) {
    std::string_view text = trimmed(given);
    if (text.starts_with(prefix)) text = trimmed(text.substr(prefix.size()));
    const bool lacks_dashes = !text.starts_with('-');
    if (text.empty() || text.starts_with('#') || text.find_first_of("\r\n") != std::string_view::npos ||
        (lacks_dashes && !is_slurm)) {
      throw InputError(fmt::format("directives: {} is not one line of {} options. Write each as in {}.",
                                   in_quotes(given), is_slurm ? "sbatch" : "qsub", is_slurm ? "qos=high" : "'-m ae'"));
    }
    lines.push_back(fmt::format("{}{}", lacks_dashes ? "--" : "", text));
  }
  return lines;
}

std::string job_name(const OutputOptions& options) {
  constexpr std::size_t kLongest = 60;
  std::string name = (fs::absolute(options.output_dir) / "").lexically_normal().parent_path().filename();
  std::ranges::replace_if(
      name, [](char letter) { return !is_plain(letter); }, '_');
  return "dpo-" + name.substr(0, kLongest);
}

Lines flags_of(const Options& options) {
  const Options defaults;
  Lines flags;
  for (const OptionGroup& group : option_groups()) {
    if (!group.only_for.empty()) continue;
    for (const OptionSpec& spec : group.options) {
      std::string value = value_text(options, spec);
      if (spec.name == "output_dir" || value == value_text(defaults, spec)) continue;
      if (const auto* text = std::get_if<std::string Options::*>(&spec.member)) value = options.**text;
      flags.push_back(fmt::format("--{}={}", spec.name, as_word(value)));
    }
  }
  return flags;
}

}  // namespace

std::string read_template(const std::string& file, bool is_array) {
  std::string text = read_text(file);
  const auto has = [&](const char* field) { return text.find(field) != std::string::npos; };
  if (!is_array || (has("__ARRAY__") && has("__TASKS__"))) return text;
  throw InputError(fmt::format(
      "{}: a sweep needs the fields __ARRAY__ and __TASKS__. Copy their lines from the template in jobs/.", file));
}

Lines lines_of(std::string_view text) {
  Lines lines;
  std::istringstream stream{std::string(text)};
  for (std::string line; std::getline(stream, line);) {
    if (line.ends_with('\r')) line.pop_back();
    lines.push_back(std::move(line));
  }
  return lines;
}

Lines filled(std::string_view line, const Fields& fields) {
  for (std::size_t start = line.find("__"); start != std::string_view::npos; start = line.find("__", start + 1)) {
    const std::size_t end = line.find("__", start + 2);
    if (end == std::string_view::npos) break;
    const auto field = fields.find(line.substr(start + 2, end - start - 2));
    if (field == fields.end()) continue;
    const Lines rests = filled(line.substr(end + 2), fields);
    Lines lines;
    for (const std::string& value : field->second) {
      for (const std::string& rest : rests) lines.push_back(fmt::format("{}{}{}", line.substr(0, start), value, rest));
    }
    return lines;
  }
  return {std::string(line)};
}

Fields fields_as_given(const Options& options, bool is_slurm) {
  return {
      {"NAME", {job_name(options)}},
      {"ACCOUNT", name_if_set("account", options.account)},
      {"PARTITION", name_if_set("partition", options.partition)},
      {"DIRECTIVES", directives(options, is_slurm)},
      {"WORKING_DIR", {as_word(fs::current_path().string())}},
      {"SETUP", options.setup.empty() ? Lines() : lines_of(read_text(options.setup))},
      {"PROGRAM", {as_word(fs::read_symlink("/proc/self/exe").string())}},
      {"OUTPUT_DIR", {as_word(options.output_dir)}},
  };
}

Fields fields_of_runs(std::span<const Options> runs, bool is_array, bool is_slurm) {
  std::vector<Lines> flags;
  for (const Options& run : runs) flags.push_back(flags_of(run));
  const auto is_shared = [&](const std::string& flag) {
    return std::ranges::all_of(flags, [&](const Lines& own) { return std::ranges::count(own, flag) > 0; });
  };
  Fields fields = {{"OPTIONS", {}}, {"ARRAY", {}}, {"TASKS", {}}};
  std::ranges::copy_if(flags.front(), std::back_inserter(fields["OPTIONS"]), is_shared);
  if (!is_array) return fields;

  fields["ARRAY"] = {!is_slurm && runs.size() == 1 ? "0-1:2"
                                                   : fmt::format("0-{}", runs.size() - 1)};  // PBS wants two ends
  Lines& tasks = fields["TASKS"];
  tasks.push_back(fmt::format("case ${} in", is_slurm ? "SLURM_ARRAY_TASK_ID" : "PBS_ARRAY_INDEX"));
  for (std::size_t task = 0; task < runs.size(); ++task) {
    Lines own;
    std::ranges::remove_copy_if(flags[task], std::back_inserter(own), is_shared);
    tasks.push_back(
        fmt::format("  {}) output_dir={} options+=({}) ;;", task, as_word(runs[task].output_dir), fmt::join(own, " ")));
  }
  tasks.insert(
      tasks.end(),
      {R"(  *) echo "job: this is no task of the sweep. Submit the script as it is." >&2 && exit 2 ;;)", "esac"});
  return fields;
}

}  // namespace dpo
