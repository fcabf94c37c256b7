#include "src/config/option_value.hpp"

#include <fmt/format.h>
#include <yaml-cpp/emitter.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "kernels/errors.hpp"
#include "src/config/dataset_options.hpp"
#include "src/config/json_map.hpp"
#include "src/config/scheduler_keys.hpp"
#include "src/config/words.hpp"

namespace dpo {
namespace {

template <typename... Kinds>
bool holds(const OptionSpec& spec) {
  return (std::holds_alternative<Kinds Options::*>(spec.member) || ...);
}

bool contains(const Range& range, double value) {
  return (range.excludes_low ? value > range.low : value >= range.low) &&
         (range.excludes_high ? value < range.high : value <= range.high);
}

std::string limits_text(const Range& range) {
  if (std::isinf(range.low)) return "";
  if (std::isinf(range.high)) return fmt::format(" {} {}", range.excludes_low ? "above" : "from", range.low);
  if (range.excludes_low) return fmt::format(" above {}, up to {}", range.low, range.high);
  return fmt::format(" from {} to {}{}", range.low, range.excludes_high ? "below " : "", range.high);
}

/// Other words that people use for a choice.
constexpr auto kSynonyms = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"bf16", "bfloat16"},
    {"fp16", "float16"},
    {"fp32", "float32"},
    {"torch.bfloat16", "bfloat16"},
    {"torch.float16", "float16"},
    {"torch.float32", "float32"},
    {"gpu", "cuda"},
    {"false", "no"},  // what an unquoted `no` becomes on its way through Python
    {"off", "no"},
    {"none", "no"},
    {"dpo", "sigmoid"},
    {"dpo_norm", "sigmoid_norm"},
    {"aot_pair", "aot_unpaired"},
    {"warmuplr", "deepspeed_constant"},
    {"warmupdecaylr", "deepspeed_linear"},
    {"warmupcosinelr", "deepspeed_cosine"},
});

/// Turns one setting into a value of its option's kind.
class Reader {
 public:
  Reader(const OptionSpec& spec, const Setting& setting) : spec_(spec), setting_(setting) {}

  void read(bool& value) const {
    const std::optional<bool> parsed = as_boolean(scalar());
    if (!parsed) refuse(scalar());
    value = *parsed;
  }

  void read(double& value) const { value = number(scalar()); }

  void read(std::int64_t& value) const {
    const double rounded = number(scalar());
    const std::string_view digits = trimmed(scalar());
    const auto exact = std::from_chars(digits.begin(), digits.end(), value);
    if (exact.ec == std::errc() && exact.ptr == digits.end()) return;
    if (rounded != std::floor(rounded) || std::abs(rounded) > 0x1p53) refuse(digits);  // 1e3 and 8.0 are whole
    value = static_cast<std::int64_t>(rounded);
  }

  template <typename T>
  void read(std::optional<T>& value) const {
    if (means_unset(scalar()) || lower_case(trimmed(scalar())) == "auto") {
      value.reset();
    } else {
      read(value.emplace());
    }
  }

  void read(std::string& value) const {
    const std::string_view text = scalar();
    if (const auto chosen = choice(text)) {
      value = *chosen;
    } else if (means_unset(text) || lower_case(trimmed(text)) == spec_.unset) {
      value = Options().*std::get<std::string Options::*>(spec_.member);
    } else if (!spec_.choices.empty()) {
      refuse(text);
    } else {
      // No shell sees a path in a file, or one after `--flag=`.
      const char* home = std::getenv("HOME");
      const bool at_home = spec_.is_path && text.starts_with("~/") && home != nullptr;
      value = at_home ? home + std::string(text.substr(1)) : std::string(text);
    }
  }

  void read(std::vector<std::string>& values) const {
    values = list(spec_.is_path ? Setting::Shape::map : Setting::Shape::words);
    if (values.empty()) values = Options().*std::get<std::vector<std::string> Options::*>(spec_.member);
    if (spec_.choices.empty()) return;
    for (std::string& value : values) {
      const auto chosen = choice(value);
      if (!chosen) refuse(value);
      value = *chosen;
    }
  }

  void read(std::vector<double>& values) const {
    values.clear();
    for (const std::string& item : list(Setting::Shape::words)) values.push_back(number(item));
  }

  void read(SchedulerKwargs& kwargs) const {
    kwargs = {};
    std::vector<std::string> keys;
    for (const std::string& entry : list(Setting::Shape::map)) {
      const std::size_t equals = entry.find('=');
      if (equals == std::string::npos) refuse(entry);
      const Setting inner{entry.substr(0, equals), setting_.place, {entry.substr(equals + 1)}};
      if (std::find(keys.begin(), keys.end(), inner.name) != keys.end()) {
        throw InputError(fmt::format("{}: {} has {} twice. Keep one.", setting_.place, spec_.name, inner.name));
      }
      keys.push_back(inner.name);
      read_key(kwargs, inner);
    }
  }

