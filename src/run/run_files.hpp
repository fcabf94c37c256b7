#pragma once

#include <array>
#include <filesystem>
#include <string_view>
#include <vector>

namespace dpo {

inline constexpr const char* kRunYaml = "run.yaml";
inline constexpr const char* kRunState = "run_state.json";
inline constexpr const char* kWorstPairsFile = "worst_pairs.json";
inline constexpr const char* kReportPage = "report.html";
inline constexpr const char* kMetricsFile = "metrics.h5";
/// Where the model was itself an adapter, the result holds both updates, and this folder the trained one alone.
inline constexpr const char* kTrainedAdapter = "trained_adapter";
inline constexpr const char* kMoreTemplates = "additional_chat_templates";

/// The tokenizer's files that are copied as they are.
inline constexpr std::array<const char*, 8> kTokenizerFiles = {
    "tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.json",     "merges.txt",      "chat_template.jinja",     "qwen.tiktoken"};

/// The files in `folder` that have a name under which a run writes, half-written ones included, in order.
std::vector<std::filesystem::path> run_files_in(const std::filesystem::path& folder);

/// What `folder` holds, in order; nothing if it cannot be listed.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);
/// What `folder` holds, in order, but for job logs and hidden files.
std::vector<std::filesystem::path> contents_of(const std::filesystem::path& folder);

/// Makes a file, or a folder's list of names, outlast a power cut.
void sync_to_disk(const std::filesystem::path& path);
/// Like write_atomically(), for a file that a power cut must not leave empty.
void write_durably(const std::filesystem::path& path, std::string_view bytes);

}  // namespace dpo
