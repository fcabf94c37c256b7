// Checkpoints as they are published: with towers, in FP8, partly quantized, or damaged. Through the real program.

#include <gtest/gtest.h>

#include <boost/algorithm/string/erase.hpp>
#include <cmath>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "io/weights/safetensors.hpp"
#include "kernels/math/fp8.hpp"
#include "kernels/math/numbers.hpp"
#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

namespace fs = std::filesystem;

struct Stored {
  std::string type;  ///< as safetensors spells it
  std::vector<std::int64_t> shape;
  std::string bytes;

  bool operator==(const Stored&) const = default;

  template <typename T>
  static Stored of(const std::string& type, const std::vector<std::int64_t>& shape, const std::vector<T>& values) {
    return {type, shape, std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T))};
  }
  [[nodiscard]] std::vector<float> floats() const {
    std::vector<float> values(bytes.size() / (type == "F32" ? 4 : 2));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = type == "F32" ? reinterpret_cast<const float*>(bytes.data())[i]
                                : math::widen(reinterpret_cast<const math::BFloat16*>(bytes.data())[i]);
    }
    return values;
  }
};
using Tensors = std::map<std::string, Stored>;  // by their names on disk

bool is_adapter(const fs::path& folder) { return exists(folder / "adapter_config.json"); }

Tensors tensors_in(const fs::path& folder) {
  const TensorFiles files = is_adapter(folder) ? TensorFiles::open_adapter(folder) : TensorFiles::open_model(folder);
  Tensors tensors;
  for (const std::string& name : files.names()) {
    const TensorHeader header = files.as_stored(name);
    Stored& stored = tensors[header.name] = {header.copied_type, header.shape, std::string(header.bytes(), '\0')};
    files.read(name, 0, std::as_writable_bytes(std::span(stored.bytes)));
  }
  return tensors;
}

const Words kLora = {"--use_peft", "--lora_target_modules", "all-linear"};

class Published : public testing::Test {
 protected:
  /// A copy of the model or adapter `original`, with these tensors and `settings` merged into its own.
  [[nodiscard]] std::string changed(const fs::path& original, const std::string& name, const Tensors& tensors,
                                    const Json& settings = Json::object()) const {
    const fs::path folder = scratch_ / name;
    fs::copy(original, folder);
    std::vector<TensorHeader> headers;
    for (const auto& [key, stored] : tensors)
      headers.push_back({key, DType::uint8, stored.shape, stored.type, std::ssize(stored.bytes)});
    TensorWriter writer(folder, is_adapter(folder) ? "adapter_model" : "model", headers, 1 << 30);
    for (const auto& [key, stored] : tensors) writer.append(std::as_bytes(std::span(stored.bytes)));
    writer.finish();
    const std::string file = name + (is_adapter(folder) ? "/adapter_config.json" : "/config.json");
    Json config = read_json_object(scratch_ / file);
    config.merge_patch(settings);
    scratch_.write(file, config.dump());
    return folder;
  }

  [[nodiscard]] Outcome train(const std::string& run, const std::string& model, const Words& more = {},
                              int ranks = 1) const {
    const Words common = {"--model_name_or_path", model, "--output_dir", scratch_ / run, "--max_steps", "2"};
    return run_case("full-llama", common + more, ranks);
  }

  [[nodiscard]] Outcome exported(const std::string& from, const std::string& to, const Words& more = {}) const {
    return run_program(Words{"export", scratch_ / from, "--to", scratch_ / to} + more, 1, golden_dir());
  }

  Scratch scratch_;
};

class Multimodal : public Published, public testing::WithParamInterface<std::string> {};