  void read(JsonMap& values) const { values = read_json_map(setting_); }
  void read(ColumnMap& columns) const { columns = read_column_map(setting_); }
  void read(std::vector<DatasetEntry>& entries) const { entries = read_mixture(setting_); }

 private:
  static void read_key(SchedulerKwargs& kwargs, const Setting& entry) {
    std::vector<std::string_view> names;
    for (const SchedulerNumber& key : kSchedulerNumbers) {
      const OptionSpec spec{.name = key.name, .member = static_cast<double Options::*>(nullptr), .range = key.range};
      if (key.name == entry.name) return Reader(spec, entry).read(kwargs.*key.member);
      names.push_back(key.name);
    }
    for (const SchedulerShape& key : kSchedulerShapes) {
      const OptionSpec spec{.name = key.name,
                            .member = static_cast<std::string Options::*>(nullptr),
                            .choices = {"linear", "cosine", "1-sqrt"}};
      if (key.name == entry.name) {
        const Reader reader(spec, entry);
        const auto chosen = reader.choice(reader.scalar());
        if (!chosen) reader.refuse(reader.scalar());
        kwargs.*key.member = *chosen;
        return;
      }
      names.push_back(key.name);
    }
    const auto near = nearest(entry.name, names);
    throw InputError(fmt::format("{}: lr_scheduler_kwargs has no key {}. {}", entry.place, in_quotes(entry.name),
                                 near ? fmt::format("Did you mean '{}'?", *near) : "Use " + listed(names, "or") + "."));
  }

  [[noreturn]] void refuse_as(const std::string& found, std::optional<std::string_view> near = {}) const {
    std::string remedy = "Correct it, or leave it out.";
    if (near) {
      remedy = fmt::format("Did you mean '{}'?", *near);
    } else if (find_option(spec_.name) == &spec_ && setting_.origin.empty()) {
      remedy = fmt::format("Correct it, or leave it out for the default, {}.", value_text(Options(), spec_));
    }
    throw InputError(fmt::format("{}: {} must be {}, not {}. {}", setting_.place, setting_.spelling(),
                                 accepted_values(spec_), found, remedy));
  }

  [[noreturn]] void refuse(std::string_view text) const {
    refuse_as(text.empty() ? "empty" : in_quotes(text), nearest(text, spec_.choices));
  }

  [[nodiscard]] std::string_view scalar() const {
    if (setting_.shape != Setting::Shape::words) refuse_as("a block of keys or lists");
    if (setting_.items.size() > 1) refuse_as("a list");
    return setting_.items.empty() ? std::string_view() : setting_.items.front();
  }

  [[nodiscard]] double number(std::string_view text) const {
    const std::optional<double> value = as_number(text);
    if (!value || !contains(spec_.range, *value)) refuse(text);
    return *value;
  }

  [[nodiscard]] std::optional<std::string_view> choice(std::string_view text) const {
    const std::optional<bool> is_on = is_switch(spec_) ? as_boolean(text) : std::nullopt;
    if (is_on) return *is_on ? "true" : "false";
    const std::string word = lower_case(trimmed(text));
    for (const std::string_view candidate : spec_.choices) {
      const std::pair<std::string_view, std::string_view> synonym(word, candidate);
      if (candidate == word || std::find(kSynonyms.begin(), kSynonyms.end(), synonym) != kSynonyms.end())
        return candidate;
    }
    return std::nullopt;
  }

  /// The items of a YAML list, of several words, of "a,b" or of "[a, b]".
  [[nodiscard]] std::vector<std::string> list(Setting::Shape allowed) const {
    const bool is_one = setting_.shape == Setting::Shape::words && setting_.items.size() == 1;
    const std::string_view only = is_one ? trimmed(setting_.items.front()) : "";
    const bool folded = only.starts_with('{') || (only.starts_with('[') && only.ends_with(']'));
    const Setting given = folded ? unfold(setting_) : setting_;
    if (given.shape != Setting::Shape::words && given.shape != allowed) refuse_as("a block of keys or lists");

    std::vector<std::string> words;
    for (std::string item : given.items) {
      const bool is_pattern = item.find_first_of("\\*(|{") != std::string::npos;
      if (is_pattern || spec_.is_path || spec_.has_whole_items || given.shape == Setting::Shape::map) {
        words.push_back(std::move(item));
        continue;
      }
      std::replace(item.begin(), item.end(), ',', ' ');
      boost::replace_all(item, "\u00A0", " ");
      std::istringstream stream(item);
      for (std::string word; stream >> word;) words.push_back(word);
    }
    if (words.size() == 1 && means_unset(words.front())) words.clear();
    return words;
  }

