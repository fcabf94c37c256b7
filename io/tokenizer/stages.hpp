#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.hpp"

namespace dpo::tokenizer {

/// A part of the text that is being encoded.
struct Piece {
  std::string_view text;
  bool first;  ///< nothing comes before it

  [[nodiscard]] Piece slice(std::size_t begin, std::size_t end) const {
    return {text.substr(begin, end - begin), first && begin == 0};
  }
};

/// Takes pieces in order. They are never empty, and live only for the call.
using Sink = std::function<void(Piece)>;

using Normalizer = std::function<std::string(std::string)>;
using PreTokenizer = std::function<void(Piece, const Sink&)>;
using Decoder = std::function<std::vector<std::string>(std::vector<std::string>)>;

/// The ids that `add_special_tokens` puts around a text.
struct Frame {
  std::vector<std::int32_t> before;
  std::vector<std::int32_t> after;
};

/// Each takes its section of tokenizer.json, which may be null. They throw std::invalid_argument for what is not
/// supported, and Json::exception for what is malformed.
Normalizer make_normalizer(const Json& spec);
PreTokenizer make_pre_tokenizer(const Json& spec);
Frame make_frame(const Json& post_processor);
Decoder make_decoder(const Json& spec);

std::string join(const std::vector<std::string>& tokens, std::string_view separator);

}  // namespace dpo::tokenizer
