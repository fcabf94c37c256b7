#include "io/tokenizer/pipeline.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "io/files.hpp"
#include "io/json.hpp"
#include "io/tokenizer/tiktoken.hpp"
#include "io/tokenizer/tokenizer_class.hpp"
#include "io/tokenizer/tokenizer_json.hpp"
#include "kernels/errors.hpp"

namespace dpo::tokenizer {
namespace {
namespace fs = std::filesystem;

/// In the order in which transformers gives them ids, if they have none.
constexpr std::array<const char*, 7> kStandardNames{"bos_token", "eos_token", "unk_token", "sep_token",
                                                    "pad_token", "cls_token", "mask_token"};

/// Runs `read`, and turns a cause that it throws into a refusal of `path`.
template <typename Read>
auto blaming(const fs::path& path, const Read& read) {
  std::string cause;
  try {
    return read();
  } catch (const std::invalid_argument& error) {
    cause = error.what();
  } catch (const Json::exception& error) {
    const std::string_view detail = error.what();
    cause = fmt::format("is malformed ({})", detail.substr(detail.find(']') + 2));
  }
  throw InputError(
      fmt::format("{}: {}. Correct the file, or set tokenizer_name_or_path to another tokenizer for this model.",
                  path.string(), cause));
}

[[noreturn]] void refuse_folder(const fs::path& folder) {
  std::string_view cause = "has no tokenizer.json";
  if (!fs::is_directory(folder)) {
    cause = "is not a folder";
  } else if (fs::exists(folder / "tokenizer.model")) {
    cause = "has a SentencePiece tokenizer.model, which is not supported, and no tokenizer.json";
  }
  throw InputError(
      fmt::format("{}: {}. Set tokenizer_name_or_path to a folder or a Hub model with this model's tokenizer.json.",
                  folder.string(), cause));
}

Json read_if_present(const fs::path& path) { return fs::exists(path) ? read_json_object(path) : Json::object(); }

/// `entry` is the token's text, or an object with its flags.
AddedToken token_from(const Json& entry, bool special_by_default) {
  if (!entry.is_object()) return {.content = entry.get<std::string>()};
  const bool special = entry.value("special", special_by_default);
  return {.content = entry.at("content").get<std::string>(),
          .special = special,
          .normalized = entry.value("normalized", !special),
          .single_word = entry.value("single_word", false),
          .lstrip = entry.value("lstrip", false),
          .rstrip = entry.value("rstrip", false)};
}

struct SpecialTokens {
  std::vector<AddedToken> all;
  std::map<std::string, std::string> by_name;

  [[nodiscard]] bool contains(std::string_view content) const {
    return std::ranges::find(all, content, &AddedToken::content) != all.end();
  }
};

SpecialTokens special_tokens_of(const Json& settings) {
  SpecialTokens tokens;
  const auto add_named = [&](const std::string& name, const Json& entry) {
    if (entry.is_null() || tokens.by_name.contains(name)) return;
    tokens.all.push_back(token_from(entry, true));
    tokens.all.back().special = true;
    tokens.by_name[name] = tokens.all.back().content;
  };
  for (const char* name : kStandardNames) add_named(name, settings.value(name, Json()));
  for (const auto& item : settings.items()) {
    const bool is_token = item.value().is_string() || item.value().contains("content");  // add_bos_token is none
    if (item.key().ends_with("_token") && is_token) add_named(item.key(), item.value());
  }
  const Json extra = settings.value("extra_special_tokens", Json());
  if (extra.is_object()) {
    for (const auto& item : extra.items()) add_named(item.key(), item.value());
  }
  for (const Json& entry : extra.is_array() ? extra : settings.value("additional_special_tokens", Json())) {
    tokens.all.push_back(token_from(entry, true));
  }
  return tokens;
}

/// tokenizer_config.json, completed by special_tokens_map.json if it is too old to list the added tokens.
Json read_settings(const fs::path& folder) {
  Json settings = read_if_present(folder / "tokenizer_config.json");
  if (settings.contains("additional_special_tokens")) {  // the old name, which yields to the new one
    Json tokens = settings["additional_special_tokens"];
    settings.erase("additional_special_tokens");
    settings.emplace("extra_special_tokens", std::move(tokens));
  }
  if (settings.contains("added_tokens_decoder")) return settings;

  const fs::path path = folder / "special_tokens_map.json";
  Json map = read_if_present(path);
  blaming(path, [&] { return special_tokens_of(map); });
  const Json known = settings.value("extra_special_tokens", Json());
  if (known.is_array() && map.value("extra_special_tokens", Json()).is_array()) {
    Json& extra = map["extra_special_tokens"];
    extra.insert(extra.begin(), known.begin(), known.end());
  }
  settings.update(map);
  return settings;
}

/// The added tokens that transformers hands to the class, under the ids that order them.
std::map<std::int64_t, AddedToken> listed_tokens(const fs::path& folder, const Json& settings, const Json& file) {
  std::map<std::int64_t, AddedToken> tokens;
  if (settings.contains("added_tokens_decoder")) {
    blaming(folder / "tokenizer_config.json", [&] {
      for (const auto& item : settings["added_tokens_decoder"].items()) {
        tokens[Json::parse(item.key()).get<std::int64_t>()] = token_from(item.value(), false);
      }
    });
    return tokens;
  }
  const auto special = blaming(folder / "tokenizer_config.json", [&] {
    Json named = settings;
    named.erase("additional_special_tokens");  // transformers has not seen special_tokens_map.json's yet
    return special_tokens_of(named);
  });
  blaming(folder / "added_tokens.json", [&] {
    const Json ids = read_if_present(folder / "added_tokens.json");
    for (const auto& item : ids.items()) {
      const bool is_special = special.contains(item.key());
      tokens[item.value().get<std::int64_t>()] = {
          .content = item.key(), .special = is_special, .normalized = !is_special};
    }
  });
  blaming(folder / "tokenizer.json", [&] {
    for (const Json& entry : file.value("added_tokens", Json())) {
      tokens[entry.at("id").get<std::int64_t>()] = token_from(entry, false);
    }
  });
  return tokens;
}

void require_bpe(const Json& model) {
  const std::string type = model.value("type", model.contains("merges") ? "BPE" : "without a type");
  if (type != "BPE") throw std::invalid_argument("the model '" + type + "' is not supported, only BPE");
  if (!model.at("vocab").is_object() || !model.at("merges").is_array()) {
    throw std::invalid_argument("the model's vocab must be an object, and its merges a list");
  }
}

BpeOptions bpe_options(const Json& model) {
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json value = model.value(key, Json());
    if (!value.is_null() && value != Json(0) && value != Json("")) {
      throw std::invalid_argument(fmt::format("the BPE option '{}' is not supported", key));
    }
  }
  const auto is_set = [&](const char* key) { return model.value(key, Json()) == Json(true); };
  const Json unknown = model.value("unk_token", Json());
  return {.byte_fallback = is_set("byte_fallback"),
          .unknown_token = unknown.is_null() ? std::nullopt : std::optional(unknown.get<std::string>()),
          .fuse_unknown = is_set("fuse_unk"),
          .ignore_merges = is_set("ignore_merges")};
}

/// Later sources win: tokenizer.json, the listed tokens, then the special tokens that neither has.
AddedTokens add_tokens(const Json& file, const std::map<std::int64_t, AddedToken>& listed, const SpecialTokens& special,
                       TokenizerClass chosen, const Vocabulary& vocabulary) {
  AddedTokens added;
  for (const Json& entry : file.value("added_tokens", Json())) added.add(token_from(entry, false), vocabulary);
  for (const auto& [id, token] : listed) {
    AddedToken copy = token;
    for (const auto& [name, content] : special.by_name) copy.special = copy.special || content == token.content;
    added.add(copy, vocabulary);
  }
  const AddedTokens known = added;
  for (const AddedToken& token : special.all) {
    if (chosen == TokenizerClass::kQwen2) {  // which adds them all again, without their flags
      added.add({.content = token.content}, vocabulary);
    } else if (!known.id_of(token.content)) {
      added.add(token, vocabulary);
    }
  }
  return added;
}

}  // namespace