TEST_P(Multimodal, EveryWholeModelCarriesTheUnusedTensors) {
  const fs::path original = golden_path("models", "families/" + GetParam());
  Tensors start = tensors_in(original);
  start["vision_tower.position_ids"] = Stored::of("I64", {3}, std::vector<std::int64_t>{0, 1, 2});
  const std::string model = changed(original, "model", start);
  scratch_.write("model/preprocessor_config.json", "{}");
  ASSERT_TRUE(ended(train("full", model, {"--save_steps", "1", "--export_dtype", "bfloat16"}, 2), 0));
  ASSERT_TRUE(ended(train("lora", model, kLora), 0));
  ASSERT_TRUE(ended(exported("full", "again", {"--export_dtype", "float16"}), 0));
  ASSERT_TRUE(ended(exported("full/checkpoint-1", "early"), 0));
  ASSERT_TRUE(ended(exported("lora", "merged", {"--merge"}), 0));
  for (const char* result : {"full", "again", "early", "merged"}) {
    SCOPED_TRACE(result);
    const Tensors written = tensors_in(scratch_ / result);
    EXPECT_EQ(written.size(), start.size());
    EXPECT_TRUE(exists(scratch_ / result / "preprocessor_config.json"));
    for (const auto& [name, stored] : start) {
      ASSERT_TRUE(written.contains(name)) << name;
      const bool is_trained = name.find("language_model") != std::string::npos || name.starts_with("lm_head");
      EXPECT_TRUE(is_trained || written.at(name) == stored) << name;
      EXPECT_TRUE(stored.type != "F32" || written.at(name).type == "F32") << name;
    }
  }
  fs::rename(model, scratch_ / "moved");
  EXPECT_TRUE(ended(exported("full/checkpoint-1", "late"), 2, "--model_name_or_path"));
  EXPECT_TRUE(ended(exported("full/checkpoint-1", "late", {"--model_name_or_path", scratch_ / "moved"}), 0));
}

INSTANTIATE_TEST_SUITE_P(Families, Multimodal, testing::Values("mistral3", "qwen3_5", "gemma4_e"));

TEST_F(Published, AnAdapterOfTheDecoderAloneLoadsOnItsMultimodalClass) {
  const fs::path model = golden_path("models", "families/qwen3_5"), own = scratch_ / "own";
  ASSERT_TRUE(ended(train("own", model, kLora), 0));
  EXPECT_NE(read_text(own / "README.md").find("AutoModelForImageTextToText"), std::string::npos);
  const auto alone = [](const std::string& name) { return boost::erase_first_copy(name, "language_model."); };
  Tensors tensors;
  for (const auto& [name, stored] : tensors_in(own)) tensors[alone(name)] = stored;
  Words targets = read_json_object(own / "adapter_config.json").at("target_modules");
  const std::string stronger = targets.front();
  std::ranges::transform(targets, targets.begin(), alone);
  const std::string same = changed(own, "same", tensors_in(own), {{"alpha_pattern", {{stronger, 4096}}}});
  const std::string other =
      changed(own, "other", tensors, {{"target_modules", targets}, {"alpha_pattern", {{alone(stronger), 4096}}}});
  ASSERT_TRUE(ended(train("a", model, {"--adapter_name_or_path", same}), 0));
  ASSERT_TRUE(ended(train("b", model, {"--adapter_name_or_path", other}), 0));
  expect_same_steps(scratch_ / "a", scratch_ / "b");
}

TEST_F(Published, AnExportTakesNoPlaceThatItsRunNeeds) {
  ASSERT_TRUE(ended(train("first", "models/llama"), 0));
  ASSERT_TRUE(ended(exported("first", "model"), 0));
  ASSERT_TRUE(ended(train("second", scratch_ / "model"), 0));
  EXPECT_TRUE(ended(exported("second", "model"), 2, "a model that the run started from"));
  EXPECT_TRUE(ended(exported("second", "second/checkpoint-9/"), 2, "may save a checkpoint"));
}

class Fp8Checkpoint : public Published, public testing::WithParamInterface<std::tuple<Mode, bool>> {};

