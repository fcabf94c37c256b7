// The formulas round to float32 at the same steps as Transformers does: a position multiplies any difference.
#include "src/model/rope_scaling.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace dpo {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

struct Rope {
  ConfigFile parameters;
  double theta = 0;
  double max_positions = 0;
  double trained_positions = 0;  ///< before the context was extended

  [[nodiscard]] double required(const std::string& key) const {
    const std::optional<double> value = parameters.positive(key);
    if (!value) parameters.refuse(key, "and this kind of RoPE scaling needs it. Restore the model's config.json.");
    return *value;
  }

  /// Zero stands for the default too.
  [[nodiscard]] double optional(const std::string& key, double fallback) const {
    return parameters.is_set(key) ? required(key) : fallback;
  }

  /// The reciprocal of the unscaled frequency of one of `pairs` pairs.
  [[nodiscard]] float period(std::size_t pair, std::size_t pairs) const {
    return std::pow(static_cast<float>(theta), static_cast<float>(pair) / static_cast<float>(pairs));
  }
};

void scale_linear(const Rope& rope, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope.required("factor"));
  for (float& frequency : frequencies) frequency /= factor;
}

/// Slows the long waves, keeps the short ones and blends those between.
void scale_llama3(const Rope& rope, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope.required("factor"));
  const double low = rope.required("low_freq_factor");
  const double high = rope.required("high_freq_factor");
  for (float& frequency : frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(kTurn);
    if (wavelength > rope.trained_positions / low) {
      frequency /= factor;
    } else if (wavelength >= rope.trained_positions / high) {
      const float turns = 1 / wavelength * static_cast<float>(rope.trained_positions);
      const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

double yarn_amplitude(const Rope& rope, double factor) {
  const auto growth = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  if (const auto given = rope.parameters.positive("attention_factor")) return *given;
  if (!rope.parameters.is_set("mscale") || !rope.parameters.is_set("mscale_all_dim")) return growth(1);
  return growth(rope.required("mscale")) / growth(rope.required("mscale_all_dim"));
}

/// Returns the amplitude.
float scale_yarn(const Rope& rope, std::vector<float>& frequencies) {
  const double factor = rope.parameters.positive("factor").value_or(rope.max_positions / rope.trained_positions);
  const auto pairs = static_cast<double>(frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(rope.trained_positions / (times * kTurn)) / std::log(rope.theta);
  };
  double first = pair_that_turns(rope.optional("beta_fast", 32));
  double last = pair_that_turns(rope.optional("beta_slow", 1));
  if (!rope.parameters.contains("truncate") || rope.parameters.is_set("truncate")) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const auto ramp_length = static_cast<float>(first == last ? 0.001 : last - first);
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    const float kept = 1 - std::clamp((static_cast<float>(i) - static_cast<float>(first)) / ramp_length, 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(factor) * rope.period(i, frequencies.size()));
    frequencies[i] = slowed * (1 - kept) + frequencies[i] * kept;
  }
  return static_cast<float>(yarn_amplitude(rope, factor));
}

/// LongRoPE slows each wave by a factor of its own.
void scale_each(const Rope& rope, const std::string& key, std::vector<float>& frequencies) {
  const std::vector<double> factors = rope.parameters.numbers(key);
  if (factors.size() != frequencies.size()) {
    rope.parameters.refuse(
        key, fmt::format("and must list {} numbers, one for each rotated pair. Restore the model's config.json.",
                         frequencies.size()));
  }
  for (std::size_t i = 0; i < factors.size(); ++i) {
    frequencies[i] = 1 / (static_cast<float>(factors[i]) * rope.period(i, factors.size()));
  }
}

void scale_longrope(const Rope& rope, Architecture& model) {
  const double factor = rope.parameters.positive("factor").value_or(rope.max_positions / rope.trained_positions);
  const double growth = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(rope.trained_positions));
  model.rope_amplitude = static_cast<float>(rope.parameters.positive("attention_factor").value_or(growth));
  model.second_rope = SecondRope::long_pairs;
  model.second_rope_frequencies = model.rope_frequencies;
  model.second_rope_amplitude = model.rope_amplitude;
  model.short_pair_length = static_cast<std::int64_t>(std::min(rope.trained_positions, 1e15));
  scale_each(rope, "short_factor", model.rope_frequencies);
  scale_each(rope, "long_factor", model.second_rope_frequencies);
}

