#include "io/tokenizer/tokenizer_class.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <string_view>

namespace dpo::tokenizer {
namespace {

struct Family {
  std::string_view model_type;
  TokenizerClass registered;
  bool overrules_files;  // transformers ignores the class that the folder names
};

/// "llama" is absent, as it is in transformers: such a folder gets the class that it names.
constexpr std::array<Family, 16> kFamilies{{
    {"mistral", TokenizerClass::kAsInFile, true},
    {"ministral", TokenizerClass::kAsInFile, true},
    {"mixtral", TokenizerClass::kAsInFile, true},
    {"olmo2", TokenizerClass::kAsInFile, true},
    {"olmo3", TokenizerClass::kAsInFile, true},
    {"phi3", TokenizerClass::kAsInFile, true},
    {"granite", TokenizerClass::kAsInFile, true},
    {"qwen2", TokenizerClass::kQwen2, true},
    {"qwen2_moe", TokenizerClass::kQwen2, false},
    {"qwen3", TokenizerClass::kQwen2, false},
    {"qwen3_moe", TokenizerClass::kQwen2, false},
    {"gemma", TokenizerClass::kGemma, false},
    {"gemma2", TokenizerClass::kGemma, false},
    {"gemma3", TokenizerClass::kGemma, false},
    {"gemma3_text", TokenizerClass::kGemma, false},
    {"gpt2", TokenizerClass::kGpt2, false},
}};

/// What each class puts over tokenizer.json, and its special tokens.
constexpr std::string_view kLlama = R"json({
  "special_tokens": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
  "model": {"type": "BPE", "byte_fallback": true},
  "normalizer": null,
  "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "split": false},
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]}
})json";

constexpr std::string_view kQwen2 = R"json({
  "special_tokens": {"unk_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
  "model": {"type": "BPE"},
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "behavior": "Isolated", "pattern": {"Regex":
"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|)json"
                                    R"json( ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
    }},
    {"type": "ByteLevel", "use_regex": false}]},
  "decoder": {"type": "ByteLevel"}
})json";

constexpr std::string_view kGpt2 = R"json({
  "special_tokens": {
    "unk_token": "<|endoftext|>", "bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "pad_token": null},
  "model": {"type": "BPE"},
  "normalizer": null,
  "pre_tokenizer": {"type": "ByteLevel"},
  "decoder": {"type": "ByteLevel"}
})json";

constexpr std::string_view kGemma = R"json({
  "special_tokens": {
    "unk_token": "<unk>", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "mask_token": "<mask>"},
  "model": {"type": "BPE", "byte_fallback": true, "fuse_unk": true},
  "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
  "pre_tokenizer": null,
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]}
})json";

constexpr std::string_view kMistralWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// Null counts as absent, as it does in Python.
template <typename T>
T value_or(const Json& object, const char* key, const T& fallback) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? fallback : found->template get<T>();
}

TokenizerClass class_named(const std::string& name) {
  const std::string stem = name.ends_with("Fast") ? name.substr(0, name.size() - 4) : name;
  if (stem == "LlamaTokenizer") return TokenizerClass::kLlama;
  if (stem == "Qwen2Tokenizer") return TokenizerClass::kQwen2;
  if (stem == "GPT2Tokenizer") return TokenizerClass::kGpt2;
  if (stem == "GemmaTokenizer") return TokenizerClass::kGemma;
  if (stem == "TokenizersBackend" || stem == "PreTrainedTokenizer" || stem == "PythonBackend") {
    return TokenizerClass::kAsInFile;
  }
  throw std::invalid_argument("the tokenizer_class '" + name +
                              "' is not supported ('TokenizersBackend' would read tokenizer.json as it is)");
}

void overlay(std::string_view class_json, Json& settings, Json& file) {
  Json parts = Json::parse(class_json);
  for (const auto& token : parts["special_tokens"].items()) settings.emplace(token.key(), Json(token.value()));
  parts.erase("special_tokens");
  file.update(parts);
  file["added_tokens"] = Json::array();
}

void apply_llama(Json& settings, Json& file) {
  overlay(kLlama, settings, file);
  if (!value_or(settings, "add_prefix_space", true)) {
    file["pre_tokenizer"]["prepend_scheme"] = "never";
    return;
  }
  file["pre_tokenizer"]["prepend_scheme"] = value_or(settings, "legacy", false) ? "always" : "first";
  file["decoder"]["decoders"].push_back(Json::parse(R"({"type": "Strip", "content": " ", "start": 1, "stop": 0})"));
}

}  // namespace

TokenizerClass choose_class(const Json& model_config, const Json& settings, const Json& file) {
  const auto model_type = value_or<std::string>(model_config, "model_type", "");
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  const auto name = value_or(settings, "tokenizer_class", value_or<std::string>(model_config, "tokenizer_class", ""));
  if (family != kFamilies.end() && (family->overrules_files || name.empty())) return family->registered;
  if (name.empty()) return TokenizerClass::kAsInFile;

  // DeepSeek's Llama models name LlamaTokenizer for a byte-level vocabulary, where it would drop every space.
  // Transformers knows them by their names on the Hub, which a folder does not have.
  const TokenizerClass named = class_named(name);
  const bool byte_level = file.contains("decoder") && value_or<std::string>(file["decoder"], "type", "") == "ByteLevel";
  return named == TokenizerClass::kLlama && byte_level ? TokenizerClass::kAsInFile : named;
}

void apply_class(TokenizerClass chosen, Json& settings, Json& file) {
  switch (chosen) {
    case TokenizerClass::kAsInFile: break;
    case TokenizerClass::kLlama: apply_llama(settings, file); break;
    case TokenizerClass::kQwen2:
      overlay(kQwen2, settings, file);
      file["pre_tokenizer"]["pretokenizers"][1]["add_prefix_space"] = value_or(settings, "add_prefix_space", false);
      break;
    case TokenizerClass::kGpt2:
      overlay(kGpt2, settings, file);
      file["pre_tokenizer"]["add_prefix_space"] = value_or(settings, "add_prefix_space", false);
      break;
    case TokenizerClass::kGemma: {
      overlay(kGemma, settings, file);
      const Json& unknown = settings["unk_token"];
      file["model"]["unk_token"] = unknown.is_object() ? unknown.at("content") : unknown;
      break;
    }
  }
}

void fix_mistral_regex(const Json& model_config, const Json& settings, std::size_t vocabulary_size, Json& file) {
  if (!value_or(settings, "fix_mistral_regex", false) || model_config.empty() || vocabulary_size <= 100'000) return;
  const auto version = value_or<std::string>(model_config, "transformers_version", "");
  const auto model_type = value_or<std::string>(model_config, "model_type", "mistral");
  const bool is_mistral = model_type == "mistral" || model_type == "ministral";
  if (!version.empty() && (std::strtol(version.c_str(), nullptr, 10) >= 5 || !is_mistral)) return;

  Json& stage = file["pre_tokenizer"];
  if (stage.is_null()) return;
  if (stage.at("type") != "Sequence") stage = {{"type", "Sequence"}, {"pretokenizers", {nullptr, stage}}};
  stage["pretokenizers"][0] = {{"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", kMistralWords}}}};
}

}  // namespace dpo::tokenizer
