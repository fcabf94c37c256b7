#pragma once

#include <optional>

#include "io/log.hpp"
#include "io/tokenizer/tokenizer.hpp"
#include "src/plan/job.hpp"

namespace dpo {

/// Warns if the answers end in a token that the model has never stopped at, and the job cannot teach it that.
void warn_of_end_token(const Job& job, const Tokenizer& tokenizer, std::optional<std::int32_t> end_token,
                       const Say& say);

}  // namespace dpo
