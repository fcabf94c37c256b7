#include "src/config/settings.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "kernels/errors.hpp"
#include "src/config/foreign_keys.hpp"
#include "src/config/option_table.hpp"
#include "src/config/option_value.hpp"
#include "src/config/words.hpp"

namespace dpo {

std::string canonical_name(std::string name) {
  std::replace(name.begin(), name.end(), '-', '_');
  const OptionSpec* spec = find_option(name);
  return spec != nullptr ? std::string(spec->name) : name;
}

void refuse_unknown(const Setting& setting, std::vector<std::string_view> names) {
  const bool is_flag = setting.place == kCommandLine;
  if (is_flag) names.insert(names.end(), {"config", "help", "version"});
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) names.push_back(spec.name);
  }
  for (const std::string_view name : foreign_key_names()) names.push_back(name);

  const std::string dashes = is_flag ? "--" : "";
  std::string remedy = "Remove it; dpo_hpc --help lists the options.";
  if (setting.name.find_first_of(":=") != std::string::npos) {
    remedy = is_flag ? "Write --name value." : "Write 'name: value', with a space after the colon.";
  } else if (setting.shape != Setting::Shape::words && !setting.name.ends_with("kwargs")) {
    remedy = "Options have no sections: write each at the start of its own line.";
  } else if (const auto near = nearest(setting.name, names)) {
    remedy = fmt::format("Did you mean '{}{}'?", dashes, *near);
  }
  throw InputError(fmt::format("{}: unknown option {}. {}", setting.place, in_quotes(dashes + setting.name), remedy));
}

Applied apply_settings(Options defaults, const std::vector<Setting>& settings) {
  std::map<std::string_view, const Setting*> last;
  for (const Setting& setting : settings) last[setting.name] = &setting;

  Applied applied{std::move(defaults)};
  for (const Setting& setting : settings) {
    if (last[setting.name] != &setting) continue;
    if (const OptionSpec* spec = find_option(setting.name)) {
      assign(applied.options, *spec, setting);
      if (!setting.is_assumed) applied.places[setting.name] = setting.place;
    } else if (accept_foreign_key(setting)) {
      applied.ignored.push_back(setting.name);
    } else {
      refuse_unknown(setting);
    }
  }
  return applied;
}

}  // namespace dpo