Pipeline load_pipeline(const fs::path& folder) {
  const bool has_json = fs::exists(folder / "tokenizer.json");
  const fs::path file_path = folder / (has_json ? "tokenizer.json" : kQwenRanks);
  if (!fs::exists(file_path)) refuse_folder(folder);
  BpeTables tables;
  Json file = blaming(file_path, [&] {
    Json document = parse_tokenizer_json(has_json ? read_text(file_path) : tokenizer_json_of_qwen(file_path), tables);
    require_bpe(document.at("model"));
    return document;
  });

  const Json model_config = read_if_present(folder / "config.json");
  Json settings = read_settings(folder);
  const auto listed = listed_tokens(folder, settings, file);
  TokenizerClass chosen{};
  const SpecialTokens special = blaming(folder / "tokenizer_config.json", [&] {
    chosen = has_json ? choose_class(model_config, settings, file) : TokenizerClass::kAsInFile;
    if (!has_json && settings["eos_token"].is_null()) settings["eos_token"] = "<|endoftext|>";  // Qwen-1 names none
    apply_class(chosen, settings, file);
    fix_mistral_regex(model_config, settings, tables.ids.size(), file);
    if (file["padding"].contains("pad_token")) settings.emplace("pad_token", Json(file["padding"]["pad_token"]));
    return special_tokens_of(settings);
  });

  return blaming(file_path, [&] {
    Bpe bpe(Vocabulary(std::move(tables.tokens), std::move(tables.ids)), tables.merges, bpe_options(file["model"]));
    AddedTokens added = add_tokens(file, listed, special, chosen, bpe.vocabulary());
    Normalizer normalizer = make_normalizer(file["normalizer"]);

    const bool split_special = settings["split_special_tokens"] == Json(true);
    std::vector<TokenFinder::Entry> raw;
    std::vector<TokenFinder::Entry> normalized;
    for (const auto& [id, token] : added.by_id()) {
      TokenFinder::Entry entry{token, id, split_special && token.special};
      if (token.normalized) entry.token.content = normalizer(token.content);
      (token.normalized ? normalized : raw).push_back(std::move(entry));
    }
    return Pipeline{.raw_tokens = TokenFinder(std::move(raw)),
                    .normalizer = std::move(normalizer),
                    .normalized_tokens = TokenFinder(std::move(normalized)),
                    .pre_tokenizer = make_pre_tokenizer(file["pre_tokenizer"]),
                    .bpe = std::move(bpe),
                    .frame = make_frame(file["post_processor"]),
                    .decoder = make_decoder(file["decoder"]),
                    .added = std::move(added),
                    .special_tokens = special.by_name};
  });
}

}  // namespace dpo::tokenizer
