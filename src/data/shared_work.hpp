#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "mpi/world.hpp"
#include "src/data/encoded_row.hpp"
#include "src/data/selection.hpp"

namespace dpo {

using NextRecord = std::function<std::optional<FileRecord>()>;
using EncodeRecord = std::function<EncodedRow(const FileRecord&)>;
/// Takes any number of rows, as pack() wrote them.
using TakePacked = std::function<void(std::string_view rows)>;

/// Collective. Rank 0 alone calls `next`, a batch at a time, until it is empty; all ranks and their threads share the
/// calls of `encode`; every rank gives every row to `take`, in file order. Of the errors of `next` and `encode`, the
/// first in the file is thrown, on all ranks.
void encode_together(const World& world, const NextRecord& next, const EncodeRecord& encode, const TakePacked& take);

}  // namespace dpo
