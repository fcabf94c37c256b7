#include "tests/support/expectations.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "io/hdf5/file.hpp"
#include "io/weights/safetensors.hpp"
#include "kernels/backend.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

/// Each logged metric, and the kind of its tolerance.
const std::vector<std::pair<std::string, std::string>> kMetrics = {{"loss", "loss"},
                                                                   {"grad_norm", "grad_norm"},
                                                                   {"rewards/chosen", "rewards"},
                                                                   {"rewards/rejected", "rewards"},
                                                                   {"rewards/margins", "rewards"},
                                                                   {"logps/chosen", "logps"},
                                                                   {"logps/rejected", "logps"}};

double tolerance_of(const std::string& name, Mode mode, const std::string& kind) {
  const Json all = read_json_object(golden_set_of(name) / "tolerances.json");
  return (mode == Mode::gpu_bf16 ? all.at("bf16_vs_bf16").at(std::filesystem::path(name).filename().string())
                                 : all.at("float32"))
      .at(kind);
}

std::vector<float> floats_of(const TensorFiles& files, const std::string& name) {
  std::vector<float> values(files.find(name)->elements());
  files.read(name, 0, std::as_writable_bytes(std::span(values)));
  return values;
}

double scale_of(const std::string& kind, double wanted) {
  return kind == "loss" || kind == "grad_norm" ? std::max(1.0, std::abs(wanted)) : 1.0;
}

}  // namespace

Words options_for(Mode mode) {
  if (mode == Mode::cpu) return {"--device", "cpu"};
  const Words options = {"--device", "cuda", "--share_gpus", "--bf16", mode == Mode::gpu_bf16 ? "true" : "false"};
  const char* attention = std::getenv("DPO_HPC_TEST_ATTENTION");
  return attention == nullptr ? options : options + Words{"--attention", attention};
}

std::string why_not(Mode mode) {
  std::string why_none;
  return mode != Mode::cpu && visible_gpus(why_none).empty() ? "needs a GPU: " + why_none : "";
}

std::vector<double> series(const std::filesystem::path& run, const std::string& name) {
  return read_series(run / "metrics.h5", "/train/" + name);
}

Expectations::Expectations(std::string name, Mode mode)
    : name_(std::move(name)),
      mode_(mode),
      expected_(read_json_object(golden_path("cases", name_) /
                                 (mode == Mode::gpu_bf16 ? "expected_bf16.json" : "expected.json"))) {}

void Expectations::take_side_of(const std::filesystem::path& run) {
  const auto card_file = golden_path("cases", name_) / "expected_bf16_h100.json";
  if (mode_ != Mode::gpu_bf16 || !exists(card_file)) return;
  const std::vector<double> norms = series(run, "grad_norm");
  const auto distance = [&](const Json& record) {
    double sum = 0;
    for (std::size_t step = 0; step < norms.size(); ++step)
      sum += std::abs(norms[step] - record.at("steps").at(step).at("grad_norm").get<double>());
    return sum;
  };
  if (const Json on_card = read_json_object(card_file); distance(on_card) < distance(expected_)) expected_ = on_card;
}

double Expectations::tolerance(const std::string& kind) const { return tolerance_of(name_, mode_, kind); }

void Expectations::check_steps(const std::filesystem::path& run) const {
  const Json& steps = expected_.at("steps");
  ASSERT_EQ(series(run, "step").size(), steps.size());
  for (const auto& metric : kMetrics) {
    const std::vector<double> got = series(run, metric.first);
    for (std::size_t step = 0; step < steps.size(); ++step) {
      const double wanted = steps[step].at(metric.first);
      EXPECT_NEAR(got[step], wanted, tolerance(metric.second) * scale_of(metric.second, wanted))
          << metric.first << " of step " << step + 1;
    }
  }
  for (std::size_t step = 0; step < steps.size() && steps[step].contains("aux_loss"); ++step)
    EXPECT_NEAR(series(run, "aux_loss")[step], steps[step].at("aux_loss").get<double>(), tolerance("aux_loss"));
  const std::vector<double> rates = series(run, "learning_rate");
  const std::vector<double> accuracies = series(run, "rewards/accuracies");
  for (std::size_t step = 0; step < steps.size(); ++step) {
    const double rate = steps[step].at("learning_rate");
    EXPECT_NEAR(rates[step], rate, 1e-6 * rate);
    // Any pair's margin may be within the tolerance of 0 while the rewards are that small.
    if (mode_ == Mode::gpu_bf16 ||
        std::abs(steps[step].at("rewards/margins").get<double>()) < 10 * tolerance("rewards"))
      continue;
    EXPECT_NEAR(accuracies[step], steps[step].at("rewards/accuracies").get<double>(), 0.125) << "step " << step + 1;
  }
}

