#include "io/tokenizer/stages.hpp"

#include <fmt/core.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <utility>

#include "io/tokenizer/pattern.hpp"
#include "io/tokenizer/unicode.hpp"
#include "io/tokenizer/vocabulary.hpp"

namespace dpo::tokenizer {
namespace {

using Tokens = std::vector<std::string>;

[[noreturn]] void refuse(std::string_view kind, std::string_view name) {
  throw std::invalid_argument(fmt::format("the {} '{}' is not supported", kind, name));
}

std::string text_at(const Json& spec, const char* key) { return spec.at(key).get<std::string>(); }

Pattern pattern_of(const Json& spec) {
  const Json& pattern = spec.at("pattern");
  return pattern.contains("Regex") ? Pattern::regex(text_at(pattern, "Regex"))
                                   : Pattern::literal(text_at(pattern, "String"));
}

/// One stage that passes its value through all the stages of a Sequence.
template <typename Stage>
Stage chain(const Json& specs, Stage (*make)(const Json&)) {
  std::vector<Stage> stages;
  for (const Json& spec : specs) stages.push_back(make(spec));
  return [stages](typename Stage::result_type value) {
    for (const Stage& stage : stages) value = stage(std::move(value));
    return value;
  };
}

/// Whether Metaspace puts its mark before "always" every piece, the "first" alone, or "never".
std::string prepend_scheme(const Json& metaspace) {
  std::string scheme =
      metaspace.value("add_prefix_space", true) ? metaspace.value("prepend_scheme", "always") : "never";
  if (scheme != "always" && scheme != "first" && scheme != "never") refuse("prepend_scheme", scheme);
  return scheme;
}

// Pre-tokenizers

/// Says, from which of two neighbouring runs match the pattern, whether they are one piece.
using Joins = bool (*)(bool left, bool right);

Joins joins_for(std::string_view behavior) {
  if (behavior == "Isolated" || behavior == "Removed") return [](bool, bool) { return false; };
  if (behavior == "Contiguous") return [](bool left, bool right) { return left == right; };
  if (behavior == "MergedWithPrevious") return [](bool left, bool right) { return !left && right; };
  if (behavior == "MergedWithNext") return [](bool left, bool right) { return left && !right; };
  refuse("Split behavior", behavior);
}

PreTokenizer split(const Pattern& pattern, std::string_view behavior, bool invert = false) {
  return
      [pattern, invert, joins = joins_for(behavior), removes = behavior == "Removed"](Piece piece, const Sink& sink) {
        const std::vector<Pattern::Run> runs = pattern.runs(piece.text);
        std::size_t begin = 0;
        for (std::size_t at = 0; at < runs.size(); ++at) {
          const bool matches = runs[at].matches != invert;
          if (at + 1 < runs.size() && joins(matches, runs[at + 1].matches != invert)) continue;
          if (runs[at].end > begin && !(removes && matches)) sink(piece.slice(begin, runs[at].end));
          begin = runs[at].end;
        }
      };
}

void keep_whole(Piece piece, const Sink& sink) { sink(piece); }

PreTokenizer then(const PreTokenizer& outer, const PreTokenizer& inner) {
  return [outer, inner](Piece piece, const Sink& sink) { outer(piece, [&](Piece part) { inner(part, sink); }); };
}

void prepend_space(Piece piece, const Sink& sink) {
  const std::string text = (piece.text.starts_with(' ') ? "" : " ") + std::string(piece.text);
  sink({text, piece.first});
}

PreTokenizer byte_level(const Json& spec) {
  constexpr std::string_view kGpt2Words =
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  PreTokenizer stage = [](Piece piece, const Sink& sink) { sink({to_byte_alphabet(piece.text), piece.first}); };
  if (spec.value("use_regex", true)) stage = then(split(Pattern::regex(kGpt2Words), "Isolated"), stage);
  return spec.at("add_prefix_space").get<bool>() ? then(prepend_space, stage) : stage;
}

PreTokenizer metaspace(const Json& spec) {
  const std::string mark = text_at(spec, "replacement");
  const PreTokenizer stage = [mark, scheme = prepend_scheme(spec)](Piece piece, const Sink& sink) {
    std::string text = Pattern::literal(" ").replace(piece.text, mark);
    if (!text.starts_with(mark) && (scheme == "always" || (scheme == "first" && piece.first))) text.insert(0, mark);
    sink({text, piece.first});
  };
  return spec.value("split", true) ? then(stage, split(Pattern::literal(mark), "MergedWithNext")) : stage;
}

// Post-processors

void wrap_in_template(Frame& frame, const Json& spec) {
  Frame outer;
  std::vector<std::int32_t>* side = &outer.before;
  for (const Json& item : spec.at("single")) {
    if (item.contains("Sequence")) {
      if (side == &outer.after) refuse("post-processor", "TemplateProcessing that repeats the text");
      side = &outer.after;
      continue;
    }
    for (const Json& id : spec.at("special_tokens").at(text_at(item.at("SpecialToken"), "id")).at("ids")) {
      if (!id.is_number_unsigned() || id > Vocabulary::kMaxId) refuse("post-processor's id", id.dump());
      side->push_back(id.get<std::int32_t>());
    }
  }
  frame.before.insert(frame.before.begin(), outer.before.begin(), outer.before.end());
  frame.after.insert(frame.after.end(), outer.after.begin(), outer.after.end());
}

void wrap(Frame& frame, const Json& spec) {
  const std::string type = text_at(spec, "type");
  if (type == "TemplateProcessing") {
    wrap_in_template(frame, spec);
  } else if (type == "Sequence") {
    for (const Json& processor : spec.at("processors")) wrap(frame, processor);
  } else if (type != "ByteLevel") {  // which changes offsets, not ids
    refuse("post-processor", type);
  }
}

// Decoders

Decoder for_each_token(const std::function<std::string(std::string_view)>& change) {
  return [change](Tokens tokens) {
    for (std::string& token : tokens) token = change(token);
    return tokens;
  };
}

/// 0x0A for "<0x0A>".
std::optional<char> byte_of(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

Tokens decode_byte_tokens(const Tokens& tokens) {
  Tokens result;
  std::string bytes;
  const auto flush = [&] {
    if (!is_utf8(bytes)) {
      result.insert(result.end(), bytes.size(), "\uFFFD");
    } else if (!bytes.empty()) {
      result.push_back(bytes);
    }
    bytes.clear();
  };
  for (const std::string& token : tokens) {
    if (const auto byte = byte_of(token)) {
      bytes += *byte;
    } else {
      flush();
      result.push_back(token);
    }
  }
  flush();
  return result;
}

Tokens decode_byte_level(const Tokens& tokens) {
  std::string bytes;
  for (const std::string& token : tokens) bytes += from_byte_alphabet(token);
  return {repair_utf8(bytes)};
}

Decoder decode_metaspace(const Json& spec) {
  return [mark = Pattern::literal(text_at(spec, "replacement")),
          prepends = prepend_scheme(spec) != "never"](Tokens tokens) {
    for (std::size_t at = 0; at < tokens.size(); ++at)
      tokens[at] = mark.replace(tokens[at], at == 0 && prepends ? "" : " ");
    return tokens;
  };
}

Decoder strip(const Json& spec) {
  return for_each_token([content = text_at(spec, "content"), start = spec.at("start").get<int>(),
                         stop = spec.at("stop").get<int>()](std::string_view token) {
    for (int count = 0; count < start && token.starts_with(content); ++count) token.remove_prefix(content.size());
    for (int count = 0; count < stop && token.ends_with(content); ++count) token.remove_suffix(content.size());
    return std::string(token);
  });
}

Decoder fuse(std::string_view separator) {
  return [separator](const Tokens& tokens) { return Tokens{join(tokens, separator)}; };
}

auto replacer(const Json& spec) {
  return [pattern = pattern_of(spec), content = text_at(spec, "content")](std::string_view text) {
    return pattern.replace(text, content);
  };
}

}  // namespace

Normalizer make_normalizer(const Json& spec) {
  if (spec.is_null()) return [](std::string text) { return text; };
  const std::string type = text_at(spec, "type");
  if (type == "Sequence") return chain(spec.at("normalizers"), make_normalizer);
  if (type == "Replace") return replacer(spec);
  if (type == "Prepend") {
    return [prefix = text_at(spec, "prepend")](const std::string& text) { return text.empty() ? text : prefix + text; };
  }
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const NormalForm form{.compose = type.ends_with('C'), .compatibility = type.starts_with("NFK")};
    return [form](std::string_view text) { return normalize(text, form); };
  }
  refuse("normalizer", type);
}

PreTokenizer make_pre_tokenizer(const Json& spec) {
  if (spec.is_null()) return keep_whole;
  const std::string type = text_at(spec, "type");
  if (type == "Split") return split(pattern_of(spec), text_at(spec, "behavior"), spec.value("invert", false));
  if (type == "ByteLevel") return byte_level(spec);
  if (type == "Metaspace") return metaspace(spec);
  if (type == "Digits") {
    return split(Pattern::regex(R"(\p{N})"), spec.at("individual_digits").get<bool>() ? "Isolated" : "Contiguous");
  }
  if (type == "Sequence") {
    PreTokenizer all = keep_whole;
    for (const Json& step : spec.at("pretokenizers")) all = then(all, make_pre_tokenizer(step));
    return all;
  }
  refuse("pre-tokenizer", type);
}

Frame make_frame(const Json& post_processor) {
  Frame frame;
  if (!post_processor.is_null()) wrap(frame, post_processor);
  return frame;
}

Decoder make_decoder(const Json& spec) {
  if (spec.is_null()) return fuse(" ");
  const std::string type = text_at(spec, "type");
  if (type == "Sequence") return chain(spec.at("decoders"), make_decoder);
  if (type == "ByteLevel") return decode_byte_level;
  if (type == "ByteFallback") return decode_byte_tokens;
  if (type == "Metaspace") return decode_metaspace(spec);
  if (type == "Replace") return for_each_token(replacer(spec));
  if (type == "Strip") return strip(spec);
  if (type == "Fuse") return fuse("");
  refuse("decoder", type);
}

std::string join(const std::vector<std::string>& tokens, std::string_view separator) {
  std::string text;
  for (std::size_t at = 0; at < tokens.size(); ++at) text.append(at == 0 ? "" : separator).append(tokens[at]);
  return text;
}

}  // namespace dpo::tokenizer
