#include "src/export/sidecar_files.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "io/json.hpp"
#include "src/data/special_tokens.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

constexpr std::array kPredictionHeadCounts{"num_nextn_predict_layers", "mtp_num_hidden_layers"};

std::string text_of(const Json& json) { return json.dump(2) + "\n"; }

void add_old_rope_keys(Json& config, Json rope) {
  if (!rope.is_object()) return;
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (rope.contains(key)) config[key] = rope[key];
    rope.erase(key);
  }
  const Json kind = rope.value("rope_type", rope.value("type", Json("default")));
  if (kind == "longrope" && config.contains("original_max_position_embeddings")) {  // Phi-3 took no other keys
    rope.erase("original_max_position_embeddings");
    rope.erase("rope_type");
    rope["type"] = kind;
  }
  if (kind != "default") config["rope_scaling"] = rope;
}

/// Transformers 4 ignores `rope_parameters`, and would rotate with its defaults without a word.
void add_old_rope_keys(Json& config) {
  // It has no Gemma 4, whose class in Transformers 5 would take the old keys for all layers.
  if (config.value("model_type", "").starts_with("gemma4")) return;
  const Json rope = config.value("rope_parameters", Json());
  if (!rope.is_object() || !config.value("rope_scaling", Json()).is_null()) return;
  add_old_rope_keys(config, rope.value("full_attention", rope));
  const Json local = rope.value("sliding_attention", Json());
  if (local.contains("rope_theta")) config["rope_local_base_freq"] = local["rope_theta"];
}

Json model_config(Json config, DType weights_type) {
  const char* type = "float32";
  if (weights_type == DType::bfloat16) type = "bfloat16";
  if (weights_type == DType::float16) type = "float16";
  config["dtype"] = type;
  config["torch_dtype"] = type;  // the name up to Transformers 4.55
  config.erase("quantization_config");
  config.erase("_pre_quantization_dtype");
  if (config.value("model_type", Json()) == "qwen") {  // its code reads these in place of the type
    config["bf16"] = weights_type == DType::bfloat16;
    config["fp16"] = weights_type == DType::float16;
    config["fp32"] = weights_type == DType::float32;
  } else {
    config.erase("auto_map");  // it names Python files that are not copied, and Transformers has the family
  }
  add_old_rope_keys(config);
  if (config.contains("text_config")) config["text_config"] = model_config(config["text_config"], weights_type);
  return config;
}

Json generation_config(const fs::path& model_folder, const Json& model, std::optional<std::int32_t> end_token) {
  const fs::path source = model_folder / "generation_config.json";
  Json config = fs::exists(source) ? read_json_object(source) : Json::object();
  config.erase("_from_model_config");  // with it, Transformers may rebuild the file from config.json
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    for (const Json& part : {model, model.value("text_config", Json::object())}) {
      if (config.value(key, Json()).is_null() && !part.value(key, Json()).is_null()) config[key] = part[key];
    }
  }
  if (!end_token) return config;

  Json& stops = config["eos_token_id"];
  if (std::find(stops.begin(), stops.end(), *end_token) != stops.end()) return config;
  if (stops.is_number()) stops = Json::array({stops});
  if (!stops.is_array()) stops = Json::array();
  stops.push_back(*end_token);
  return config;
}

/// Respells what Transformers 5 saves and 4 cannot load; 5 reads both spellings.
Json portable_tokenizer_config(Json config) {
  if (config.value("tokenizer_class", Json()) == "TokenizersBackend")
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
  const Json extra = config.value("extra_special_tokens", Json());
  if (extra.is_array()) {
    config.erase("extra_special_tokens");
    config["additional_special_tokens"] = extra;
  }
  return config;
}

FileContents tokenizer_files(const fs::path& folder, const std::string& trained_template) {
  FileContents files;
  for (const std::string& name : model_files_in(folder)) {
    const bool is_wanted =
        std::ranges::count(kTokenizerFiles, name) > 0 || (name.starts_with(kMoreTemplates) && trained_template.empty());
    if (is_wanted && fs::is_regular_file(folder / name)) files[name] = read_text(folder / name);
  }
  const fs::path source = folder / "tokenizer_config.json";
  Json config = fs::exists(source) ? portable_tokenizer_config(read_json_object(source)) : Json::object();
  if (!trained_template.empty()) {
    files["chat_template.jinja"] = trained_template;
    config["chat_template"] = trained_template;  // where older releases look
  }
  if (!config.empty()) files["tokenizer_config.json"] = text_of(config);
  return files;
}

/// Makes `config` that of a ...ForSequenceClassification, which reads its score at the last token that is not `pad_id`.
void describe_reward_model(Json& config, std::int32_t pad_id) {
  for (Json& name : config["architectures"]) {
    const std::string text = name.is_string() ? name.get<std::string>() : "";
    std::string family = text.substr(0, std::min(text.rfind("For"), text.rfind("LMHeadModel")));
    if (config.value("model_type", "").ends_with("_text") && !family.ends_with("Text")) family += "Text";
    name = family + "ForSequenceClassification";
  }
  config["id2label"] = {{"0", "LABEL_0"}};
  config["label2id"] = {{"LABEL_0", 0}};
  config["pad_token_id"] = pad_id;
  if (config.contains("text_config")) config["text_config"]["pad_token_id"] = pad_id;
}

void set_special_token(FileContents& files, const char* name, const std::string& token) {
  files.try_emplace("tokenizer_config.json", "{}");
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (!files.contains(file)) continue;
    Json config = Json::parse(files[file]);
    config[name] = token;
    files[file] = text_of(config);
  }
}

}  // namespace

bool counts_prediction_heads(const fs::path& model_folder) {
  const Json model = read_json_object(model_folder / "config.json");
  return std::ranges::any_of(kPredictionHeadCounts, [&](const char* key) { return model.value(key, Json()) > 0; });
}

FileContents sidecar_files(const fs::path& model_folder, const fs::path& tokenizer_folder,
                           const SidecarSettings& settings) {
  Json model = read_json_object(model_folder / "config.json");
  if (settings.is_untied) {
    model["tie_word_embeddings"] = false;
    if (model.contains("text_config")) model["text_config"]["tie_word_embeddings"] = false;
  }
  for (const char* key : kPredictionHeadCounts) {
    if (settings.drops_prediction_heads && model.contains(key)) model[key] = 0;
  }
  FileContents files = tokenizer_files(tokenizer_folder, settings.chat_template.value_or(""));
  if (!settings.eos_token.empty()) set_special_token(files, "eos_token", settings.eos_token);
  if (settings.has_score_head) {
    const Tokenizer tokenizer(tokenizer_folder);
    const SpecialTokens special(tokenizer, settings.eos_token, settings.pad_token);
    set_special_token(files, "pad_token", special.pad());
    describe_reward_model(model, special.pad_id());
  }
  for (const char* name : kProcessorFiles) {
    if (fs::is_regular_file(model_folder / name)) files[name] = read_text(model_folder / name);
  }
  if (settings.chat_template) files.erase("chat_template.json");  // which would hide the one that was trained
  if (!settings.is_adapter) files["config.json"] = text_of(model_config(model, settings.weights_type));
  if (settings.has_score_head) return files;
  files["generation_config.json"] = text_of(generation_config(model_folder, model, settings.end_token));
  return files;
}

}  // namespace dpo
