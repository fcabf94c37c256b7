#pragma once

#include <filesystem>
#include <string>

namespace dpo::tokenizer {

inline constexpr const char* kQwenRanks = "qwen.tiktoken";

/// The text of a tokenizer.json that gives the ids of Qwen-1's tokenizer, from its `qwen.tiktoken`. Throws InputError.
std::string tokenizer_json_of_qwen(const std::filesystem::path& ranks);

}  // namespace dpo::tokenizer
