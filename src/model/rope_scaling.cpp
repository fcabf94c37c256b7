// The formulas round to float32 at the same steps as Transformers does: a position multiplies any difference.
#include "src/model/rope_scaling.hpp"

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

void refuse_unsupported(const ConfigFile& config, const ConfigFile& parameters) {
  for (const ConfigFile* object : {&config, &parameters}) {
    if (object->number("partial_rotary_factor").value_or(1) != 1) {
      object->refuse("partial_rotary_factor",
                     "and partial rotation is not supported. Use a model that rotates whole heads.");
    }
  }
  for (const char* key : {"full_attention", "sliding_attention", "mrope_section"}) {
    if (parameters.is_set(key)) {
      parameters.refuse(key, "and RoPE that differs by layer or axis is not supported. Use a model with one RoPE.");
    }
  }
}

}  // namespace

void read_rope(const ConfigFile& config, std::int64_t max_positions, Architecture& architecture) {
  const std::string section = config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
  Rope rope{.parameters = config.section(section), .max_positions = static_cast<double>(max_positions)};
  refuse_unsupported(config, rope.parameters);
  rope.theta = rope.parameters.positive("rope_theta").value_or(config.positive("rope_theta").value_or(10000));
  const std::string trained = "original_max_position_embeddings";
  rope.trained_positions = config.positive(trained).value_or(rope.parameters.positive(trained).value_or(max_positions));

  std::vector<float>& frequencies = architecture.rope_frequencies;
  frequencies.resize(architecture.head_width / 2);
  for (std::size_t i = 0; i < frequencies.size(); ++i) frequencies[i] = 1 / rope.period(i, frequencies.size());

  const std::string kind_key = rope.parameters.contains("rope_type") ? "rope_type" : "type";
  const std::string kind = rope.parameters.text(kind_key).value_or("default");
  if (kind == "linear") {
    scale_linear(rope, frequencies);
  } else if (kind == "llama3") {
    scale_llama3(rope, frequencies);
  } else if (kind == "yarn") {
    architecture.rope_amplitude = scale_yarn(rope, frequencies);
  } else if (kind == "dynamic") {
    architecture.rope_valid_length = max_positions;  // beyond it, the frequencies depend on the batch
  } else if (kind != "default") {
    rope.parameters.refuse(
        kind_key, "a kind of RoPE that is not supported. Use a model with default, linear, dynamic, llama3 or yarn.");
  }
  const auto is_usable = [](float value) { return std::isfinite(value) && value > 0; };
  if (!std::all_of(frequencies.begin(), frequencies.end(), is_usable) || !is_usable(architecture.rope_amplitude)) {
    config.refuse(config.is_set(section) ? section : "rope_theta",
                  "which gives no usable RoPE frequencies. Restore the model's config.json.");
  }
}

}  // namespace dpo
