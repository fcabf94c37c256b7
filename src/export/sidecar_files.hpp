#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "io/publish.hpp"
#include "kernels/dtype.hpp"

namespace dpo {

struct SidecarSettings {
  bool is_adapter = false;
  DType weights_type = DType::float32;
  std::optional<std::int32_t> end_token;     ///< The token that ended the trained answers.
  std::optional<std::string> chat_template;  ///< The text that was trained; empty keeps the tokenizer's own.
  bool is_untied = false;            ///< The head is no longer the embedding, whatever the model's config.json says.
  bool has_score_head = false;       ///< It is a reward model, likewise.
  std::string eos_token, pad_token;  ///< Those that were trained with; empty keeps the tokenizer's own.
  bool drops_prediction_heads = false;
};

/// Whether its config.json says that it has heads for multi-token prediction.
bool counts_prediction_heads(const std::filesystem::path& model_folder);

/// What `from_pretrained` needs beside the weights: `config.json` (not for an adapter),
/// `generation_config.json`, the files of the tokenizer and the processor, and the chat template.
FileContents sidecar_files(const std::filesystem::path& model_folder, const std::filesystem::path& tokenizer_folder,
                           const SidecarSettings& settings);

}  // namespace dpo
