#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "io/tokenizer/added_tokens.hpp"
#include "io/tokenizer/bpe.hpp"
#include "io/tokenizer/stages.hpp"

namespace dpo::tokenizer {

/// A tokenizer's parts, first in the order in which text meets them.
struct Pipeline {
  TokenFinder raw_tokens;
  Normalizer normalizer;
  TokenFinder normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe bpe;
  Frame frame;

  Decoder decoder;
  AddedTokens added;
  std::map<std::string, std::string> special_tokens;
};

/// Builds what transformers' AutoTokenizer builds from `folder`. Throws InputError.
Pipeline load_pipeline(const std::filesystem::path& folder);

}  // namespace dpo::tokenizer