std::int64_t rotated_columns(const ConfigFile& config, const ConfigFile& parameters, const Family& family,
                             std::int64_t head_width) {
  const std::string key = family.keys.rotated_share;
  const ConfigFile& owner = parameters.number(key) ? parameters : config;
  const double share = owner.positive(key).value_or(1);
  if (share != 1 && !family.rotates_in_part) {
    owner.refuse(key, "and partial rotation is not supported in this family. Use a model that rotates whole heads.");
  }
  const auto columns = share > 1 ? 0 : static_cast<std::int64_t>(static_cast<double>(head_width) * share);
  if (columns == 0 || columns % 2 != 0) {
    owner.refuse(key, fmt::format("and must leave an even part of a head's {} columns. Correct the file.", head_width));
  }
  return columns;
}

/// Sets the first frequencies; LongRoPE also sets the second.
void read_section(const ConfigFile& config, const Family& family, Rope rope, Architecture& model) {
  for (const char* key : {"full_attention", "sliding_attention", "mrope_section"}) {
    if (rope.parameters.is_set(key)) {
      rope.parameters.refuse(
          key, "and RoPE that differs by layer or axis is not supported in this family. Use a model with one RoPE.");
    }
  }
  rope.theta = rope.parameters.positive("rope_theta").value_or(rope.theta);
  const std::string trained = "original_max_position_embeddings";
  rope.trained_positions = config.positive(trained).value_or(
      family.trained_positions != 0 ? static_cast<double>(family.trained_positions)
                                    : rope.parameters.positive(trained).value_or(rope.max_positions));

  std::vector<float>& frequencies = model.rope_frequencies;
  frequencies.resize(rotated_columns(config, rope.parameters, family, model.head_width) / 2);
  for (std::size_t i = 0; i < frequencies.size(); ++i) frequencies[i] = 1 / rope.period(i, frequencies.size());
  model.rope_amplitude = 1;

  const std::string kind_key = rope.parameters.contains("rope_type") ? "rope_type" : "type";
  std::string kind = rope.parameters.text(kind_key).value_or("default");
  if (family.has_only_longrope && (kind == "su" || kind == "yarn")) kind = "longrope";
  if (kind == "linear") {
    scale_linear(rope, frequencies);
  } else if (kind == "llama3") {
    scale_llama3(rope, frequencies);
  } else if (kind == "yarn") {
    model.rope_amplitude = scale_yarn(rope, frequencies);
  } else if (kind == "longrope" && family.window_rope_theta == 0) {
    scale_longrope(rope, model);
  } else if (kind == "dynamic") {
    model.rope_valid_length = static_cast<std::int64_t>(rope.max_positions);  // beyond it, they depend on the batch
  } else if (kind != "default") {
    rope.parameters.refuse(kind_key,
                           "a kind of RoPE that is not supported in this family. Use a model with default, linear, "
                           "dynamic, llama3 or yarn.");
  }
}

bool is_usable(float value) { return std::isfinite(value) && value > 0; }

}  // namespace

void read_rope(const ConfigFile& config, const Family& family, std::int64_t max_positions, Architecture& architecture) {
  const std::string section = config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
  Rope rope{config.section(section), config.positive(family.keys.rope_theta).value_or(family.rope_theta),
            static_cast<double>(max_positions)};
  if (family.window_rope_theta != 0) {
    const ConfigFile by_layer = config.section("rope_parameters");
    const double theta = config.positive("rope_local_base_freq").value_or(family.window_rope_theta);
    read_section(config, family, {by_layer.section("sliding_attention"), theta, rope.max_positions}, architecture);
    architecture.second_rope = SecondRope::windowed_layers;
    architecture.second_rope_frequencies = architecture.rope_frequencies;
    architecture.second_rope_amplitude = architecture.rope_amplitude;

    const ConfigFile full = by_layer.section("full_attention");
    rope.theta = full.positive("rope_theta").value_or(rope.theta);
    if (section != "rope_scaling") rope.parameters = full;
  }
  read_section(config, family, rope, architecture);

  if (family.score_divisor != 0) {
    // The amplitude scales both queries and keys, so attention itself keeps its usual scale.
    const double divisor = config.positive(family.keys.score_divisor).value_or(family.score_divisor);
    const auto gain = static_cast<float>(std::pow(static_cast<double>(architecture.head_width) / divisor, 0.25));
    architecture.rope_amplitude *= gain;
    architecture.second_rope_amplitude *= gain;
  }
  if (!std::ranges::all_of(architecture.rope_frequencies, is_usable) || !is_usable(architecture.rope_amplitude) ||
      !std::ranges::all_of(architecture.second_rope_frequencies, is_usable) ||
      !is_usable(architecture.second_rope_amplitude)) {
    config.refuse(config.is_set(section) ? section : family.keys.rope_theta,
                  "which gives no usable RoPE frequencies. Restore the model's config.json.");
  }
}

}  // namespace dpo