  const OptionSpec& spec_;
  const Setting& setting_;
};

// Each text_of() is empty for a value that is not set.

std::string text_of(bool value) { return value ? "true" : "false"; }
std::string text_of(std::int64_t value) { return std::to_string(value); }

std::string text_of(double value) {
  std::string text = fmt::format("{}", value);
  const std::size_t exponent = text.find('e');
  // YAML 1.1 readers take 1e-06 for a string.
  if (exponent != std::string::npos && text.find('.') == std::string::npos) text.insert(exponent, ".0");
  return text;
}

std::string text_of(const std::string& value) {
  if (value.empty()) return "";
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '/' || c == '-' || c == '.';
  };
  const bool starts_as_word = std::isalpha(static_cast<unsigned char>(value.front())) != 0 || value.front() == '/';
  if (starts_as_word && std::all_of(value.begin(), value.end(), is_plain) && !as_boolean(value).has_value())
    return value;
  YAML::Emitter emitter;
  emitter << YAML::DoubleQuoted << value;
  return emitter.c_str();
}

template <typename T>
std::string text_of(const std::optional<T>& value) {
  return value ? text_of(*value) : "";
}

template <typename T>
std::string text_of(const std::vector<T>& values) {
  std::string text;
  for (const T& value : values) text += (text.empty() ? "[" : ", ") + text_of(value);
  return text.empty() ? text : text + "]";
}

std::string text_of(const SchedulerKwargs& kwargs) {
  std::string text;
  const auto add = [&text](std::string_view name, const std::string& value) {
    if (!value.empty()) text += fmt::format("{}{}: {}", text.empty() ? "{" : ", ", name, value);
  };
  for (const SchedulerNumber& key : kSchedulerNumbers) add(key.name, text_of(kwargs.*key.member));
  for (const SchedulerShape& key : kSchedulerShapes) add(key.name, text_of(kwargs.*key.member));
  return text.empty() ? text : text + "}";
}

std::string text_of(const JsonMap& values) { return json_map_text(values); }
std::string text_of(const ColumnMap& columns) { return column_map_text(columns); }
std::string text_of(const std::vector<DatasetEntry>& entries) { return mixture_text(entries); }

}  // namespace

bool is_switch(const OptionSpec& spec) {
  return holds<bool, std::optional<bool>>(spec) || std::ranges::count(spec.choices, "true") > 0;
}

bool is_list(const OptionSpec& spec) {
  return holds<std::vector<std::string>, std::vector<double>, SchedulerKwargs, ColumnMap, JsonMap,
               std::vector<DatasetEntry>>(spec);
}

std::string accepted_values(const OptionSpec& spec) {
  const std::string limits = limits_text(spec.range);
  if (holds<bool>(spec)) return "true or false";
  if (holds<std::optional<bool>>(spec)) return fmt::format("true, false or {}", spec.unset);
  if (holds<std::int64_t>(spec)) return "a whole number" + limits;
  if (holds<std::optional<std::int64_t>>(spec)) return fmt::format("a whole number{}, or {}", limits, spec.unset);
  if (holds<double>(spec)) return "a number" + limits;
  if (holds<std::optional<double>>(spec)) return fmt::format("a number{}, or {}", limits, spec.unset);
  if (holds<std::vector<double>>(spec)) return "numbers" + limits;
  if (holds<SchedulerKwargs, ColumnMap, JsonMap>(spec)) return "key=value pairs or a map";
  if (holds<std::vector<DatasetEntry>>(spec)) return "a list of data sets";
  if (is_list(spec)) return spec.choices.empty() ? "names" : "one or more of " + listed(spec.choices, "and");
  if (!spec.choices.empty()) return listed(spec.choices, "or");
  return spec.is_path ? "a path" : "text";
}

void assign(Options& options, const OptionSpec& spec, const Setting& setting) {
  std::visit([&](auto member) { Reader(spec, setting).read(options.*member); }, spec.member);
}

std::string value_text(const Options& options, const OptionSpec& spec) {
  const auto* word = std::get_if<std::string Options::*>(&spec.member);
  if (word != nullptr && is_switch(spec)) return options.**word;  // unquoted, so that YAML has its own true and false
  std::string text = std::visit([&](auto member) { return text_of(options.*member); }, spec.member);
  if (text.empty()) text = spec.unset;
  return text;
}

}  // namespace dpo
