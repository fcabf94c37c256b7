#pragma once

#include <array>
#include <filesystem>
#include <vector>

namespace dpo {

inline constexpr const char* kRunYaml = "run.yaml";
inline constexpr const char* kRunState = "run_state.json";
inline constexpr const char* kMoreTemplates = "additional_chat_templates";

/// The tokenizer's files that are copied as they are.
inline constexpr std::array<const char*, 7> kTokenizerFiles = {
    "tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.json",     "merges.txt",      "chat_template.jinja"};

/// The files in `folder` that have a name under which a run writes, half-written ones included, in order.
std::vector<std::filesystem::path> run_files_in(const std::filesystem::path& folder);

/// What `folder` holds, in order, but for job logs and hidden files.
std::vector<std::filesystem::path> contents_of(const std::filesystem::path& folder);

}  // namespace dpo