TEST_P(Fp8Checkpoint, TrainsAsItsValuesDo) {
  const auto [mode, has_blocks] = GetParam();
  if (const std::string reason = why_not(mode); !reason.empty()) GTEST_SKIP() << reason;
  const fs::path original = golden_path("models", "llama");
  Tensors quantized = tensors_in(original), dense = quantized;
  for (auto& [name, stored] : dense) {
    if (!name.ends_with("proj.weight") || (has_blocks && name.ends_with("1.self_attn.k_proj.weight"))) continue;
    const std::int64_t columns = stored.shape[1], block = has_blocks ? 128 : 1 << 20;
    const std::vector blocks{ceil_div(stored.shape[0], block), ceil_div(columns, block)};
    std::vector<float> values = stored.floats(), scales(blocks[0] * blocks[1]);
    for (std::size_t i = 0; i < scales.size(); ++i) scales[i] = 1e-3F * static_cast<float>(i + 1);
    std::vector<std::uint8_t> codes;
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      const float scale = scales[i / columns / block * blocks[1] + i % columns / block];
      values[i] = scale * math::fp8_value(codes.emplace_back(math::fp8_code(values[i] / scale)));
    }
    stored = Stored::of("F32", stored.shape, values);
    quantized[name] = Stored::of("F8_E4M3", stored.shape, codes);
    quantized[name + "_scale_inv"] = Stored::of("F32", has_blocks ? blocks : std::vector<std::int64_t>{}, scales);
  }
  Json settings;
  settings["quantization_config"] = {{"quant_method", "fp8"}};
  if (has_blocks) settings["quantization_config"]["weight_block_size"] = {128, 128};
  const std::string fp8 = changed(original, "fp8", quantized, settings), twin = changed(original, "twin", dense);

  // A module that was kept out of FP8 is kept out of 4 bits too, which the twin knows nothing of.
  const Words frozen = has_blocks ? kLora : kLora + Words{"--load_in_4bit"};
  int runs = 0;
  for (const Words& work : {Words{"--precompute_ref_log_probs", "false"}, frozen}) {
    const std::string run = std::to_string(runs++);
    const Words options = options_for(mode) + work;
    ASSERT_TRUE(ended(train(run, fp8, options + Words{"--zero_stage", "3"}, 3), 0));
    ASSERT_TRUE(ended(train(run + "-twin", twin, options), 0));
    expect_same_steps(scratch_ / run, scratch_ / (run + "-twin"), mode);
  }
  const auto weight_bytes = [](const std::string& model) {
    const Words plan = kLora + Words{"--model_name_or_path", model, "--json", "--gpus_per_node", "1", "--bf16"};
    return run_case("full-llama", plan, 1, "plan").json_lines().at(0).at("parts").at("weights").get<double>();
  };
  EXPECT_LT(weight_bytes(fp8), weight_bytes(twin));

  // An adapter as the model changes one of the three projections that share a matrix.
  for (const auto& [name, base] : {std::pair{"fp8", fp8}, {"twin", twin}}) {
    const fs::path first = scratch_ / (std::string(name) + "-first");
    ASSERT_TRUE(ended(train(first.filename(), base, kLora + Words{"--lora_target_modules", "q_proj"}), 0));
    ASSERT_TRUE(ended(train(std::string(name) + "-second", first, options_for(mode) + kLora, 2), 0));
  }
  expect_same_steps(scratch_ / "fp8-second", scratch_ / "twin-second", mode);
  EXPECT_LT(weight_bytes(scratch_ / "fp8-first"), weight_bytes(scratch_ / "twin-first"));
}

INSTANTIATE_TEST_SUITE_P(Cpu, Fp8Checkpoint, testing::Combine(testing::Values(Mode::cpu), testing::Bool()));
INSTANTIATE_TEST_SUITE_P(GpuBf16, Fp8Checkpoint, testing::Combine(testing::Values(Mode::gpu_bf16), testing::Bool()));

