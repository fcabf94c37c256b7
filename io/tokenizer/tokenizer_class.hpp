#pragma once

#include <cstddef>

#include "io/json.hpp"

namespace dpo::tokenizer {

/// The classes of transformers 5. All but the first take only the vocabulary, the merges and the post-processor from
/// tokenizer.json, and bring the rest themselves.
enum class TokenizerClass { kAsInFile, kLlama, kQwen2, kGpt2, kGemma };

/// AutoTokenizer's choice, from config.json and tokenizer_config.json (`settings`), either of which may be empty, and
/// tokenizer.json. Throws std::invalid_argument for a class that is not supported.
TokenizerClass choose_class(const Json& model_config, const Json& settings, const Json& file);

/// Adds the class's special tokens where `settings` has no such key, and rewrites `file` to what the class builds.
void apply_class(TokenizerClass chosen, Json& settings, Json& file);

/// Gives `file` Mistral's own pattern for words, where `settings` asks for that and transformers would obey.
void fix_mistral_regex(const Json& model_config, const Json& settings, std::size_t vocabulary_size, Json& file);

}  // namespace dpo::tokenizer
