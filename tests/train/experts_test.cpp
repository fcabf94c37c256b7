// What mixtures of experts add to the golden, layout and block tests.

#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "io/hdf5/file.hpp"
#include "io/weights/safetensors.hpp"
#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

const Words kOnExperts = {"--use_peft",   "--lora_r", "3", "--learning_rate", "0.01", "--lora_target_parameters",
                          "gate_up_proj", "down_proj"};

fs::path model(const std::string& name) { return golden_path("models", "families/" + name); }

std::string bytes_of(const TensorFiles& files, const std::string& name) {
  std::string bytes(files.find(name)->bytes(), '\0');
  files.read(name, 0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

class Experts : public testing::Test {
 protected:
  using Tensors = std::map<std::string, std::pair<TensorHeader, std::string>>;

  Experts() {
    const std::string rows = read_text(golden_dir() / "families/data/standard.jsonl");
    std::size_t end = 0;
    for (int row = 0; row < 4; ++row) end = rows.find('\n', end) + 1;
    scratch_.write("pairs.jsonl", rows.substr(0, end));
  }

  /// On four pairs, in the scratch folder.
  Outcome run(const std::string& command, const fs::path& folder, const Words& more, int ranks = 1) const {
    return run_program(Words{command, "--model_name_or_path", folder, "--dataset_name", "pairs.jsonl"} +
                           Words{"--device", "cpu", "--per_device_train_batch_size", "2", "--global_batch_size", "4"} +
                           more,
                       ranks, scratch_.path());
  }
  Outcome train(const std::string& output, const fs::path& folder, const Words& more = {}, int ranks = 1) const {
    return run("train", folder, Words{"--output_dir", output, "--max_steps", "2", "--export_dtype", "float32"} + more,
               ranks);
  }
  std::vector<double> scores(const fs::path& folder, const Words& more = {}) const {
    const Outcome evaluation = run("eval", folder, more + Words{"--json"});
    std::vector<double> logps;
    for (const Json& pair : evaluation.json_lines()) logps.push_back(pair.at("logp_chosen"));
    EXPECT_EQ(logps.size(), 4) << evaluation.err;
    return logps;
  }
  static auto near(const std::vector<double>& wanted) { return testing::Pointwise(testing::DoubleNear(2e-3), wanted); }

  /// A copy of a golden model, whose tensors `change` has edited.
  fs::path edited(const std::string& name, const std::function<void(Tensors&)>& change) const {
    const fs::path folder = scratch_ / name;
    fs::copy(model(name), folder);
    const TensorFiles files = TensorFiles::open_model(model(name));
    Tensors tensors;
    for (const std::string& tensor : files.names()) tensors[tensor] = {*files.find(tensor), bytes_of(files, tensor)};
    change(tensors);
    std::vector<TensorHeader> headers;
    for (const auto& [tensor, held] : tensors) headers.push_back({tensor, held.first.type, held.first.shape});
    TensorWriter writer(folder, "model", headers, 1 << 30);
    for (const auto& [tensor, held] : tensors) writer.append(std::as_bytes(std::span(held.second)));
    writer.finish();
    return folder;
  }

  Scratch scratch_;
};

TEST_F(Experts, LoadStackedOrApartAndAreExportedAsTheyCame) {
  const fs::path stacked = edited("mixtral", [](Tensors& tensors) {
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      const auto take = [&](const std::string& name) {
        return tensors.extract(layer + "block_sparse_moe." + name).mapped();
      };
      tensors[layer + "mlp.gate.weight"] = take("gate.weight");
      auto& gate_up = tensors[layer + "mlp.experts.gate_up_proj"] = {{"", DType::bfloat16, {5, 32, 64}}, ""};
      auto& down = tensors[layer + "mlp.experts.down_proj"] = {{"", DType::bfloat16, {5, 64, 16}}, ""};
      for (const std::string expert : {"0", "1", "2", "3", "4"}) {
        for (const std::string part : {".w1", ".w3", ".w2"})
          (part == ".w2" ? down : gate_up).second += take("experts." + expert + part + ".weight").second;
      }
    }
  });
  for (const auto& [output, folder] : {std::pair{"apart", model("mixtral")}, {"stacked", stacked}}) {
    ASSERT_TRUE(ended(train(output, folder), 0));
    EXPECT_EQ(TensorFiles::open_model(scratch_ / output).names(), TensorFiles::open_model(folder).names());
  }
  EXPECT_EQ(series(scratch_ / "stacked", "loss"), series(scratch_ / "apart", "loss"));
}

/// The block dequantizes a few experts at a time and never forms W + BA. A merge does each the other way.
TEST_F(Experts, InEveryFormatScoreAsTheirMergeDoes) {
  fs::copy(model("qwen3_moe"), scratch_ / "fp8");
  fs::remove(scratch_ / "fp8/model.safetensors");
  Json config = read_json_object(model("qwen3_moe") / "config.json");
  config.update({{"initializer_range", 0.2}, {"quantization_config", {{"quant_method", "fp8"}}}});
  scratch_.write("fp8/config.json", config.dump());
  const std::vector<std::pair<fs::path, Words>> formats = {
      {model("deepseek_v3"), {"--load_in_8bit"}},
      {model("granitemoe"), {"--load_in_4bit", "--use_bnb_nested_quant"}},
      {model("gpt_oss"), {"--load_in_4bit", "--bnb_4bit_quant_type", "fp4"}},
      {model("gpt_oss_mxfp4"), {}},
      {scratch_ / "fp8", {"--random_weights"}}};
  for (const auto& [folder, format] : formats) {
    const std::string output = folder.filename().string() + "-run";
    SCOPED_TRACE(output);
    ASSERT_TRUE(
        ended(train(output, folder,
                    kOnExperts + format + Words{"--zero_stage", "3", "--expert_parallel", "1", "--offload_param"}, 2),
              0));
    EXPECT_GT(std::abs(series(scratch_ / output, "rewards/margins").at(1)), 1e-3);
    ASSERT_TRUE(ended(run_program({"export", output, "--merge", "--to", output + "-merged"}, 1, scratch_.path()), 0));
    EXPECT_THAT(scores(output + "-merged"), near(scores(output)));
  }
}

/// Each token takes all experts here, so that no rounding can change its choice.
TEST_F(Experts, OnAGpuInBf16FollowTheCpu) {
  if (const std::string reason = why_not(Mode::gpu_bf16); !reason.empty()) GTEST_SKIP() << reason;
  for (const auto& [name, tuning] : {std::pair{"gpt_oss", Words{}},
                                     {"gpt_oss_mxfp4", kOnExperts},
                                     {"mixtral", kOnExperts + Words{"--load_in_4bit"}}}) {
    SCOPED_TRACE(name);
    const fs::path folder = scratch_ / name;
    fs::copy(model(name), folder);
    Json config = read_json_object(folder / "config.json");
    config.update({{"num_experts_per_tok", config.at("num_local_experts")}, {"router_aux_loss_coef", 0}});
    scratch_.write(std::string(name) + "/config.json", config.dump());
    const auto grad_norm = [&, more = tuning](Mode mode) {
      const fs::path output = folder.string() + (mode == Mode::cpu ? "-cpu" : "-gpu");
      const Words command = {"train", "--model_name_or_path", folder, "--dataset_name", "pairs.jsonl", "--output_dir",
                             output,  "--max_steps",          "1"};
      EXPECT_TRUE(ended(run_program(command + more + options_for(mode), 1, scratch_.path()), 0));
      EXPECT_NEAR(series(output, "loss").at(0), std::log(2), 1e-6);
      return series(output, "grad_norm").at(0);
    };
    EXPECT_NEAR(grad_norm(Mode::gpu_bf16) / grad_norm(Mode::cpu), 1, 0.03);
  }
}

TEST_F(Experts, AnAdapterOnThemStacksWithASecond) {
  const fs::path first = scratch_ / "first";
  ASSERT_TRUE(ended(train("first", model("mixtral"),
                          {"--use_peft", "--lora_target_modules", "w2", "gate", "--learning_rate", "0.01"}),
                    0));
  ASSERT_TRUE(ended(train("second", first, kOnExperts), 0));
  ASSERT_TRUE(ended(run_program({"export", "second", "--to", "both"}, 1, scratch_.path()), 0));
  EXPECT_THAT(scores(model("mixtral"), {"--adapter_name_or_path", "both"}), near(scores("second")));
}

TEST_F(Experts, AllLinearIsWhatPeftMakesOfIt) {
  for (const std::string name : {"qwen3_moe", "deepseek_v3", "qwen3_5_moe", "gemma4_moe"}) {
    ASSERT_TRUE(
        ended(train(name, model(name), {"--use_peft", "--lora_r", "2", "--lora_target_modules", "all-linear"}), 0));
    const auto shapes = [](const fs::path& folder) {
      const TensorFiles files = TensorFiles::open_adapter(folder);
      std::map<std::string, std::vector<std::int64_t>> all;
      for (const std::string& tensor : files.names()) {
        if (tensor.find(".vis") == std::string::npos && tensor.find("_vision") == std::string::npos)
          all[tensor] = files.find(tensor)->shape;
      }
      return all;
    };
    EXPECT_EQ(shapes(scratch_ / name), shapes(golden_path("cases", "families/lora-" + name) / "adapter")) << name;
  }
}

TEST_F(Experts, TakeNoDropoutByDefault) {
  ASSERT_TRUE(
      ended(train("run", model("qwen3_moe"), kOnExperts + Words{"--objective", "sft"}), 0, "this run has none"));
  EXPECT_EQ(read_json_object(scratch_ / "run/adapter_config.json").at("lora_dropout"), 0);
}

TEST_F(Experts, StayInMxfp4UnlessAMergedAdapterChangesThem) {
  const auto weight_bytes = [&](const fs::path& folder) {
    return run("plan", folder, kOnExperts + Words{"--json"}).json_lines().at(0).at("parts").at("weights").get<double>();
  };
  double fewer = 0;
  for (const Words& targets : {Words{"--lora_target_modules", "q_proj"},
                               {"--lora_target_parameters", "down_proj"},
                               {"--lora_target_parameters", "gate_up_proj", "down_proj"}}) {
    const std::string first = "first-" + std::to_string(std::lround(fewer)), second = first + "-second";
    SCOPED_TRACE(targets.at(1));
    ASSERT_TRUE(
        ended(train(first, model("gpt_oss_mxfp4"), targets + Words{"--use_peft", "--learning_rate", "0.01"}), 0));
    const Outcome outcome = train(second, first, kOnExperts + Words{"--zero_stage", "3"}, 2);
    ASSERT_TRUE(ended(outcome, 0));
    const bool stay = targets.at(1) == "q_proj";
    EXPECT_EQ(outcome.err.find("no longer quantized") == std::string::npos, stay);
    EXPECT_EQ(weight_bytes(first) == weight_bytes(model("gpt_oss_mxfp4")), stay);
    EXPECT_GT(weight_bytes(first), fewer);
    fewer = weight_bytes(first);

    std::vector<double> references;
    for (const Json& pair : run("eval", second, {"--json"}).json_lines())
      references.push_back(pair.at("ref_logp_chosen"));
    EXPECT_THAT(references, near(scores(first)));
    ASSERT_TRUE(ended(run_program({"export", second, "--merge", "--to", second + "-merged"}, 1, scratch_.path()), 0));
    EXPECT_THAT(scores(second + "-merged"), near(scores(second)));
  }
}

TEST_F(Experts, ARunScoresAlikeUnderAnotherObjective) {
  ASSERT_TRUE(ended(train("run", model("qwen3_moe"), kOnExperts + Words{"--objective", "sft", "--load_in_4bit"}), 0));
  std::vector<double> own;
  for (const Json& row : run("eval", "run", {"--json"}).json_lines()) own.push_back(row.at("logp"));
  EXPECT_THAT(scores("run", {"--objective", "dpo"}), near(own));
}

TEST_F(Experts, ARunTakesAnotherReferenceButKeepsItsPolicy) {
  ASSERT_TRUE(ended(train("other", model("qwen3_moe"), {"--learning_rate", "0.01"}), 0));
  for (const char* objective : {"sft", "dpo"}) {
    ASSERT_TRUE(ended(train(objective, model("qwen3_moe"), kOnExperts + Words{"--objective", objective}), 0));
    const Words flags = {"--objective", "dpo", "--ref_model_name_or_path", "other", "--load_in_4bit", "--json"};
    const Outcome outcome = run("eval", objective, flags);
    ASSERT_TRUE(ended(outcome, 0, "load_in_4bit has no effect"));
    std::vector<double> references;
    for (const Json& pair : outcome.json_lines()) references.push_back(pair.at("ref_logp_chosen"));
    EXPECT_THAT(references, near(scores("other")));
  }
}

TEST_F(Experts, ARunScoresAsItsExportUnderAnotherLoss) {
  const auto loss = [&](const char* folder, const Words& flags) {
    const Outcome outcome = run("eval", folder, flags);
    EXPECT_TRUE(ended(outcome, 0));
    return std::stod(outcome.out.substr(outcome.out.find("\nloss ") + 6));
  };
  for (const auto& [trained, asked] :
       std::vector<std::pair<Words, Words>>{{{"--loss_type", "simpo"}, {"--loss_type", "sigmoid"}},
                                            {{"--objective", "sft"}, {"--loss_type", "ipo"}},
                                            {{}, {"--loss_type", "orpo", "--router_aux_loss_coef", "0.5"}}}) {
    ASSERT_TRUE(ended(train("run", model("qwen3_moe"), kOnExperts + trained + Words{"--overwrite_output_dir"}), 0));
    ASSERT_TRUE(ended(run_program({"export", "run", "--to", "exported"}, 1, scratch_.path()), 0));
    EXPECT_NEAR(loss("run", asked), loss("exported", asked + Words{"--ref_model_name_or_path", model("qwen3_moe")}),
                1e-3)
        << asked[1];
  }
  EXPECT_TRUE(ended(run("eval", "run", {"--objective", "reward"}), 0, "its scores mean nothing"));
}

TEST_F(Experts, KtoScoresARunInGroupsOfItsOwn) {
  const Words alone = {"--objective", "sft", "--per_device_train_batch_size", "1", "--learning_rate", "0.01"};
  ASSERT_TRUE(ended(train("run", model("qwen3_moe"), alone), 0));
  const auto figures = [&](const Words& more) {
    return run_program(Words{"eval", "--model_name_or_path", "run", "--objective", "kto"} + more, 1, scratch_.path())
        .out;
  };
  EXPECT_THAT(figures({}), testing::HasSubstr("kl"));
  EXPECT_EQ(figures({}), figures({"--per_device_train_batch_size", "8"}));
}

TEST_F(Experts, AMergedAdapterOnMxfp4IsQuantizedWhenAsked) {
  ASSERT_TRUE(ended(train("first", model("gpt_oss_mxfp4"), {"--use_peft", "--lora_target_modules", "q_proj"}), 0));
  const Outcome second = train("second", "first", kOnExperts + Words{"--load_in_4bit"});
  ASSERT_TRUE(ended(second, 0));
  EXPECT_THAT(second.err, testing::Not(testing::HasSubstr("already quantized")));
  EXPECT_TRUE(
      ended(run_program({"export", "second", "--merge", "--original_base", "--to", "merged"}, 1, scratch_.path()), 0));
}

TEST_F(Experts, RefuseWhatPeftDoes) {
  const std::vector<std::pair<Words, std::string>> cases = {
      {{"--lora_target_modules", "q_proj", "gate_proj"}, "Name both, or neither"},
      {{"--lora_target_parameters", "w1"}, "Choose among experts.down_proj, experts.gate_up_proj, gate.weight"},
      {{"--lora_target_modules", "all-linear", "--objective", "sft", "--lora_dropout", "0.1"}, "takes no dropout"},
      {{"--lora_target_modules", "all-linear", "--use_dora"}, "take plain LoRA"},
      {{"--lora_modules_to_save", "gate"}, "a whole copy"}};
  for (const auto& [options, message] : cases)
    EXPECT_TRUE(ended(train("run", model("qwen3_moe"), options + Words{"--use_peft"}), 2, message));
}

TEST_F(Experts, ARouterLossThatIsHeavyOrAbsentGetsANote) {
  EXPECT_TRUE(ended(train("heavy", model("gpt_oss")), 0, "outweighs"));
  EXPECT_TRUE(ended(train("absent", model("glm4_moe"), {"--router_aux_loss_coef", "0.1"}), 0, "no balancing loss"));
  EXPECT_NEAR(series(scratch_ / "absent", "loss").at(0), std::log(2), 1e-6);
}

TEST_F(Experts, TheReportFindsACollapsedRouter) {
  // Among equal scores the first experts win.
  const fs::path collapsed = edited("mixtral", [](Tensors& tensors) {
    std::ranges::fill(tensors.at("model.layers.1.block_sparse_moe.gate.weight").second, '\0');
  });
  for (const auto& [output, folder] : {std::pair{"sound", model("mixtral")}, {"collapsed", collapsed}})
    ASSERT_TRUE(ended(train(output, folder, {"--use_peft"}, 2), 0));
  const auto report = [&](const char* output) { return run_program({"report", output}, 1, scratch_.path()).out; };
  EXPECT_THAT(report("sound"), Not(HasSubstr("router has collapsed")));
  EXPECT_THAT(report("collapsed"), testing::AllOf(HasSubstr("router has collapsed"), HasSubstr("layer 1")));

  const auto load = [&](const char* expert) {
    return read_series(scratch_ / "collapsed/metrics.h5", std::string("/expert_load/expert_") + expert).back();
  };
  EXPECT_EQ(load("000"), 0.5);
  EXPECT_EQ(load("004"), 0);
}

}  // namespace
}  // namespace dpo::test