/// Stores in FP8, with a scale for each block, the matrices that `picks` names. Returns the values that they then have.
Tensors quantize(Tensors& tensors, const std::function<bool(const std::string&)>& picks) {
  Tensors dense = tensors;
  for (auto& [name, stored] : dense) {
    if (stored.shape.size() < 2 || !picks(name)) continue;
    std::vector<float> values = stored.floats();
    std::vector blocks = stored.shape;
    for (std::int64_t& size : std::span(blocks).last(2)) size = ceil_div(size, 128);
    const std::int64_t columns = stored.shape.back(), rows = std::ssize(values) / columns;
    std::vector<float> scales(ceil_div(rows, 128) * blocks.back());
    for (std::size_t i = 0; i < scales.size(); ++i) scales[i] = 1e-3F * static_cast<float>(i + 1);
    std::vector<std::uint8_t> codes;
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      const float scale = scales[i / columns / 128 * blocks.back() + i % columns / 128];
      values[i] = scale * math::fp8_value(codes.emplace_back(math::fp8_code(values[i] / scale)));
    }
    stored = Stored::of("F32", stored.shape, values);
    tensors[name] = Stored::of("F8_E4M3", stored.shape, codes);
    tensors[name + "_scale_inv"] = Stored::of("F32", blocks, scales);
  }
  return dense;
}

Stored ramp(const std::vector<std::int64_t>& shape) {
  std::vector<float> values(TensorHeader{.shape = shape}.elements());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = 1e-3F * static_cast<float>(i % 251);
  return Stored::of("F32", shape, values);
}

bool is_mlp(const std::string& name) { return name.find("language_model.layers.0.mlp.") != std::string::npos; }

TEST_F(Published, TextConfigMayHoldTheQuantization) {
  const fs::path original = golden_path("models", "families/qwen3_5");
  Tensors tensors = tensors_in(original);
  const Tensors dense = quantize(tensors, is_mlp);
  const auto by = [&](const char* method) {
    Json settings;
    settings["text_config"]["quantization_config"]["quant_method"] = method;
    return changed(original, method, tensors, settings);
  };
  const Words unknown = {"--model_name_or_path", by("gptq"), "--output_dir", scratch_ / "refused"};
  for (const char* command : {"plan", "train"})
    EXPECT_TRUE(ended(run_case("full-llama", unknown, 1, command), 2, "gptq"));
  ASSERT_TRUE(ended(train("a", by("fp8")), 0));
  ASSERT_TRUE(ended(train("b", changed(original, "twin", dense)), 0));
  expect_same_steps(scratch_ / "a", scratch_ / "b");
  ASSERT_TRUE(ended(exported("a", "again"), 0));
  for (const char* result : {"a", "again"})
    EXPECT_EQ(read_text(scratch_ / result / "config.json").find("quantization_config"), std::string::npos);
}

TEST_F(Published, TowersAndPredictionHeadsInFp8AreCarriedExpanded) {
  const fs::path original = golden_path("models", "families/qwen3_5");
  const Tensors unused = {{"model.visual.extra.weight", ramp({130, 200})},
                          {"mtp.experts.down_proj", ramp({2, 128, 136})},
                          {"mtp.long.weight", ramp({15000, 144})},  // more than one batch
                          {"mtp.extra_norm.weight", ramp({8})}};
  Tensors tensors = tensors_in(original);
  tensors.insert(unused.begin(), unused.end());
  const Tensors dense = quantize(tensors, [&](const auto& name) { return is_mlp(name) || unused.contains(name); });
  const Json fp8 = {{"quantization_config", {{"quant_method", "fp8"}}}};
  const std::string model = changed(original, "model", tensors, fp8);
  ASSERT_TRUE(ended(train("full", model, {"--save_steps", "1", "--export_dtype", "float32"}), 0));
  ASSERT_TRUE(ended(train("lora", model, kLora), 0));
  ASSERT_TRUE(ended(exported("full/checkpoint-1", "early"), 0));
  ASSERT_TRUE(ended(exported("lora", "merged", {"--merge", "--export_dtype", "float32"}), 0));
  for (const char* result : {"full", "early", "merged"}) {
    const Tensors written = tensors_in(scratch_ / result);
    EXPECT_EQ(written.size(), dense.size()) << result;
    for (const auto& [name, stored] : unused) EXPECT_TRUE(written.at(name) == dense.at(name)) << result << name;
  }
  tensors.erase("mtp.long.weight_scale_inv");
  EXPECT_TRUE(ended(train("refused", changed(original, "damaged", tensors, fp8)), 2, "mtp.long.weight_scale_inv"));
}