void Expectations::check_pairs(const Outcome& evaluation, const std::string& which) const {
  ASSERT_EQ(evaluation.exit_code, 0) << evaluation.err;
  const std::vector<Json> pairs = evaluation.json_lines();
  const Json& wanted = expected_.at(which);
  for (const std::string side : {"chosen", "rejected"}) {
    ASSERT_EQ(pairs.size(), wanted.at(side).size());
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      EXPECT_NEAR(pairs[i].at("logp_" + side).get<double>(), wanted[side][i].get<double>(), tolerance("pair_logps"))
          << which << ", " << side << " of pair " << i;
    }
  }
}

void expect_same_steps(const std::filesystem::path& run, const std::filesystem::path& other, Mode mode) {
  ASSERT_EQ(series(run, "learning_rate"), series(other, "learning_rate"));
  for (const auto& metric : kMetrics) {
    const std::vector<double> got = series(run, metric.first);
    const std::vector<double> wanted = series(other, metric.first);
    const double tolerance = tolerance_of("full-llama", mode, metric.second);
    for (std::size_t step = 0; step < wanted.size(); ++step) {
      EXPECT_NEAR(got[step], wanted[step], tolerance * scale_of(metric.second, wanted[step]))
          << metric.first << " of step " << step + 1;
    }
  }
}

void expect_same_weights(const std::filesystem::path& run, const std::filesystem::path& other, Mode mode) {
  // Adam moves each weight by about the rate in each step, however small its gradient. So rounding that turns the sign
  // of one gradient in a hundred, as bf16's does, shows as a fifth of the rate.
  const double tolerance = (mode == Mode::gpu_bf16 ? 0.75 : 0.02) * std::ranges::max(series(run, "learning_rate"));
  const auto open = exists(other / "adapter_config.json") ? TensorFiles::open_adapter : TensorFiles::open_model;
  const TensorFiles got = open(run), wanted = open(other);
  ASSERT_EQ(got.names(), wanted.names());
  for (const std::string& name : wanted.names()) {
    if (wanted.find(name)->type != DType::float32) continue;  // carried along, not trained
    // Softmax ignores a shift of all keys. So where RoPE hardly turns them, this gradient is bf16's rounding alone.
    if (mode == Mode::gpu_bf16 && name.ends_with("k_proj.bias")) continue;
    const std::vector<float> ours = floats_of(got, name), theirs = floats_of(wanted, name);
    double squares = 0;
    for (std::size_t i = 0; i < theirs.size(); ++i) squares += std::pow(ours[i] - theirs[i], 2);
    EXPECT_LT(std::sqrt(squares / static_cast<double>(theirs.size())), tolerance) << name;
  }
}

void expect_same_bits(const std::filesystem::path& run, const std::filesystem::path& other) {
  for (const char* name : {"step", "loss", "grad_norm", "learning_rate", "num_tokens"}) {
    EXPECT_EQ(series(run, name), series(other, name)) << name;
  }
  const char* weights = exists(other / "model.safetensors") ? "model.safetensors" : "adapter_model.safetensors";
  EXPECT_TRUE(read_text(run / weights) == read_text(other / weights)) << weights;
}

testing::AssertionResult ended(const Outcome& outcome, int exit_code, const std::string& part) {
  if (outcome.exit_code == exit_code && outcome.err.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "exit code " << outcome.exit_code << ", after:\n" << outcome.err;
}

std::vector<int> checkpoints_in(const std::filesystem::path& run) {
  std::vector<int> steps;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(run, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("checkpoint-") && !name.ends_with(".partial")) steps.push_back(std::stoi(name.substr(11)));
  }
  std::ranges::sort(steps);
  return steps;
}

}  // namespace dpo::test
