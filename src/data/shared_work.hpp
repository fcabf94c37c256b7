#pragma once

#include <functional>
#include <optional>

#include "io/json_lines.hpp"
#include "mpi/world.hpp"
#include "src/data/encoded_row.hpp"

namespace dpo {

using NextRecord = std::function<std::optional<Record>()>;
using EncodeRecord = std::function<EncodedRow(const Record&)>;

/// Collective. Rank 0 alone calls `next`, a batch at a time, until it is empty; all ranks and their threads share the
/// calls of `encode`; every rank gives every row to `take`, in file order. Of the errors of `next` and `encode`, the
/// first in the file is thrown, on all ranks.
void encode_together(const World& world, const NextRecord& next, const EncodeRecord& encode,
                     const std::function<void(EncodedRow)>& take);

}  // namespace dpo