TEST_F(Published, APredictionHeadInFourBitsIsCarriedExpanded) {
  const fs::path original = golden_path("models", "llama-bnb-nf4"), family = golden_path("models", "families/qwen3_5");
  ASSERT_TRUE(ended(train("idle", original, kLora + Words{"--lora_target_modules", "q_proj"}), 0));
  const Words merge = {"--merge", "--export_dtype", "float32"};
  ASSERT_TRUE(ended(exported("idle", "expanded", merge), 0));
  const std::string module = "model.layers.0.mlp.up_proj";
  Tensors tensors = tensors_in(family);
  for (const auto& [name, stored] : tensors_in(original)) {
    if (name.starts_with(module)) tensors["mtp.extra" + name.substr(module.size())] = stored;
  }
  const Json settings = {{"quantization_config", read_json_object(original / "config.json").at("quantization_config")}};
  ASSERT_TRUE(ended(train("lora", changed(family, "model", tensors, settings), kLora), 0));
  ASSERT_TRUE(ended(exported("lora", "merged", merge), 0));
  const Tensors written = tensors_in(scratch_ / "merged");
  EXPECT_EQ(written.size(), tensors_in(family).size() + 1);
  EXPECT_TRUE(written.at("mtp.extra.weight") == tensors_in(scratch_ / "expanded").at(module + ".weight"));
}

TEST_F(Published, TheExportOfACheckpointHasThePredictionHeadsThatItCounts) {
  const fs::path original = golden_path("models", "families/deepseek_v3");
  const std::string head =
      "model.layers." + read_json_object(original / "config.json").at("num_hidden_layers").dump() + ".enorm.weight";
  Tensors tensors = tensors_in(original);
  tensors[head] = ramp({8});
  const std::string model = changed(original, "model", tensors);
  ASSERT_TRUE(ended(train("full", model, {"--save_steps", "1"}), 0));
  ASSERT_TRUE(ended(exported("full/checkpoint-1", "with"), 0));
  EXPECT_TRUE(tensors_in(scratch_ / "with").contains(head));
  fs::rename(model, scratch_ / "moved");
  ASSERT_TRUE(ended(exported("full/checkpoint-1", "without"), 0, "no heads for multi-token prediction"));
  EXPECT_EQ(read_json_object(scratch_ / "without/config.json").at("num_nextn_predict_layers"), 0);
}

TEST_F(Published, ModulesThatBitsandbytesSkippedKeepTheirValues) {
  const fs::path original = golden_path("models", "llama-bnb-nf4");
  ASSERT_TRUE(ended(train("idle", original, kLora + Words{"--max_grad_norm", "1", "--learning_rate", "1e-30"}), 0));
  ASSERT_TRUE(ended(exported("idle", "dequantized", {"--merge"}), 0));
  Tensors mixed = tensors_in(original), dense = tensors_in(scratch_ / "dequantized");
  const Tensors unquantized = tensors_in(golden_path("models", "llama"));
  const Words skipped = {"model.layers.0.self_attn.o_proj", "model.layers.1.mlp.up_proj"};
  for (const std::string& module : skipped) {
    std::erase_if(mixed, [&](const auto& tensor) { return tensor.first.starts_with(module); });
    mixed[module + ".weight"] = dense[module + ".weight"] = unquantized.at(module + ".weight");
  }
  Json settings;
  settings["quantization_config"]["llm_int8_skip_modules"] = skipped;
  ASSERT_TRUE(ended(train("a", changed(original, "mixed", mixed, settings), kLora + Words{"--zero_stage", "3"}, 3), 0));
  ASSERT_TRUE(ended(train("b", changed(scratch_ / "dequantized", "twin", dense), kLora), 0));
  expect_same_steps(scratch_ / "a", scratch_ / "b");
}

