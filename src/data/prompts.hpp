#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "io/tokenizer/tokenizer.hpp"
#include "mpi/world.hpp"
#include "src/config/data_settings.hpp"
#include "src/data/example.hpp"

namespace dpo {

/// What a model is to answer: one for each row, in file order.
struct Prompts {
  std::vector<TokenIds> ids;      ///< never empty
  std::vector<std::string> rows;  ///< JSON, in TRL's layout: `prompt` (text or messages) and what the template reads
  std::vector<std::string> notes;
  std::vector<std::string> given_rows;  ///< JSON, with all of the data's columns; empty strings but on rank 0

  /// The first `most` that repeat no earlier one. A prompt that came twice would get the same samples twice.
  [[nodiscard]] Prompts distinct(std::size_t most = SIZE_MAX) const;
  [[nodiscard]] std::uint64_t fingerprint() const;
};

/// Collective. The `given` texts, else those of the evaluation set, else of the training set, in any layout that
/// has a prompt. A chat ends in the template's generation prompt. Bad input throws InputError.
/// `for_training` passes over the evaluation set.
Prompts read_prompts(const World& world, const DataSettings& options, std::span<const std::string> given,
                     const Tokenizer& tokenizer, const std::filesystem::path& tokenizer_folder, std::int64_t vocabulary,
                     bool for_training = false);

/// The tokenizer's EOS, and the token with which the chat template ends the assistant's turn.
TokenIds end_tokens(const DataSettings& options, const Tokenizer& tokenizer,
                    const std::filesystem::path& tokenizer_folder);

}  // namespace dpo