TEST_F(Published, AnAdapterWithPatternsTrainsAsTrlsDoes) {
  // Ranks that are 0 in both factors get no gradient, so with the same scale this is the golden case.
  const fs::path original = golden_dir() / "cases/lora-continue/adapter";
  Tensors tensors = tensors_in(original);
  for (auto& [name, stored] : tensors) {
    if (name.find("1.self_attn.k_proj") == std::string::npos) continue;
    const bool is_a = name.ends_with("A.weight");
    const std::vector<std::int64_t> shape{is_a ? 12 : stored.shape[0], is_a ? stored.shape[1] : 12};
    const std::vector<float> values = stored.floats();
    std::vector<float> padded(shape[0] * shape[1]);
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      padded[i / stored.shape[1] * shape[1] + i % stored.shape[1]] = values[i];
    stored = Stored::of("F32", shape, padded);
  }
  const Json patterns = Json::parse(
      R"({"rank_pattern": {"layers.1.self_attn.k_proj": 12}, "alpha_pattern": {"1\\.self_attn\\.k_proj": 24}})");
  const Words run = {"--adapter_name_or_path", changed(original, "adapter", tensors, patterns), "--output_dir",
                     scratch_ / "run"};
  ASSERT_TRUE(ended(run_case("lora-continue", run, 2), 0, "--max-lora-rank 16"));
  const Expectations expectations("lora-continue", Mode::cpu);
  expectations.check_steps(scratch_ / "run");
  ASSERT_TRUE(ended(exported("run", "merged", {"--merge"}), 0));
  const Words scoring = {"--json", "--dataset_name", "data/implicit.jsonl", "--model_name_or_path",
                         scratch_ / "merged"};
  expectations.check_pairs(run_case("full-llama", scoring, 1, "eval"), "final_logps");
}

TEST_F(Published, ADecoderLoadsUnderTheNamesOfEitherClass) {
  const fs::path adapter = golden_path("cases", "families/lora-qwen3_5") / "adapter";
  Tensors tensors;
  for (auto& [name, stored] : tensors_in(adapter)) {
    const std::size_t wrapper = name.find("language_model.");
    if (wrapper != std::string::npos) tensors[std::string(name).erase(wrapper, 15)] = stored;
  }
  const Words of_decoder = {"--json", "--adapter_name_or_path", changed(adapter, "adapter", tensors)};
  Expectations("families/lora-qwen3_5", Mode::cpu)
      .check_pairs(run_case("families/lora-qwen3_5", of_decoder, 1, "eval"), "initial_logps");

  const fs::path model = golden_path("models", "families/qwen3_5");
  tensors = tensors_in(model);
  std::erase_if(tensors, [](const auto& tensor) { return tensor.first.starts_with("model.visual"); });
  const Words alone = {"--json", "--model_name_or_path", changed(model, "alone", tensors)};
  scratch_.write("alone/config.json", read_json_object(model / "config.json").at("text_config").dump());
  Expectations("families/full-qwen3_5", Mode::cpu)
      .check_pairs(run_case("families/full-qwen3_5", alone, 1, "eval"), "initial_logps");
}

TEST_F(Published, AWeightThatIsNoNumberIsNotQuantizedAway) {
  const std::string name = "model.layers.2.mlp.down_proj.weight";
  Tensors tensors = tensors_in(golden_path("models", "llama"));
  std::vector<float> values = tensors[name].floats();
  values.back() = std::nanf("");
  tensors[name] = Stored::of("F32", tensors[name].shape, values);
  const std::string model = changed(golden_path("models", "llama"), "model", tensors);
  for (const char* format : {"--load_in_4bit", "--load_in_8bit"})
    EXPECT_TRUE(ended(train(format, model, kLora + Words{format, "--zero_stage", "3"}, 2), 2, name));
}

TEST_F(Published, ATiedHeadThatDiffersAtItsEndIsNoticed) {
  Tensors tensors = tensors_in(golden_path("models", "llama"));
  tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"];
  const Json tied = {{"tie_word_embeddings", true}};
  EXPECT_TRUE(ended(train("a", changed(golden_path("models", "llama"), "same", tensors, tied)), 0));
  tensors["lm_head.weight"].bytes.back() ^= 1;
  EXPECT_TRUE(ended(train("b", changed(golden_path("models", "llama"), "other", tensors, tied)), 2, "differs"));
}

}  // namespace
}  // namespace dpo::test
